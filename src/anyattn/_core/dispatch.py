"""`resolve`: from a call's description to what runs it. Every call compiles, self-checks and falls back here."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

import torch

from anyattn._core import self_check
from anyattn._core.choice import Decision, to_torch
from anyattn._jit import devices
from anyattn._jit.launch import Device
from anyattn._jit.program import KernelError, OutOfMemory
from anyattn._routes.cuda.plan import LoadedPlan, Plan, programs_of
from anyattn._spec.archs import Card
from anyattn._spec.settings import Settings

_UNCHECKED = "a kernel that is not yet checked on this card cannot be captured in a graph: call it once beforehand"

_warned: set[str] = set()


class Described(Protocol):
    @property
    def device(self) -> torch.device: ...


CallT = TypeVar("CallT", bound=Described)
RunnerT = TypeVar("RunnerT")


class Op(Generic[CallT, RunnerT]):
    """Something that has both kernels and a torch form: attention, its bare backward pass, QAT, or a sparse op."""

    def choose(self, call: CallT, card: Card | None, settings: Settings) -> Decision:
        """Raises ValueError if the settings force a route that cannot take the call."""
        raise NotImplementedError

    def plans(self, call: CallT, card: Card, decision: Decision) -> tuple[Plan, ...]:
        """One, or with a backward pass two. They are compiled and checked together."""
        raise NotImplementedError

    def runner(self, call: CallT, decision: Decision, loaded: Sequence[LoadedPlan], settings: Settings) -> RunnerT:
        raise NotImplementedError

    def fallback(self, call: CallT, decision: Decision) -> RunnerT:
        raise NotImplementedError

    def self_check(self, call: CallT, device: Device, decision: Decision) -> str | None:
        """Runs the same kernels on small inputs. Gives what is wrong with the results, or None."""
        raise NotImplementedError

    def deferred(self, current: Callable[[], RunnerT]) -> RunnerT:
        """A runner that hands each use to whichever `current` gives at that time."""

        def run(*arguments: Any, **keywords: Any) -> Any:
            runner: Any = current()
            return runner(*arguments, **keywords)

        return cast("RunnerT", run)


def card_for(call: Described) -> Card | None:
    device = devices.device_for(call.device)
    return device.card if device else None


def resolve(op: Op[CallT, RunnerT], call: CallT, settings: Settings, *, quiet: bool = False) -> RunnerT:
    """The runner is good for every later call with this description and these settings.

    If a kernel fails, a forced route raises `KernelError`. Otherwise torch takes over, with a warning unless `quiet`.
    """

    def warn(message: str) -> None:
        if not quiet:
            warn_once(message, settings)

    device = devices.device_for(call.device)
    decision = op.choose(call, device.card if device else None, settings)
    for message in decision.warnings:
        warn(message)
    if device is None or decision.route == "torch":
        return op.fallback(call, decision)
    plans = op.plans(call, device.card, decision)
    programs = programs_of(plans)
    needs_check = self_check.needed(device.card)

    def must_wait() -> bool:
        return needs_check and self_check.must_wait(programs, device)

    def load() -> tuple[RunnerT, bool]:
        """Also says whether that is final. A lack of memory may pass."""
        try:
            loaded = [plan.load(device, call.device) for plan in plans]
            if needs_check:
                self_check.require(programs, device, lambda: op.self_check(call, device, decision))
        except KernelError as error:
            if settings.route is not None:
                raise
            may_pass = isinstance(error, OutOfMemory)
            warn(f"{error}. Calls that need it run through torch{' until there is memory to load it' * may_pass}")
            return op.fallback(call, to_torch(str(error))), not may_pass
        return op.runner(call, decision, loaded, settings), True

    if not must_wait():
        runner, is_final = load()
    elif settings.route is not None and not quiet:
        raise KernelError(_UNCHECKED)
    else:
        warn(f"{_UNCHECKED}. This graph runs through torch")
        runner, is_final = op.fallback(call, to_torch(_UNCHECKED)), False
    if is_final:
        return runner
    return op.deferred(_retrying(runner, load, must_wait))


def _retrying(
    runner: RunnerT, load: Callable[[], tuple[RunnerT, bool]], must_wait: Callable[[], bool]
) -> Callable[[], RunnerT]:
    """`runner` serves until `load` gives a final one: outside a graph capture, and with memory to spare."""
    is_final, failures, uses = False, 0, itertools.count(1)

    def current() -> RunnerT:
        nonlocal runner, is_final, failures
        # Each failure doubles the uses until the next try, which costs milliseconds.
        if not is_final and not must_wait() and next(uses) >= 2**failures:
            runner, is_final = load()
            failures += 1
        return runner

    return current


def warn_once(reason: str, settings: Settings) -> None:
    if settings.strict:
        raise RuntimeError(f"anyattn would warn, and strict is set: {reason}")
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"anyattn: {reason}", RuntimeWarning, stacklevel=2)
