"""Gathers what the quantizing kernels need to know of each head of each sequence.

They subtract K's mean over its tokens, which shifts all scores of a row alike, so the softmax does not change. For int8
they also balance Q against K, as `_kernels/prepare/balance.cuh` explains.
"""

from __future__ import annotations

from typing import Any

from anyattn._jit.program import Program
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.formats import Formats, round_up
from anyattn._routes.cuda.steps.mask_tiles import Biases
from anyattn._spec.archs import Card

_CTA_CHANNELS = 32
_BALANCE_DIM_STEP = 64
_KEYS_PER_SPLIT, _MOST_SPLITS = 1024, 16


def balance_side_bytes(formats: Formats) -> int:
    """`sizeof(BalanceSide)`."""
    return 3 * 4 * round_up(formats.head_dim, _BALANCE_DIM_STEP) + 16


def with_statistics(b: PlanBuilder, formats: Formats, params: dict[str, Any], biases: Biases | None) -> dict[str, Any]:
    """`params` are fields of `QuantizeParams`. Returns them with those that the launches here fill."""
    weighted_keys = find_weighted_keys(b, formats, params, biases) if biases else None
    params = params | {"weighted_keys": weighted_keys or params["visible_keys"]}
    if formats.recipe == "fastvideo" or formats.lossless:  # They subtract no mean.
        return params
    return _with_balances(b, formats, params) if formats.balances else _with_means(b, formats, params)


def _with_means(b: PlanBuilder, formats: Formats, params: dict[str, Any]) -> dict[str, Any]:
    """K's means, and in fp4 Q's too."""
    sequences, extent = b.problem.span_count or b.part.extent.batch, b.part.extent
    params = params | {
        "key_means": b.scratch(sequences, extent.key_heads, 1, 4 * formats.head_dim),
        "query_means": b.scratch(sequences, extent.heads, 1, 4 * formats.head_dim) if formats.fp4 else None,
    }
    grid = sequences * (extent.key_heads + extent.heads * formats.fp4) * formats.head_dim // _CTA_CHANNELS
    b.launch(program_for("prepare/channel_means", 256, 12 * 256, Input=formats.input), grid, "QuantizeParams", **params)
    return params


def _with_balances(b: PlanBuilder, formats: Formats, params: dict[str, Any]) -> dict[str, Any]:
    sequences, heads = b.problem.span_count or b.part.extent.batch, b.part.extent.heads
    splits = min(max(b.call.keys // (b.call.sequences or 1) // _KEYS_PER_SPLIT, 1), _MOST_SPLITS)
    balance_dim = round_up(formats.head_dim, _BALANCE_DIM_STEP)
    params = params | {
        "key_ranges": b.scratch(sequences, heads, splits, 8 * formats.head_dim),
        "key_splits": splits,
        "balances": b.scratch(sequences, heads, 1, 2 * balance_side_bytes(formats)),
    }
    ranges = program_for(
        "prepare/key_ranges", 256, 8 * 256, Input=formats.input, CTAS_PER_SM=3, HAS_TOLERANCE=b.filter is not None
    )
    b.launch(ranges, sequences * heads * splits * formats.head_dim // _CTA_CHANNELS, "QuantizeParams", **params)
    b.launch(_balance_program(formats, balance_dim, b.card), sequences * heads, "QuantizeParams", **params)
    return params


def _balance_program(formats: Formats, balance_dim: int, card: Card) -> Program:
    """A quad takes a sampled token. Where shared memory is short, half as many must do."""

    def shared_bytes(warps: int) -> int:
        # Two samples, and for each channel a Range and each warp's four statistics.
        return 2048 + (warps * 4 + 2) * 4 * balance_dim

    warps = 16 if shared_bytes(16) <= card.shared_bytes else 8
    constants: dict[str, str | int] = {"Input": formats.input, "HEAD_DIM": balance_dim}
    return program_for("prepare/balance_channels", 32 * warps, shared_bytes(warps), **constants)


def find_weighted_keys(b: PlanBuilder, formats: Formats, params: dict[str, Any], biases: Biases) -> Array | None:
    """A byte for each key, or None if a score function could make up any gap in the mask."""
    bounds: dict[str, object] = {}
    for mod in b.call.mods:
        if (bound := mod.bound(b)) is None:
            return None
        bounds |= bound
    batch, heads, _ = b.part.extent
    flags = b.scratch(batch, heads, 1, round_up(b.call.keys, 16))
    b.launch(
        program_for("prepare/find_weighted_keys", 1024, 128, Input=formats.input),
        batch * heads,
        "FindWeightedKeysParams",
        quantize=params | {"weighted_keys": flags},
        **biases._asdict(),
        **bounds,
    )
    return flags
