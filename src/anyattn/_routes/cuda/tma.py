"""The tensor maps through which TMA loads the operands of a main loop."""

from __future__ import annotations

import math
from typing import NamedTuple

from anyattn._jit.launch import TensorMap
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.formats import TYPE_BITS
from anyattn._routes.cuda.loop import Loop
from anyattn._spec.call import Layout


class Operand(NamedTuple):
    array: Array
    heads: int
    item_bytes: int
    channels: int
    smem_row_bytes: int
    """Of a padded row in shared memory, or of each of its f16 splits."""

    @property
    def swizzle_width(self) -> int:
        """In items: the largest power of two that divides a row, up to 128 bytes. One copy is this wide."""
        return min(self.smem_row_bytes & -self.smem_row_bytes, 128) // self.item_bytes


def forward_maps(
    loop: Loop, query: Array, key: Array, value: Array, pool: Layout | None = None
) -> dict[str, TensorMap]:
    """`pool` is K's layout in a paged call."""
    problem, formats = loop.problem, loop.variant.formats
    heads, item_bytes = problem.key_heads * problem.group, TYPE_BITS[formats.qk] // 8
    k_heads, v_heads = (heads if own else problem.key_heads for own in (formats.balances, loop.variant.v_by_query_head))
    channels = formats.qk_row_bytes // item_bytes if formats.quantizes_qk else problem.head_dim
    maps = {"key": _streamed(loop, Operand(key, k_heads, item_bytes, channels, formats.qk_row_bytes), pool)}
    if loop.variant.route == "wgmma":  # The `mma` loop loads Q by `cp.async`.
        maps["query"] = _resident(loop, Operand(query, heads, item_bytes, channels, formats.qk_row_bytes))
    rows, row_bytes = formats.v_tile(loop.variant.tiles.block_n)
    if formats.transposes_v:
        return maps | {"value": _whole_tiles(loop, value, v_heads, rows)}
    channels = row_bytes // 2 if formats.quantizes_v else problem.head_dim_v
    maps["value"] = _streamed(loop, Operand(value, v_heads, 2, channels, row_bytes // formats.f16_splits), pool)
    if pool:
        maps["key_zeros"] = maps["key"]._replace(address=key.data)
        maps["value_zeros"] = maps["value"]._replace(address=value.data)
    return maps


def backward_maps(
    loop: Loop, resident: tuple[Operand, Operand], streamed: tuple[Operand, Operand]
) -> dict[str, TensorMap]:
    block_m, queries = loop.variant.tiles.block_m, loop.problem.queries
    return {
        "query": _zero_filled(loop, resident[0], block_m, queries),
        "grad_out": _zero_filled(loop, resident[1], block_m, queries),
        "key": _streamed(loop, streamed[0]),
        "value": _streamed(loop, streamed[1]),
    }


def _resident(loop: Loop, operand: Operand) -> TensorMap:
    """A CTA's own BLOCK_M rows. In decoding they come from several heads."""
    array, queries = operand.array, loop.tiling.tile_queries
    shape = (operand.channels, loop.problem.queries, operand.heads, loop.problem.batch, 1)
    box = (operand.swizzle_width, queries, loop.variant.tiles.block_m // queries, 1, 1)
    return TensorMap(array.data, operand.item_bytes, shape, (array.token, array.head, array.batch, 0), box)


def _streamed(loop: Loop, operand: Operand, pool: Layout | None = None) -> TensorMap:
    if pool:  # A page takes the place of a batch entry, and a copy moves a piece of a tile that lies in one page.
        by_page = loop._replace(problem=loop.problem._replace(batch=pool.shape[0]))
        return _zero_filled(
            by_page, operand, math.gcd(loop.variant.tiles.block_n, loop.variant.page_size), pool.shape[2]
        )
    return _zero_filled(loop, operand, loop.variant.tiles.block_n, loop.problem.keys)


def _zero_filled(loop: Loop, operand: Operand, rows: int, tokens: int) -> TensorMap:
    """Tiles of `rows`, addressed by the token at which they end and by a row within them.

    Two dimensions have the token's stride. A copy that starts at a later row then runs off the first of them, where TMA
    fills in zeros, so a sequence's last tile never loads the padding or the next sequence.
    """
    array = operand.array
    shape = (operand.channels, rows, tokens + 1, operand.heads, loop.problem.batch)
    strides, box = (array.token, array.token, array.head, array.batch), (operand.swizzle_width, rows, 1, 1, 1)
    return TensorMap(array.data.plus(-rows * array.token), operand.item_bytes, shape, strides, box)


def _whole_tiles(loop: Loop, array: Array, heads: int, rows: int) -> TensorMap:
    """For scratch memory that has `rows` rows of BLOCK_N bytes for each KV tile."""
    block_n = loop.variant.tiles.block_n
    shape = (block_n, rows, loop.kv_tiles, heads, loop.problem.batch)
    return TensorMap(array.data, 1, shape, (block_n, array.token, array.head, array.batch), (block_n, rows, 1, 1, 1))
