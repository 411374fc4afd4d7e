"""Converts Q, K and V to the types that the tensor cores will read, with their scales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyattn._jit.program import Program
from anyattn._mods.base import LOG2_E
from anyattn._routes.cuda.arrays import QKV, Array, View, has_16b_rows
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import format_constants, program_for
from anyattn._routes.cuda.formats import Formats, ceil_div, round_up
from anyattn._routes.cuda.steps.mask_tiles import Biases
from anyattn._routes.cuda.steps.statistics import balance_side_bytes, with_statistics
from anyattn._spec.archs import Card

_TILE_SCALES_BYTES = 32
_MAX_BLOCK_N = 128
_MOST_RUN_TILES = 8
_TOKENS_IN_EVEN_SHARES = 1024  # An SM has 256 tokens in flight, so its CTAs are replaced at least four times.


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


class Regrouping(NamedTuple):
    """A new order for each query head's tokens, and pooled keys and values that follow them."""

    query_order: Array | None
    key_order: Array
    pooled_keys: Array
    pooled_values: Array
    pooled_visible: Array
    first_pooled: int
    """The slot of the first, which starts a tile."""
    pooled: int
    """How many there are."""


def quantize(
    b: PlanBuilder,
    qkv: QKV,
    formats: Formats,
    block_n: int,
    visible_keys: Array | None,
    biases: Biases | None = None,
    v_by_query_head: bool = False,
    regrouping: Regrouping | None = None,
) -> Quantized:
    """Keys that are not visible stay out of the means and scales, since padding may hold anything."""
    kv_repeat = value_share = 1
    if formats.balances or regrouping:
        kv_repeat, b = b.part.extent.group, b.ungrouped()
        value_share = 1 if v_by_query_head or regrouping else kv_repeat
    call, problem, (batch, key_heads, _), heads = b.call, b.problem, b.part.extent, b.part.extent.heads
    key_slots = regrouping.first_pooled + regrouping.pooled if regrouping else call.keys
    tile_slots = problem.tile_slots(key_slots, block_n)

    query, key, value = _reserve_operands(b, formats, block_n, key_slots, key_heads // value_share)
    row_scales = tile_scales = key_bias = None
    if formats.recipe is None:  # QAT holds its rounded operands in bf16, with the scales multiplied in.
        row_scales = b.scratch(batch, heads, call.queries, row_scale_bytes(formats))
        tile_scales = b.scratch(batch, key_heads, tile_slots, _TILE_SCALES_BYTES)
    if formats.fp4:
        key_bias = b.scratch(batch, heads, 1, 4 * round_up(tile_slots * block_n, _MAX_BLOCK_N))

    params = input_fields(b, qkv if value else qkv[:2], formats, kv_repeat) | {
        "value_share": value_share,
        "query_out": query,
        "key_out": key,
        "value_out": value,
        "row_scales": row_scales,
        "tile_scales": tile_scales,
        "key_bias": key_bias,
        "visible_keys": visible_keys,
        "filter": b.filter,
        "query_order": regrouping and regrouping.query_order,
        "key_order": regrouping and regrouping.key_order,
    }
    params = with_statistics(b, formats, params, biases)
    _launch(b, formats, block_n, params, problem.tile_slots(call.queries, block_n))
    if regrouping:
        _launch(b, formats, block_n, _for_pooled(params, regrouping, formats, block_n), query_tiles=0)
    return Quantized(query, key, value, row_scales, tile_scales, key_bias, params.get("query_means"))


def row_scale_bytes(formats: Formats) -> int:
    return 16 if formats.fp4 else 8


def input_fields(b: PlanBuilder, inputs: Sequence[View], formats: Formats, kv_repeat: int) -> dict[str, Any]:
    """The fields of `QuantizeParams` that describe the caller's Q, K and perhaps V."""
    call = b.call
    return {
        "problem": b.problem,
        "kv_repeat": kv_repeat,
        **{name: view.array for name, view in zip(QKV._fields, inputs, strict=False)},
        "sources": b.address_if(call.gathered, "sources"),
        "query_sizes": b.address_if(call.blocks and call.blocks.has_query_sizes, "query_sizes"),
        "block_size": call.blocks and call.blocks.size,
        "padded_head_dim": formats.head_dim,
        "scale_log2": call.scale * LOG2_E,
        "aligned": all(has_16b_rows(view.layout) for view in inputs),
    }


def _launch(b: PlanBuilder, formats: Formats, block_n: int, params: dict[str, Any], query_tiles: int) -> None:
    """A CTA takes a run of tiles, which is as long as leaves the SMs evenly loaded."""
    extent, problem = b.part.extent, params["problem"]
    value_heads = extent.key_heads // params["value_share"] if params["value_out"] else 0
    key_tiles = problem.tile_slots(problem.keys, block_n)

    def grid(query_runs: int, key_runs: int) -> int:
        return extent.batch * (extent.heads * query_runs + (extent.key_heads + value_heads) * key_runs)

    tokens_per_sm = grid(query_tiles, key_tiles) * block_n // b.card.multiprocessors
    longest = _MOST_RUN_TILES if _has_runs(formats) and not problem.spans else 1
    run_tiles = min(max(tokens_per_sm // _TOKENS_IN_EVEN_SHARES, 1), longest)
    runs = {"query_runs": ceil_div(query_tiles, run_tiles), "key_runs": ceil_div(key_tiles, run_tiles)}
    program = _program(formats, block_n, b.filter is not None, b.card)
    value_ctas = extent.batch * value_heads * runs["key_runs"]
    b.launch(program, grid(**runs), "QuantizeParams", **params, **runs, run_tiles=run_tiles, value_ctas=value_ctas)


def _for_pooled(params: dict[str, Any], regrouping: Regrouping, formats: Formats, block_n: int) -> dict[str, Any]:
    """The same means and balances, so that the scores of pooled keys are on a par with the others'."""
    first_key, first_tile = regrouping.first_pooled, regrouping.first_pooled // block_n
    value, key_bias = params["value_out"], params["key_bias"]
    return params | {
        "problem": params["problem"]._replace(keys=regrouping.pooled, key_lengths=None),
        "kv_repeat": 1,
        "key": regrouping.pooled_keys,
        "value": regrouping.pooled_values,
        "key_order": None,
        "visible_keys": regrouping.pooled_visible,
        "weighted_keys": regrouping.pooled_visible,
        "key_out": params["key_out"].from_token(first_tile if formats.fp4 else first_key),
        "value_out": value and value.from_token(first_tile if formats.transposes_v else first_key),
        "tile_scales": params["tile_scales"].from_token(first_tile),
        "key_bias": key_bias and key_bias._replace(data=key_bias.data.plus(4 * first_key)),
    }


def _reserve_operands(
    b: PlanBuilder, formats: Formats, block_n: int, keys: int, value_heads: int
) -> tuple[Array, Array, Array | None]:
    call, (batch, key_heads, _), heads = b.call, b.part.extent, b.part.extent.heads
    if formats.recipe:
        # QAT's loops see no groups, so every query head gets its own K and V.
        return (
            b.scratch(batch, heads, call.queries, 2 * formats.head_dim, 2),
            b.scratch(batch, heads, keys, 2 * formats.head_dim, 2),
            b.scratch(batch, heads, keys, 2 * formats.head_dim_v, 2),
        )
    kv_tiles, row_bytes = b.problem.tile_slots(keys, block_n), formats.qk_row_bytes
    query = b.scratch(batch, heads, call.queries, row_bytes)
    if formats.fp4:
        key = b.scratch(batch, key_heads, kv_tiles, formats.with_block_scales(block_n) * row_bytes)
    else:
        key = b.scratch(batch, key_heads, keys, row_bytes)
    if formats.transposes_v:
        return query, key, b.scratch(batch, value_heads, kv_tiles, math.prod(formats.v_tile(block_n)))
    if formats.quantizes_v:
        return query, key, b.scratch(batch, value_heads, keys, formats.v_tile(block_n)[1])
    return query, key, None


def _has_runs(formats: Formats) -> bool:
    """With wider tokens the work of finding them matters less, and a loop has too few registers."""
    return max(formats.head_dim, formats.head_dim_v) <= 64 and not formats.fp4 and formats.input != "float"


def _program(formats: Formats, block_n: int, has_tolerance: bool, card: Card) -> Program:
    threads = 4 * block_n
    constants = format_constants(formats, block_n) | {"HAS_TOLERANCE": has_tolerance, "HAS_RUNS": _has_runs(formats)}
    if formats.fp4:
        shared_bytes = 24 * threads // 32 + 4 * block_n * (formats.head_dim_v + 4)
        return program_for("prepare/quantize_fp4", threads, shared_bytes, **constants, CTAS_PER_SM=2)
    shared_bytes = 16 * threads // 32 + max(block_n * (formats.head_dim_v + 16), balance_side_bytes(formats))
    few_registers = max(formats.head_dim, formats.head_dim_v) <= 128 and formats.input != "float"
    if formats.balances and "cp_async" in card.arch.lacks:  # The balance then passes through registers.
        few_registers = False
    ctas_per_sm = min((1024 if few_registers else 512) // threads, 4)
    return program_for("prepare/quantize", threads, shared_bytes, **constants, CTAS_PER_SM=ctas_per_sm)
