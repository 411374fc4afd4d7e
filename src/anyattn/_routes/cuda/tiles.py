"""Tile shapes, and the tables of the two forward loops. A call gets the first of its table that fits the GPU.

The tables count the registers of a thread's large arrays. Their limits are where ptxas starts to spill.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anyattn._routes.cuda.formats import FASTVIDEO_BLOCK_N, FP4_BLOCK_N, TYPE_BITS, Formats, round_up
from anyattn._spec.archs import Card

DECODING_BLOCK_M = 64
SLOT_QUERIES = 64
"""Those of a slot of the backward pass's row statistics, and of a tile of dQ's sums."""
_MAX_TMA_BOX_ROWS = 256
_DRIVER_SMEM = 1024  # The driver keeps so many bytes of an SM's shared memory for each CTA.
_BARRIER_SMEM = {"wgmma": 512, "mma": 128}  # For a pipeline's mbarriers and what its stages say of their tiles.


class Grads(enum.Flag):
    """The gradients that one launch computes."""

    NONE, Q, K, V, MASK = 0, 1, 2, 4, 8

    @property
    def transposed(self) -> bool:
        """Whether its rows are keys, and it iterates over queries."""
        return bool(self & (Grads.K | Grads.V))

    @property
    def sums_dq(self) -> bool:
        """Whether its CTAs add up dQ between them."""
        return self.transposed and Grads.Q in self


@dataclass(frozen=True)
class Tiles:
    block_m: int
    block_n: int
    threads: int
    stages: int
    ctas_per_sm: int = 1
    pipelines: int = 1
    """The query tiles that a CTA of `wgmma` works on at once, each with its own stages."""
    pv_width: int = 128
    """The channels of V in one `wgmma`."""
    pingpong: bool = False
    """Whether the warpgroups of a `wgmma` pipeline take turns at QK."""
    overlap_pv: bool = False
    """Whether the softmax overlaps a PV: in `wgmma`, that of the step before."""
    row_sum_by_gemm: bool = False
    """Whether V has extra channels of ones, so that PV also gives `row_sum`."""
    sched_barriers: bool = True
    """Whether branches keep ptxas from hoisting loads and MMAs so far that it spills."""
    kv_tiles_per_step: int = 1
    tma: bool = False
    """Whether K and V are loaded by TMA, as they always are in `wgmma`, and not by `cp.async`."""
    q_in_registers: bool = False
    """Whether `mma` keeps Q in registers, so that K and V can have its shared memory."""
    dq_buffers: int = 0
    """In a backward pass that sums dQ, the tiles of it that can wait in shared memory for their turn."""

    @classmethod
    def of_warpgroups(cls, groups: int, block_n: int, stages: int, pipelines: int = 1, **options: Any) -> Tiles:
        """The producer is a warpgroup where it must give its registers away by `setmaxnreg`, and otherwise a warp."""
        consumers = groups * pipelines
        threads = 160 if consumers == 1 else 128 * (consumers + 1)
        return cls(64 * groups, block_n, threads, stages, pipelines=pipelines, tma=True, **options)


class MmaShape(NamedTuple):
    warps: int
    m_tiles_per_warp: int
    """Of 16 rows. With two, a warp reads each K and V fragment from shared memory half as often."""
    block_n: int
    ctas_per_sm: int

    def tiles(self, stages: int, **options: Any) -> Tiles:
        block_m = 16 * self.warps * self.m_tiles_per_warp
        return Tiles(block_m, self.block_n, 32 * self.warps, stages, self.ctas_per_sm, **options)


# Those with eight warps on an SM come first, since one warp's softmax then overlaps another's MMAs.
MMA_SHAPES = [
    MmaShape(*shape)
    for shape in (
        *((4, 2, 64, 2), (4, 2, 32, 2), (4, 1, 64, 2), (8, 1, 64, 1), (4, 1, 32, 2), (8, 1, 32, 1)),
        *((4, 1, 64, 1), (4, 1, 32, 1), (4, 1, 16, 1)),
    )
]

# With no cp.async. Here too those with eight warps on an SM come first.
STAGED_SHAPES = [
    MmaShape(*shape)
    for shape in (
        *((4, 2, 64, 2), (8, 1, 128, 1), (4, 1, 64, 2), (8, 1, 64, 1), (4, 2, 32, 2), (4, 1, 32, 2), (8, 1, 32, 1)),
        *((4, 1, 64, 1), (4, 1, 32, 1), (4, 1, 16, 1)),
    )
]


class Extras(NamedTuple):
    """What a call's mask and Mods need beside `acc_s`."""

    mask_bytes: int = 0
    """Of an element of a mask that differs between rows, or 0."""
    mod_registers: int = 0

    def registers(self, block_n: int) -> int:
        return block_n * self.mask_bytes // 8 + self.mod_registers


