"""From a call's description to the plan that runs it, or to torch if that plan cannot run."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings

from anyattn._core import checkpoints, head_shard, self_check
from anyattn._core.choice import choose
from anyattn._core.observe import watched
from anyattn._core.tuned import lookup, store
from anyattn._jit import devices
from anyattn._jit.launch import Device
from anyattn._jit.program import KernelError, OutOfMemory
from anyattn._routes import cuda, fallback
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.choice import Choice
from anyattn._spec.precisions import in_effect
from anyattn._spec.settings import Settings

_UNCHECKED = "a kernel that is not yet checked on this card cannot be captured in a graph: call it once beforehand"
_MOST_SCORES_IN_SILENCE = 2**24

_warned: set[str] = set()


def choice_for(call: Call, precision: str, settings: Settings) -> Choice:
    device = devices.device_for(call.device)
    table = _tuning(device, settings).table
    choice = choose(head_shard.whole(call), device.card if device else None, precision, settings.route, table).choice
    return on_torch(call, choice) if choice.route == "torch" else choice


def runner_for(call: Call, precision: str, settings: Settings) -> Runner:
    device = devices.device_for(call.device)
    whole, (table, fault) = head_shard.whole(call), _tuning(device, settings)
    decision = choose(whole, device.card if device else None, precision, settings.route, table)
    choice = decision.choice
    if fault:
        warn_once(fault, settings)
    if call.needs_grad and settings.route is None and in_effect(precision, call.dtype.itemsize) != "exact":
        report_lossy_training(precision, settings)
    if device is None or choice.route == "torch":
        if decision.lacks_compiler:
            warn_once(f"{choice.reason}. Calls run through torch", settings)
        elif device:
            report_slowness(call, choice.reason, settings)
        return watched(fallback.plan(call), call, on_torch(call, choice))

    variant = lookup.variant_for(call, device.card, choice.route, choice.precision, lookup.case_for(whole, table))
    plan = cuda.plan(call, device.card, variant)
    if self_check.must_wait(plan.programs, device):
        report_unchecked(settings)
        return _for_now(plan, choice, device, settings, _UNCHECKED)
    try:
        return _checked(plan, choice, device, settings)
    except OutOfMemory as error:
        report_failure(error, settings)
        return _for_now(plan, choice, device, settings, str(error), failures=1)


def on_torch(call: Call, choice: Choice) -> Choice:
    """A choice of the `torch` route, with the way in which that will run the call."""
    kernel = fallback.fused_kernel(call)
    way = f"torch's fused kernel ({kernel})" if kernel else "chunks"
    return dataclasses.replace(choice, reason=f"{choice.reason}; it runs in {way}")


def _tuning(device: Device | None, settings: Settings) -> store.Found:
    return store.Found() if device is None or settings.route == "torch" else store.load(device.card)


def _checked(plan: cuda.Plan, choice: Choice, device: Device, settings: Settings) -> Runner:
    """Raises `OutOfMemory`, which may pass."""
    try:
        runner = self_check.checked_runner(plan, choice.precision, device)
    except OutOfMemory:
        raise
    except KernelError as error:
        report_failure(error, settings)
        return _fall_back(plan.call, str(error))
    if choice.precision != "exact":
        runner = _lossy(runner, choice.precision, settings)
    return watched(runner, plan.call, choice)


def _lossy(runner: Runner, precision: str, settings: Settings) -> Runner:
    loss, warn = f'precision="{precision}"', functools.partial(warn_once, settings=settings)

    def run(tensors: Tensors) -> Result:
        checkpoints.note(loss, warn)
        return runner(tensors)

    return run


def _for_now(
    plan: cuda.Plan, choice: Choice, device: Device, settings: Settings, reason: str, failures: int = 0
) -> Runner:
    """torch serves until this plan runs outside a capture, where it can be checked, and finds memory to load in."""
    meanwhile, checked, calls = _fall_back(plan.call, reason), None, itertools.count(1)

    def run(tensors: Tensors) -> Result:
        nonlocal checked, failures
        # Each failure doubles the calls until the next try, which costs milliseconds.
        if checked is None and not self_check.must_wait(plan.programs, device) and 2 * next(calls) >= 2**failures:
            try:
                checked = _checked(plan, choice, device, settings)
            except OutOfMemory as error:
                report_failure(error, settings)
                failures += 1
        return (checked or meanwhile)(tensors)

    return run


def _fall_back(call: Call, reason: str) -> Runner:
    return watched(fallback.plan(call), call, on_torch(call, Choice("torch", "exact", reason)))


def report_lossy_training(precision: str, settings: Settings) -> None:
    warn_once(f'precision="{precision}" has no gradients, so calls that need them run exact', settings)


def report_slowness(call: Call, reason: str, settings: Settings) -> None:
    """For a call on a GPU that gets the `torch` route, unless the settings ask for it."""
    if settings.route is not None or call.batch * call.heads * call.queries * call.keys <= _MOST_SCORES_IN_SILENCE:
        return
    if not fallback.fused_kernel(call):
        warn_once(f"a large call runs in chunks, many times slower than in a kernel: {reason}", settings)
    elif call.deterministic and call.needs_grad:
        warn_once(
            f"deterministic=True is several times slower in this call: {reason}. "
            "torch.use_deterministic_algorithms(True) lets torch's fastest kernel serve it",
            settings,
        )


def report_failure(error: KernelError, settings: Settings) -> None:
    """Raises if a route is forced, and otherwise says that torch takes over. So does `report_unchecked`."""
    if settings.route is not None:
        raise error
    until = " until there is memory to load it" if isinstance(error, OutOfMemory) else ""
    warn_once(f"{error}. Calls that need it run through torch{until}", settings)


def report_unchecked(settings: Settings) -> None:
    if settings.route is not None:
        raise KernelError(_UNCHECKED)
    warn_once(f"{_UNCHECKED}. This graph runs through torch", settings)


def warn_once(reason: str, settings: Settings) -> None:
    if settings.strict:
        raise RuntimeError(f"anyattn would warn, and strict is set: {reason}")
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"anyattn: {reason}", RuntimeWarning, stacklevel=2)
