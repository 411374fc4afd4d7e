"""The `torch` route: every feature on any device, with autograd, in memory linear in the length.

Where torch has a fused kernel for a call, the route is that kernel. Other calls run in chunks.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from anyattn._compat import is_functionalizing, is_transformed, with_autograd
from anyattn._routes.fallback import chunked, sdpa, sdpa_backends
from anyattn._routes.fallback.chunked import attend as attend_seeded
from anyattn._routes.fallback.dropout import draw_seed
from anyattn._routes.fallback.higher_order import twice_differentiable
from anyattn._routes.fallback.sdpa import is_fused, kernel_for
from anyattn._spec.call import Call, Runner, Tensors, require_features

__all__ = [
    "attend_seeded",
    "draw_seed",
    "fused_kernel",
    "gradients",
    "in_slots",
    "is_fused",
    "kernel_for",
    "only_anyattn_fuses",
    "plan",
    "twice_differentiable",
]


_SUPPORTED = frozenset(
    {"mask", "causal", "window", "packed", "blocks", "gathered", "key_lengths", "sinks", "dropout", "return_lse"}
    | {"gradients", "forward_mode", "deterministic"}
)


def plan(call: Call) -> Runner:
    require_features(call.built_in_features, _SUPPORTED)
    if call.gathered:
        return lambda tensors: chunked.attend(call, in_slots(tensors))
    return sdpa.plan(call, _in_chunks) if sdpa.can_adapt(call) else _in_chunks(call)


def _in_chunks(call: Call) -> Runner:
    return partial(chunked.attend, call)


def fused_kernel(call: Call) -> str | None:
    """The kernel that this route runs, or None for the chunks."""
    return call.torch_kernel if sdpa.can_adapt(call) else None


def only_anyattn_fuses(call: Call, given: Tensors, enable_gqa: bool) -> bool:
    """Whether this route fits a call to a fused kernel that torch may have given to its math backend.

    That backend has every derivative, so a program may rely on them.
    """
    if fused_kernel(call) is None or is_functionalizing():
        return False
    query, key, value, mask = given[:4]
    return is_transformed() or not sdpa_backends.chosen(
        query, key, value, mask, 0.0, call.window_right == 0, enable_gqa
    )


def in_slots(tensors: Tensors) -> Tensors:
    """The same call without `sources`: on copies of query, key and value that have been through them."""
    if tensors.sources is None:
        return tensors
    tokens, unused = tensors.sources.clamp(min=0), tensors.sources[:, None] < 0
    fields: list[Any] = list(tensors)
    return Tensors(*[operand.index_select(2, tokens).masked_fill_(unused, 0) for operand in fields[:3]], *fields[3:-1])


def gradients(
    call: Call,
    tensors: Tensors,
    seed: torch.Tensor | None,
    wanted: Sequence[bool],
    grad_output: torch.Tensor,
    grad_lse: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    """For a custom op, which has no autograd graph: one gradient for each field of `Tensors`, None unless wanted."""
    if seed is not None or fused_kernel(call) is None:
        return chunked.backward(call, tensors, seed, wanted, grad_output, grad_lse)
    with with_autograd():
        learning = (True, True, True, call.mask_needs_grad)
        inputs: list[Any] = [
            x if x is None else x.detach().requires_grad_(on) for x, on in zip(tensors, learning, strict=False)
        ]
        output, _ = plan(call)(Tensors(*inputs))
        found = torch.autograd.grad(output, inputs[: sum(learning)], grad_output)
    return [found[slot] if needed else None for slot, needed in enumerate(wanted)]
