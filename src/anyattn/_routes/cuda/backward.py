"""The backward pass as a list of steps. Every sum has a fixed order, so gradients repeat bit for bit."""

from __future__ import annotations

from typing import Any, NamedTuple

from anyattn._jit.launch import Address
from anyattn._routes.cuda import config, tma
from anyattn._routes.cuda.arrays import QKV, Array, View, gradient_layout, is_16b_aligned
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.formats import Formats, ceil_div, round_up
from anyattn._routes.cuda.loop import Loop, schedule
from anyattn._routes.cuda.passes import backward_passes
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.cuda.steps import dq_sums
from anyattn._routes.cuda.steps.align import aligned
from anyattn._routes.cuda.steps.block_lists import Chains, empty_chains, list_tiles
from anyattn._routes.cuda.steps.mask_grad import sum_mask_gradient
from anyattn._routes.cuda.steps.mask_tiles import classify_mask_tiles
from anyattn._routes.cuda.steps.shift_rows import shift_rows
from anyattn._routes.cuda.steps.varlen import index_sequences
from anyattn._routes.cuda.tiles import SLOT_QUERIES, Grads
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout

GRADIENTS = ("grad_query", "grad_key", "grad_value")
SLOTS = ("output", "lse", "grad_output", "grad_lse", *GRADIENTS)
"""What a backward plan has after the forward plan's inputs: four more inputs, and its outputs."""


class QatArrays(NamedTuple):
    """What only QAT's backward loops have. `FwdParams` and `BwdParams` say what they hold."""

    key_bias: Array | None = None
    grad_key_bias: Array | None = None
    running_max: Array | None = None


class _Operands(NamedTuple):
    query: tma.Operand
    grad_output: tma.Operand
    key: tma.Operand
    value: tma.Operand
    row_fields: dict[str, Any]
    """What `BwdParams` has for each query."""


def backward_plan(call: Call, card: Card, route: str) -> Plan:
    """Its last output is the mask's gradient, or None."""
    b = index_sequences(PlanBuilder.start(call, card, *SLOTS, "grad_mask"))
    layouts = [gradient_layout(layout) for layout in (call.query, call.key, call.value)]

    def of_slice(b: PlanBuilder) -> None:
        dq, dk, dv = (b.view(name, layout).array for name, layout in zip(GRADIENTS, layouts, strict=True))
        backward(b, route, b.qkv(), dq, dk, dv, QatArrays())

    grad_mask = Layout.dense(call.mask.shape, call.mask.dtype) if call.mask and call.mask_needs_grad else None
    if grad_mask:  # It sums over heads, so it takes them all at once.
        with b.temporaries():
            variant = config.backward_candidates(call, card, "mma", Grads.MASK)[0]
            *arrays, row_fields = _operands(b, b.qkv(), variant.formats)
            sum_mask_gradient(b, Loop.of(b, variant), [each.array for each in arrays], row_fields, grad_mask)
    if backward_passes(call, card, route)[0].grads.sums_dq:
        b.in_slices(of_slice, cut_groups=False)
    else:  # Its scratch memory is small beside the gradients.
        of_slice(b)
    if call.has_key_lengths or call.sequences is not None:
        _zero_key_padding(b, b.view("grad_key", layouts[1]).array, b.view("grad_value", layouts[2]).array)
    return b.finish(*layouts, grad_mask)


def backward(
    b: PlanBuilder, route: str, qkv: QKV, grad_query: Array, grad_key: Array, grad_value: Array, qat: QatArrays
) -> None:
    """For a slice of whole groups of heads."""
    passes = backward_passes(b.call, b.card, route)
    counters = dq_sums.reserve_counters(b) if passes[0].grads.sums_dq else None
    operands, chains = _operands(b, qkv, passes[0].formats, counters), empty_chains(b)
    fwd = {"lse": b.per_query("lse"), "key_bias": qat.key_bias}
    bwd = {"grad_value": grad_value, "grad_key_bias": qat.grad_key_bias, "running_max": qat.running_max}
    for variant in passes:
        sums = counters and dq_sums.reserve(b, variant, counters, chains)
        out = grad_key if variant.grads.transposed else grad_query
        _main_loop(b, Loop.of(b, variant), operands, chains, fwd | {"out": out}, bwd, sums)
        if sums:
            dq_sums.store(b, sums, grad_query)


