"""The tensor maps through which TMA reads a slice's operands."""

from __future__ import annotations

from typing import NamedTuple

from anyattn._jit.launch import TensorMap
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.geometry import Problem, Tiling


class Operand(NamedTuple):
    array: Array
    heads: int
    item_bytes: int
    channels: int
    piece_bytes: int
    """Of a padded row, or of each of its parts."""

    @property
    def panel(self) -> int:
        """`SharedTile::WIDTH`, in items."""
        return min(self.piece_bytes & -self.piece_bytes, 128) // self.item_bytes


def map_of_rows(operand: Operand, problem: Problem, tiling: Tiling, rows: int) -> TensorMap:
    array, box = operand.array, (operand.panel, tiling.tile_queries, rows // tiling.tile_queries, 1, 1)
    shape = (operand.channels, problem.queries, operand.heads, problem.batch, 1)
    return TensorMap(array.data, operand.item_bytes, shape, (array.token, array.head, array.batch, 0), box)


def map_of_columns(operand: Operand, problem: Problem, keys: int) -> TensorMap:
    """A window of one tile's rows that can end at any token. The forward kernel's producer says why."""
    array, shape = operand.array, (operand.channels, keys, problem.keys + 1, operand.heads, problem.batch)
    strides, box = (array.token, array.token, array.head, array.batch), (operand.panel, keys, 1, 1, 1)
    return TensorMap(array.data.plus(-keys * array.token), operand.item_bytes, shape, strides, box)


def map_of_tiles(array: Array, heads: int, problem: Problem, rows: int, keys: int) -> TensorMap:
    """For an array with `rows` rows of `keys` bytes for each tile of keys."""
    shape = (keys, rows, problem.tile_slots(problem.keys, keys), heads, problem.batch)
    return TensorMap(array.data, 1, shape, (keys, array.token, array.head, array.batch), (keys, rows, 1, 1, 1))
