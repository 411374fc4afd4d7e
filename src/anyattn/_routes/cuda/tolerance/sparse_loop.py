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
from anyattn._routes.cuda.tolerance.ranking import TileRanking


def prepare_inputs(b: PlanBuilder, variant: Variant, ranking: TileRanking) -> dict[str, Any]:
    """Fields of `FwdParams`. The quantizer reads through the order. TMA cannot, so 16-bit operands are copied."""
    qkv, block_n, first_pooled = b.qkv(), variant.tiles.block_n, first_pooled_key(b.call)
    inputs: dict[str, Any] = {"first_pooled_tile": first_pooled // block_n, "value": None}
    if variant.formats.quantizes_qk:
        pooled = (ranking.pooled_keys, ranking.pooled_values, ranking.pooled_visible, first_pooled, ranking.key_tiles)
        regrouping = Regrouping(ranking.query_order, ranking.key_order, *pooled)
        inputs |= quantize(b, qkv, variant.formats, block_n, ranking.weighted_keys, regrouping=regrouping)._asdict()
        del inputs["query_means"]
    else:
        inputs["query"] = _in_order(b, qkv.query, ranking.query_order, b.call.queries, head_repeat=1)
        inputs["key"] = _with_pooled(b, qkv.key, ranking, ranking.pooled_keys)
    return inputs | {"value": inputs["value"] or _with_pooled(b, qkv.value, ranking, ranking.pooled_values)}


def _in_order(b: PlanBuilder, operand: View, order: Array | None, slots: int, head_repeat: int) -> Array:
    heads, (tokens, head_dim) = (b.part.extent.batch, b.part.extent.heads), operand.layout.shape[2:]
    copy = b.scratch(*heads, slots, 2 * round_up(head_dim, 8), 2)
    fields = {"sources": order, "filter": b.filter, "head_repeat": head_repeat}
    copy_rows(b, operand.array, copy, (*heads, tokens, head_dim), **fields, aligned=is_16b_aligned(operand.layout))
    return copy


def _with_pooled(b: PlanBuilder, operand: View, ranking: TileRanking, pooled: Array) -> Array:
    extent, first = b.part.extent, first_pooled_key(b.call)
    copy = _in_order(b, operand, ranking.key_order, first + ranking.key_tiles, head_repeat=extent.group)
    shape = (extent.batch, extent.heads, ranking.key_tiles, operand.layout.shape[3])
    copy_rows(b, pooled, copy.from_token(first), shape, filter=b.filter, aligned=True)
    return copy


def list_all_tiles(b: PlanBuilder, loop: Loop, ranking: TileRanking) -> dict[str, Any]:
    """For a sample pass: one list, which every query tile follows."""
    return {"tile_lists": _list(b, loop, ranking, query_tiles=1)}


def list_kept_tiles(b: PlanBuilder, loop: Loop, ranking: TileRanking) -> dict[str, Any]:
    """For the main pass, with the other fields of `FwdParams` that it alone has."""
    biases = b.scratch(b.part.extent.batch, b.part.extent.heads, ranking.query_tiles, 4 * ranking.row_tiles, 4)
    lists = _list(b, loop, ranking, ranking.query_tiles, levels=ranking.levels, biases=biases)
    return {"tile_lists": lists, "mask": biases, "query_order": ranking.query_order}


def _list(b: PlanBuilder, loop: Loop, ranking: TileRanking, query_tiles: int, **arrays: Array) -> Array:
    batch, heads = b.part.extent.batch, b.part.extent.heads
    lists = b.scratch(batch, heads, query_tiles, TILE_LIST_BYTES)
    program = program_for("tolerance/list_kept_tiles", 128, BLOCK_N=loop.variant.tiles.block_n)
    b.launch(
        program,
        batch * heads * ceil_div(query_tiles, program.threads // 32),  # A warp takes a list.
        "ListKeptTilesParams",
        filter=b.filter,
        summaries=ranking.summaries,
        pooled_biases=ranking.pooled_biases,
        tile_lists=lists,
        entries=b.scratch(batch, heads, query_tiles, 4 * loop.kv_tiles),
        heads=heads,
        queries=b.call.queries,
        query_tiles=query_tiles,
        first_pooled_key=ranking.key_tiles * TILE,
        **arrays,
    )
    return lists
