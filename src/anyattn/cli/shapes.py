"""The shapes that are benchmarked and verified. The argument parser imports this, so it must not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

_HEAD_DIM_KEY = "size"

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
"""The command line's dtype names, and torch's."""


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    queries: int
    head_dim: int
    keys: int
    key_heads: int
    dtype: str
    causal: bool
    tile: int | None = None
    """The tile size of a block-sparse call, in which each query tile keeps a random fifth of the key tiles."""
    structured: bool = False
    """Whether the tokens are those of a synthetic video, in which a tolerance finds tiles to skip."""

    @classmethod
    def of(
        cls,
        batch: int,
        heads: int,
        tokens: int,
        head_dim: int,
        dtype: str = "bf16",
        *,
        keys: int | None = None,
        key_heads: int | None = None,
        causal: bool = False,
        tile: int | None = None,
        structured: bool = False,
    ) -> Shape:
        """Self-attention, unless the keywords say otherwise."""
        return cls(batch, heads, tokens, head_dim, keys or tokens, key_heads or heads, dtype, causal, tile, structured)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Shape:
        """The inverse of `to_json`."""
        return cls(**{"head_dim" if name == _HEAD_DIM_KEY else name: value for name, value in fields.items()})

    @property
    def grouped(self) -> bool:
        return self.key_heads != self.heads

    @property
    def kept_tiles(self) -> int:
        assert self.tile is not None
        return -(-self.keys // (5 * self.tile))

    @property
    def operations(self) -> int:
        """The FLOPs of QK and PV, counting only the visible scores."""
        if self.tile is not None:
            return 4 * self.batch * self.heads * self.head_dim * self.queries * self.kept_tiles * self.tile
        diagonal = min(self.queries, self.keys)
        triangle = diagonal * (diagonal + 1) // 2 + (self.queries - diagonal) * self.keys
        return 4 * self.batch * self.heads * self.head_dim * (triangle if self.causal else self.queries * self.keys)

    def shrunk(self) -> Shape:
        """The same kind of call, small enough for a CPU."""
        key_heads = min(self.key_heads, 2)
        heads = key_heads * min(self.heads // self.key_heads, 2)
        queries, keys = min(self.queries, 256), min(self.keys, 256)
        return replace(self, batch=min(self.batch, 2), heads=heads, key_heads=key_heads, queries=queries, keys=keys)

    def __str__(self) -> str:
        parts = [f"{self.batch}x{self.heads}x{self.queries}x{self.head_dim} {self.dtype}"]
        if self.keys != self.queries:
            parts.append(f"{self.keys} keys")
        if self.grouped:
            parts.append(f"{self.key_heads} key heads")
        if self.causal:
            parts.append("causal")
        if self.tile is not None:
            parts.append(f"{self.kept_tiles} of {-(-self.keys // self.tile)} tiles of {self.tile}")
        if self.structured:
            parts.append("synthetic video")
        return ", ".join(parts)


def to_json(record: Any) -> dict[str, Any]:
    """`asdict` for a `Shape` or a dataclass that holds one. In the commands' JSON, the head dim's key is "size"."""
    return asdict(record, dict_factory=_with_json_keys)


def _with_json_keys(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {_HEAD_DIM_KEY if name == "head_dim" else name: value for name, value in fields}


PRESETS = {
    "wan": Shape.of(1, 12, 32760, 128),  # Wan 1.3B, 81 frames at 480p
    "wan-14b": Shape.of(1, 40, 75600, 128),  # 81 frames at 720p
    "flux": Shape.of(1, 24, 4608, 128),  # 1024 by 1024, and 512 tokens of text
    "sdxl": Shape.of(2, 10, 4096, 64, "fp16"),  # 1024 by 1024, with guidance
    "sharp": Shape.of(35, 16, 577, 64, "fp32"),  # SHARP's ViT, on its 35 image patches
    "llama": Shape.of(1, 32, 8192, 128, key_heads=8, causal=True),  # the 8B model reading a prompt
    "video": Shape.of(1, 12, 32760, 128, structured=True),  # the size of Wan 1.3B
    "sparse-64": Shape.of(1, 12, 39936, 128, tile=64),  # Wan 1.3B, padded to the tiles of video sparse attention
    "sparse-128": Shape.of(1, 12, 39936, 128, tile=128),
}

DEFAULT_TOLERANCE = 0.05
"""The one under which a structured shape is timed."""

DEFAULT_PRESETS = tuple(name for name, shape in PRESETS.items() if name != "wan-14b" and shape.tile is None)
"""wan-14b takes minutes on a small GPU, and the sparse presets wait for FlexAttention to compile."""

PLOTTED = (
    *(Shape.of(16384 // tokens, 24, tokens, 128) for tokens in (1024, 2048, 4096, 8192, 16384)),
    Shape.of(1, 12, 32768, 128),
    Shape.of(1, 6, 65536, 128),
)
"""batch x heads x tokens is the same in each, so they fill the GPU equally."""
