"""The forward pass as a list of steps. Most calls need only the main loop."""

from __future__ import annotations

import math
from typing import Any

import torch

from anyattn._routes.cuda import config, tma
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.loop import Loop, schedule
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.cuda.steps.align import aligned
from anyattn._routes.cuda.steps.block_lists import list_tiles
from anyattn._routes.cuda.steps.mask_tiles import classify_mask_tiles
from anyattn._routes.cuda.steps.quantize import quantize
from anyattn._routes.cuda.steps.varlen import index_sequences, page_table_of
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout


def forward_plan(call: Call, card: Card, variant: Variant) -> Plan:
    """From `Tensors` to the output and the LSE."""
    b = index_sequences(PlanBuilder.start(call, card, "output", "lse"))
    b.in_slices(lambda b: _forward(b, Loop.of(b, variant)))
    return b.finish(call.output, Layout.dense(call.output.shape[:3], torch.float32) if call.return_lse else None)


def _forward(b: PlanBuilder, loop: Loop) -> None:
    if loop.variant.decoding:
        _split_kv(b, loop, prepare_inputs(b, loop), results_of(b))
    else:
        main_loop(b, loop, **prepare_inputs(b, loop), **results_of(b))


def prepare_inputs(b: PlanBuilder, loop: Loop) -> dict[str, Any]:
    """Adds the launches that come before the main loop, and gives the fields of `FwdParams` that it reads."""
    call, extent, qkv, formats = b.call, b.part.extent, b.qkv(), loop.variant.formats
    quantizes = formats.quantizes_qk

    # Balanced K belongs to one query head, and so do the flags of its visible keys.
    flagging = b.ungrouped() if formats.balances else b
    flagged_loop = Loop.of(flagging, loop.variant)
    tile_lists, visible_keys = list_tiles(flagging, flagged_loop, mark_visible=quantizes and call.mask is None)
    mask = classify_mask_tiles(flagging, flagged_loop, tile_lists, mark_visible=quantizes, find_biases=formats.balances)
    inputs: dict[str, Any] = {"tile_lists": tile_lists, **mask.params}

    if quantizes:
        block_n, visible_keys = loop.variant.tiles.block_n, mask.visible_keys or visible_keys
        low = quantize(b, qkv, formats, block_n, visible_keys, mask.biases, loop.variant.v_by_query_head)
        query, key, value = low.query, low.key, low.value or aligned(b, qkv.value, extent.key_heads)
        inputs |= {"row_scales": low.row_scales, "tile_scales": low.tile_scales, "key_bias": low.key_bias}
    else:
        query = aligned(b, qkv.query, extent.heads)
        key, value = aligned(b, qkv.key, extent.key_heads), aligned(b, qkv.value, extent.key_heads)
    return inputs | {"query": query, "key": key, "value": value}


def results_of(b: PlanBuilder) -> dict[str, Any]:
    """The fields of `FwdParams` that the epilogue needs."""
    call = b.call
    return {
        "out": b.view("output", call.output).array,
        "lse": b.per_query("lse") if call.return_lse else None,
        "sinks": b.address("sinks").plus(4 * b.part.first_head) if call.has_sinks else None,
    }


def main_loop(b: PlanBuilder, loop: Loop, **arrays: Any) -> None:
    """`arrays` are fields of `FwdParams`."""
    call = b.call
    by_query_tile = call.mask is not None or call.blocks is not None or call.sequences is not None
    if call.window_left is None and call.window_right is not None and not by_query_tile:
        loop = loop.with_short_tile_first()
    grid, fields = schedule(b, loop)
    pool = call.key if call.page_table else None
    maps = (
        tma.forward_maps(loop, arrays["query"], arrays["key"], arrays["value"], pool) if loop.variant.tiles.tma else {}
    )
    fields |= arrays | {"filter": b.filter}
    b.launch(config.forward(loop.variant), grid, "FwdTmaParams", **maps, fwd=fields, page_table=page_table_of(b))


def _split_kv(b: PlanBuilder, loop: Loop, inputs: dict[str, Any], results: dict[str, Any]) -> None:
    """Decoding has too few queries to fill the GPU. So CTAs split the keys, and a second kernel joins their results."""
    call, extent, splits = b.call, b.part.extent, loop.tiling.splits
    rows, split_bytes = (extent.batch, extent.heads, call.queries), 4 * call.head_dim_v
    out_partial, lse_partial = b.scratch(*rows, splits * split_bytes, 4), b.scratch(*rows, splits * 4, 4)
    main_loop(b, loop, **inputs, out=out_partial, lse=lse_partial, split_bytes=split_bytes)
    b.launch(
        config.program_for("prepare/combine_splits", 128, Output=loop.variant.formats.input),
        math.prod(rows),
        "CombineSplitsParams",
        **results,
        out_partial=out_partial,
        lse_partial=lse_partial,
        split_bytes=split_bytes,
        batch=extent.batch,
        heads=extent.heads,
        queries=call.queries,
        head_dim_v=call.head_dim_v,
        splits=splits,
    )
