"""The arithmetic that each card uses for each precision. `parts/formats.cuh` is the kernels' side of this."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from anyattn._spec.call import Call
from anyattn._spec.cards import Card

TYPE_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "float", torch.bool: "bool"}
TYPE_BYTES = {"i8": 1, "e4m3": 1, "f16": 2, "bf16": 2, "float": 4}


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


@dataclass(frozen=True)
class Formats:
    """Types have their names in the kernels."""

    input: str
    size: int
    """Padded to a multiple of 32, like `value_size`."""
    value_size: int
    key: str
    """What the tensor cores read of queries and keys."""
    value: str
    tile_sum: str | None = None
    """The type in which a tile of prepared values is summed, or None if the caller's values are read as they are."""
    parts: int = 1
    """2 where a number is an f16 and its remainder."""
    unit_scaled: bool = False
    """Whether e4m3 products take the block-scaled instruction."""

    @property
    def prepares_keys(self) -> bool:
        return self.key != self.input

    @property
    def prepares_values(self) -> bool:
        return self.tile_sum is not None

    @property
    def values_by_channel(self) -> bool:
        return TYPE_BYTES[self.value] == 1

    @property
    def key_row_bytes(self) -> int:
        return self.parts * self.size * TYPE_BYTES[self.key]

    def value_tile(self, keys: int) -> tuple[int, int]:
        """The rows in a tile of values, and the bytes in a row."""
        if not self.values_by_channel:
            return keys, self.parts * self.value_size * 2
        scale_rows = round_up(ceil_div(4 * self.value_size, keys), 8) if self.value == "i8" else 0
        return self.value_size + scale_rows, keys


def formats_for(call: Call, card: Card, route: str, precision: str) -> Formats:
    given = TYPE_NAMES[call.dtype]
    base = (given, round_up(call.size, 32), round_up(call.value_size, 32))
    # These cards multiply at half their rate when the sum is fp32.
    geforce = card.capability in ((8, 6), (8, 9)) or card.capability[0] == 12
    if precision in ("exact", "fp16"):
        if given != "float":
            return Formats(*base, given, given)
        return Formats(*base, "f16", "f16", "float", parts=2 if precision == "exact" else 1)
    if precision == "int8":
        if geforce or given == "float":
            return Formats(*base, "i8", "f16", "f16" if geforce else "float")
        return Formats(*base, "i8", given)
    if route == "wgmma":
        return Formats(*base, "i8", "e4m3", "float")
    if card.target in ("sm_120a", "sm_121a"):
        return Formats(*base, "i8", "e4m3", "float", unit_scaled=True)
    if geforce and card.capability >= (8, 9):
        return Formats(*base, "i8", "e4m3", "f16")
    # Ampere has no FP8, and in the later data-centre cards `mma.sync` converts it to f16.
    return Formats(*base, "i8", "i8", "int")
