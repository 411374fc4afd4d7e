"""ALiBi: each score loses its head's slope times the key's distance from the diagonal."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from anyattn._mods.base import Coords, Mod, TableProbe, Tables

_SLOPES = "alibi_slopes"

_CUDA = """
struct Alibi {
  static constexpr bool IS_BIAS = true;
  float slope;
  float diagonal;  // the `col` at distance 0. Distance is symmetric, so this holds in the dK/dV pass too

  INLINE Alibi(const FwdParams& params, const WorkTile& work, ScoreRow row)
      : slope(-LOG2_E * ptx::load(at<float>(params.alibi_slopes, work.seq.index, row.head))),
        diagonal(float(row.position + work.seq.diagonal - row.first_column)) {}

  INLINE float score(const FwdParams&, float s, int col) const {
    return ptx::fma(slope, ptx::abs(diagonal - float(col)), s);
  }
};
"""


@dataclass(frozen=True)
class Alibi(Mod):
    rows: int
    """Of the slopes: 1, or one for each batch entry or packed sequence."""

    name = "alibi"
    cuda = _CUDA

    def torch_score(self, s: Tensor, coords: Coords) -> Tensor:
        return torch.addcmul(s, coords.per_head(_SLOPES), coords.key_offset().abs(), value=-1)

    def torch_dscore(self, ds: Tensor, s: Tensor, coords: Coords) -> Tensor:
        coords.add_gradient(_SLOPES, lambda: ds * -coords.key_offset().abs())
        return ds

    def params(self, tables: Tables) -> dict[str, object]:
        return {"alibi_slopes": tables.per_head(_SLOPES, self.rows)}

    def bound(self, tables: Tables) -> dict[str, object]:
        return {"distance_slopes": tables.per_head(_SLOPES, self.rows)}

    def probe(self, make: TableProbe) -> Mod:
        make.per_head(_SLOPES, lambda gaussians: gaussians.abs() / 256)
        return Alibi(rows=1)
