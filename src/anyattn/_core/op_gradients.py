"""The backward pass of the custom op, which has no autograd graph to tell it how its forward pass ran."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from anyattn._core import describe, plans, self_check
from anyattn._core.choice import choose
from anyattn._core.options import Options
from anyattn._jit import devices
from anyattn._jit.program import KernelError
from anyattn._routes import kernel_route, torch_route
from anyattn._routes.kernel_route import training
from anyattn._spec import settings
from anyattn._spec.call import Call, Runner, Tensors

Gradients = Sequence["torch.Tensor | None"]
"""One for each field of `Tensors`."""

# A compiled graph passes only tensors from one pass to the other, and reading a flag from one would synchronize. So
# the forward pass leaves word here, by kind of call.
_latest_route: dict[Hashable, str | None] = {}
_ever_without_lse: set[Hashable] = set()

_MASK, _SLOPES, _SINKS = map(Tensors._fields.index, ("mask", "alibi_slopes", "sinks"))


def needs_torch(wanted: Sequence[bool]) -> bool:
    """Inside a compiled graph `requires_grad` does not say this."""
    return wanted[_MASK] or wanted[_SLOPES]


def forward_runner(call: Call, tensors: Tensors, options: Options) -> Runner:
    """For a call that needs gradients. It gives the LSE wherever the kernels take the call."""
    if describe.choice_for(call, options.precision).route != "torch":
        call = dataclasses.replace(call, return_lse=True)
    runner, kind, route = describe.runner_for(call, options.precision), _kind(tensors, options), settings.current.route
    if not call.return_lse:
        _ever_without_lse.add(kind)

    def run(tensors: Tensors) -> Any:
        _latest_route[kind] = route
        return runner(tensors)

    return run


def gradients(
    tensors: Tensors,
    seed: torch.Tensor | None,
    options: Options,
    wanted: Sequence[bool],
    results: tuple[torch.Tensor, torch.Tensor],
    upstream: tuple[torch.Tensor, torch.Tensor | None],
) -> Gradients:
    """By the route of the forward pass, as in an eager call, even if its `settings` block has ended."""
    if seed is None and not needs_torch(wanted):
        kind = _kind(tensors, options)
        route = _latest_route.get(kind, settings.current.route)
        key = plans.key_of(tensors, ("backward op", route, *options))
        by_kernels = plans.find(key) or _kernels(tensors, options, route, key)
        if by_kernels is not None:
            saved = None if kind in _ever_without_lse or kind not in _latest_route else results
            found: Gradients = by_kernels((tensors, saved, upstream, wanted[_SINKS]))
            return [gradient if needed else None for gradient, needed in zip(found, wanted, strict=True)]
    return torch_route.gradients(describe.describe(tensors, options, True), tensors, seed, wanted, *upstream)


def _kind(tensors: Tensors, options: Options) -> Hashable:
    """What both passes see alike. Lengths count by their order of magnitude, so that the kinds stay few."""
    shapes = [None if x is None else (x.dtype, *map(int.bit_length, x.shape)) for x in tensors]
    heads = tuple((x.shape[1], x.shape[3]) for x in tensors[:3])
    features = (options.left is None, options.right is None, options.softcap is None, options.return_lse)
    return (tensors.query.device, *shapes, heads, features, options.precision)


def _kernels(tensors: Tensors, options: Options, route: str | None, key: Hashable) -> Callable[[Any], Tensors] | None:
    """None where torch is to serve. The forward pass has already warned of a kernel that fails."""
    call = dataclasses.replace(describe.describe(tensors, options, True), needs_torchs_grad=False)
    device = devices.device_for(call.device)
    if device is None or describe.is_empty(call):
        return None
    choice = choose(call, device.card, options.precision, route)
    if choice.route == "torch":
        return None
    variant = kernel_route.variant_for(call, device.card, choice.route, choice.precision)
    plan = training.training_plan(dataclasses.replace(call, return_lse=True), device.card, variant)
    if device.is_capturing() and self_check.is_due(plan.programs, device):
        return None
    try:
        forward, backward = plan.runner(device), plan.backward(device)
        self_check.require(plan.programs, device, lambda: self_check.examine(plan, choice.precision, device))
    except KernelError:
        if route is not None:
            raise
        return None

    def run(arguments: Any) -> Tensors:
        tensors, saved, upstream, with_sinks = arguments
        output, lse = saved or forward(tensors)
        assert lse is not None
        return training.gradients(backward, tensors, output, lse, upstream[0], upstream[1], with_sinks)

    plans.keep(key, run, call.device)
    return run
