"""`qat_attention` in chunks of plain torch operations. Some heads at a time are rounded, in each pass."""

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
from anyattn._routes.fallback.block_lists import Lists
from anyattn._routes.fallback.key_range import KeyRange, key_range_of
from anyattn._routes.fallback.softmax import AnyChunk
from anyattn._spec.call import Call, Layout, QatPasses, Tensors, require_features

_LN_2 = math.log(2)


def passes(call: Call) -> QatPasses:
    require_features(call.features, {"qat", "causal", "blocks", "gradients"})
    return QatPasses(partial(_forward, call), partial(_backward, call))


class _Part(NamedTuple):
    """Some key heads with all their query heads, as a call of its own on the rounded operands."""

    heads: tuple[slice, slice]
    """Its place in the whole query, like `key_heads` in the key."""
    key_heads: tuple[slice, slice]
    call: Call
    key_range: KeyRange
    rounded: nvfp4.Rounded
    seen: Tensor

    def chunks(self) -> Iterator[tuple[AnyChunk, Tensor, Tensor, Tensor]]:
        """Those that have keys."""
        every = chunk_inputs.chunks_of(self.call, Tensors(*self.rounded[:3]), self.key_range)
        return ((chunk, query, key, value) for chunk, query, key, value in every if key.shape[2])


class _Weights(NamedTuple):
    exact: Tensor
    """Normalized, like `rounded`."""
    rounded: Tensor
    lse: Tensor
    """(2, ..., rows), as in `QatPasses`."""
    empty: Tensor
    """The rows that see no key."""


