"""What a call's kernels are compiled for, and the `config.cuh` that says so.

A new batch size, head count or length needs no new kernel, except that decoding has its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from anyattn._jit.program import Program
from anyattn._mods import Dropout, Mod, cuda_source
from anyattn._routes.cuda import backward_tiles, pages
from anyattn._routes.cuda import tiles as tile_tables
from anyattn._routes.cuda.arrays import byte_strides
from anyattn._routes.cuda.formats import TYPE_NAMES, Formats, formats_for
from anyattn._routes.cuda.tiles import Grads, Tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout

SOURCES = Path(__file__).parents[2] / "_kernels"
MOST_DECODING_QUERIES = 16


def is_decoding(call: Call) -> bool:
    if call.page_table is not None:  # By the average, since no result may depend on `max_seqlen_q`.
        return call.queries <= MOST_DECODING_QUERIES * call.page_table.shape[0]
    return call.queries <= MOST_DECODING_QUERIES and call.sequences is None and call.blocks is None


@dataclass(frozen=True)
class Variant:
    route: str
    formats: Formats
    tiles: Tiles
    decoding: bool
    """Whether CTAs split the keys, and a tile packs the heads of a group if they share K."""
    mask: str | None
    """The type of its elements."""
    mask_has_rows: bool
    """Whether the mask differs between the rows of a tile."""
    lists: bool
    """Whether the call is block-sparse."""
    mods: tuple[type[Mod], ...]
    """In the order in which they apply."""
    output: str
    wide_stores: bool
    """Whether four channels of the output can be written at once."""
    may_fix_max: bool = False
    """Whether the call allows `fixed_max`."""
    has_tolerance: bool = False
    """Whether it serves only some heads, and can run a sample pass."""
    regrouped: bool = False
    """Whether its tokens are in an order of their own, with pooled keys after them."""
    grads: Grads = Grads.NONE
    """What a backward pass computes."""
    page_size: int = 0
    """0 unless K and V are paged."""

    @property
    def fixed_max(self) -> bool:
        """Whether plain tiles keep `row_max` as it is, as `_kernels/attention/softmax.cuh` explains.

        In `mma`, a warp with two M tiles lacks the registers. In `wgmma`, it slows integer QK at head dim 128.
        """
        if self.route == "wgmma":
            return self.may_fix_max and (self.formats.qk, self.formats.head_dim) != ("i8", 128)
        return self.may_fix_max and 2 * self.tiles.block_m == self.tiles.threads

    @property
    def may_rest(self) -> bool:
        """Whether a warpgroup of the forward `wgmma` loop skips the steps in which it has no rows or sees no keys."""
        plain = not (self.lists or self.has_tolerance or self.grads or self.mask or self.mods or self.formats.recipe)
        # Its checks cost these forms 3% to 5%, which is more than they gain.
        is_fp32_as_f16 = (self.formats.input, self.formats.qk, self.formats.f16_splits) == ("float", "f16", 1)
        gains = not is_fp32_as_f16 and (self.formats.quantizes_qk or not 128 < self.formats.head_dim_v < 256)
        # A paged tile's rows belong to several heads, so a later row is not always a later query.
        return self.route == "wgmma" and self.tiles.block_m > 64 and plain and gains and not self.page_size

    @property
    def v_by_query_head(self) -> bool:
        """Whether each query head has a quantized V of its own, as `_kernels/attention/kv_source.cuh` explains."""
        return self.formats.balances and self.formats.quantizes_v and (self.mask is not None or self.lists)


def variant_for(call: Call, card: Card, route: str, precision: str) -> Variant:
    return candidates(call, card, route, precision)[0]


def candidates(call: Call, card: Card, route: str, precision: str) -> list[Variant]:
    """One for each tile shape that fits, the likely fastest first."""
    # A decoding tile may hold several query heads, and in fp4 each of those has its own key bias.
    decoding = is_decoding(call) and not formats_for(call, card, route, precision).fp4 and call.recipe is None
    wide_stores = call.head_dim_v % 4 == 0 and (decoding or call.output.strides[3] == 1)
    choose_tiles = functools.partial(tile_tables.forward_tiles, decoding=decoding, masked=call.mask is not None)
    found = _variants(call, card, route, precision, call.mask, choose_tiles, decoding=decoding, wide_stores=wide_stores)
    return found if call.page_table is None else pages.variants_from(found, call, card)


def backward_candidates(call: Call, card: Card, route: str, grads: Grads) -> list[Variant]:
    mask = call.mask.transposed() if call.mask and grads.transposed else call.mask
    wide_stores = call.head_dim % 4 == call.head_dim_v % 4 == 0
    choose_tiles = functools.partial(backward_tiles.fitting, grads=grads)
    variants = _variants(call, card, route, "exact", mask, choose_tiles, decoding=False, wide_stores=wide_stores)
    return [replace(variant, grads=grads) for variant in variants]


def _variants(
    call: Call,
    card: Card,
    route: str,
    precision: str,
    mask: Layout | None,
    choose_tiles: Callable[..., tuple[Tiles, ...]],
    *,
    decoding: bool,
    wide_stores: bool,
) -> list[Variant]:
    """`mask` is transposed so that its rows are the kernel's."""
    formats = formats_for(call, card, route, precision)
    mod_registers = max((mod.registers for mod in call.mods), default=0) + Dropout.registers * bool(call.dropout_p)
    _, by_head, by_query, _ = (0, 0, 0, 0) if mask is None else byte_strides(mask)
    mask_has_rows = bool(by_query or (decoding and by_head))
    extras = tile_tables.Extras(mask.dtype.itemsize if mask and mask_has_rows else 0, mod_registers)
    has_range = formats.pv == "bf16" and not formats.quantizes_v and formats.recipe is None
    has_range = has_range and "bf16_mma" not in card.arch.lacks  # Converting each fragment leaves no registers for it.
    has_plain_tiles = not (decoding or mask_has_rows or call.mods)
    # For gradients, a row that one key dominates should give that key's value exactly, which takes a P of 1.
    may_fix_max = has_range and has_plain_tiles and not (call.as_in_training or call.may_precede_backward)
    with_tiles = functools.partial(
        Variant,
        route,
        formats,
        decoding=decoding,
        mask=None if mask is None else TYPE_NAMES[mask.dtype],
        mask_has_rows=mask_has_rows,
        lists=call.blocks is not None,
        mods=tuple(map(type, call.all_mods)),
        output="float" if decoding else formats.input,
        wide_stores=wide_stores,
        may_fix_max=may_fix_max,
    )
    return list(
        map(with_tiles, choose_tiles(route, formats, extras, card, block_size=call.blocks and call.blocks.size))
    )


