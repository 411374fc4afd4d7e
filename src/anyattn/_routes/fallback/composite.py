"""Attention in out-of-place torch operations, which autograd and `torch.func` can differentiate to any order.

Autograd keeps every score of it, so it serves only higher and forward-mode derivatives.
"""

from __future__ import annotations

import math

import torch

from anyattn._routes.fallback.chunk_inputs import chunks_of
from anyattn._routes.fallback.coords import ChunkCoords, mods_of
from anyattn._routes.fallback.key_range import KeyRange, key_range_of
from anyattn._routes.fallback.softmax import AnyChunk, dropout_factors, hidden_keys
from anyattn._spec.call import Call, Tensors, memory_order


def attend(call: Call, tensors: Tensors, seed: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE. It drops the same weights as the chunks do for this seed."""
    shape, strides, dtype, _ = call.output
    key_range, device = key_range_of(call, tensors), tensors.query.device
    outputs, lses, numbers = [], [], []
    with torch.autocast(call.device.type, enabled=False):
        for chunk, *operands in chunks_of(call, tensors, key_range):
            output, lse = _attend_chunk(call, tensors, seed, key_range, chunk, *operands)
            batch, heads, rows = chunk.row_numbers(device)
            outputs.append(output.flatten(0, 2))
            lses.append(lse.flatten(0, 2))
            numbers.append(((batch * call.heads + heads) * call.queries + rows).flatten())
    if not numbers:
        return tensors.query.new_zeros(shape), tensors.query.new_zeros(shape[:3], dtype=torch.float32)
    by_row = torch.cat(numbers).argsort()
    output, lse = torch.cat(outputs)[by_row].view(shape), torch.cat(lses)[by_row].view(*shape[:3], 1)
    if key_range.invalid is not None:
        output, lse = output.masked_fill(key_range.invalid, math.nan), lse.masked_fill(key_range.invalid, math.nan)
    order = memory_order(strides, shape)
    return output.to(dtype).permute(order).contiguous().movedim((0, 1, 2, 3), tuple(order)), lse[..., 0].float()


def _attend_chunk(
    call: Call,
    tensors: Tensors,
    seed: torch.Tensor | None,
    key_range: KeyRange,
    chunk: AnyChunk,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = hidden_keys(call, tensors, key_range, chunk, key.shape[2])
    if hidden is not None:
        # Padding may hold NaN, and 0 times NaN is NaN. So it is cleared, and only the rows that see it are spoilt.
        empty = hidden.all(3, keepdim=True)
        finite = key.isfinite().all(3, keepdim=True) & value.isfinite().all(3, keepdim=True)
        query, key, value = torch.where(empty, 0, query), key.where(finite, 0), value.where(finite, 0)
    scores = query @ key.mT * call.scale
    for mod in mods_of(call):
        scores = mod.torch_score(scores, ChunkCoords(tensors, key_range, chunk, scores.dtype))
    if tensors.mask is not None and tensors.mask.dtype != torch.bool:
        scores = scores + chunk.of(tensors.mask)
    if hidden is not None:
        scores = torch.where(hidden, -math.inf, scores.where(finite.mT, math.nan))

    # The sink is one more score, with no value. Without sinks it gives `amax` something to read.
    sink = scores.new_full((), -math.inf) if tensors.sinks is None else chunk.of(tensors.sinks[None, :, None, None])
    scores = torch.cat([scores, sink.to(scores.dtype).expand(*scores.shape[:3], 1)], 3)
    row_max = scores.detach().amax(3, keepdim=True)
    unseen = row_max == -math.inf
    weights = (scores - row_max.masked_fill(unseen, 0)).exp()
    row_sum = weights.sum(3, keepdim=True).masked_fill(unseen, 1)
    weights = weights[..., :-1] / row_sum
    if seed is not None:
        weights = weights * dropout_factors(call, seed, chunk, weights.dtype)
    output = weights @ value
    return output if hidden is None else torch.where(empty, 0, output), row_sum.log() + row_max
