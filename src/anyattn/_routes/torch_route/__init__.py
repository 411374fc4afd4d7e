"""The `torch` route: every feature on any device, with autograd, in memory linear in the length.

Where torch has a fused kernel for a call, the route is that kernel. Other calls run in chunks.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from anyattn._routes.torch_route import chunked, fused
from anyattn._routes.torch_route.chunked import attend as attend_seeded
from anyattn._routes.torch_route.dropout import draw_seed
from anyattn._routes.torch_route.fused import is_fused
from anyattn._spec.call import Call, Runner, Tensors

__all__ = ["attend_seeded", "draw_seed", "gradients", "in_slots", "is_fused", "plan"]


def plan(call: Call) -> Runner:
    in_chunks = partial(chunked.attend, call)
    if call.gathered:
        return lambda tensors: in_chunks(in_slots(tensors))
    return fused.plan(call, in_chunks) if fused.can_adapt(call) else in_chunks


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
    if seed is not None or wanted[Tensors._fields.index("mask")] or not fused.can_adapt(call):
        return chunked.backward(call, tensors, seed, wanted, grad_output, grad_lse)
    # The dispatcher switches autograd off inside an op.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad():
        query, key, value = (operand.detach().requires_grad_() for operand in tensors[:3])
        mask = None if tensors.mask is None else tensors.mask.detach()
        output, _ = plan(call)(Tensors(query, key, value, mask))
        found = torch.autograd.grad(output, (query, key, value), grad_output)
    return [found[slot] if needed else None for slot, needed in enumerate(wanted)]