@functools.cache
def program_for(path: str, threads: int, shared_bytes: int = 0, tail: str = "", /, **constants: str | int) -> Program:
    """The kernel in `_kernels/<path>.cu`, with a `config.cuh` that declares `constants` and ends in `tail`.

    A constant that is a string names a type.
    """
    lines = [
        f"using {key} = {value};"
        if isinstance(value, str)
        else f"constexpr {type(value).__name__} {key} = {str(value).lower()};"
        for key, value in (constants | {"THREADS": threads, "SMEM_BYTES": shared_bytes}).items()
    ]
    folder, _, name = path.rpartition("/")
    return Program(SOURCES, name, "\n".join(["#pragma once", *lines, tail]), threads, shared_bytes, folder)


def format_constants(formats: Formats, block_n: int) -> dict[str, str | int]:
    return {
        "Input": formats.input,
        "ElementQK": formats.qk,
        "ElementV": formats.pv,
        "AccPV": formats.pv_accum or "float",
        "F16_SPLITS": formats.f16_splits,
        "QUANTIZED_V": formats.quantizes_v,
        "HEAD_DIM": formats.head_dim,
        "HEAD_DIM_V": formats.head_dim_v,
        "BLOCK_N": block_n,
        "QAT": formats.recipe is not None,
        "FASTVIDEO": formats.recipe == "fastvideo",
    }


@functools.cache
def forward(variant: Variant) -> Program:
    shared_bytes = tile_tables.forward_smem(variant.route, variant.formats, variant.tiles)
    return _main_loop(f"forward_{variant.route}", variant, shared_bytes)


@functools.cache
def backward(variant: Variant, name: str | None = None) -> Program:
    """`name` is that of another kernel than the loop, with the same tiles."""
    shared_bytes = backward_tiles.smem(variant.route, variant.formats, variant.tiles, variant.grads)
    return _main_loop(name or f"backward_{variant.route}", variant, shared_bytes)


def _main_loop(name: str, variant: Variant, shared_bytes: int) -> Program:
    formats, tiles, grads = variant.formats, variant.tiles, variant.grads
    return program_for(
        name,
        tiles.threads,
        shared_bytes,
        cuda_source(variant.mods),
        TRANSPOSED=grads.transposed,
        GRAD_Q=Grads.Q in grads,
        GRAD_K=Grads.K in grads,
        GRAD_V=Grads.V in grads,
        SUMS_DQ=grads.sums_dq,
        DQ_BUFFERS=tiles.dq_buffers,
        **format_constants(formats, tiles.block_n),
        PV_WIDTH=tiles.pv_width,
        PINGPONG=tiles.pingpong,
        OVERLAP_PV=tiles.overlap_pv,
        ROW_SUM_BY_GEMM=tiles.row_sum_by_gemm,
        FIXED_MAX=variant.fixed_max,
        MAY_REST=variant.may_rest,
        BLOCK_M=tiles.block_m,
        KV_TILES_PER_STEP=tiles.kv_tiles_per_step,
        USE_TMA=tiles.tma,
        Q_IN_REGISTERS=tiles.q_in_registers,
        PIPELINES=tiles.pipelines,
        STAGES=tiles.stages,
        CTAS_PER_SM=tiles.ctas_per_sm,
        UNIT_SCALED_MMA=formats.unit_scaled,
        Mask=variant.mask or "void",
        MASK_HAS_ROWS=variant.mask_has_rows,
        HAS_BLOCK_LISTS=variant.lists,
        HAS_TOLERANCE=variant.has_tolerance,
        REGROUPED=variant.regrouped,
        PAGE_SIZE=variant.page_size,
        DECODING=variant.decoding,
        SCHED_BARRIERS=tiles.sched_barriers,
        Output=variant.output,
        WIDE_STORES=variant.wide_stores,
    )
