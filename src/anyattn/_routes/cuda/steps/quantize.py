"""Converts Q, K and V to the types that the tensor cores will read, with their scales."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from anyattn._jit.program import Program
from anyattn._mods.base import LOG2_E
from anyattn._routes.cuda.arrays import QKV, Array, has_16b_rows
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import format_constants, program_for
from anyattn._routes.cuda.formats import Formats, round_up
from anyattn._routes.cuda.steps.mask_tiles import Biases
from anyattn._routes.cuda.steps.statistics import balance_side_bytes, with_statistics

_TILE_SCALES_BYTES = 32
_MAX_BLOCK_N = 128


class Quantized(NamedTuple):
    """`FwdParams` and `QuantizeParams` say what these hold."""

    query: Array
    key: Array
    value: Array | None
    """None where the loop reads the caller's V."""
    row_scales: Array | None
    tile_scales: Array | None
    key_bias: Array | None
    query_means: Array | None


def quantize(
    b: PlanBuilder,
    qkv: QKV,
    formats: Formats,
    block_n: int,
    visible_keys: Array | None,
    biases: Biases | None = None,
    v_by_query_head: bool = False,
) -> Quantized:
    """Keys that are not visible stay out of the means and scales, since padding may hold anything."""
    kv_repeat = value_share = 1
    if formats.balances:
        kv_repeat, b = b.part.extent.group, b.ungrouped()
        value_share = 1 if v_by_query_head else kv_repeat
    call, problem, (batch, key_heads, _), heads = b.call, b.problem, b.part.extent, b.part.extent.heads
    query_tiles, kv_tiles = problem.tile_slots(call.queries, block_n), problem.tile_slots(call.keys, block_n)
    value_heads = key_heads // value_share

    query, key, value = _reserve_operands(b, formats, block_n, value_heads)
    row_scales = tile_scales = key_bias = None
    if formats.recipe is None:  # QAT holds its rounded operands in bf16, with the scales multiplied in.
        row_scales = b.scratch(batch, heads, call.queries, 16 if formats.fp4 else 8)
        tile_scales = b.scratch(batch, key_heads, kv_tiles, _TILE_SCALES_BYTES)
    if formats.fp4:
        key_bias = b.scratch(batch, heads, 1, 4 * round_up(kv_tiles * block_n, _MAX_BLOCK_N))

    inputs = qkv if value else qkv[:2]
    params: dict[str, Any] = {
        "problem": problem,
        "kv_repeat": kv_repeat,
        "value_share": value_share,
        **{name: view.array for name, view in zip(QKV._fields, inputs, strict=False)},
        "query_out": query,
        "key_out": key,
        "value_out": value,
        "row_scales": row_scales,
        "tile_scales": tile_scales,
        "key_bias": key_bias,
        "visible_keys": visible_keys,
        "sources": b.address_if(call.gathered, "sources"),
        "query_sizes": b.address_if(call.blocks and call.blocks.has_query_sizes, "query_sizes"),
        "block_size": call.blocks and call.blocks.size,
        "padded_head_dim": formats.head_dim,
        "scale_log2": call.scale * LOG2_E,
        "query_tiles": query_tiles,
        "key_tiles": kv_tiles,
        "aligned": all(has_16b_rows(view.layout) for view in inputs),
    }
    params = with_statistics(b, formats, params, biases)
    tiles = heads * query_tiles + (key_heads + value_heads * bool(value)) * kv_tiles
    b.launch(_program(formats, block_n), batch * tiles, "QuantizeParams", **params)  # A CTA takes a tile of tokens.
    return Quantized(query, key, value, row_scales, tile_scales, key_bias, params.get("query_means"))


def _reserve_operands(
    b: PlanBuilder, formats: Formats, block_n: int, value_heads: int
) -> tuple[Array, Array, Array | None]:
    call, (batch, key_heads, _), heads = b.call, b.part.extent, b.part.extent.heads
    if formats.recipe:
        # QAT's loops see no groups, so every query head gets its own K and V.
        return (
            b.scratch(batch, heads, call.queries, 2 * formats.head_dim, 2),
            b.scratch(batch, heads, call.keys, 2 * formats.head_dim, 2),
            b.scratch(batch, heads, call.keys, 2 * formats.head_dim_v, 2),
        )
    kv_tiles, row_bytes = b.problem.tile_slots(call.keys, block_n), formats.qk_row_bytes
    query = b.scratch(batch, heads, call.queries, row_bytes)
    if formats.fp4:
        key = b.scratch(batch, key_heads, kv_tiles, formats.with_block_scales(block_n) * row_bytes)
    else:
        key = b.scratch(batch, key_heads, call.keys, row_bytes)
    if formats.transposes_v:
        return query, key, b.scratch(batch, value_heads, kv_tiles, math.prod(formats.v_tile(block_n)))
    if formats.quantizes_v:
        return query, key, b.scratch(batch, value_heads, call.keys, formats.v_tile(block_n)[1])
    return query, key, None


def _program(formats: Formats, block_n: int) -> Program:
    threads, constants = 4 * block_n, format_constants(formats, block_n)
    if formats.fp4:
        shared_bytes = 24 * threads // 32 + 4 * block_n * (formats.head_dim_v + 4)
        return program_for("prepare/quantize_fp4", threads, shared_bytes, **constants, CTAS_PER_SM=2)
    shared_bytes = 16 * threads // 32 + max(block_n * (formats.head_dim_v + 16), balance_side_bytes(formats))
    few_registers = max(formats.head_dim, formats.head_dim_v) <= 128 and formats.input != "float"
    ctas_per_sm = min((1024 if few_registers else 512) // threads, 4)
    return program_for("prepare/quantize", threads, shared_bytes, **constants, CTAS_PER_SM=ctas_per_sm)
