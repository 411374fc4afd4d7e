"""Attention in ordinary torch operations, one chunk of the score matrix at a time.

A chunk holds whole rows of S, so there is no online softmax. As in FlashAttention, the backward pass recomputes P, and
here it needs only the inputs to do so:

    forward     S = scale * Q K^T      P = softmax(S)      O = P V
    backward    dV = P^T dO            dP = dO V^T         delta = rowsum(P * dP) - dLSE
                dS = P * (dP - delta)  dQ = scale * dS K   dK = scale * dS^T Q
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from anyattn._compat import is_functionalizing
from anyattn._mods.dropout import draw_seed
from anyattn._routes.fallback import composite, higher_order
from anyattn._routes.fallback.chunk_inputs import chunks_of, compute_dtype
from anyattn._routes.fallback.coords import ChunkCoords, mods_of
from anyattn._routes.fallback.key_range import KeyRange, key_range_of
from anyattn._routes.fallback.softmax import Chunk, dropout_scale, masked_matmul, softmax_of
from anyattn._spec.call import Call, Result, Tensors


def attend(call: Call, tensors: Tensors, seed: torch.Tensor | None = None) -> Result:
    """`seed` fixes the dropout. Without one, a new seed is drawn."""
    if seed is None and call.dropout_p > 0:
        seed = draw_seed(tensors.query.device)
    if call.forward_mode or is_functionalizing():
        output, lse = composite.attend(call, tensors, seed)
    elif call.needs_grad:
        output, lse = _ChunkedAttention.apply(call, seed, *tensors)  # type: ignore[no-untyped-call]
    else:
        output, lse = _forward(call, tensors, seed)
    return output, lse if call.return_lse else None


class _ChunkedAttention(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
        call, seed, *tensors = arguments
        return _forward(call, Tensors(*tensors), seed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> Any:
        return higher_order.vmap_by_loop(_ChunkedAttention, info.batch_size, axes, arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        (seed, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]

        def compute(seed: torch.Tensor | None, grad_output: torch.Tensor, grad_lse: torch.Tensor, *tensors: Any) -> Any:
            return backward(ctx.call, Tensors(*tensors), seed, wanted, grad_output, grad_lse)

        return None, None, *higher_order.gradients(compute, ctx.call, wanted, seed, upstream, tensors)


def _forward(call: Call, tensors: Tensors, seed: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    layout = call.output
    output = tensors.query.new_empty_strided(layout.shape, layout.strides)
    lse = tensors.query.new_empty(layout.shape[:3], dtype=torch.float32)
    if call.sequences is not None:  # A `PackedChunk` adds its rows.
        output.zero_()
        lse.zero_()
    key_range = key_range_of(call, tensors)
    with torch.autocast(call.device.type, enabled=False):
        for chunk, query, key, value in chunks_of(call, tensors, key_range):
            softmax = softmax_of(call, tensors, key_range, chunk, query, key)
            if seed is not None:
                softmax.p.mul_(dropout_scale(call, seed, chunk, query.dtype))
            chunk.put_rows(output, masked_matmul(softmax.p, value, softmax.hidden).div_(softmax.row_sum))
            chunk.put_rows(lse[..., None], softmax.lse)
    if key_range.invalid is not None:
        output.masked_fill_(key_range.invalid, math.nan)
        lse.masked_fill_(key_range.invalid[..., 0], math.nan)
    return output, lse


def backward(
    call: Call,
    tensors: Tensors,
    seed: torch.Tensor | None,
    wanted: Sequence[bool],
    grad_output: torch.Tensor,
    grad_lse: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    """One gradient for each field of `Tensors`, or None where it is not `wanted`."""
    dtype = compute_dtype(call)
    grads: Any = [
        torch.zeros_like(tensor, dtype=dtype) if needed and tensor is not None else None
        for tensor, needed in zip(tensors, wanted, strict=True)
    ]
    key_range = key_range_of(call, tensors)
    with torch.autocast(call.device.type, enabled=False):
        for chunk, *operands in chunks_of(call, tensors, key_range):
            rows = chunk.row_index()
            upstream = grad_output[rows].to(dtype), None if grad_lse is None else grad_lse[rows][..., None]
            _backward_chunk(call, tensors, seed, key_range, chunk, operands, upstream, Tensors(*grads))
    if key_range.invalid is not None and grads[0] is not None:
        grads[0].masked_fill_(key_range.invalid, math.nan)
    return [
        None if tensor is None or grad is None else grad.to(tensor.dtype)
        for tensor, grad in zip(tensors, grads, strict=True)
    ]


def _backward_chunk(
    call: Call,
    tensors: Tensors,
    seed: torch.Tensor | None,
    key_range: KeyRange,
    chunk: Chunk,
    operands: list[torch.Tensor],
    upstream: tuple[torch.Tensor, torch.Tensor | None],
    grads: Any,
) -> None:
    """Adds one chunk's contribution to `grads`. `upstream` is the chunk's rows of dO and dLSE."""
    query, key, value = operands
    grad_output, grad_lse = upstream
    softmax = softmax_of(call, tensors, key_range, chunk, query, key)
    hidden_t = None if softmax.hidden is None else softmax.hidden.mT

    def zero_hidden(values: torch.Tensor) -> torch.Tensor:
        # A hidden key's V may hold NaN, which multiplying by a P of 0 would not remove.
        return values if softmax.hidden is None else values.masked_fill_(softmax.hidden, 0)

    p = p_dropped = zero_hidden(softmax.p.div_(softmax.row_sum))
    dp = zero_hidden(grad_output @ value.mT)
    if seed is not None:
        keep_scale = dropout_scale(call, seed, chunk, query.dtype)
        dp *= keep_scale
        p_dropped = keep_scale.mul_(p)
    if grads.value is not None:
        chunk.add_to_keys(call, grads.value, masked_matmul(p_dropped.mT, grad_output, hidden_t))

    delta = (p * dp).sum(3, keepdim=True)
    if grad_lse is not None:
        delta -= grad_lse
    ds = zero_hidden(dp.sub_(delta).mul_(p))
    if grads.sinks is not None and softmax.p_sink is not None:
        chunk.add_to(grads.sinks[None, :, None, None], -softmax.p_sink / softmax.row_sum * delta)
    if grads.mask is not None:
        chunk.add_to(grads.mask, ds)

    coords = ChunkCoords(tensors, key_range, chunk, query.dtype, grads)
    for mod, s in zip(reversed(mods_of(call)), reversed(softmax.mod_inputs), strict=True):
        ds = zero_hidden(mod.torch_dscore(ds, s, coords))
    if grads.query is not None:
        chunk.put_rows(grads.query, masked_matmul(ds, key, softmax.hidden).mul_(call.scale))
    if grads.key is not None:
        grad_key = masked_matmul(ds.mT, query, hidden_t).mul_(call.scale)
        chunk.add_to_keys(call, grads.key, grad_key)
