"""The shape of a block's work in each family: the first of a table that fits the card's registers and memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyattn._routes.cuda.formats import FASTVIDEO_KEYS, FP4_KEYS, TYPE_BITS, Formats, round_up
from anyattn._spec.archs import Card

DECODING_ROWS = 64
_MOST_COPIED_ROWS = 256  # in one box of the copy engine
_BLOCK_RESERVE = 1024  # of shared memory, which the driver keeps for each block
_BOOKKEEPING = {"wgmma": 512, "mma": 120}
# Warps, strips, keys and blocks. Two strips halve the reads of shared memory, and eight warps on a multiprocessor hide
# each other's softmax.
_MMA_SHAPES = (
    *((4, 2, 64, 2), (4, 2, 32, 2), (4, 1, 64, 2), (8, 1, 64, 1), (4, 1, 32, 2), (8, 1, 32, 1)),
    *((4, 1, 64, 1), (4, 1, 32, 1), (4, 1, 16, 1)),
)


@dataclass(frozen=True)
class Tiles:
    block_m: int
    block_n: int
    threads: int
    stages: int
    ctas_per_sm: int = 1
    """How many share a multiprocessor."""
    pipelines: int = 1
    """The tiles that a block of `wgmma` works on at once."""
    pv_width: int = 128
    """In one `wgmma` with the values."""
    overlap_pv: bool = False
    """Whether weighing overlaps the product with the values: in `wgmma`, that of the step before."""
    sum_by_product: bool = False
    """Whether rows of ones among the values sum the weights."""
    sched_barriers: bool = True
    """Whether branches keep the assembler from starting loads and products so early that it spills."""
    kv_tiles_per_step: int = 1
    """The key tiles in a step of `wgmma`."""
    tma: bool = False
    """Whether keys and values come by the copy engine, as they always do in `wgmma`."""

    @classmethod
    def of_warpgroups(cls, groups: int, keys: int, stages: int, pipelines: int = 1, **options: Any) -> Tiles:
        """The producer is a warpgroup where it must give its registers away, and otherwise a warp."""
        consumers = groups * pipelines
        threads = 160 if consumers == 1 else 128 * (consumers + 1)
        return cls(64 * groups, keys, threads, stages, pipelines=pipelines, tma=True, **options)

    @classmethod
    def of_warps(cls, warps: int, strips: int, keys: int, stages: int, blocks: int, **options: Any) -> Tiles:
        return cls(16 * warps * strips, keys, 32 * warps, stages, blocks, **options)


class Hooks(NamedTuple):
    """The features that need registers beside the scores."""

    mask_bytes: int
    """Of an element of a mask that differs between rows, or 0."""
    mod_registers: int

    def registers(self, keys: int) -> int:
        return keys * self.mask_bytes // 8 + self.mod_registers


def shared_bytes(route: str, formats: Formats, tiles: Tiles) -> int:
    value_rows, value_row_bytes = formats.value_tile(tiles.block_n)
    value_rows += 8 * tiles.sum_by_product
    queries, keys = (
        round_up(formats.with_block_scales(rows) * formats.key_row_bytes, 1024)
        for rows in (tiles.block_m, tiles.kv_tiles_per_step * tiles.block_n)
    )
    return _block_bytes(
        route, tiles, queries, keys + round_up(tiles.kv_tiles_per_step * value_rows * value_row_bytes, 1024)
    )


def _block_bytes(route: str, tiles: Tiles, own_rows: int, stage: int) -> int:
    team = own_rows + tiles.stages * stage + _BOOKKEEPING[route]
    return (tiles.pipelines - 1) * round_up(team, 1024) + team


@functools.cache
def forward_tiles(
    route: str, formats: Formats, hooks: Hooks, card: Card, decoding: bool, block: int | None
) -> tuple[Tiles, ...]:
    """All that fit, the likely fastest first. A tile lies within one `block` of a sparse call."""
    keys = FASTVIDEO_KEYS if formats.recipe == "fastvideo" else FP4_KEYS if formats.fp4 or formats.recipe else None
    table = _wgmma_table(formats, hooks, block) if route == "wgmma" else _mma_table(formats, hooks, card)
    return tuple(
        tiles
        for tiles in table
        if (tiles.block_m == DECODING_ROWS or not decoding)
        and keys in (None, tiles.block_n)
        and _fits(tiles, shared_bytes(route, formats, tiles), card, block)
    )


def _fits(tiles: Tiles, shared: int, card: Card, block: int | None) -> bool:
    within_block = block is None or block % tiles.block_m == block % tiles.block_n == 0
    return within_block and tiles.ctas_per_sm * (shared + _BLOCK_RESERVE) <= card.shared_bytes + _BLOCK_RESERVE


# The counts of registers below are of a thread's large arrays. Their limits are where the assembler starts to spill.


def _wgmma_table(formats: Formats, hooks: Hooks, block: int | None) -> Iterator[Tiles]:
    """Three warpgroups hide each other's softmax. With fewer, each overlaps its own with its products if it can."""
    outputs = 2 if formats.recipe else 1
    out, prepared = outputs * formats.head_dim_v // 2, formats.prepares_values
    sum_by_product = formats.value == "e4m3"
    roomy = not prepared or (sum_by_product and not any(hooks))
    channels = 128 if not prepared else 64 if out <= 64 or roomy else 32
    light = outputs == 1 and out <= 64 and not any(hooks) and (not prepared or formats.values_by_channel)
    # No block has rows for three warpgroups, so each of the three follows a list of its own.
    if block and light and prepared:
        keys = min(block, 128)
        if block == 64 and formats.head_dim in (64, 128):
            yield Tiles.of_warpgroups(
                1, 64, 2, 3, pv_width=64, sum_by_product=True, kv_tiles_per_step=2, sched_barriers=False
            )
        for stages in (3, 2, 1):
            yield Tiles.of_warpgroups(1, keys, stages, 3, pv_width=128 * 64 // keys, sum_by_product=True)
    elif block == 64 and light:
        yield Tiles.of_warpgroups(1, 64, 2, pipelines=3, overlap_pv=True)
        yield Tiles.of_warpgroups(1, 64, 1, ctas_per_sm=3)
    for groups, keys in ((3, 128), (2, 128), (2, 64), (2, 32), (1, 128), (1, 64), (1, 32)):
        scores = keys // 2 + hooks.registers(keys)
        weights = outputs * formats.f16_splits * keys * TYPE_BITS[formats.value] // 64
        values = weights + prepared * min(channels, out) // (2 if sum_by_product and out > 64 else 1)
        if groups == 3:
            fits = light and out > 16
        else:
            fits = out + max(scores, values) <= (192 if roomy else 160) or groups * keys == 32
        overlap = (
            groups < 3 and out + scores + values <= (160 if prepared else 192) and out <= (64 if prepared else 128)
        )
        options = {
            "pv_width": channels,
            "overlap_pv": overlap,
            "sum_by_product": sum_by_product,
            "sched_barriers": groups < 3,
        }
        yield from (Tiles.of_warpgroups(groups, keys, stages, **options) for stages in (4, 2) if fits)


def _mma_table(formats: Formats, hooks: Hooks, card: Card) -> Iterator[Tiles]:
    outputs = 2 if formats.recipe else 1
    # The copy engine is the faster on Hopper. On 12.x it has never run, so only `anyattn tune` chooses it there.
    has_engine = "tma" in card.has and formats.f16_splits == outputs == 1 and not (formats.fp4 or any(hooks))
    engines = (card.arch.tma_default, not card.arch.tma_default) if has_engine else (False,)
    # In 99 KiB, two blocks of head dim 128 have room for only 32 keys each, and pay for a softmax step too often.
    raw = formats.key == formats.value == formats.input and outputs == 1 and not any(hooks)
    if raw and formats.head_dim == formats.head_dim_v == 128 and card.shared_bytes < 128 * 1024:
        yield Tiles.of_warps(8, 1, 128, 1, 1, sched_barriers=False, overlap_pv=True)
    for tma, (warps, strips, keys, blocks) in itertools.product(engines, _MMA_SHAPES):
        registers = strips * outputs * (formats.head_dim_v + formats.f16_splits * keys) // 2 + hooks.registers(keys)
        deep_enough = keys * TYPE_BITS[formats.value] >= 256
        copyable = not tma or formats.value_tile(keys)[0] <= _MOST_COPIED_ROWS
        if deep_enough and copyable and (registers <= (192 if formats.f16_splits == 1 else 184) or keys == 16):
            sched_barriers = not (tma and card.arch.verified and formats.key == "i8")
            options = {"sched_barriers": sched_barriers, "tma": tma, "overlap_pv": registers <= 128}
            yield from (Tiles.of_warps(warps, strips, keys, stages, blocks, **options) for stages in (2, 1))


def backward_shared_bytes(route: str, formats: Formats, tiles: Tiles, transposed: bool) -> int:
    token = 2 * (formats.head_dim + formats.head_dim_v)
    return _block_bytes(route, tiles, tiles.block_m * token, tiles.block_n * token + 1024 * transposed)


@functools.cache
def backward_tiles(
    route: str, formats: Formats, hooks: Hooks, card: Card, transposed: bool, block: int | None
) -> tuple[Tiles, ...]:
    if route == "wgmma":
        # A mask of up to 16 bits finds room beside the scores.
        hooks = hooks if hooks.mod_registers or hooks.mask_bytes > 2 else Hooks(0, 0)
        # Without the values' gradient there are registers for a third warpgroup.
        table = [] if transposed or any(hooks) else [Tiles.of_warpgroups(3, 64, 4)]
        shapes = ((2, 1), (1, 2))
        table += [
            Tiles.of_warpgroups(groups, keys, stages, pipelines)
            for groups, pipelines in shapes
            for keys in (128, 64, 32)
            for stages in (4, 2)
        ]
    else:
        sched_barriers = not card.arch.verified or any(hooks)
        table = [Tiles.of_warps(*shape[:3], 2, shape[3], sched_barriers=sched_barriers) for shape in _MMA_SHAPES[:-1]]

    def fits(tiles: Tiles) -> bool:
        strips = 1 if route == "wgmma" else 2 * tiles.block_m // tiles.threads
        sums = (formats.head_dim + transposed * formats.head_dim_v) // 2
        registers = strips * (sums + tiles.block_n) + hooks.registers(tiles.block_n)
        return (
            (registers <= 192 or (strips, tiles.block_n) == (1, 32))
            and (tiles.block_n <= 64 or not transposed)
            and _fits(tiles, backward_shared_bytes(route, formats, tiles, transposed), card, block)
        )

    return tuple(filter(fits, table))
