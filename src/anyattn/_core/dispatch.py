"""From a call's description to the plan that runs it, or to torch if that plan cannot run."""

from __future__ import annotations

import functools
import warnings

from anyattn._core import self_check, share
from anyattn._core.choice import choose, is_lossy, missing
from anyattn._core.observe import watched
from anyattn._core.tuned import lookup, store
from anyattn._jit import devices
from anyattn._jit.launch import Device
from anyattn._jit.program import KernelError
from anyattn._routes import kernel_route, torch_route
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.choice import Choice
from anyattn._spec.settings import Settings

_UNCHECKED = "a kernel that is not yet checked on this card cannot be captured in a graph: call it once beforehand"

_warned: set[str] = set()


def choice_for(call: Call, precision: str, settings: Settings) -> Choice:
    device = devices.device_for(call.device)
    table = _tuning(device, settings).table
    return choose(share.whole(call), device.card if device else None, precision, settings.route, table)


def runner_for(call: Call, precision: str, settings: Settings) -> Runner:
    device = devices.device_for(call.device)
    whole, (table, fault) = share.whole(call), _tuning(device, settings)
    choice = choose(whole, device.card if device else None, precision, settings.route, table)
    if fault:
        warn_once(fault, settings)
    if call.needs_grad and is_lossy(call, precision) and settings.route is None:
        warn_once(f'precision="{precision}" has no gradients, so calls that need them run exact', settings)
    if device is None or choice.route == "torch":
        if device and device.card.supported and choice.reason == missing(device.card):
            warn_once(f"{choice.reason}. Calls run through torch", settings)
        return watched(torch_route.plan(call), call, choice)

    variant = lookup.variant_for(call, device.card, choice, lookup.case_for(whole, table))
    plan = kernel_route.plan(call, device.card, variant)
    if self_check.must_wait(plan.programs, device):
        return _unchecked(plan, choice, device, settings)
    return _checked(plan, choice, device, settings)


def _tuning(device: Device | None, settings: Settings) -> store.Found:
    return store.Found() if device is None or settings.route == "torch" else store.load(device.card)


def _checked(plan: kernel_route.Plan, choice: Choice, device: Device, settings: Settings) -> Runner:
    try:
        runner = self_check.checked_runner(plan, choice.precision, device)
    except KernelError as error:
        report_failure(error, settings)
        return _fall_back(plan.call, str(error))
    return watched(runner, plan.call, choice)


def _unchecked(plan: kernel_route.Plan, choice: Choice, device: Device, settings: Settings) -> Runner:
    """torch serves until this plan runs outside a capture, where it can be checked."""
    report_unchecked(settings)
    meanwhile = _fall_back(plan.call, _UNCHECKED)
    checked = functools.cache(lambda: _checked(plan, choice, device, settings))

    def run(tensors: Tensors) -> Result:
        return meanwhile(tensors) if self_check.must_wait(plan.programs, device) else checked()(tensors)

    return run


def _fall_back(call: Call, reason: str) -> Runner:
    return watched(torch_route.plan(call), call, Choice("torch", "exact", reason))


def report_failure(error: KernelError, settings: Settings) -> None:
    """Raises if a route is forced, and otherwise says that torch takes over. So does `report_unchecked`."""
    if settings.route is not None:
        raise error
    warn_once(f"{error}. Calls that need it run through torch", settings)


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
