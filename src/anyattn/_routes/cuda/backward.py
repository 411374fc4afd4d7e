"""The backward pass as a list of steps.

One loop runs twice: over K and V for dQ, and then transposed, over Q and dO, for dK and dV. That computes S twice, but
needs no atomics, so gradients repeat bit for bit.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from anyattn._routes.cuda import config, tma
from anyattn._routes.cuda.arrays import QKV, Array, View, gradient_layout, is_16b_aligned
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.formats import round_up
from anyattn._routes.cuda.loop import Loop, schedule
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.cuda.steps.align import aligned
from anyattn._routes.cuda.steps.block_lists import Chains, empty_chains, list_tiles
from anyattn._routes.cuda.steps.mask_tiles import classify_mask_tiles
from anyattn._routes.cuda.steps.varlen import index_sequences
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

GRADIENTS = ("grad_query", "grad_key", "grad_value")
SLOTS = ("output", "lse", "grad_output", "grad_lse", *GRADIENTS)
"""What a backward plan has after `Tensors`: four more inputs, and its outputs."""


class QatArrays(NamedTuple):
    """What only QAT's backward loops have. `FwdParams` and `BwdParams` say what they hold."""

    key_bias: Array | None = None
    grad_key_bias: Array | None = None
    running_max: Array | None = None


def backward_plan(call: Call, card: Card, route: str) -> Plan:
    """Its scratch memory is small beside the gradients, so it takes all the heads at once."""
    b = index_sequences(PlanBuilder.start(call, card, *SLOTS))
    layouts = [gradient_layout(layout) for layout in (call.query, call.key, call.value)]
    dq, dk, dv = (b.view(name, layout).array for name, layout in zip(GRADIENTS, layouts, strict=True))
    backward(b, route, b.qkv(), dq, dk, dv, QatArrays())
    # No CTA takes the keys past a sequence's length.
    has_gaps = call.has_key_lengths or call.sequences is not None
    return b.finish(*layouts, zeroed=(1, 2) if has_gaps else ())


def backward(
    b: PlanBuilder, route: str, qkv: QKV, grad_query: Array, grad_key: Array, grad_value: Array, qat: QatArrays
) -> None:
    """For a slice of whole groups of heads."""
    call, extent = b.call, b.part.extent
    dq_loop, dkv_loop = (
        Loop.of(b, config.backward_variant(call, b.card, route, transposed), transposed=transposed)
        for transposed in (False, True)
    )
    grad_output, stats_tile = b.view("grad_output", call.output), dkv_loop.variant.tiles.block_n
    row_stats = _preprocess(b, dq_loop, grad_output, stats_tile)

    def operand(view: View, heads: int) -> tma.Operand:
        head_dim = view.layout.shape[3]
        return tma.Operand(aligned(b, view, heads), heads, 2, head_dim, 2 * round_up(head_dim, 32))

    q, k, v = operand(qkv.query, extent.heads), operand(qkv.key, extent.key_heads), operand(qkv.value, extent.key_heads)
    do = operand(grad_output, extent.heads)
    chains = empty_chains(b)

    fwd = {"lse": b.per_query("lse"), "key_bias": qat.key_bias}
    bwd = {
        "grad_value": grad_value,
        "row_stats": row_stats,
        "row_stats_tile": stats_tile,
        "grad_key_bias": qat.grad_key_bias,
        "running_max": qat.running_max,
    }
    _main_loop(b, dq_loop, (q, do), (k, v), chains, fwd | {"out": grad_query}, bwd)
    _main_loop(b, dkv_loop, (k, v), (q, do), chains, fwd | {"out": grad_key}, bwd)


def _preprocess(b: PlanBuilder, loop: Loop, grad_output: View, tile: int) -> Array:
    """Each query's LSE and its delta, `rowsum(dO * O)`, in tiles that the dK/dV loop loads whole."""
    call, extent, formats = b.call, b.part.extent, loop.variant.formats
    tiles = loop.problem.tile_slots(call.queries, tile)
    row_stats = b.scratch(extent.batch, extent.heads, tiles, 8 * tile)
    constants: dict[str, Any] = {"Input": formats.input, "HEAD_DIM_V": formats.head_dim_v, "BLOCK_N": tile}
    b.launch(
        config.program_for("prepare/bwd_preprocess", 4 * tile, **constants),
        extent.batch * extent.heads * tiles,
        "BwdPreprocessParams",
        problem=loop.problem,
        out=b.view("output", call.output).array,
        grad_out=grad_output.array,
        lse=b.per_query("lse"),
        grad_lse=b.per_query("grad_lse"),
        row_stats=row_stats,
        query_tiles=tiles,
        aligned=is_16b_aligned(call.output) and call.head_dim_v % 8 == 0,
    )
    return row_stats


def _main_loop(
    b: PlanBuilder,
    loop: Loop,
    resident: tuple[tma.Operand, tma.Operand],
    streamed: tuple[tma.Operand, tma.Operand],
    chains: Chains | None,
    fwd: dict[str, Any],
    bwd: dict[str, Any],
) -> None:
    """A CTA keeps a tile of `resident` in shared memory while `streamed` passes. The dicts are fields of the params."""
    transposed = bool(loop.problem.transposed)
    tile_lists, _ = list_tiles(b, loop, chains=chains)
    mask = classify_mask_tiles(b, loop, tile_lists)
    if transposed:  # A tile of keys meets all the query heads of its group in turn.
        loop = loop._replace(tiling=loop.tiling._replace(group_tiles=1))
    grid, fields = schedule(b, loop)
    operands = {"query": resident[0].array, "key": streamed[0].array, "value": streamed[1].array}
    params = bwd | {
        "grad_out": resident[1].array,
        "fwd": fields | operands | fwd | mask.params | {"tile_lists": tile_lists},
    }
    program = config.backward(loop.variant, transposed)
    if loop.variant.route == "mma":
        b.launch(program, grid, "BwdParams", **params)
    else:
        b.launch(
            program, grid, "BwdTmaParams", **tma.backward_maps(loop, resident, streamed, bwd["row_stats"]), bwd=params
        )
