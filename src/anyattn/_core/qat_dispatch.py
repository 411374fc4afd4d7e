"""The route of a `qat_attention` call: the kernels wherever they can run, and otherwise torch."""

from __future__ import annotations

import dataclasses
from typing import Any

from anyattn._core import describe, qat_self_check, self_check
from anyattn._core.args.scalars import Options
from anyattn._core.choice import why_no_kernels
from anyattn._core.dispatch import on_torch, report_failure, report_slowness, report_unchecked, warn_once
from anyattn._core.observe import watched
from anyattn._jit import devices
from anyattn._jit.program import KernelError, OutOfMemory
from anyattn._routes import cuda
from anyattn._routes.fallback import qat as by_torch
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, QatPasses, Tensors
from anyattn._spec.choice import Choice
from anyattn._spec.settings import Settings


def choose(call: Call, card: Card | None, route: str | None) -> Choice:
    """Raises ValueError if a forced route cannot take the call."""
    if call.empty:
        return Choice("torch", "fp4", "the call is empty")
    if route == "torch":
        return Choice("torch", "fp4", 'the settings say route="torch"')
    family = route or (card.arch.routes[0] if card else "mma")
    why = why_no_kernels(card) or (card and cuda.refusal(call, card, family, "exact"))
    if why and route is not None:
        raise ValueError(f'route is "{route}", which cannot take this call: {why}. route="auto" can')
    if why:
        return Choice("torch", "fp4", why)
    return Choice(family, "fp4", f'the settings say route="{route}"' if route else "torch has no kernel for a recipe")


def passes_for(
    tensors: Tensors, options: Options, recipe: str, needs_grad: bool, current: Settings
) -> tuple[QatPasses, bool]:
    """The passes, and whether later calls may have them too."""
    call = dataclasses.replace(describe.describe(tensors, options, needs_grad), recipe=recipe)
    device = devices.device_for(call.device)
    choice = choose(call, device.card if device else None, current.route)
    if device is None or choice.route == "torch":
        if device and device.card.supported and choice.reason == why_no_kernels(device.card):
            warn_once(f"{choice.reason}. Calls run through torch", current)
        elif device:
            report_slowness(call, choice.reason, current)
        return _through_torch(call, choice.reason), True

    plan = cuda.qat_plan(call, device.card, choice.route)
    if self_check.must_wait(plan.programs, device):
        report_unchecked(current)
        return _through_torch(call, "the kernels are not yet checked on this card"), False
    try:
        passes = plan.passes(device)
        self_check.require(plan.programs, device, lambda: qat_self_check.examine(call, choice.route, device))
    except KernelError as error:
        report_failure(error, current)
        return _through_torch(call, str(error)), not isinstance(error, OutOfMemory)
    return _watched(passes, call, choice), True


def _through_torch(call: Call, reason: str) -> QatPasses:
    return _watched(by_torch.passes(call), call, on_torch(call, Choice("torch", "fp4", reason)))


def _watched(passes: QatPasses, call: Call, choice: Choice) -> QatPasses:
    # An audit reads the first of the results, and hands them all on.
    forward: Any = passes.forward
    forward = watched(forward, call, choice)
    return QatPasses(forward, passes.backward)
