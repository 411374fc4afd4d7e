"""Cuts the queries of a packed call into tiles that each lie in one sequence, and finds the keys that each tile sees.

The host must know the shape of every torch operation. Where it can read the offsets, each tile has its own shape. Where
it cannot, only a window bounds a tile's keys: for all it knows, one sequence has every token.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from anyattn._routes.fallback import dense_chunks
from anyattn._routes.fallback.key_range import KeyRange
from anyattn._spec.call import Call

_LEAST_WINDOW_ROWS = 32  # With fewer, gathering a tile's keys costs more than the hidden scores that it saves.
_GATHER_COST = 2  # What a gathered score is taken to cost, in scores of a dense chunk
_SMALL_CALL_SHARE = 16  # A call this many times smaller than a chunk is faster whole.


class Tiles(NamedTuple):
    """Tiles that are padded to `rows` by `keys`. Each tensor is (tiles,)."""

    first_rows: Tensor
    stop_rows: Tensor
    """The rows from here on are padding."""
    first_keys: Tensor
    stop_keys: Tensor
    rows: int
    keys: int


def tiles_of(call: Call, key_range: KeyRange) -> list[Tiles] | None:
    """Groups of tiles, in which every query is once. None if bands of consecutive rows cost no more."""
    if key_range.sequence is None or call.has_no_scores or call.mask is not None:
        return None
    if call.heads * call.queries * call.keys * _SMALL_CALL_SHARE <= dense_chunks.chunk_elements(call.device):
        return None
    first, stop, sequence = (column[0, 0, :, 0] for column in (key_range.first, key_range.stop, key_range.sequence))
    if reads_offsets(call):
        return _by_offsets(call, first, stop, sequence)
    if (reach := _reach(call)) >= call.keys:
        return None
    rows = min(_most_rows(call), call.queries // (call.sequences or 1))
    rows = max(min(rows, dense_chunks.chunk_elements(call.device) // (rows + reach + 1)), 1)
    # As many as any offsets could need.
    count = min((call.queries + (call.sequences or 1) * (rows - 1)) // rows, call.queries)
    keys = min(rows + reach, call.keys)
    if _GATHER_COST * count * rows * keys >= call.queries * dense_chunks.band_width(call, key_range):
        return None
    return [_by_window(call, first, stop, sequence, (count, rows, keys))]


def reads_offsets(call: Call) -> bool:
    """Only a CPU can read them without a device sync."""
    return call.device.type == "cpu"


def _by_offsets(call: Call, first: Tensor, stop: Tensor, sequence: Tensor) -> list[Tiles]:
    """The tiles of a group are within a factor of two of each other, in both rows and keys."""
    # A sequence's empty rows form spans of their own. In any other span, `first` and `stop` never decrease.
    sees_keys = first < stop
    first, stop = first * sees_keys, stop * sees_keys
    lengths = torch.unique_consecutive(2 * sequence + sees_keys, return_counts=True)[1]
    ends = lengths.cumsum(0)
    starts, most_rows = ends - lengths, _most_rows(call)
    widths = (stop[ends - 1] - first[starts]).clamp(1, most_rows + _reach(call))
    sizes = (dense_chunks.chunk_elements(call.device) // widths).clamp(1, most_rows)

    counts = (lengths + sizes - 1) // sizes
    span = torch.repeat_interleave(counts)
    places = torch.arange(len(span), device=span.device) - (counts.cumsum(0) - counts)[span]
    first_rows = starts[span] + places * sizes[span]
    stop_rows = torch.minimum(first_rows + sizes[span], ends[span])
    first_keys, stop_keys = first[first_rows], stop[stop_rows - 1]
    rows, keys = (stop_rows - first_rows).tolist(), (stop_keys - first_keys).tolist()

    groups: dict[tuple[int, int], list[int]] = {}
    for tile, (its_rows, its_keys) in enumerate(zip(rows, keys, strict=True)):
        groups.setdefault((_octave(its_rows), _octave(its_keys)), []).append(tile)
    fields = torch.stack([first_rows, stop_rows, first_keys, stop_keys])

    def group_of(tiles: list[int]) -> Tiles:
        own = fields[:, tiles]
        return Tiles(own[0], own[1], own[2], own[3], max(rows[i] for i in tiles), max(keys[i] for i in tiles))

    return [group_of(tiles) for tiles in groups.values()]


def _by_window(call: Call, first: Tensor, stop: Tensor, sequence: Tensor, shape: tuple[int, int, int]) -> Tiles:
    """Reads nothing on the host. The tiles that are left over lie past the last sequence, and are all padding."""
    (count, rows, keys), device = shape, sequence.device
    offsets = torch.searchsorted(sequence.contiguous(), torch.arange((call.sequences or 0) + 1, device=device))
    counts = (offsets.diff() + rows - 1) // rows
    first_tiles, tiles = counts.cumsum(0) - counts, torch.arange(count, device=device)
    owners = torch.searchsorted(first_tiles, tiles, right=True) - 1
    first_rows = offsets[owners] + (tiles - first_tiles[owners]) * rows
    stop_rows = torch.minimum(first_rows + rows, offsets[owners + 1])
    own_rows = torch.minimum(first_rows[:, None] + torch.arange(rows, device=device), stop_rows[:, None] - 1)
    first_keys = first.masked_fill(first >= stop, call.keys)[own_rows].amin(1)
    return Tiles(first_rows, stop_rows, first_keys, first_keys + keys, rows, keys)


def _reach(call: Call) -> int:
    """A bound on the keys that a query sees, less one."""
    if call.window_left is None or call.window_right is None:
        return call.keys
    return min(call.window_left + call.window_right, call.keys)


def _most_rows(call: Call) -> int:
    """A tile no taller than the window is wide has at most as many hidden scores as others."""
    return min(max(_reach(call), _LEAST_WINDOW_ROWS), dense_chunks.band_rows(call))


def _octave(count: int) -> int:
    return (2 * count - 1).bit_length() if count else 0
