"""The operand types and padded head dims of a call, and the sizes that follow from them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from anyattn._spec.archs import Card
from anyattn._spec.call import Call
from anyattn._spec.precisions import INPUT, NVFP4, PRECISIONS, Arithmetic, Precision

TYPE_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "float", torch.bool: "bool"}
TYPE_BITS = {"e2m1": 4, "i8": 8, "e4m3": 8, "f16": 16, "bf16": 16, "float": 32}
FP4_BLOCK_N = 64
"""The KV tile of nvfp4-v1."""
FASTVIDEO_BLOCK_N = 32


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


@dataclass(frozen=True)
class Formats:
    """An `Arithmetic`, which says what most fields mean, for one call's dtype and head dims."""

    input: str
    head_dim: int
    """Padded, like `head_dim_v`."""
    head_dim_v: int
    qk: str
    pv: str
    pv_accum: str | None = None
    f16_splits: int = 1
    unit_scaled: bool = False
    recipe: str | None = None
    """In QAT, the rounding that its bf16 operands have been through."""

    @property
    def fp4(self) -> bool:
        return self.qk == "e2m1"

    @property
    def quantizes_qk(self) -> bool:
        return self.qk != self.input

    @property
    def lossless(self) -> bool:
        """Whether quantizing only scales bf16 into f16, by powers of two."""
        return (self.input, self.qk) == ("bf16", "f16")

    @property
    def balances(self) -> bool:
        """Whether Q and K are balanced against each other, which gives each query head a K of its own."""
        return self.qk == "i8"

    @property
    def quantizes_v(self) -> bool:
        return self.pv_accum is not None

    @property
    def transposes_v(self) -> bool:
        """The MMAs of 8 bits and fewer cannot transpose an operand, so V is stored by channel."""
        return TYPE_BITS[self.pv] <= 8

    @property
    def qk_row_bytes(self) -> int:
        return self.f16_splits * self.head_dim * TYPE_BITS[self.qk] // 8

    def with_block_scales(self, rows: int) -> int:
        """NVFP4's scales, a byte for 16 values, take an eighth as much room as its values."""
        return rows + rows // 8 if self.fp4 else rows

    def v_tile(self, block_n: int) -> tuple[int, int]:
        """The rows in a tile of V, and the bytes in a row."""
        if not self.transposes_v:
            return block_n, self.f16_splits * self.head_dim_v * 2
        return self.with_block_scales(self.head_dim_v), block_n * TYPE_BITS[self.pv] // 8


def formats_for(call: Call, card: Card, route: str, precision: str) -> Formats:
    """For a call that `support.refusal` lets through."""
    flags = card.has | {route, *["fp32_input"] * (call.dtype == torch.float32)}
    # Pages are read in place, so there the MMA's wrapper converts each fragment.
    if call.dtype == torch.bfloat16 and "bf16_mma" in card.arch.lacks and call.page_table is None:
        flags |= {"bf16_as_f16"}
    arithmetic = PRECISIONS[precision].arithmetic(flags)
    assert arithmetic is not None
    formats = _formats(call, PRECISIONS[precision], arithmetic)
    # A TMA copy starts at a multiple of 128 bytes. One of fewer than four tokens does so only in panels that wide.
    if route == "wgmma" and call.page_table is not None and call.page_table.shape[1] > 1 and call.key.shape[2] % 4:
        return replace(formats, head_dim=round_up(call.head_dim, 64), head_dim_v=round_up(call.head_dim_v, 64))
    return formats


def qat_formats(call: Call) -> Formats:
    """What QAT rounds its operands to, on any GPU. It then holds them in bf16."""
    return _formats(call, PRECISIONS["fp4"], NVFP4)


def _formats(call: Call, precision: Precision, arithmetic: Arithmetic) -> Formats:
    given = TYPE_NAMES[call.dtype]
    head_dim, head_dim_v = (round_up(each, precision.head_dim_step) for each in (call.head_dim, call.head_dim_v))
    qk, pv = (given if name == INPUT else name for name in arithmetic[:2])
    return Formats(given, head_dim, head_dim_v, qk, pv, *arithmetic[2:], recipe=call.recipe)
