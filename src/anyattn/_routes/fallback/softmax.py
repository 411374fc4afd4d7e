"""The scores and softmax of one chunk, with every feature. The forward and backward passes both start here."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from anyattn._mods import Dropout
from anyattn._routes.fallback.block_chunks import BlockChunk
from anyattn._routes.fallback.coords import ChunkCoords, mods_of
from anyattn._routes.fallback.dense_chunks import DenseChunk
from anyattn._routes.fallback.key_range import KeyRange, limits_keys
from anyattn._routes.fallback.packed_chunks import PackedChunk
from anyattn._spec.call import Call, Tensors

Chunk = DenseChunk | BlockChunk | PackedChunk


class Softmax(NamedTuple):
    p: torch.Tensor
    """exp(S - row_max), not yet divided by `row_sum`."""
    row_sum: torch.Tensor
    """Includes the sink. It is 1 where the sum is 0, so that an empty row's output is 0."""
    lse: torch.Tensor
    hidden: torch.Tensor | None
    mod_inputs: list[torch.Tensor]
    """The input of each of the call's Mods, which its derivative needs."""
    p_sink: torch.Tensor | None
    """exp(sink - row_max) for each row."""


def softmax_of(
    call: Call, tensors: Tensors, key_range: KeyRange, chunk: Chunk, query: torch.Tensor, key: torch.Tensor
) -> Softmax:
    """`query` and `key` are the chunk's, in the compute dtype."""
    s = (query @ key.mT).mul_(call.scale)
    coords, mod_inputs = ChunkCoords(tensors, key_range, chunk, s.dtype), []
    for mod in mods_of(call):
        mod_inputs.append(s)
        s = mod.torch_score(s, coords)
    if tensors.mask is not None and tensors.mask.dtype != torch.bool:
        s += chunk.select(tensors.mask)
    hidden = hidden_keys(call, tensors, key_range, chunk, s.shape[3])
    if hidden is not None:
        s.masked_fill_(hidden, -math.inf)

    row_max = s.amax(3, keepdim=True) if s.shape[3] else s.new_full((*s.shape[:3], 1), -math.inf)
    sinks = None if tensors.sinks is None else chunk.select(tensors.sinks[None, :, None, None]).to(s.dtype)
    if sinks is not None:
        row_max = torch.maximum(row_max, sinks)
    row_max.masked_fill_(row_max == -math.inf, 0)
    p = s.sub_(row_max).exp_()
    row_sum = p.sum(3, keepdim=True)
    p_sink = None if sinks is None else (sinks - row_max).exp_()
    if p_sink is not None:
        row_sum += p_sink
    lse = row_sum.log().add_(row_max)
    return Softmax(p, row_sum.masked_fill_(row_sum == 0, 1), lse, hidden, mod_inputs, p_sink)


def hidden_keys(call: Call, tensors: Tensors, key_range: KeyRange, chunk: Chunk, keys: int) -> torch.Tensor | None:
    """True for each hidden score, or None if none can be. It broadcasts to S, and its last dimension is `keys`."""
    hidden = chunk.hidden
    if limits_keys(call):
        key_ids = chunk.key_ids(tensors.query.device)
        out_of_range = (key_ids < chunk.select(key_range.first)) | (key_ids >= chunk.select(key_range.stop))
        hidden = out_of_range if hidden is None else hidden | out_of_range
    if tensors.mask is not None:
        mask = chunk.select(tensors.mask).expand(-1, -1, -1, keys)
        masked = ~mask if mask.dtype == torch.bool else mask == -math.inf
        hidden = masked if hidden is None else hidden | masked
    return hidden


def dropout_scale(call: Call, seed: torch.Tensor, chunk: Chunk, dtype: torch.dtype) -> torch.Tensor:
    """What dropout multiplies P by: 0 for a dropped element, and 1 / (1 - dropout_p) for the others."""
    batch, heads, rows, keys = (*chunk.row_ids(seed.device), chunk.key_ids(seed.device))
    rows = (batch * call.heads + heads) * call.queries + rows
    dropout = Dropout(call.dropout_p)
    return dropout.torch_kept(seed, rows, keys).to(dtype).mul_(dropout.keep_scale)


def masked_matmul(p: torch.Tensor, operand: torch.Tensor, hidden: torch.Tensor | None) -> torch.Tensor:
    """`p @ operand`, where a NaN or infinity in a row of `operand` spoils only the output rows that see it.

    Padding may hold anything, and a plain matmul would spread it to every row, since 0 times NaN is NaN.
    """
    if hidden is None:
        return p @ operand
    finite = operand.isfinite().all(3, keepdim=True)
    clean = (hidden | finite.mT).all(3, keepdim=True)
    return (p @ operand.masked_fill(~finite, 0)).masked_fill_(~clean, math.nan)
