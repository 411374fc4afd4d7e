"""Sliding tile attention (arXiv 2502.04507) as block lists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from anyattn._spec.blocks import TILE_SIZES, Blocks, tiles_in
from anyattn.sparse._grid import TileGrid


def sliding_tile_blocks(
    grid: TileGrid,
    windows: Sequence[int] | Sequence[Sequence[int]],
    *,
    text_tokens: int = 0,
    device: torch.device | str | int | None = None,
) -> Blocks:
    """Block lists in which each tile of video sees a window of tiles around it.

    The tokens are the grid's slots, as `grid.tile` gives them, followed by the text. At a border the window slides
    inward and keeps its size. An even extent acts as the next odd one, and one beyond the grid's covers that axis.

    Args:
        grid: Its tiles must have a multiple of 64 slots.
        windows: (frames, rows, columns), counted in tiles: one for all heads, or one for each.
        text_tokens: How many tokens follow the video. They see every key, and every query sees them.
        device: Where the lists are made; None is torch's default device.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The grid came from `from_slots` or its tiles are no multiple of 64 slots, a window is not three
            integers above 0, or `text_tokens` is negative.

    Example:
        >>> import torch, anyattn
        >>> grid = anyattn.sparse.TileGrid((4, 4, 20))
        >>> blocks = anyattn.sparse.sliding_tile_blocks(grid, (1, 1, 3))
        >>> blocks.indices[0].tolist()
        [[0, 1, 2], [0, 1, 2], [1, 2, 3], [2, 3, 4], [2, 3, 4]]
        >>> x = grid.tile(torch.randn(1, 2, 320, 64))
        >>> grid.untile(anyattn.attention(x, x, x, blocks=blocks)).shape
        torch.Size([1, 2, 320, 64])
    """
    size = _block_size(grid)
    each_head = _check_windows(windows)
    if not _is_integer(text_tokens) or text_tokens < 0:
        error = ValueError if _is_integer(text_tokens) else TypeError
        raise error(f"text_tokens is {text_tokens!r}; it must be an integer of 0 or more")
    place = torch.empty(0, device=device).device
    tiles = [tiles_in(grid._shape[axis], grid._tile[axis]) for axis in range(3)]
    parts, text_blocks = grid._size // size, tiles_in(int(text_tokens), size)
    blocks = math.prod(tiles) * parts + text_blocks
    widest = max(math.prod([min(window[axis] | 1, tiles[axis]) for axis in range(3)]) for window in each_head)
    width = blocks if text_tokens else widest * parts

    lists = {}
    for window in dict.fromkeys(each_head):
        video = _tiles_seen(tiles, window, place).repeat_interleave(parts, 0).repeat_interleave(parts, 1)
        seen = torch.nn.functional.pad(video, (0, text_blocks, 0, text_blocks), value=True)
        lists[window] = Blocks.from_mask(seen, size=size)
    sizes = None
    if grid._tokens != grid._tiles * grid._size:
        starts = torch.arange(0, grid._size, size, dtype=torch.int32, device=place)
        sizes = (grid._tables(place).sizes[:, None] - starts).clamp(0, size).flatten()
        sizes = torch.nn.functional.pad(sizes, (0, text_blocks), value=size)
    indices = torch.stack([lists[window].indices[:, :width] for window in each_head])
    counts = torch.stack([lists[window].counts for window in each_head])
    sliding = Blocks(indices, counts, size=size, key_sizes=sizes, query_sizes=sizes)
    sliding._key_tiles = blocks
    return sliding


def _tiles_seen(tiles: list[int], window: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Bool (query tiles, key tiles)."""
    seen = torch.ones(1, 1, dtype=torch.bool, device=device)
    for axis in range(3):
        count, places = tiles[axis], torch.arange(tiles[axis], device=device)
        half = min(window[axis] // 2, count)
        centres = places.clamp(min=half).clamp(max=count - 1 - half)
        near = (centres[:, None] - places).abs() <= half
        seen = (seen[:, None, :, None] & near[:, None]).flatten(2).flatten(0, 1)
    return seen


def _block_size(grid: Any) -> int:
    """The largest block size that divides the slots of a tile."""
    if not isinstance(grid, TileGrid):
        raise TypeError(f"grid is a {type(grid).__name__}; it must be a TileGrid")
    if not grid._shape:
        raise ValueError(f"grid is {grid!r}, which has no axes; it must be made as TileGrid(grid, tile)")
    for size in reversed(TILE_SIZES):
        if grid._size % size == 0:
            return size
    raise ValueError(f"grid has tiles of {grid._size} slots; they must have a multiple of 64")


def _check_windows(windows: Any) -> list[tuple[int, ...]]:
    remedy = "it must be three integers above 0, or a list with three for each head"
    if not isinstance(windows, (tuple, list)):
        raise TypeError(f"windows is {windows!r}; {remedy}")
    each_head = windows if windows and isinstance(windows[0], (tuple, list)) else [windows]
    for window in each_head:
        is_triple = isinstance(window, (tuple, list)) and len(window) == 3
        if not is_triple or not all(_is_integer(extent) and extent > 0 for extent in window):
            raise ValueError(f"windows has {window!r}; {remedy}")
    return [tuple([int(extent) for extent in window]) for window in each_head]


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral, torch.SymInt)) and not isinstance(value, bool)
