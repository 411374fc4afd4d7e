"""The backward kernels, for callers that hold a forward pass's results but no autograd graph of it."""

from __future__ import annotations

import dataclasses

import torch

from anyattn._core import describe, dispatch, runner_cache, self_check
from anyattn._core.args.scalars import Options
from anyattn._jit import devices
from anyattn._jit.program import KernelError
from anyattn._routes import cuda
from anyattn._routes.cuda import autograd
from anyattn._spec.call import Call, Runner, Tensors
from anyattn._spec.settings import Settings

Passes = tuple[Runner, autograd.Backward]

_known: dict[object, Passes] = runner_cache.new_table()


def by_kernels(
    tensors: Tensors,
    options: Options,
    route: str | None,
    results: tuple[torch.Tensor, torch.Tensor] | None,
    upstream: tuple[torch.Tensor, torch.Tensor | None],
    with_sinks: bool = False,
) -> Tensors | None:
    """The gradients, or None where torch is to serve. `route` is the setting that the forward pass had.

    `results` are the output and the LSE; without them the forward kernel runs again. If they are those of more keys
    than `tensors` has, the gradients are these keys' share.
    """
    settings = Settings(route=route)
    key = runner_cache.key_of(tensors, tuple(options), settings)
    if (passes := _known.get(key)) is None:
        call = describe.describe(tensors, options, True, learning=(False, False))
        if (passes := _checked_passes(call, options.precision, settings)) is None:
            return None
        if key is not None:
            runner_cache.put(_known, key, passes)
    forward, backward = passes
    output, lse = results or forward(tensors)
    assert lse is not None
    return autograd.gradients(backward, tensors, output, lse, *upstream, with_sinks)


def _checked_passes(call: Call, precision: str, settings: Settings) -> Passes | None:
    """It warns of nothing, since the forward pass has."""
    device = devices.device_for(call.device)
    if device is None or describe.is_empty(call):
        return None
    choice = dispatch.choice_for(call, precision, settings)
    if choice.route == "torch":
        return None
    variant = cuda.variant_for(call, device.card, choice.route, choice.precision)
    plan = autograd.training_plan(dataclasses.replace(call, return_lse=True), device.card, variant)
    if self_check.must_wait(plan.programs, device):
        return None
    try:
        return self_check.checked_runner(plan, choice.precision, device), plan.backward(device)
    except KernelError:
        if settings.route is not None:
            raise
        return None
