"""What the main loop of a sparse method reads: regrouped operands with the pooled keys after them, and tile lists."""

from __future__ import annotations

from typing import Any

from anyattn._routes.cuda.arrays import Array, View, is_16b_aligned
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import Variant, program_for
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._routes.cuda.loop import Loop
from anyattn._routes.cuda.steps.align import copy_rows
from anyattn._routes.cuda.steps.block_lists import TILE_LIST_BYTES
from anyattn._routes.cuda.steps.quantize import Regrouping, quantize
from anyattn._routes.cuda.tolerance.methods import TILE, first_pooled_key
from anyattn._routes.cuda.tolerance.regroup import Regrouped


def prepare_inputs(b: PlanBuilder, variant: Variant, tiles: Regrouped) -> dict[str, Any]:
    """Fields of `FwdParams`. The quantizer reads through the order. TMA cannot, so 16-bit operands are copied."""
    qkv, block_n, first_pooled = b.qkv(), variant.tiles.block_n, first_pooled_key(b.call)
    inputs: dict[str, Any] = {"first_pooled_tile": first_pooled // block_n, "value": None}
    if variant.formats.quantizes_qk:
        pooled = (tiles.pooled_keys, tiles.pooled_values, tiles.pooled_visible, first_pooled, tiles.key_tiles)
        regrouping = Regrouping(tiles.query_order, tiles.key_order, *pooled)
        inputs |= quantize(b, qkv, variant.formats, block_n, tiles.weighted_keys, regrouping=regrouping)._asdict()
        del inputs["query_means"]
    else:
        inputs["query"] = _in_order(b, qkv.query, tiles.query_order, b.call.queries, head_repeat=1)
        inputs["key"] = _with_pooled(b, qkv.key, tiles, tiles.pooled_keys)
    return inputs | {"value": inputs["value"] or _with_pooled(b, qkv.value, tiles, tiles.pooled_values)}


def _in_order(b: PlanBuilder, operand: View, order: Array | None, slots: int, head_repeat: int) -> Array:
    heads, (tokens, head_dim) = (b.part.extent.batch, b.part.extent.heads), operand.layout.shape[2:]
    copy = b.scratch(*heads, slots, 2 * round_up(head_dim, 8), 2)
    fields = {"sources": order, "filter": b.filter, "head_repeat": head_repeat}
    copy_rows(b, operand.array, copy, (*heads, tokens, head_dim), **fields, aligned=is_16b_aligned(operand.layout))
    return copy


def _with_pooled(b: PlanBuilder, operand: View, tiles: Regrouped, pooled: Array) -> Array:
    extent, first = b.part.extent, first_pooled_key(b.call)
    copy = _in_order(b, operand, tiles.key_order, first + tiles.key_tiles, head_repeat=extent.group)
    shape = (extent.batch, extent.heads, tiles.key_tiles, operand.layout.shape[3])
    copy_rows(b, pooled, copy.from_token(first), shape, filter=b.filter, aligned=True)
    return copy


def list_all_tiles(b: PlanBuilder, loop: Loop, tiles: Regrouped) -> dict[str, Any]:
    """For a sample pass: one list, which every query tile follows."""
    return {"tile_lists": _list(b, loop, tiles, query_tiles=1)}


def list_kept_tiles(b: PlanBuilder, loop: Loop, tiles: Regrouped) -> dict[str, Any]:
    """For the main pass, with the other fields of `FwdParams` that it alone has."""
    biases = b.scratch(b.part.extent.batch, b.part.extent.heads, tiles.query_tiles, 4 * tiles.row_tiles, 4)
    lists = _list(b, loop, tiles, tiles.query_tiles, levels=tiles.levels, biases=biases)
    return {"tile_lists": lists, "mask": biases, "query_order": tiles.query_order}


def _list(b: PlanBuilder, loop: Loop, tiles: Regrouped, query_tiles: int, **arrays: Array) -> Array:
    batch, heads = b.part.extent.batch, b.part.extent.heads
    lists = b.scratch(batch, heads, query_tiles, TILE_LIST_BYTES)
    program = program_for("tolerance/list_kept_tiles", 128, BLOCK_N=loop.variant.tiles.block_n)
    b.launch(
        program,
        batch * heads * ceil_div(query_tiles, program.threads // 32),  # A warp takes a list.
        "ListKeptTilesParams",
        filter=b.filter,
        summaries=tiles.summaries,
        pooled_biases=tiles.pooled_biases,
        tile_lists=lists,
        entries=b.scratch(batch, heads, query_tiles, 4 * loop.kv_tiles),
        heads=heads,
        queries=b.call.queries,
        query_tiles=query_tiles,
        first_pooled_key=tiles.key_tiles * TILE,
        **arrays,
    )
    return lists