def _forward(call: Call, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    layout, key_range = call.output, key_range_of(call, tensors)
    output = tensors.query.new_empty_strided(layout.shape, layout.strides).zero_()
    smooth = output.new_zeros(layout.shape, dtype=torch.bfloat16)
    lse = output.new_full((2, *layout.shape[:3]), -math.inf, dtype=torch.float32)
    with torch.autocast(call.device.type, enabled=False):
        for part in _parts(call, tensors, key_range):
            for chunk, query, key, value in part.chunks():
                weights, rows = _weights(part, chunk, query, key), chunk.row_index()
                for result, used in ((output, weights.rounded), (smooth, weights.exact)):
                    result[part.heads][rows] = (used @ value).masked_fill_(weights.empty, 0).to(result.dtype)
                for which in range(2):
                    lse[which][part.heads][rows] = weights.lse[which].float()
    if key_range.invalid is not None:
        for result in (output, smooth, lse[..., None]):
            result.masked_fill_(key_range.invalid, math.nan)
    return output, smooth, lse


def _backward(call: Call, tensors: Tensors, smooth: Tensor, lse: Tensor, grad_output: Tensor) -> list[Tensor]:
    """A chunk has whole rows of weights, so it needs neither `smooth` nor `lse`."""
    gradients, key_range = [torch.zeros_like(operand) for operand in tensors[:3]], key_range_of(call, tensors)
    with torch.autocast(call.device.type, enabled=False):
        for part in _parts(call, tensors, key_range):
            grad_query, grad_key, grad_value = _gradients(part, grad_output[part.heads], call.head_dim)
            gradients[0][part.heads] = grad_query
            gradients[1][part.key_heads] = grad_key.where(part.seen, 0)
            gradients[2][part.key_heads] = grad_value.where(part.seen, 0)
    if key_range.invalid is not None:
        gradients[0].masked_fill_(key_range.invalid, math.nan)
    return gradients


def _gradients(part: _Part, grad_output: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    call, rounded, dtype = part.call, part.rounded, chunk_inputs.working_dtype(part.call)
    grad_query, grad_key, grad_value = (operand.new_zeros(operand.shape, dtype=dtype) for operand in rounded[:3])
    grad_bias = grad_key.new_zeros(call.batch, call.heads, 1, call.keys)
    for chunk, query, key, value in part.chunks():
        weights, rows = _weights(part, chunk, query, key), chunk.row_index()
        upstream = grad_output[rows].to(dtype).masked_fill(weights.empty, 0)
        chunk.add_to_keys(call, grad_value, weights.rounded.mT @ upstream)
        grad_scores = (upstream @ value.mT).mul_(weights.exact)
        grad_scores.addcmul_(weights.exact, grad_scores.sum(3, keepdim=True), value=-1).mul_(call.scale)
        grad_query[rows] = (grad_scores @ key).masked_fill_(weights.empty, 0)
        chunk.add_to_keys(call, grad_key, grad_scores.mT @ query.masked_fill(weights.empty, 0))
        if rounded.bias is not None:
            chunk.add_to(grad_bias, grad_scores)
    if rounded.query_centre is None:
        return grad_query, grad_key, grad_value
    grad_query, grad_key = (nvfp4.rotate_back(side.mul_(rounded.factor), size) for side in (grad_query, grad_key))
    through_bias = (grad_bias.mT * rounded.query_centre).unflatten(1, (call.key_heads, -1)).sum(2)
    return grad_query, grad_key + through_bias, grad_value


def _weights(part: _Part, chunk: AnyChunk, query: Tensor, key: Tensor) -> _Weights:
    call, keys = part.call, key.shape[2]
    scores = (query @ key.mT).mul_(part.rounded.factor)
    if part.rounded.bias is not None:
        scores += chunk.of(part.rounded.bias)
    scores *= call.scale / _LN_2
    if chunk.hidden is not None:
        scores.masked_fill_(chunk.hidden, -math.inf)
    if call.window_right is not None:
        scores.masked_fill_(chunk.key_numbers(query.device) >= chunk.of(part.key_range.stop), -math.inf)
    if keys % nvfp4.KEY_TILE:
        scores = pad(scores, (0, -keys % nvfp4.KEY_TILE), value=-math.inf)

    peak = scores.amax(3, keepdim=True).ceil_()
    empty = peak == -math.inf
    exact = (scores - peak.masked_fill_(empty, 0)).exp2_()
    rounded = nvfp4.round_weights(str(call.recipe), scores, peak, exact)
    total = exact.sum(3, keepdim=True)
    totals = torch.stack((total, total if call.recipe == "fastvideo" else rounded.sum(3, keepdim=True)))
    lse = totals.log2().add_(peak).mul_(_LN_2)[..., 0]
    totals.masked_fill_(empty, 1)
    return _Weights(exact[..., :keys].div_(totals[0]), rounded[..., :keys].div_(totals[1]), lse, empty)


def _parts(call: Call, tensors: Tensors, whole: KeyRange) -> Iterator[_Part]:
    if 0 in (*call.output.shape, call.keys):
        return
    group = call.heads // call.key_heads
    elements = (group * call.queries + (group + 1) * call.keys) * max(call.head_dim, call.head_dim_v, 64)
    together = max(1, dense_chunks.chunk_elements(call.device) // elements)
    for batch in dense_chunks.slices(call.batch, max(1, together // call.key_heads)):
        for key_heads in dense_chunks.slices(call.key_heads, together):
            heads = slice(group * key_heads.start, group * key_heads.stop)
            lists = whole.lists
            if lists is not None:
                lists = lists._replace(tiles=dense_chunks.Chunk(batch, heads, slice(None), slice(None)).of(lists.tiles))
            real, seen = _not_padding(call, lists, group)
            operands = tensors.query[batch, heads], tensors.key[batch, key_heads], tensors.value[batch, key_heads]
            rounded = nvfp4.round_operands(str(call.recipe), *operands, real, seen)
            query, key, value = (Layout.of(operand)._replace(dtype=call.dtype) for operand in rounded[:3])
            own = dataclasses.replace(call, query=query, key=key, value=value)
            yield _Part((batch, heads), (batch, key_heads), own, whole._replace(lists=lists), rounded, seen)


def _not_padding(call: Call, lists: Lists | None, group: int) -> tuple[Tensor, Tensor]:
    """The queries within their tile's size, and the keys that a query of their head sees."""
    queries, keys = (torch.arange(count, device=call.device) for count in (call.queries, call.keys))
    first_to_see = keys if call.window_right is not None else torch.zeros_like(keys)
    if lists is None:
        return (queries >= 0).view(1, 1, -1, 1), (first_to_see < call.queries).view(1, 1, -1, 1)

    starts = queries[:: lists.size]
    stops = (starts + (lists.size if lists.query_sizes is None else lists.query_sizes)).clamp(max=call.queries)
    # For each key tile, where the last of the queries that list it ends.
    listers = stops.masked_fill(stops <= starts, 0)[:, None].expand(lists.tiles.shape).flatten(2)
    ends = listers.new_zeros(*listers.shape[:2], len(lists.key_sizes))
    ends.scatter_reduce_(2, lists.tiles.flatten(2).long(), listers, "amax")
    if ends.shape[1] > 1:
        ends = ends.unflatten(1, (-1, group)).amax(2)
    seen = (first_to_see < ends[..., keys // lists.size]) & (keys % lists.size < lists.key_sizes[keys // lists.size])
    return (queries < stops[queries // lists.size]).view(1, 1, -1, 1), seen[..., None]
