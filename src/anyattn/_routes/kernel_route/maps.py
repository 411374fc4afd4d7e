"""The tensor maps through which Hopper's copy engine reads a slice's operands."""

from __future__ import annotations

from anyattn._jit.launch import TensorMap
from anyattn._routes.kernel_route.arrays import Array
from anyattn._routes.kernel_route.formats import TYPE_BYTES
from anyattn._routes.kernel_route.geometry import Problem, Tiling
from anyattn._routes.kernel_route.variant import Variant


def operand_maps(
    variant: Variant, problem: Problem, tiling: Tiling, query: Array, key: Array, value: Array
) -> dict[str, TensorMap]:
    formats, rows, keys = variant.formats, variant.tiles.rows, variant.tiles.keys
    heads = (problem.key_heads, problem.batch)

    def by_token(array: Array, item: int, channels: int, piece_bytes: int) -> TensorMap:
        """A window of one tile's rows that can end at any token. `Producer::send` says why."""
        shape, strides = (channels, keys, problem.keys + 1, *heads), (array.token, array.token, array.head, array.batch)
        box = (_panel_bytes(piece_bytes) // item, keys, 1, 1, 1)
        return TensorMap(array.data.plus(-keys * array.token), item, shape, strides, box)

    item = TYPE_BYTES[formats.key]
    channels = formats.key_row_bytes // item if formats.prepares_keys else problem.size
    query_map = TensorMap(
        query.data,
        item,
        (channels, problem.queries, problem.key_heads * problem.group, problem.batch, 1),
        (query.token, query.head, query.batch, 0),
        (_panel_bytes(formats.key_row_bytes) // item, tiling.tile_queries, rows // tiling.tile_queries, 1, 1),
    )
    value_rows, row_bytes = formats.value_tile(keys)
    if formats.values_by_channel:
        shape = (keys, value_rows, problem.tile_slots(problem.keys, keys), *heads)
        value_map = TensorMap(value.data, 1, shape, (keys, value.token, value.head, value.batch), (*shape[:2], 1, 1, 1))
    else:
        value_channels = row_bytes // 2 if formats.prepares_values else problem.value_size
        value_map = by_token(value, 2, value_channels, row_bytes // formats.parts)
    return {"query": query_map, "key": by_token(key, item, channels, formats.key_row_bytes), "value": value_map}


def _panel_bytes(piece_bytes: int) -> int:
    """`SharedTile::WIDTH`."""
    return min(piece_bytes & -piece_bytes, 128)
