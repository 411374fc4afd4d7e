"""The arithmetic that each card uses for each precision. `parts/formats.cuh` is the kernels' side of this."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from anyattn._spec.archs import Card
from anyattn._spec.call import Call
from anyattn._spec.precisions import INPUT, NVFP4, PRECISIONS, Arithmetic, Precision

TYPE_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "float", torch.bool: "bool"}
TYPE_BITS = {"e2m1": 4, "i8": 8, "e4m3": 8, "f16": 16, "bf16": 16, "float": 32}
FP4_KEYS = 64
"""The key tile of nvfp4-v1."""
FASTVIDEO_KEYS = 32


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


@dataclass(frozen=True)
class Formats:
    """Types have their names in the kernels."""

    input: str
    head_dim: int
    """Padded to a multiple of 32, like `head_dim_v`."""
    head_dim_v: int
    key: str
    """What the tensor cores read of queries and keys."""
    value: str
    tile_sum: str | None = None
    """The type in which a tile of prepared values is summed, or None if the caller's values are read as they are."""
    f16_splits: int = 1
    """2 where a number is an f16 and its remainder."""
    unit_scaled: bool = False
    """Whether e4m3 products take the block-scaled instruction."""
    recipe: str | None = None
    """In training for fp4, which rounding it is that bf16 stands for."""

    @property
    def fp4(self) -> bool:
        return self.key == "e2m1"

    @property
    def prepares_keys(self) -> bool:
        return self.key != self.input

    @property
    def prepares_values(self) -> bool:
        return self.tile_sum is not None

    @property
    def values_by_channel(self) -> bool:
        return TYPE_BITS[self.value] <= 8

    @property
    def key_row_bytes(self) -> int:
        return self.f16_splits * self.head_dim * TYPE_BITS[self.key] // 8

    def with_block_scales(self, rows: int) -> int:
        return rows + rows // 8 if self.fp4 else rows

    def value_tile(self, keys: int) -> tuple[int, int]:
        """The rows in a tile of values, and the bytes in a row."""
        if not self.values_by_channel:
            return keys, self.f16_splits * self.head_dim_v * 2
        scale_rows = round_up(ceil_div(4 * self.head_dim_v, keys), 8) if self.value == "i8" else 0
        return self.with_block_scales(self.head_dim_v) + scale_rows, keys * TYPE_BITS[self.value] // 8


def formats_for(call: Call, card: Card, route: str, precision: str) -> Formats:
    """For a call that `support.refusal` lets through."""
    flags = card.has | {route, *["fp32_input"] * (call.dtype == torch.float32)}
    arithmetic = PRECISIONS[precision].arithmetic(flags)
    assert arithmetic is not None
    return _formats(call, PRECISIONS[precision], arithmetic)


def qat_formats(call: Call) -> Formats:
    """What QAT rounds its operands to, on any GPU. It then holds them in bf16."""
    return _formats(call, PRECISIONS["fp4"], NVFP4)


def _formats(call: Call, precision: Precision, arithmetic: Arithmetic) -> Formats:
    given = TYPE_NAMES[call.dtype]
    head_dim, head_dim_v = (round_up(each, precision.head_dim_step) for each in (call.head_dim, call.head_dim_v))
    qk, pv = (given if name == INPUT else name for name in arithmetic[:2])
    return Formats(given, head_dim, head_dim_v, qk, pv, *arithmetic[2:], recipe=call.recipe)
