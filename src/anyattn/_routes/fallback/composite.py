"""Attention in out-of-place torch operations, which autograd and `torch.func` can differentiate to any order.

Autograd saves every score, so memory is quadratic. It is used only where `chunked.py`'s autograd function cannot be:
for higher and forward-mode derivatives, and under `torch.func.functionalize`.
"""

from __future__ import annotations

import math

import torch

from anyattn._routes.fallback.chunk_inputs import chunks_of
from anyattn._routes.fallback.coords import ChunkCoords, mods_of
from anyattn._routes.fallback.key_range import KeyRange, key_range_of
from anyattn._routes.fallback.softmax import Chunk, dropout_scale, hidden_keys
from anyattn._spec.call import Call, Tensors, memory_order


def attend(call: Call, tensors: Tensors, seed: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE. For one seed, dropout drops the same elements as in `chunked.py`."""
    shape, strides, dtype, _ = call.output
    key_range, device = key_range_of(call, tensors), tensors.query.device
    outputs, lses, flat_rows = [], [], []
    with torch.autocast(call.device.type, enabled=False):
        for chunk, *operands in chunks_of(call, tensors, key_range, may_pad_rows=False):
            output, lse = _attend_chunk(call, tensors, seed, key_range, chunk, *operands)
            batch, heads, rows = chunk.row_ids(device)
            outputs.append(output.flatten(0, 2))
            lses.append(lse.flatten(0, 2))
            flat_rows.append(((batch * call.heads + heads) * call.queries + rows).flatten())
    if not flat_rows:
        return tensors.query.new_zeros(shape), tensors.query.new_zeros(shape[:3], dtype=torch.float32)
    row_order = torch.cat(flat_rows).argsort()
    output, lse = torch.cat(outputs)[row_order].view(shape), torch.cat(lses)[row_order].view(*shape[:3], 1)
    if key_range.invalid is not None:
        output, lse = output.masked_fill(key_range.invalid, math.nan), lse.masked_fill(key_range.invalid, math.nan)
    order = memory_order(strides, shape)
    return output.to(dtype).permute(order).contiguous().movedim((0, 1, 2, 3), tuple(order)), lse[..., 0].float()


def _attend_chunk(
    call: Call,
    tensors: Tensors,
    seed: torch.Tensor | None,
    key_range: KeyRange,
    chunk: Chunk,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = hidden_keys(call, tensors, key_range, chunk, key.shape[2])
    if hidden is not None:
        # Padding may hold NaN, and 0 times NaN is NaN. Zero such keys, and give NaN below to rows that see them.
        empty = hidden.all(3, keepdim=True)
        finite = key.isfinite().all(3, keepdim=True) & value.isfinite().all(3, keepdim=True)
        query, key, value = torch.where(empty, 0, query), key.where(finite, 0), value.where(finite, 0)
    s = query @ key.mT * call.scale
    for mod in mods_of(call):
        s = mod.torch_score(s, ChunkCoords(tensors, key_range, chunk, s.dtype))
    if tensors.mask is not None and tensors.mask.dtype != torch.bool:
        s = s + chunk.select(tensors.mask)
    if hidden is not None:
        s = torch.where(hidden, -math.inf, s.where(finite.mT, math.nan))

    # The sink is one more column of S, with no row of V. Without sinks it is -inf, so that `amax` works with no keys.
    sink = s.new_full((), -math.inf) if tensors.sinks is None else chunk.select(tensors.sinks[None, :, None, None])
    s = torch.cat([s, sink.to(s.dtype).expand(*s.shape[:3], 1)], 3)
    row_max = s.detach().amax(3, keepdim=True)
    no_finite_score = row_max == -math.inf
    p = (s - row_max.masked_fill(no_finite_score, 0)).exp()
    row_sum = p.sum(3, keepdim=True).masked_fill(no_finite_score, 1)
    p = p[..., :-1] / row_sum
    if seed is not None:
        p = p * dropout_scale(call, seed, chunk, p.dtype)
    output = p @ value
    return output if hidden is None else torch.where(empty, 0, output), row_sum.log() + row_max
