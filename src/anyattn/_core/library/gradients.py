"""The backward pass of the custom op, which has no autograd graph to tell it how its forward pass ran."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from anyattn._core import describe
from anyattn._core.args.scalars import Options
from anyattn._core.ops import backward
from anyattn._core.ops.attention import Attention
from anyattn._routes import fallback
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.settings import Settings
from anyattn._spec.settings import read as read_settings

Gradients = Sequence["torch.Tensor | None"]
"""One for each field of `Tensors`."""


class _History(NamedTuple):
    latest_route: str | None
    always_gave_lse: bool


# A compiled graph passes only tensors from one pass to the other, and reading a flag from one would synchronize. So
# the forward pass records here, for each kind of call, what the backward pass must know.
_histories: dict[Hashable, _History] = {}

_MASK, _SLOPES, _SINKS = map(Tensors._fields.index, ("mask", "alibi_slopes", "sinks"))


def needs_torch(wanted: Sequence[bool]) -> bool:
    """Inside a compiled graph `requires_grad` does not say this."""
    return wanted[_SLOPES]


def forward_runner(op: Attention, call: Call, tensors: Tensors, options: Options, settings: Settings) -> Runner:
    """For a call that needs gradients. It gives the LSE wherever the kernels take the call."""
    if op.choice_for(call, settings).route != "torch":
        call = dataclasses.replace(call, return_lse=True)
    runner = op.runner_for(call, settings)
    kind, route = _kind(tensors, options), settings.route

    def run(tensors: Tensors, **seed: torch.Tensor | None) -> Result:
        earlier = _histories.get(kind)
        _histories[kind] = _History(route, call.return_lse and (earlier is None or earlier.always_gave_lse))
        return runner(tensors, **seed)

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
    if not needs_torch(wanted):
        route, has_lse = _histories.get(_kind(tensors, options), (read_settings().route, False))
        found = backward.by_kernels(
            tensors, options, route, results if has_lse else None, upstream, seed, wanted[_MASK], wanted[_SINKS]
        )
        if found is not None:
            return [gradient if needed else None for gradient, needed in zip(found, wanted, strict=True)]
    call = describe.describe(tensors, options, True, learning=(wanted[_MASK], wanted[_SLOPES]))
    return fallback.gradients(call, tensors, seed, wanted, *upstream)


def _kind(tensors: Tensors, options: Options) -> Hashable:
    """What both passes see alike. Lengths count by their order of magnitude, so that the kinds stay few."""
    shapes = [None if x is None else (x.dtype, *map(int.bit_length, x.shape)) for x in tensors]
    heads = tuple((x.shape[1], x.shape[3]) for x in tensors[:3])
    features = (
        options.window_left is None,
        options.window_right is None,
        options.softcap is None,
        options.return_lse,
        not options.dropout_p,
    )
    return (tensors.query.device, *shapes, heads, features, options.precision)