def _operands(b: PlanBuilder, qkv: QKV, formats: Formats, counters: Address | None = None) -> _Operands:
    extent, grad_output = b.part.extent, b.view("grad_output", b.call.output)

    def operand(view: View, heads: int) -> tma.Operand:
        head_dim = view.layout.shape[3]
        return tma.Operand(aligned(b, view, heads), heads, 2, head_dim, 2 * round_up(head_dim, 32))

    q, do = operand(qkv.query, extent.heads), operand(grad_output, extent.heads)
    k, v = operand(qkv.key, extent.key_heads), operand(qkv.value, extent.key_heads)
    any_shift = b.reserve(4) if b.call.mask and b.call.mask.dtype.is_floating_point else None
    row_stats = _row_stats(b, formats, grad_output, counters, any_shift)
    shifts = shift_rows(b, q.array, k.array, row_stats, any_shift) if any_shift else {}
    return _Operands(q, do, k, v, {"row_stats": row_stats, **shifts})


def _row_stats(
    b: PlanBuilder, formats: Formats, grad_output: View, counters: Address | None, any_shift: Address | None
) -> Array:
    """Each query's LSE and its delta, `rowsum(dO * O)`."""
    call, extent, slots = b.call, b.part.extent, b.problem.tile_slots(b.call.queries, SLOT_QUERIES)
    row_stats = b.scratch(extent.batch, extent.heads, slots, 8 * SLOT_QUERIES)
    b.launch(
        config.program_for(
            "prepare/bwd_preprocess", 4 * SLOT_QUERIES, Input=formats.input, HEAD_DIM_V=formats.head_dim_v
        ),
        extent.batch * extent.heads * slots,
        "BwdPreprocessParams",
        problem=b.problem,
        out=b.view("output", call.output).array,
        grad_out=grad_output.array,
        lse=b.per_query("lse"),
        grad_lse=b.per_query("grad_lse"),
        row_stats=row_stats,
        counters=counters,
        any_shift=any_shift,
        query_tiles=slots,
        aligned=is_16b_aligned(call.output) and call.head_dim_v % 8 == 0,
    )
    return row_stats


def _zero_key_padding(b: PlanBuilder, grad_key: Array, grad_value: Array) -> None:
    program = config.program_for("prepare/zero_key_padding", 1024)
    grid = b.call.batch * ceil_div(b.call.keys, program.threads // 32)  # A warp takes a token.
    b.launch(program, grid, "ZeroKeyPaddingParams", problem=b.problem, grad_key=grad_key, grad_value=grad_value)


def _main_loop(
    b: PlanBuilder,
    loop: Loop,
    operands: _Operands,
    chains: Chains | None,
    fwd: dict[str, Any],
    bwd: dict[str, Any],
    sums: dq_sums.DqSums | None,
) -> None:
    """A CTA keeps a tile of `resident` in shared memory while `streamed` passes. The dicts are fields of the params."""
    resident, streamed = (operands.query, operands.grad_output), (operands.key, operands.value)
    tile_lists, _ = list_tiles(b, loop, chains=chains)
    mask = classify_mask_tiles(b, loop, tile_lists)
    if loop.problem.transposed:  # A tile of keys meets all the query heads of its group in turn.
        loop, resident, streamed = loop._replace(tiling=loop.tiling._replace(group_tiles=1)), streamed, resident
    grid, fields = schedule(b, loop)
    fields |= {"query": resident[0].array, "key": streamed[0].array, "value": streamed[1].array}
    # A later pass fills the SMs that the one before leaves idle, unless it reads what a launch between them wrote.
    is_later = Grads.Q not in loop.variant.grads
    fields["starts_early"] = is_later and not (tile_lists or mask.params or "tiles_taken" in fields or b.call.recipe)
    params = bwd | operands.row_fields | {"grad_out": resident[1].array}
    if sums:
        fields, params = fields | {"tiles_taken": sums.tiles_taken}, params | sums.arrays
    params["fwd"] = fields | fwd | mask.params | {"tile_lists": tile_lists}
    program = config.backward(loop.variant)
    if loop.variant.route == "mma":
        b.launch(program, grid, "BwdParams", **params)
    else:
        b.launch(program, grid, "BwdTmaParams", **tma.backward_maps(loop, resident, streamed), bwd=params)
