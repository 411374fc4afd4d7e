"""The tile tables of the backward loops, and of the mask's gradient. They count registers as `tiles.py` does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from anyattn._routes.cuda.formats import Formats
from anyattn._routes.cuda.tiles import MMA_SHAPES, SLOT_QUERIES, Extras, Grads, MmaShape, Tiles, fits_gpu, loop_smem
from anyattn._spec.archs import Card

_MOST_REGISTERS = 192
_MOST_ACCUMULATED = 160  # of those, for the gradients, which live through the loop
_FREED_BY_LATE_DV = 24


@functools.cache
def fitting(
    route: str, formats: Formats, extras: Extras, card: Card, grads: Grads, block_size: int | None
) -> tuple[Tiles, ...]:
    """All that fit, the likely fastest first."""
    if route == "wgmma" and not extras.mod_registers and extras.mask_bytes <= 2:
        extras = Extras()  # A mask of up to 16 bits finds room beside `acc_s`.
    table: Iterator[Tiles]
    if grads is Grads.MASK:  # It has one stage, so other CTAs must hide its loads.
        table = (MmaShape(4, 1, *shape).tiles(stages=1) for shape in ((64, 2), (32, 2), (32, 1)))
    elif grads.sums_dq:
        table = _summing_dq(route, formats, extras)
    else:
        table = (
            tiles
            for tiles in _one_pass(route, extras, card, grads)
            if _has_registers(route, tiles, formats, extras, grads)
        )
    return tuple(tiles for tiles in table if fits_gpu(tiles, smem(route, formats, tiles, grads), card, block_size))


def _summing_dq(route: str, formats: Formats, extras: Extras) -> Iterator[Tiles]:
    """The fifth product takes the registers that S and dP have left."""
    plain = (formats.head_dim + formats.head_dim_v) // 2 + SLOT_QUERIES
    registers = plain + extras.registers(SLOT_QUERIES) + 16 * bool(formats.recipe)  # QAT rounds a copy of P.
    if route == "wgmma" and formats.head_dim <= 128 and max(plain, registers - _FREED_BY_LATE_DV) <= _MOST_REGISTERS:
        overlap = registers == plain or registers < _MOST_REGISTERS
        for stages in (4, 2):
            yield Tiles.of_warpgroups(2, SLOT_QUERIES, stages, dq_buffers=2, overlap_pv=overlap)


def _one_pass(route: str, extras: Extras, card: Card, grads: Grads) -> Iterator[Tiles]:
    if route == "mma":
        yield from (shape.tiles(stages=2, sched_barriers=not card.arch.verified or any(extras)) for shape in MMA_SHAPES)
        return
    if grads is Grads.Q and not any(extras):  # It has one accumulator less, which leaves room for three.
        yield Tiles.of_warpgroups(3, 64, 4, overlap_pv=True)
    for (groups, pipelines), block_n, stages in itertools.product(((2, 1), (1, 2), (1, 1)), (128, 64, 32), (4, 3, 2)):
        if block_n <= SLOT_QUERIES or not grads.transposed:
            yield Tiles.of_warpgroups(groups, block_n, stages, pipelines, overlap_pv=True)


def _has_registers(route: str, tiles: Tiles, formats: Formats, extras: Extras, grads: Grads) -> bool:
    m_tiles = 1 if route == "wgmma" else 2 * tiles.block_m // tiles.threads
    accumulated = (formats.head_dim * (grads is not Grads.V) + formats.head_dim_v * (Grads.V in grads)) // 2
    s_and_dp = tiles.block_n // (2 if grads is Grads.V else 1)
    registers = m_tiles * (accumulated + s_and_dp) + extras.registers(tiles.block_n)
    if tiles.block_m == 192:
        return registers <= 128
    is_least = m_tiles == 1 and tiles.block_n <= 32 and accumulated <= 128
    return (registers <= _MOST_REGISTERS and accumulated <= _MOST_ACCUMULATED) or is_least


def smem(route: str, formats: Formats, tiles: Tiles, grads: Grads) -> int:
    token = 2 * (formats.head_dim + formats.head_dim_v)
    resident = tiles.block_m * (2 * formats.head_dim if grads is Grads.V else token)
    if grads.sums_dq:  # dS for each warpgroup, and dQ
        resident += tiles.block_m // 64 * 2 * tiles.block_m * tiles.block_n
        resident += tiles.dq_buffers * 4 * tiles.block_n * formats.head_dim
    loop = loop_smem(route, tiles, resident, stage=tiles.block_n * (token + 8 * grads.transposed))
    return max(loop, 4 * tiles.block_m * (tiles.block_n + 1)) if grads is Grads.MASK else loop
