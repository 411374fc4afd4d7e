"""What is timed, in which order, and for how long."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from anyattn._spec.archs import Card
from anyattn.cli.shapes import Shape

SECONDS = 240
"""Work that has begun is finished, so a run may go a little over."""
_TIMING_SECONDS = 15

# Whole waves for tiles of 64, 128, 192 and 256 rows. It also makes a call take about as long on every card.
_ROWS_A_MULTIPROCESSOR = 1536
_MOST_HEADS = 48
# In all heads. The rows of a head share much of their error, so fewer would be too small a sample for the limits.
_LEAST_CHANNELS = 256


class Family(NamedTuple):
    """The calls that share their kernels."""

    dtype: str
    size: int

    @property
    def inputs(self) -> str:
        return "fp32" if self.dtype == "fp32" else "16-bit"

    def __str__(self) -> str:
        return f"{self.inputs} at size {self.size}"


class Length(NamedTuple):
    """The tokens that are timed, and those that they stand for."""

    tokens: int
    shortest: int
    longest: int | None


# In both lists the most used come first, since a slow machine may not reach the end.
_FAMILIES = (
    *(Family(dtype, size) for dtype in ("bf16", "fp32") for size in (128, 64)),
    *(Family("bf16", size) for size in (40, 256, 80, 96, 160)),
)
LENGTHS = (
    Length(4096, 3072, 8191),
    Length(16384, 8192, None),
    Length(1024, 768, 1535),
    Length(2048, 1536, 3071),
    Length(512, 384, 767),
)


def families(dtypes: Sequence[str] | None, sizes: Sequence[int] | None) -> list[Family]:
    """bf16 is timed for fp16 too."""
    timed = ["fp32" if dtype == "fp32" else "bf16" for dtype in dtypes or ()]
    if sizes:
        return list(dict.fromkeys(Family(dtype, size) for dtype in timed or ["bf16"] for size in sizes))
    return [family for family in _FAMILIES if family.dtype in timed or not timed]


def shape_of(family: Family, length: Length, causal: bool, card: Card) -> Shape:
    filling = _ROWS_A_MULTIPROCESSOR * card.multiprocessors // length.tokens
    heads = min(max(filling, -(-_LEAST_CHANNELS // family.size)), _MOST_HEADS)
    return Shape.of(1, heads, length.tokens, family.size, family.dtype, causal=causal)


class Budget:
    def __init__(self, seconds: int) -> None:
        self.seconds, self._start = seconds, time.perf_counter()

    def spent(self) -> float:
        return time.perf_counter() - self._start

    def allows_timing(self) -> bool:
        return self.spent() < self.seconds

    def allows_compiling(self) -> bool:
        """Whether there would be time left to use the kernel."""
        return self.spent() < self.seconds - min(_TIMING_SECONDS, self.seconds / 5)
