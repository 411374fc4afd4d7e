"""One row for each precision: its promise, its limits, and the arithmetic that it gets on each GPU."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

INPUT = "input"
"""Stands for the type of the caller's own 16-bit tensors, which then need no conversion."""


class Arithmetic(NamedTuple):
    """What the tensor cores read. Types have their names in the kernels, whose side of this is `_kernels/formats/`."""

    qk: str
    """The type of Q and K."""
    pv: str
    """The type of P and V."""
    pv_accum: str | None = None
    """The type in which one KV tile's PV is summed before it is rescaled, or None for one running fp32 sum."""
    f16_splits: int = 1
    """2 where each number is an f16 and its f16 remainder."""
    unit_scaled: bool = False
    """Whether e4m3 takes the block-scaled MMA with scales of 1, which has an fp32 accumulator at the full rate."""


@dataclass(frozen=True)
class Precision:
    name: str
    bits: int
    """It rounds operands to so many bits. Inputs that have no more run exact."""
    error_limit: float
    """The relative L2 error that it promises on unit Gaussians. That of `exact` depends on the dtype, and is 0 here."""
    formats: tuple[tuple[Set[str], Arithmetic], ...]
    """The first whose flags all hold wins. Flags are those of `Arch.has`, the route's name and "fp32_input".

    "bf16_as_f16" says that the inputs are bf16, which the GPU's tensor cores cannot read.
    """
    tuned_for: tuple[str, ...] = ()
    """The inputs for which `anyattn tune` times it: "16-bit" or "fp32"."""
    quantize_cost: int = 0
    """Quantizing reads and writes each token once, which takes as long as meeting so many other tokens."""
    head_dim_step: int = 32
    """Head dims are padded to a multiple of this."""
    min_head_dim: int = 1
    """Below this it misses its error limit, and only a forced route runs it."""
    max_head_dim: int | None = None
    """Set where it takes less than the kernels do."""
    substitute: str | None = None
    """The finer precision that serves where this one cannot."""

    def arithmetic(self, flags: Set[str]) -> Arithmetic | None:
        return next((arithmetic for needs, arithmetic in self.formats if needs <= flags), None)


_ANY: Set[str] = frozenset()
_INT8_FORMATS = (
    ({"fast_f16_accum"}, Arithmetic("i8", "f16", "f16")),
    ({"fp32_input"}, Arithmetic("i8", "f16", "float")),
    (_ANY, Arithmetic("i8", INPUT)),
)
NVFP4 = Arithmetic("e2m1", "e2m1", "float")

PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision(
            "exact",
            bits=64,
            error_limit=0.0,
            formats=(
                ({"fp32_input"}, Arithmetic("f16", "f16", "float", f16_splits=2)),
                ({"bf16_as_f16"}, Arithmetic("f16", "f16", "float")),
                (_ANY, Arithmetic(INPUT, INPUT)),
            ),
            tuned_for=("16-bit", "fp32"),
        ),
        Precision(
            "fp16",
            bits=16,
            error_limit=0.001,
            formats=(({"fp32_input"}, Arithmetic("f16", "f16", "float")), (_ANY, Arithmetic(INPUT, INPUT))),
            tuned_for=("fp32",),
        ),
        Precision(
            "int8",
            bits=8,
            error_limit=0.013,
            formats=_INT8_FORMATS,
            tuned_for=("16-bit",),
            quantize_cost=900,
        ),
        Precision(
            "fp8",
            bits=8,
            error_limit=0.041,
            formats=(
                ({"wgmma"}, Arithmetic("i8", "e4m3", "float")),
                ({"block_scaled_mma"}, Arithmetic("i8", "e4m3", "float", unit_scaled=True)),
                ({"fp8_mma"}, Arithmetic("i8", "e4m3", "f16")),
                # Before 8.9 there is no FP8, and on data-centre GPUs `mma.sync` converts it to f16. Integers cannot
                # stand in for it, as `_kernels/formats/int8.cuh` explains.
                *_INT8_FORMATS,
            ),
            tuned_for=("16-bit",),
            quantize_cost=1350,
        ),
        # It is not tuned, since its KV tile is part of its recipe.
        Precision(
            "fp4",
            bits=4,
            error_limit=0.21,
            formats=(({"block_scaled_mma"}, NVFP4),),
            head_dim_step=64,
            min_head_dim=32,  # Padded and rotated, fewer channels repeat each other, and so do their rounding errors.
            max_head_dim=128,
            substitute="fp8",
        ),
    )
}
"""From the finest to the coarsest."""


def in_effect(precision: str, input_bytes: int) -> str:
    """`precision`, or "exact" if inputs of this width have nothing for it to round."""
    return precision if PRECISIONS[precision].bits < 8 * input_bytes else "exact"


def finest_alike(precision: str, flags: Set[str]) -> str:
    """The finest precision of as many bits that has this one's arithmetic under these flags."""
    asked = PRECISIONS[precision]
    alike = (each for each in up_to(precision) if each.bits == asked.bits)
    return next(each.name for each in alike if each.arithmetic(flags) == asked.arithmetic(flags))


def up_to(precision: str) -> list[Precision]:
    """Those that a call which allows `precision` may get, from the finest."""
    return list(PRECISIONS.values())[: list(PRECISIONS).index(precision) + 1]


def tuned_for(inputs: str) -> tuple[str, ...]:
    return tuple(name for name, precision in PRECISIONS.items() if inputs in precision.tuned_for)
