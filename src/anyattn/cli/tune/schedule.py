"""What is timed, in which order, and for how long."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from anyattn._spec.archs import Card
from anyattn.cli.shapes import Shape

SECONDS = 240
"""The default time budget. Work that has begun is finished, so a run may go a little over."""
_TIMING_SECONDS = 15

# This makes whole waves for BLOCK_M of 64, 128, 192 and 256, and a call takes about as long on every GPU.
_QUERIES_PER_SM = 1536
_MOST_HEADS = 48
# The least heads x head dim. A head's rows have correlated errors, so fewer are too small a sample for the limits.
_LEAST_CHANNELS = 256


class Family(NamedTuple):
    """A dtype and a head dim: calls that use the same kernels."""

    dtype: str
    head_dim: int

    @property
    def inputs(self) -> str:
        return "fp32" if self.dtype == "fp32" else "16-bit"

    def __str__(self) -> str:
        return f"{self.inputs} at size {self.head_dim}"


class Length(NamedTuple):
    """A sequence length that is timed, and the range of lengths that its result is saved for."""

    tokens: int
    shortest: int
    longest: int | None


# In both lists the most used come first, since a slow machine may not reach the end.
_FAMILIES = (
    *(Family(dtype, head_dim) for dtype in ("bf16", "fp32") for head_dim in (128, 64)),
    *(Family("bf16", head_dim) for head_dim in (40, 256, 80, 96, 160)),
)
LENGTHS = (
    Length(4096, 3072, 8191),
    Length(16384, 8192, None),
    Length(1024, 768, 1535),
    Length(2048, 1536, 3071),
    Length(512, 384, 767),
)


def families(dtypes: Sequence[str] | None, head_dims: Sequence[int] | None) -> list[Family]:
    """The families to tune. fp16 shares the results of bf16."""
    timed = ["fp32" if dtype == "fp32" else "bf16" for dtype in dtypes or ()]
    if head_dims:
        return list(dict.fromkeys(Family(dtype, head_dim) for dtype in timed or ["bf16"] for head_dim in head_dims))
    return [family for family in _FAMILIES if family.dtype in timed or not timed]


def as_timed_on(family: Family, card: Card) -> Family:
    """Where torch has no kernel for bf16, only its time in fp16 can decide a route."""
    return family._replace(dtype="fp16") if family.dtype == "bf16" and "bf16_mma" in card.arch.lacks else family


def shape_of(family: Family, length: Length, causal: bool, card: Card) -> Shape:
    filling = _QUERIES_PER_SM * card.multiprocessors // length.tokens
    heads = min(max(filling, -(-_LEAST_CHANNELS // family.head_dim)), _MOST_HEADS)
    return Shape.of(1, heads, length.tokens, family.head_dim, family.dtype, causal=causal)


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
