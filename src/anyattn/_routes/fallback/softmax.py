"""The softmax of one chunk, with every feature. Forward and backward both start from it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from anyattn._routes.fallback import dropout
from anyattn._routes.fallback.block_chunks import ListedChunk
from anyattn._routes.fallback.coords import ChunkCoords, mods_of
from anyattn._routes.fallback.dense_chunks import Chunk
from anyattn._routes.fallback.key_range import KeyRange, is_limited
from anyattn._spec.call import Call, Tensors

AnyChunk = Chunk | ListedChunk


class Softmax(NamedTuple):
    weights: torch.Tensor
    """Not yet divided by `total`."""
    total: torch.Tensor
    lse: torch.Tensor
    hidden: torch.Tensor | None
    mod_inputs: list[torch.Tensor]
    """The scores as each of the call's Mods got them."""
    sink_weight: torch.Tensor | None


def softmax_of(
    call: Call, tensors: Tensors, key_range: KeyRange, chunk: AnyChunk, query: torch.Tensor, key: torch.Tensor
) -> Softmax:
    """`query` and `key` are the chunk's, in the dtype to work in."""
    scores = (query @ key.mT).mul_(call.scale)
    coords, mod_inputs = ChunkCoords(tensors, key_range, chunk, scores.dtype), []
    for mod in mods_of(call):
        mod_inputs.append(scores)
        scores = mod.torch_score(scores, coords)
    if tensors.mask is not None and tensors.mask.dtype != torch.bool:
        scores += chunk.of(tensors.mask)
    hidden = hidden_keys(call, tensors, key_range, chunk, scores.shape[3])
    if hidden is not None:
        scores.masked_fill_(hidden, -math.inf)

    peak = scores.amax(3, keepdim=True) if scores.shape[3] else scores.new_full((*scores.shape[:3], 1), -math.inf)
    sinks = None if tensors.sinks is None else chunk.of(tensors.sinks[None, :, None, None]).to(scores.dtype)
    if sinks is not None:
        peak = torch.maximum(peak, sinks)
    peak.masked_fill_(peak == -math.inf, 0)
    weights = scores.sub_(peak).exp_()
    total = weights.sum(3, keepdim=True)
    sink_weight = None if sinks is None else (sinks - peak).exp_()
    if sink_weight is not None:
        total += sink_weight
    lse = total.log().add_(peak)
    return Softmax(weights, total.masked_fill_(total == 0, 1), lse, hidden, mod_inputs, sink_weight)


def hidden_keys(call: Call, tensors: Tensors, key_range: KeyRange, chunk: AnyChunk, keys: int) -> torch.Tensor | None:
    """It broadcasts to the chunk's scores, and has all their `keys`."""
    hidden = chunk.hidden
    if is_limited(call):
        places = chunk.key_numbers(tensors.query.device)
        beyond = (places < chunk.of(key_range.first)) | (places >= chunk.of(key_range.stop))
        hidden = beyond if hidden is None else hidden | beyond
    if tensors.mask is not None:
        mask = chunk.of(tensors.mask).expand(-1, -1, -1, keys)
        masked = ~mask if mask.dtype == torch.bool else mask == -math.inf
        hidden = masked if hidden is None else hidden | masked
    return hidden


def dropout_factors(call: Call, seed: torch.Tensor, chunk: AnyChunk, dtype: torch.dtype) -> torch.Tensor:
    """0 for each weight that is dropped, and for the others what keeps the mean."""
    batch, heads, rows, keys = (*chunk.row_numbers(seed.device), chunk.key_numbers(seed.device))
    rows = (batch * call.heads + heads) * call.queries + rows
    kept = ~dropout.dropped(seed, rows, keys, call.dropout_p)
    return kept.to(dtype).div_(1 - call.dropout_p if call.dropout_p < 1 else 1)


def visible_product(weights: torch.Tensor, operand: torch.Tensor, hidden: torch.Tensor | None) -> torch.Tensor:
    """`weights @ operand`, where a hidden row of the operand may hold anything, although 0 times NaN is NaN."""
    if hidden is None:
        return weights @ operand
    finite = operand.isfinite().all(3, keepdim=True)
    clean = (hidden | finite.mT).all(3, keepdim=True)
    return (weights @ operand.masked_fill(~finite, 0)).masked_fill_(~clean, math.nan)
