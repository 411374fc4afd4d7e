"""The tile tables of the backward loops, and of the mask's gradient. They count registers as `tiles.py` does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from anyattn._routes.cuda.formats import Formats
from anyattn._routes.cuda.tiles import MMA_SHAPES, SLOT_QUERIES, Extras, Grads, MmaShape, Tiles, fits_gpu, loop_smem
from anyattn._spec.archs import Card

_MOST_REGISTERS = 192
_MOST_ACCUMULATED = 160  # of those, for gradients that live through the loop


@functools.cache
def fitting(
    route: str, formats: Formats, extras: Extras, card: Card, grads: Grads, block_size: int | None
) -> tuple[Tiles, ...]:
    """All that fit, the likely fastest first."""
    if route == "wgmma" and not extras.mod_registers and extras.mask_bytes <= 2:
        extras = Extras()  # A mask of up to 16 bits finds room beside `acc_s`.
    # dQ's fifth product takes the registers that S and dP have left.
    accumulated = (formats.head_dim * (grads is not Grads.V) + formats.head_dim_v * (Grads.V in grads)) // 2

    def has_registers(tiles: Tiles) -> bool:
        if grads is Grads.MASK:
            return True
        m_tiles = 1 if route == "wgmma" else 2 * tiles.block_m // tiles.threads
        s_and_dp = tiles.block_n // (2 if grads is Grads.V else 1)
        registers = m_tiles * (accumulated + s_and_dp) + extras.registers(tiles.block_n)
        if route == "wgmma" and tiles.block_m == 192:
            return registers <= 128 and not any(extras)
        is_least = m_tiles == 1 and tiles.block_n <= 32 and accumulated <= 128
        return (registers <= _MOST_REGISTERS and accumulated <= _MOST_ACCUMULATED) or is_least

    return tuple(
        tiles
        for tiles in _table(route, formats, extras, card, grads)
        if has_registers(tiles)
        and (tiles.block_n <= SLOT_QUERIES or not grads.transposed)
        and fits_gpu(tiles, smem(route, formats, tiles, grads), card, block_size)
    )


def _table(route: str, formats: Formats, extras: Extras, card: Card, grads: Grads) -> Iterator[Tiles]:
    if grads is Grads.MASK:  # It has one stage, so other CTAs must hide its loads.
        for block_n, ctas_per_sm in ((64, 2), (32, 2), (32, 1)):
            yield MmaShape(4, 1, block_n, ctas_per_sm).tiles(stages=1)
    elif grads.sums_dq:
        if route == "wgmma" and formats.head_dim <= 128:
            yield from (Tiles.of_warpgroups(2, SLOT_QUERIES, stages, dq_buffers=2) for stages in (4, 2))
    elif route == "wgmma":
        if grads is Grads.Q:  # It has one accumulator less, which leaves room for three.
            yield Tiles.of_warpgroups(3, 64, 4)
        for (groups, pipelines), block_n, stages in itertools.product(((2, 1), (1, 2), (1, 1)), (128, 64, 32), (4, 3, 2)):
            yield Tiles.of_warpgroups(groups, block_n, stages, pipelines)
    else:
        yield from (shape.tiles(stages=2, sched_barriers=not card.arch.verified or any(extras)) for shape in MMA_SHAPES)


def smem(route: str, formats: Formats, tiles: Tiles, grads: Grads) -> int:
    token = 2 * (formats.head_dim + formats.head_dim_v)
    resident = tiles.block_m * (2 * formats.head_dim if grads is Grads.V else token)
    if grads.sums_dq:  # dS for each warpgroup, and dQ
        resident += tiles.block_m // 64 * 2 * tiles.block_m * tiles.block_n
        resident += tiles.dq_buffers * 4 * tiles.block_n * formats.head_dim
    loop = loop_smem(route, tiles, resident, stage=tiles.block_n * (token + 8 * grads.transposed))
    return max(loop, 4 * tiles.block_m * (tiles.block_n + 1)) if grads is Grads.MASK else loop
