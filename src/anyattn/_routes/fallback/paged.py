"""A paged call in ordinary torch operations, which read no offset, length or page number on the host.

The queries are cut into tiles that each lie within one sequence. The tiles then form an ordinary batch, whose keys and
values are gathered from the pools one chunk at a time.
"""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from anyattn._routes.fallback import dense_chunks
from anyattn._routes.fallback.chunk_inputs import compute_dtype
from anyattn._routes.fallback.dense_chunks import DenseChunk
from anyattn._routes.fallback.key_range import KeyRange
from anyattn._routes.fallback.softmax import masked_matmul, softmax_of
from anyattn._spec.call import Call, Result, Runner, Tensors, require_features

_FEATURES = frozenset({"paged", "packed", "causal", "window", "key_lengths", "sinks", "return_lse"})
_MOST_TILE_QUERIES = 256


class _Spans(NamedTuple):
    """As in the kernels: the sequences, between two spans with no keys for the rows before and after them."""

    starts: Tensor
    queries: Tensor
    keys: Tensor
    invalid: Tensor

    def owning(self, rows: Tensor) -> Tensor:
        return torch.searchsorted(self.starts, rows, right=True) - 1


def plan(call: Call) -> Runner:
    require_features(call.built_in_features, _FEATURES)
    return partial(_attend, call)