@functools.cache
def forward_tiles(
    route: str, formats: Formats, extras: Extras, card: Card, decoding: bool, masked: bool, block_size: int | None
) -> tuple[Tiles, ...]:
    """All that fit, the likely fastest first. `block_size` is that of the call's `Blocks`."""
    recipe_block_n = FASTVIDEO_BLOCK_N if formats.recipe == "fastvideo" else FP4_BLOCK_N
    if route == "wgmma":
        table = _forward_wgmma(formats, extras, block_size)
    elif "cp_async" in card.arch.lacks:
        table = _forward_staged(formats, extras, card)
    else:
        table = _forward_mma(formats, extras, card, has_tables=masked or block_size is not None)
    return tuple(
        tiles
        for tiles in table
        if (tiles.block_m == DECODING_BLOCK_M or not decoding)
        and (tiles.block_n == recipe_block_n or not (formats.fp4 or formats.recipe))
        and fits_gpu(tiles, forward_smem(route, formats, tiles), card, block_size)
    )


def fits_gpu(tiles: Tiles, smem: int, card: Card, block_size: int | None) -> bool:
    within_block = block_size is None or block_size % tiles.block_m == block_size % tiles.block_n == 0
    return within_block and tiles.ctas_per_sm * (smem + _DRIVER_SMEM) <= card.shared_bytes + _DRIVER_SMEM


def _forward_wgmma(formats: Formats, extras: Extras, block_size: int | None) -> Iterator[Tiles]:
    """With three warpgroups, one's softmax overlaps the others' GEMMs. With fewer, each overlaps its own if it can."""
    outputs = 2 if formats.recipe else 1  # QAT also accumulates the unrounded output.
    acc_o, quantized_v = outputs * formats.head_dim_v // 2, formats.quantizes_v
    row_sum_by_gemm = formats.pv == "e4m3"
    roomy = not quantized_v or (row_sum_by_gemm and not any(extras))
    pv_width = 128 if not quantized_v else 64 if acc_o <= 64 or roomy else 32
    fits_three = outputs == 1 and acc_o <= 64 and not any(extras) and (not quantized_v or formats.transposes_v)
    two_take_turns = outputs == 1 and not (quantized_v or any(extras)) and acc_o in (16, 32, 128)  # as measured

    # No block of a sparse call has 192 rows, so each of three warpgroups gets a pipeline and a list of its own.
    if block_size and fits_three and quantized_v:
        block_n = min(block_size, 128)
        if block_size == 64 and formats.head_dim in (64, 128):
            two_tiles: dict[str, Any] = {"kv_tiles_per_step": 2, "sched_barriers": False}
            for stages in (3, 2):
                yield Tiles.of_warpgroups(1, 64, stages, pipelines=3, pv_width=64, row_sum_by_gemm=True, **two_tiles)
        width = 64 if block_n == 128 or formats.head_dim_v == 96 else 128  # No wgmma here has 96 channels and 8 ones.
        for stages in (3, 2, 1):
            yield Tiles.of_warpgroups(1, block_n, stages, 3, pv_width=width, row_sum_by_gemm=True)
    elif block_size == 64 and fits_three:
        yield Tiles.of_warpgroups(1, 64, 2, pipelines=3, overlap_pv=True)
        yield Tiles.of_warpgroups(1, 64, 1, ctas_per_sm=3)

    for groups, block_n in ((3, 128), (2, 128), (2, 64), (2, 32), (1, 128), (1, 64), (1, 32)):
        in_qk = block_n // 2 + extras.registers(block_n)
        p = outputs * formats.f16_splits * block_n * TYPE_BITS[formats.pv] // 64
        # With quantized V, PV goes to an accumulator of its own before it is scaled into `acc_o`.
        in_pv = p + quantized_v * min(pv_width, acc_o) // (2 if row_sum_by_gemm and acc_o > 64 else 1)
        if groups == 3:
            fits = fits_three and acc_o > 16
        else:
            fits = acc_o + max(in_qk, in_pv) <= (192 if roomy else 160) or groups * block_n == 32
        most_in_all, most_acc_o = (160, 64) if quantized_v else (192, 128)
        if groups == 3:
            most_in_all = 0 if formats.quantizes_qk else 128
        options: dict[str, Any] = {
            "pv_width": pv_width,
            "pingpong": groups == 3 or (groups == 2 and two_take_turns),
            "overlap_pv": acc_o + in_qk + in_pv <= most_in_all and acc_o <= most_acc_o,
            "row_sum_by_gemm": row_sum_by_gemm,
            "sched_barriers": groups < 3,
        }
        yield from (Tiles.of_warpgroups(groups, block_n, stages, **options) for stages in (4, 2) if fits)


