"""The shape of a block's work in each family: the first of a table that fits the card's registers and memory."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn._routes.kernel_route.formats import TYPE_BYTES, Formats, round_up
from anyattn._spec.cards import Card

DECODING_ROWS = 64
_BLOCK_RESERVE = 1024  # of shared memory, which the driver keeps for each block
_BOOKKEEPING = {"wgmma": 512, "mma": 64}


@dataclass(frozen=True)
class Tiles:
    rows: int
    keys: int
    threads: int
    stages: int
    blocks: int = 1
    """How many share a multiprocessor."""
    switches: tuple[tuple[str, int], ...] = ()
    """Further constants of the family's kernel."""


def shared_bytes(route: str, formats: Formats, tiles: Tiles) -> int:
    value_rows, value_row_bytes = formats.value_tile(tiles.keys)
    value_rows += 8 * dict(tiles.switches).get("SUM_BY_PRODUCT", 0)
    stage = round_up(tiles.keys * formats.key_row_bytes, 1024) + round_up(value_rows * value_row_bytes, 1024)
    return round_up(tiles.rows * formats.key_row_bytes, 1024) + tiles.stages * stage + _BOOKKEEPING[route]


def tiles_for(route: str, formats: Formats, card: Card, decoding: bool, hooked: bool) -> Tiles:
    """`hooked` says whether a mask, a cap or slopes need registers of their own."""
    table = (_wgmma_table if route == "wgmma" else _mma_table)(formats, hooked)
    return next(
        tiles
        for tiles in table
        if (tiles.rows == DECODING_ROWS or not decoding)
        and tiles.blocks * (shared_bytes(route, formats, tiles) + _BLOCK_RESERVE) <= card.shared_bytes + _BLOCK_RESERVE
    )


def _weight_registers(formats: Formats, keys: int) -> int:
    return formats.parts * keys * TYPE_BYTES[formats.value] // 8


def wgmma_tiles(groups: int, keys: int, stages: int, *, channels: int = 128, **switches: bool) -> Tiles:
    constants = {"SUM_BY_PRODUCT": False, "OVERLAP": False, "TAKE_TURNS": False, "QUERY_IN_REGISTERS": False}
    constants |= {name.upper(): value for name, value in switches.items()}
    threads = 160 if groups == 1 else 128 * (groups + 1)
    return Tiles(64 * groups, keys, threads, stages, switches=(("CHANNELS", channels), *constants.items()))


def _wgmma_table(formats: Formats, hooked: bool) -> list[Tiles]:
    table = []
    for groups, keys in ((3, 128), (2, 128), (2, 64), (2, 32), (1, 128), (1, 64), (1, 32)):
        channels = 64 if formats.prepares_values and (groups == 3 or formats.value_size > 128) else 128
        sums = min(channels, formats.value_size) // 2 if formats.prepares_values else 0
        registers = formats.value_size // 2 + max(keys // 2, sums + _weight_registers(formats, keys))
        if registers + 24 * hooked <= (128 if groups == 3 else 192):
            table.append(wgmma_tiles(groups, keys, 2, channels=channels))
    return table


def mma_tiles(warps: int, strips: int, keys: int, stages: int, blocks: int) -> Tiles:
    return Tiles(16 * warps * strips, keys, 32 * warps, stages, blocks)


def _mma_table(formats: Formats, hooked: bool) -> list[Tiles]:
    shapes = [(4, 2, 64, 2), (4, 2, 32, 2), (4, 1, 64, 2), (8, 1, 64, 1), (4, 1, 32, 2), (8, 1, 32, 1)]
    shapes += [(4, 1, 64, 1), (4, 1, 32, 1), (4, 1, 16, 1)]
    return [
        mma_tiles(warps, strips, keys, stages, blocks)
        for warps, strips, keys, blocks in shapes
        if strips * (formats.value_size + keys) // 2 <= 192
        for stages in (2, 1)
    ]