def some_rows(call: Call, tensors: Tensors, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The output of these queries alone, as (rows, heads, head dim) in `dtype`."""
    spans = _spans_of(call, tensors)
    return _attend_tiles(call, tensors, spans, spans.owning(rows), rows[:, None], dtype)[0][:, :, 0]


def _attend(call: Call, tensors: Tensors) -> Result:
    spans, device = _spans_of(call, tensors), tensors.query.device
    size = call.queries // max(call.sequences or 0, 1)
    size = max(min(size, _MOST_TILE_QUERIES, dense_chunks.chunk_elements(device) // max(call.keys, 1)), 1)
    tile_counts = (spans.queries + size - 1) // size
    first_tiles = tile_counts.cumsum(0) - tile_counts
    # As many tiles as any offsets could need. Those left over go to the last span, which has no keys.
    tiles = torch.arange(min((call.queries + len(first_tiles) * (size - 1)) // size, call.queries), device=device)
    owners = torch.searchsorted(first_tiles, tiles, right=True) - 1
    tile_rows = (spans.starts[owners] + (tiles - first_tiles[owners]) * size)[:, None] + torch.arange(
        size, device=device
    )
    outputs, lses = _attend_tiles(call, tensors, spans, owners, tile_rows, compute_dtype(call))

    rows = torch.arange(call.queries, device=device)
    span = spans.owning(rows)
    within, invalid = rows - spans.starts[span], spans.invalid[span]
    where = (first_tiles[span] + within // size, slice(None), within % size)
    output = tensors.query.new_empty_strided(call.output.shape, call.output.strides)
    output[0] = outputs[where].transpose(0, 1).masked_fill_(invalid[:, None], math.nan)
    return output, lses[where].T.masked_fill(invalid, math.nan)[None].contiguous() if call.return_lse else None


def _spans_of(call: Call, tensors: Tensors) -> _Spans:
    table, given = tensors.page_table, tensors.cu_seqlens_q
    assert table is not None
    assert given is not None
    offsets = given.long().cummax(0).values.clamp(0, call.queries)
    queries, intact = offsets.diff(), offsets == given
    if tensors.key_lengths is not None:
        keys = tensors.key_lengths.long()
    else:
        assert tensors.cu_seqlens_k is not None
        keys = tensors.cu_seqlens_k.long().diff()

    diagonal = keys - queries if call.bottom_right else torch.zeros_like(keys)
    first, stop = _seen(call, keys, diagonal)[0], _seen(call, keys, diagonal + queries - 1)[1]
    pages, _, size, _ = call.key.shape
    starts = torch.arange(table.shape[1], device=table.device) * size
    seen = torch.maximum(starts, first[:, None]) < torch.minimum(starts + size, stop[:, None])
    invalid = (seen & ((table < 0) | (table.long() >= pages))).any(1)
    invalid |= ~intact[:-1] | ~intact[1:] | (keys < 0) | (keys > call.keys)

    starts = pad(offsets, (1, 0))
    queries = pad(offsets, (0, 1), value=call.queries) - starts
    return _Spans(starts, queries, pad(keys.masked_fill(invalid, 0), (1, 1)), pad(invalid, (1, 1)))


def _seen(call: Call, keys: Tensor, diagonal: Tensor) -> tuple[Tensor, Tensor]:
    """The first key of the rows with this diagonal, and the end of their keys."""
    first = torch.zeros_like(diagonal) if call.window_left is None else (diagonal - call.window_left).clamp(min=0)
    return first, keys if call.window_right is None else torch.minimum(keys, diagonal + call.window_right + 1)


def _attend_tiles(
    call: Call, tensors: Tensors, spans: _Spans, owners: Tensor, rows: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output and LSE of tiles, as a batch. `rows` is (tiles, queries), and `owners` has each tile's span."""
    assert tensors.page_table is not None
    tiles, size = rows.shape
    keys = spans.keys[owners, None]
    diagonal = rows - spans.starts[owners, None] + (keys - spans.queries[owners, None] if call.bottom_right else 0)
    first, stop, diagonal = (x.expand(tiles, size)[:, None, :, None] for x in (*_seen(call, keys, diagonal), diagonal))
    key_range = KeyRange(first, stop, diagonal, None, None)
    sequences = (owners - 1).clamp(0, max(len(tensors.page_table) - 1, 0))
    slopes = tensors.alibi_slopes
    if slopes is not None and len(slopes) > 1:
        tensors = tensors._replace(alibi_slopes=slopes[sequences])

    batched = dataclasses.replace(call, query=call.query._replace(shape=(tiles, call.heads, size, call.head_dim)))
    output = tensors.query.new_empty((tiles, call.heads, size, call.head_dim_v), dtype=dtype)
    lse = tensors.query.new_empty((tiles, call.heads, size), dtype=torch.float32)
    all_keys = call.keys if call.sequences and call.key.shape[0] else 0
    with torch.autocast(call.device.type, enabled=False):
        for batch, heads in dense_chunks.head_groups(batched, [(slice(0, size), slice(0, all_keys))]):
            # Only a CPU can read the lengths without a device sync.
            count = min(max(int(stop[batch].max()), 0), all_keys) if call.device.type == "cpu" else all_keys
            chunk = DenseChunk(batch, heads, slice(0, size), slice(0, count))
            query = tensors.query[0, heads][:, rows[batch].clamp(max=call.queries - 1)].transpose(0, 1).to(dtype)
            key, value = (_gathered(call, tensors, pool, sequences[batch], chunk).to(dtype) for pool in tensors[1:3])
            softmax = softmax_of(batched, tensors, key_range, chunk, query, key)
            output[batch, heads] = masked_matmul(softmax.p, value, softmax.hidden).div_(softmax.row_sum)
            lse[batch, heads] = softmax.lse[..., 0]
    return output, lse


def _gathered(call: Call, tensors: Tensors, pool: Tensor, sequences: Tensor, chunk: DenseChunk) -> Tensor:
    """(tiles, heads, keys, head dim). No valid row sees a page that is out of range, so any other serves for it."""
    assert tensors.page_table is not None
    keys, heads = chunk.key_ids(pool.device), dense_chunks.kv_head_ids(call, pool, chunk.heads)
    if not len(keys):
        return pool.new_empty((len(sequences), len(heads), 0, pool.shape[3]))
    pages = tensors.page_table[sequences[:, None], keys // pool.shape[2]].clamp(0, len(pool) - 1)
    return pool[pages[:, None], heads[:, None], keys % pool.shape[2]]