def _forward_mma(formats: Formats, extras: Extras, card: Card, has_tables: bool) -> Iterator[Tiles]:
    """`has_tables` says that the call has a mask or block lists."""
    outputs = 2 if formats.recipe else 1
    plain = outputs == 1 and not any(extras)
    # In 99 KiB, two CTAs of head dim 128 have room for only 32 keys each, and pay for a softmax step too often.
    unquantized = formats.qk == formats.pv == formats.input
    if plain and unquantized and formats.head_dim == formats.head_dim_v == 128 and card.shared_bytes < 128 * 1024:
        yield MmaShape(8, 1, 128, 1).tiles(stages=1, sched_barriers=False, overlap_pv=True)

    can_use_tma = "tma" in card.has and plain and formats.f16_splits == 1 and not formats.fp4
    ways = (card.arch.tma_default, not card.arch.tma_default) if can_use_tma else (False,)
    # At head dim 64 the softmax is the limit. Tiles of 128 keys halve its steps, and a third CTA hides more of them.
    if plain and not (formats.quantizes_v or has_tables) and formats.head_dim == formats.head_dim_v == 64:
        for tma, ctas in itertools.product(ways, (3, 2)):
            if ctas == 2 or tma or not formats.quantizes_qk:  # cp.async and scales together need more registers.
                yield MmaShape(4, 1, 128, ctas).tiles(stages=1, tma=tma, sched_barriers=False, overlap_pv=True)
    for tma, shape in itertools.product(ways, MMA_SHAPES):
        block_n = shape.block_n
        accumulators = shape.m_tiles_per_warp * outputs * (formats.head_dim_v + formats.f16_splits * block_n) // 2
        registers = accumulators + extras.registers(block_n)
        fills_an_mma = block_n * TYPE_BITS[formats.pv] >= 256
        fits_a_box = not tma or formats.v_tile(block_n)[0] <= _MAX_TMA_BOX_ROWS
        # For sm_100, NVRTC 12.8 spills int8's scales beside an `acc_o` of more than 128 registers.
        tight = "tcgen05" in card.has and formats.qk == "i8" and shape.m_tiles_per_warp * formats.head_dim_v > 256
        most_registers = 184 if tight or formats.f16_splits > 1 else 192
        if fills_an_mma and fits_a_box and (registers <= most_registers or block_n == 16):
            sched_barriers = not (tma and card.arch.verified and formats.qk == "i8")
            options = {"sched_barriers": sched_barriers, "tma": tma, "overlap_pv": registers <= 128}
            yield from (shape.tiles(stages, **options) for stages in (2, 1))


def _forward_staged(formats: Formats, extras: Extras, card: Card) -> Iterator[Tiles]:
    """`mma` with a tile of K or V in flight in registers. Q goes there too if shared memory has no room for it."""
    for shape in STAGED_SHAPES:
        block_n, tiles = shape.block_n, shape.tiles(stages=1)
        q_in_registers = not fits_gpu(tiles, forward_smem("mma", formats, tiles), card, None)
        q = q_in_registers * formats.qk_row_bytes // 8
        in_flight = block_n * max(formats.qk_row_bytes, formats.v_tile(block_n)[1]) // (4 * tiles.threads)
        accumulators = (formats.head_dim_v + formats.f16_splits * block_n) // 2
        registers = shape.m_tiles_per_warp * (accumulators + q + extras.registers(block_n)) + in_flight
        if registers <= (192 if formats.f16_splits > 1 else 184) or (block_n == 16 and not q_in_registers):
            roomy = registers <= 160
            yield replace(tiles, q_in_registers=q_in_registers, overlap_pv=roomy, sched_barriers=not roomy)


def forward_smem(route: str, formats: Formats, tiles: Tiles) -> int:
    v_rows, v_row_bytes = formats.v_tile(tiles.block_n)
    q, k = (
        round_up(formats.with_block_scales(rows) * formats.qk_row_bytes, 1024)
        for rows in (tiles.block_m, tiles.kv_tiles_per_step * tiles.block_n)
    )
    v = round_up(tiles.kv_tiles_per_step * (v_rows + 8 * tiles.row_sum_by_gemm) * v_row_bytes, 1024)
    return loop_smem(route, tiles, resident=max(q - k - v, 0) if tiles.q_in_registers else q, stage=k + v)


def loop_smem(route: str, tiles: Tiles, resident: int, stage: int) -> int:
    pipeline = resident + tiles.stages * stage + _BARRIER_SMEM[route]
    return (tiles.pipelines - 1) * round_up(pipeline, 1024) + pipeline
