"""Dropout, decided by a seed and a score's position. Every route drops the same elements, and none stores a mask.

Each query and each key has a hash, which is odd. Their product, in 32 bits, is the score's random number, so a score
costs one multiplication, whether a kernel goes along the keys or along the queries.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from anyattn._mods.base import Mod, Tables

_LOW_32_BITS = 2**32 - 1

_CUDA = """
struct Dropout {
  static INLINE u32 query_number(const FwdParams& params, int batch, int head, int token) {
    const DropoutParams& dropout = params.dropout;
    return ptx::load(dropout.seed) + dropout.first_query + batch * dropout.batch_queries + head * dropout.head_queries +
           token;
  }
  static INLINE u32 key_number(const FwdParams& params, int token) {
    return ptx::load(params.dropout.seed + 1) + token;
  }

  static INLINE u32 hash(u32 x) {
    x = (x ^ x >> 16) * 0x21F0AAAD;
    x = (x ^ x >> 15) * 0x735A2D97;
    return (x ^ x >> 15) >> 1 | 1;
  }
  static INLINE bool keeps(const FwdParams& params, u32 a, u32 b) { return a * b > params.dropout.threshold; }
};
"""


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, which checkpointing restores and a CUDA graph advances."""
    return torch.randint(0, 2**32, (2,), device=device)


@dataclass(frozen=True)
class Dropout(Mod):
    probability: float

    name = "dropout"
    cuda = _CUDA
    registers = 8
    on_weights = True

    @property
    def threshold(self) -> int:
        return min(round(self.probability * 2**32), _LOW_32_BITS)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.probability) if self.probability < 1 else 1.0

    def torch_kept(self, seed: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """True for each kept score. `queries` are flat indices over (batch, heads, queries)."""
        return (_hash(queries + seed[0]) * _hash(keys + seed[1])).bitwise_and_(_LOW_32_BITS) > self.threshold

    def params(self, tables: Tables) -> dict[str, object]:
        first, batch, head = tables.query_numbers()
        numbers = {"first_query": first, "batch_queries": batch, "head_queries": head}
        values = {"seed": tables.address("seed"), "threshold": self.threshold, "keep_scale": self.keep_scale}
        return {"dropout": numbers | values}


def _hash(bits: Tensor) -> Tensor:
    """A 32-bit xorshift-multiply hash, in place on int64. It and its factors are below 2^31, so nothing overflows."""
    bits &= _LOW_32_BITS
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits ^= bits >> shift
        bits *= factor
        bits &= _LOW_32_BITS
    return (bits ^ bits >> 15) >> 1 | 1
