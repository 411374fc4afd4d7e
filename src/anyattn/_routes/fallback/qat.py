"""`qat_attention` in ordinary torch operations, in chunks. `docs/nvfp4.md` has the formulas.

Both passes quantize Q, K and V a few heads at a time, so that the fp32 copies stay small. Scores are in log2 units.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from anyattn._routes.fallback import chunk_inputs, dense_chunks, nvfp4
from anyattn._routes.fallback.block_lists import BlockLists
from anyattn._routes.fallback.key_range import KeyRange, key_range_of
from anyattn._routes.fallback.softmax import Chunk
from anyattn._spec.call import Call, Layout, QatPasses, Tensors, require_features

_LN_2 = math.log(2)


def passes(call: Call) -> QatPasses:
    require_features(call.features, {"qat", "causal", "blocks", "gradients"})
    return QatPasses(partial(_forward, call), partial(_backward, call))


class _HeadSlice(NamedTuple):
    """Some KV heads with all their query heads, as a call of its own on the quantized operands."""

    heads: tuple[slice, slice]
    """Its (batch, head) slices in the whole Q. `key_heads` is the same for K and V."""
    key_heads: tuple[slice, slice]
    call: Call
    key_range: KeyRange
    quantized: nvfp4.Quantized
    seen_keys: Tensor
    """The keys that are not padding."""

    def chunks(self) -> Iterator[tuple[Chunk, Tensor, Tensor, Tensor]]:
        """Its chunks with their Q, K and V, less those with no keys."""
        every = chunk_inputs.chunks_of(self.call, Tensors(*self.quantized[:3]), self.key_range)
        return ((chunk, query, key, value) for chunk, query, key, value in every if key.shape[2])


class _Softmax(NamedTuple):
    p: Tensor
    """The softmax P."""
    p_quantized: Tensor
    """P after quantization, also normalized."""
    lse: Tensor
    """(2, ..., rows), as in `QatPasses`."""
    empty: Tensor
    """The rows that see no key."""


def _forward(call: Call, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    layout, key_range = call.output, key_range_of(call, tensors)
    output = tensors.query.new_empty_strided(layout.shape, layout.strides).zero_()
    out_unrounded = output.new_zeros(layout.shape, dtype=torch.bfloat16)
    lse = output.new_full((2, *layout.shape[:3]), -math.inf, dtype=torch.float32)
    with torch.autocast(call.device.type, enabled=False):
        for head_slice in _head_slices(call, tensors, key_range):
            for chunk, query, key, value in head_slice.chunks():
                softmax, rows = _softmax(head_slice, chunk, query, key), chunk.row_index()
                for result, p in ((output, softmax.p_quantized), (out_unrounded, softmax.p)):
                    result[head_slice.heads][rows] = (p @ value).masked_fill_(softmax.empty, 0).to(result.dtype)
                for which in range(2):
                    lse[which][head_slice.heads][rows] = softmax.lse[which].float()
    if key_range.invalid is not None:
        for result in (output, out_unrounded, lse[..., None]):
            result.masked_fill_(key_range.invalid, math.nan)
    return output, out_unrounded, lse


def _backward(call: Call, tensors: Tensors, out_unrounded: Tensor, lse: Tensor, grad_output: Tensor) -> list[Tensor]:
    """A chunk has whole rows of P and recomputes their sums, so `out_unrounded` and `lse` are not needed."""
    gradients, key_range = [torch.zeros_like(operand) for operand in tensors[:3]], key_range_of(call, tensors)
    with torch.autocast(call.device.type, enabled=False):
        for head_slice in _head_slices(call, tensors, key_range):
            grad_query, grad_key, grad_value = _gradients(head_slice, grad_output[head_slice.heads], call.head_dim)
            gradients[0][head_slice.heads] = grad_query
            gradients[1][head_slice.key_heads] = grad_key.where(head_slice.seen_keys, 0)
            gradients[2][head_slice.key_heads] = grad_value.where(head_slice.seen_keys, 0)
    if key_range.invalid is not None:
        gradients[0].masked_fill_(key_range.invalid, math.nan)
    return gradients


def _gradients(head_slice: _HeadSlice, grad_output: Tensor, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    call, quantized, dtype = head_slice.call, head_slice.quantized, chunk_inputs.compute_dtype(head_slice.call)
    grad_query, grad_key, grad_value = (operand.new_zeros(operand.shape, dtype=dtype) for operand in quantized[:3])
    grad_bias = grad_key.new_zeros(call.batch, call.heads, 1, call.keys)
    for chunk, query, key, value in head_slice.chunks():
        softmax, rows = _softmax(head_slice, chunk, query, key), chunk.row_index()
        do = grad_output[rows].to(dtype).masked_fill(softmax.empty, 0)
        chunk.add_to_keys(call, grad_value, softmax.p_quantized.mT @ do)
        ds = (do @ value.mT).mul_(softmax.p)
        ds.addcmul_(softmax.p, ds.sum(3, keepdim=True), value=-1).mul_(call.scale)
        grad_query[rows] = (ds @ key).masked_fill_(softmax.empty, 0)
        chunk.add_to_keys(call, grad_key, ds.mT @ query.masked_fill(softmax.empty, 0))
        if quantized.bias is not None:
            chunk.add_to(grad_bias, ds)
    if quantized.query_mean is None:
        return grad_query, grad_key, grad_value
    grad_query, grad_key = (nvfp4.rotate_back(grad.mul_(quantized.factor), head_dim) for grad in (grad_query, grad_key))
    through_bias = (grad_bias.mT * quantized.query_mean).unflatten(1, (call.key_heads, -1)).sum(2)
    return grad_query, grad_key + through_bias, grad_value


def _softmax(head_slice: _HeadSlice, chunk: Chunk, query: Tensor, key: Tensor) -> _Softmax:
    call, keys = head_slice.call, key.shape[2]
    s = (query @ key.mT).mul_(head_slice.quantized.factor)
    if head_slice.quantized.bias is not None:
        s += chunk.select(head_slice.quantized.bias)
    s *= call.scale / _LN_2
    if chunk.hidden is not None:
        s.masked_fill_(chunk.hidden, -math.inf)
    if call.window_right is not None:
        s.masked_fill_(chunk.key_ids(query.device) >= chunk.select(head_slice.key_range.stop), -math.inf)
    if keys % nvfp4.KEY_TILE:
        s = pad(s, (0, -keys % nvfp4.KEY_TILE), value=-math.inf)

    row_max = s.amax(3, keepdim=True).ceil_()
    empty = row_max == -math.inf
    p = (s - row_max.masked_fill_(empty, 0)).exp2_()
    p_quantized = nvfp4.quantize_p(str(call.recipe), s, row_max, p)
    row_sum = p.sum(3, keepdim=True)
    row_sums = torch.stack((row_sum, row_sum if call.recipe == "fastvideo" else p_quantized.sum(3, keepdim=True)))
    lse = row_sums.log2().add_(row_max).mul_(_LN_2)[..., 0]
    row_sums.masked_fill_(empty, 1)
    return _Softmax(p[..., :keys].div_(row_sums[0]), p_quantized[..., :keys].div_(row_sums[1]), lse, empty)


def _head_slices(call: Call, tensors: Tensors, whole: KeyRange) -> Iterator[_HeadSlice]:
    if 0 in (*call.output.shape, call.keys):
        return
    group = call.heads // call.key_heads
    elements = (group * call.queries + (group + 1) * call.keys) * max(call.head_dim, call.head_dim_v, 64)
    heads_per_slice = max(1, dense_chunks.chunk_elements(call.device) // elements)
    for batch in dense_chunks.slices(call.batch, max(1, heads_per_slice // call.key_heads)):
        for key_heads in dense_chunks.slices(call.key_heads, heads_per_slice):
            heads = slice(group * key_heads.start, group * key_heads.stop)
            lists = whole.lists
            if lists is not None:
                these_heads = dense_chunks.DenseChunk(batch, heads, slice(None), slice(None))
                lists = lists._replace(tiles=these_heads.select(lists.tiles))
            real_queries, seen_keys = _not_padding(call, lists, group)
            operands = tensors.query[batch, heads], tensors.key[batch, key_heads], tensors.value[batch, key_heads]
            quantized = nvfp4.quantize_operands(str(call.recipe), *operands, real_queries, seen_keys)
            query, key, value = (Layout.of(operand)._replace(dtype=call.dtype) for operand in quantized[:3])
            own = dataclasses.replace(call, query=query, key=key, value=value)
            yield _HeadSlice((batch, heads), (batch, key_heads), own, whole._replace(lists=lists), quantized, seen_keys)


def _not_padding(call: Call, lists: BlockLists | None, group: int) -> tuple[Tensor, Tensor]:
    """Masks of the queries that are within their tile's size, and of the keys that some query of their group sees."""
    queries, keys = (torch.arange(count, device=call.device) for count in (call.queries, call.keys))
    # The first query that may see each key. The only window that QAT takes is top-left causality.
    first_query = keys if call.window_right is not None else torch.zeros_like(keys)
    if lists is None:
        return (queries >= 0).view(1, 1, -1, 1), (first_query < call.queries).view(1, 1, -1, 1)

    starts = queries[:: lists.block_size]
    stops = (starts + (lists.block_size if lists.query_sizes is None else lists.query_sizes)).clamp(max=call.queries)
    # For each key tile, the end of the last query tile whose list has it.
    query_stops = stops.masked_fill(stops <= starts, 0)[:, None].expand(lists.tiles.shape).flatten(2)
    ends = query_stops.new_zeros(*query_stops.shape[:2], len(lists.key_sizes))
    ends.scatter_reduce_(2, lists.tiles.flatten(2).long(), query_stops, "amax")
    if ends.shape[1] > 1:
        ends = ends.unflatten(1, (-1, group)).amax(2)
    key_tiles = keys // lists.block_size
    seen_keys = (first_query < ends[..., key_tiles]) & (keys % lists.block_size < lists.key_sizes[key_tiles])
    return (queries < stops[queries // lists.block_size]).view(1, 1, -1, 1), seen_keys[..., None]
