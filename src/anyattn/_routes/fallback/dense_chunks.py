"""Cuts a call without block lists into chunks of bounded size: some heads, times a band of query rows.

A chunk spans every key that its rows can see, and with a window or causality leaves out most of the others.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from anyattn._routes.fallback.key_range import KeyRange, limits_keys
from anyattn._spec.call import Call


class DenseChunk(NamedTuple):
    """A box of the score matrix, which is (batch, heads, queries, keys)."""

    batch: slice
    heads: slice
    rows: slice
    keys: slice

    def select(self, tensor: torch.Tensor) -> torch.Tensor:
        """This chunk's part of a tensor that broadcasts to the whole score matrix."""
        return tensor[tuple(slice(None) if size == 1 else part for size, part in zip(tensor.shape, self, strict=True))]

    @property
    def hidden(self) -> None:
        """The scores that are only padding. A `BlockChunk` has some, and a dense chunk has none."""
        return None

    def row_ids(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """The batch, head and query index of its scores, as three tensors that broadcast to them."""
        batch, heads, rows = (torch.arange(part.start, part.stop, device=device) for part in self[:3])
        return batch[:, None, None, None], heads[:, None, None], rows[:, None]

    def key_ids(self, device: torch.device) -> torch.Tensor:
        return torch.arange(self.keys.start, self.keys.stop, device=device)

    def add_to(self, total: torch.Tensor, values: torch.Tensor) -> None:
        """The adjoint of `select`: adds `values` to its part of `total`, summing over broadcast dimensions."""
        part = self.select(total)
        part += values.sum_to_size(part.shape)

    def row_index(self) -> tuple[slice, ...]:
        """The index of its rows in a tensor of (batch, heads, queries, ...)."""
        return self[:3]

    def put_rows(self, total: torch.Tensor, values: torch.Tensor) -> None:
        """Writes its rows of a tensor of (batch, heads, queries, dim)."""
        total[self.row_index()] = values

    def add_to_keys(self, call: Call, total: torch.Tensor, gradient: torch.Tensor) -> None:
        """Adds its dK or dV to `total`. `gradient` has one head for each query head, and with GQA `total` has fewer."""
        if total.shape[1] == call.heads:
            total[self.batch, self.heads, self.keys].add_(gradient)
            return
        # One KV head at a time, since `index_add_` sums in no fixed order on a GPU.
        group, first = call.heads // total.shape[1], self.heads.start
        for head in range(first // group, (self.heads.stop - 1) // group + 1):
            own = gradient[:, max(head * group - first, 0) : (head + 1) * group - first]
            total[self.batch, head, self.keys].add_(own.sum(1))


def kv_head_ids(call: Call, operand: torch.Tensor, heads: slice) -> torch.Tensor:
    return torch.arange(heads.start, heads.stop, device=operand.device) // (call.heads // operand.shape[1])


def chunk_elements(device: torch.device) -> int:
    """The most scores to hold at once: few on a CPU, for its cache, and more elsewhere, for fewer launches."""
    return 2**21 if device.type == "cpu" else 2**24


def head_groups(call: Call, bands: list[tuple[slice, slice]]) -> Iterator[tuple[slice, slice]]:
    """Slices of the batch and of the heads to process together, as many as fit in a chunk."""
    scores = max((_length(rows) * _length(keys) for rows, keys in bands), default=0)
    operands = (call.keys + max((_length(rows) for rows, _ in bands), default=0)) * (call.head_dim + call.head_dim_v)
    heads_per_chunk = max(1, chunk_elements(call.device) // max(scores, operands, 1))
    for batch in slices(call.batch, max(1, heads_per_chunk // max(call.heads, 1))):
        for heads in slices(call.heads, heads_per_chunk):
            yield batch, heads


def bands_of(call: Call, key_range: KeyRange) -> list[tuple[slice, slice]]:
    """Slices of the queries, each with a slice of the keys that covers all that those queries see."""
    budget = chunk_elements(call.device)
    max_rows = band_rows(call)
    bands, start = [], 0
    while start < call.queries:
        rows = slice(start, min(start + max_rows, call.queries))
        keys = _visible_keys(call, key_range, rows)
        if _length(rows) * _length(keys) > budget:
            rows = slice(start, start + max(1, budget // _length(keys)))
            keys = _visible_keys(call, key_range, rows)
        bands.append((rows, keys))
        start = rows.stop
    return bands


def band_rows(call: Call) -> int:
    """The most rows in a band. With a window or causality, a band of fewer rows computes fewer hidden scores."""
    return (256 if call.device.type == "cpu" else 1024) if limits_keys(call) else call.queries


def band_width(call: Call, key_range: KeyRange) -> int:
    """The keys of a typical band, the one in the middle."""
    start = max(call.queries - band_rows(call), 0) // 2
    return _length(_visible_keys(call, key_range, slice(start, min(start + band_rows(call), call.queries))))


def _visible_keys(call: Call, key_range: KeyRange, rows: slice) -> slice:
    # Only a CPU can read the offsets without a device sync.
    if call.sequences is not None and call.device.type == "cpu":
        firsts, stops = key_range.first[:, :, rows], key_range.stop[:, :, rows]
        first, stop = int(firsts.masked_fill(firsts >= stops, call.keys).min()), int(stops.max())
    elif call.sequences is not None and not key_range.is_self_attention:
        first, stop = 0, call.keys
    else:
        max_diagonal = call.keys - call.queries if call.bottom_right and call.sequences is None else 0
        min_diagonal = -call.queries if call.bottom_right and call.has_key_lengths else max_diagonal
        first = 0 if call.window_left is None else rows.start + min_diagonal - call.window_left
        stop = call.keys if call.window_right is None else rows.stop + max_diagonal + call.window_right
    first = min(max(first, 0), call.keys)
    return slice(first, min(max(stop, first), call.keys))


def slices(total: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def _length(part: slice) -> int:
    return int(part.stop - part.start)
