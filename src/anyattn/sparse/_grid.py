"""`TileGrid`: reorders a video's tokens from raster order to tile order and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._compat import is_traced, is_transformed
from anyattn._core.args.normalize import order_of
from anyattn._core.args.scalars import as_integer, is_integer
from anyattn._routes.sparse_ops import TILE, UNTILE
from anyattn.sparse import _steps, _tiling
from anyattn.sparse._tiling import Tables

_MOST_SLOTS = 2**29


class _KeptTables:
    """Index tables that were computed on one CUDA stream, with the event that another must wait for to read them."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._device = tables, tables.slots.device
        self._stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        self._ready = None if self._stream is None else self._stream.record_event()

    def for_this_stream(self) -> Tables:
        # A graph capture cannot wait for an event outside it, and need not: `torch.cuda.graph` synchronizes first.
        if self._ready is None or _is_capturing(self._device):
            return self._tables
        if (stream := torch.cuda.current_stream(self._device)) != self._stream:
            stream.wait_event(self._ready)
            for table in self._tables:
                table.record_stream(stream)
        return self._tables


class TileGrid:
    """A way to cut tokens into tiles. Each tile has the same number of slots, with its tokens at the front.

    Args:
        grid: (frames, rows, columns) of tokens, which come in raster order.
        tile: The extent of a tile on each axis. The last tile of an axis may be short.

    Raises:
        TypeError: `grid` or `tile` is not a tuple or a list.
        ValueError: Either is not three integers above 0, or the grid has 2^29 slots or more.

    Example:
        >>> import torch, anyattn
        >>> grid = anyattn.sparse.TileGrid((4, 4, 6))
        >>> grid.sizes.tolist()
        [64, 32]
    """

    def __init__(self, grid: Sequence[int], tile: Sequence[int] = (4, 4, 4)) -> None:
        # Pickles store these attributes by name, so the names must stay.
        self._shape, self._tile = _check_triple("grid", grid), _check_triple("tile", tile)
        self._tokens, self._size = math.prod(self._shape), math.prod(self._tile)
        self._tiles = math.prod([(self._shape[axis] - 1) // self._tile[axis] + 1 for axis in range(3)])
        self._filled_tiles = self._tiles
        self._given: Tables | None = None
        self._kept: dict[torch.device, _KeptTables] = {}
        _check_slot_count(self._tiles, self._size)

    @classmethod
    def from_slots(cls, slots: Tensor, sizes: Tensor, size: int) -> TileGrid:
        """A grid with the caller's own tiles. It checks and copies the tables on the host, so make it once.

        Args:
            slots: (tokens,) integers: each token's slot. Tile j has the slots from `j * size` on.
            sizes: (tiles,) integers: the tokens in each tile, which fill its first slots.
            size: The slots in a tile.

        Raises:
            TypeError: A table is not a tensor of integers, or `size` is not an integer.
            ValueError: `size` or a size is out of range, or `slots` does not name each filled slot exactly once.

        Example:
            >>> import torch, anyattn
            >>> grid = anyattn.sparse.TileGrid.from_slots(torch.tensor([2, 0, 1]), torch.tensor([2, 1]), size=2)
            >>> grid.tile(torch.tensor([[10.0], [20.0], [30.0]])).flatten().tolist()
            [20.0, 30.0, 10.0, 0.0]
        """
        if not _is_count(size):
            raise (ValueError if is_integer(size) else TypeError)(f"size is {size!r}; it must be an integer above 0")
        with torch.inference_mode(False):
            tables = _checked_tables(slots, sizes, size)
            self = cls.__new__(cls)
            self._shape = self._tile = ()
            self._tokens, self._tiles, self._size = len(slots), len(sizes), int(size)
            self._filled_tiles = int(tables.sizes.count_nonzero())
            self._given, self._kept = _moved(tables, slots.device), {}
        return self

    @property
    def sizes(self) -> Tensor:
        """(tiles,) int32: the tokens in each tile. It is on the CPU, or where `from_slots` found its slots."""
        return self._tables(torch.device("cpu") if self._given is None else self._given.sizes.device).sizes.clone()

    def tile(self, x: Tensor) -> Tensor:
        """From (..., tokens, size) with any strides to a contiguous (..., slots, size), with zeros as padding.

        Raises:
            TypeError: `x` is not a dense tensor.
            ValueError: `x` does not have the grid's number of tokens.

        Example:
            >>> import torch, anyattn
            >>> anyattn.sparse.TileGrid((4, 4, 6)).tile(torch.randn(1, 2, 96, 64)).shape
            torch.Size([1, 2, 128, 64])
        """
        operand = _with_four_dimensions(x, self._tokens, "tokens")
        if _tiling.has_own_backward(x):
            return _like(x, _tiling.tile(self._tables(x.device), [operand], self._size, copied=1, pooled=0)[0])
        tile = _tile_op if _steps.needs_op(x) else _tile
        return _like(x, tile(operand, self._tables(x.device).sources, self._size))

    def untile(self, x: Tensor) -> Tensor:
        """From (..., slots, size) to (..., tokens, size), in the same memory order. Padding may hold anything.

        Raises:
            TypeError: `x` is not a dense tensor.
            ValueError: `x` does not have the grid's number of slots.

        Example:
            >>> import torch, anyattn
            >>> grid, x = anyattn.sparse.TileGrid((4, 4, 6)), torch.randn(1, 2, 96, 64)
            >>> torch.equal(grid.untile(grid.tile(x)), x)
            True
        """
        operand = _with_four_dimensions(x, self._tiles * self._size, "slots")
        if _tiling.has_own_backward(x):
            tables, order = self._tables(x.device), order_of(operand)
            return _like(x, _tiling.untile(tables, operand, gate=None, coarse=None, size=self._size, order=order))
        untile = _untile_op if _steps.needs_op(x) else _untile
        return _like(x, untile(operand, self._tables(x.device).slots))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Older pickles hold cached tables, which `map_location` may have moved off the device that they are keyed by.
        self.__dict__.update(state, _kept={})

    def __repr__(self) -> str:
        if self._given is None:
            return f"TileGrid({self._shape}, tile={self._tile})"
        return f"<TileGrid of {self._tokens} tokens in {self._tiles} tiles of {self._size} slots>"

    def _tables(self, device: torch.device) -> Tables:
        if is_traced() or is_transformed():
            return self._new_tables(device)
        if (kept := self._kept.get(device)) is not None:
            return kept.for_this_stream()
        # Autograd cannot save what was made in inference mode.
        with torch.inference_mode(False):
            tables = self._new_tables(device)
        # Tables made during a graph capture hold no data until the graph is replayed, so they are not cached.
        if not (device.type == "cuda" and _is_capturing(device)):
            self._kept[device] = _KeptTables(tables)
        return tables

    def _new_tables(self, device: torch.device) -> Tables:
        if self._given is not None:
            return _moved(self._given, device)
        # Computed on the device, since a CUDA graph cannot capture a copy from pageable host memory.
        tile_index = offset = torch.zeros((), dtype=torch.int32, device=device)
        sizes = offset + 1
        for axis in range(3):
            length, step = self._shape[axis], self._tile[axis]
            positions = torch.arange(length, dtype=torch.int32, device=device)
            tiles = positions // step
            extents = (length - tiles * step).clamp(max=step)
            tile_index = tile_index[..., None] * ((length - 1) // step + 1) + tiles
            offset = offset[..., None] * extents + positions % step
            sizes = sizes[..., None] * extents[::step]
        slots = (tile_index * self._size + offset).flatten()
        return Tables(slots, _sources(slots, self._tiles * self._size), sizes.flatten())


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _moved(tables: Tables, device: torch.device) -> Tables:
    return Tables(tables.slots.to(device), tables.sources.to(device), tables.sizes.to(device))


def _sources(slots: Tensor, count: int) -> Tensor:
    tokens = torch.arange(slots.shape[0], dtype=torch.int32, device=slots.device)
    return tokens.new_full((count,), -1).scatter(0, slots.long(), tokens)


def _is_count(value: Any) -> bool:
    return is_integer(value) and bool(value >= 1)


def _check_triple(name: str, value: Any) -> tuple[int, ...]:
    listed = isinstance(value, (tuple, list))
    if not listed or len(value) != 3 or not all(_is_count(count) for count in value):
        raise (ValueError if listed else TypeError)(f"{name} is {value!r}; it must be three integers above 0")
    return tuple([as_integer(count) for count in value])


def _check_slot_count(tiles: int, size: int) -> None:
    if tiles * size >= _MOST_SLOTS:
        raise ValueError(f"the grid has {tiles} tiles of {size} slots; it must have fewer than 2^29 slots")


def _checked_tables(slots: Any, sizes: Any, size: int) -> Tables:
    for name, table in (("slots", slots), ("sizes", sizes)):
        if not isinstance(table, Tensor):
            raise TypeError(f"{name} is a {type(table).__name__}; it must be a torch.Tensor")
        if table.is_floating_point() or table.is_complex() or table.dtype == torch.bool:
            raise TypeError(f"{name} has dtype {table.dtype}; it must have an integer type, such as int32")
        if table.dim() != 1 or len(table) == 0:
            raise ValueError(f"{name} has shape {tuple(table.shape)}; it must have one dimension, and not be empty")
    _check_slot_count(len(sizes), size)
    slots, sizes = slots.cpu().long(), sizes.cpu().long()
    if sizes.min() < 0 or sizes.max() > size:
        raise ValueError(f"sizes runs from {int(sizes.min())} to {int(sizes.max())}; each must be from 0 to {size}")
    filled = (torch.arange(size, device="cpu") < sizes[:, None]).flatten().nonzero().flatten()
    if len(slots) != len(filled):
        raise ValueError(f"slots has {len(slots)} tokens; it must have the sum of sizes, {len(filled)}")
    if len(unnamed := filled[~torch.isin(filled, slots)]):
        raise ValueError(
            f"slots lacks slot {int(unnamed[0])}; it must name the first sizes[j] of each tile j, once each"
        )
    return Tables(slots.int(), _sources(slots, len(sizes) * size), sizes.int())


def _with_four_dimensions(x: Any, rows: int, meaning: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; it must be a torch.Tensor")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError("x is nested or sparse; it must be an ordinary dense tensor")
    if x.dim() < 2 or x.shape[-2] != rows:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (..., {rows}, size), for the grid's {meaning}")
    return x.flatten(0, -4) if x.dim() >= 4 else x[(None,) * (4 - x.dim())]


def _like(x: Tensor, result: Tensor) -> Tensor:
    return result if x.dim() == 4 else result.view(*x.shape[:-2], *result.shape[2:])


def _tile(x: Tensor, sources: Tensor, size: int) -> Tensor:
    return _steps.run(TILE, sources, x, size=size, copied=1, pooled=0)[0]


def _untile(x: Tensor, slots: Tensor) -> Tensor:
    gate = coarse = None
    return _steps.run(UNTILE, x, slots, gate, coarse, size=1, order=order_of(x))[0]


_tile_op = _steps.custom_op("tile", _tile)
_untile_op = _steps.custom_op("untile", _untile)


def _tile_fake(x: Tensor, sources: Tensor, size: int) -> Tensor:
    return x.new_empty((*x.shape[:2], sources.shape[0], x.shape[3]))


def _untile_fake(x: Tensor, slots: Tensor) -> Tensor:
    shape = (*x.shape[:2], slots.shape[0], x.shape[3])
    return torch.empty_permuted(shape, order_of(x), dtype=x.dtype, device=x.device)


_tile_op.register_fake(_tile_fake)
_untile_op.register_fake(_untile_fake)
