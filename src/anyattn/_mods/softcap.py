"""Soft capping, as in Gemma 2: `s` becomes `cap * tanh(s / cap)`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from anyattn._mods.base import LOG2_E, Coords, Mod, TableProbe, Tables

_CUDA = """
struct Softcap {
  static constexpr bool IS_BIAS = false;

  INLINE Softcap(const FwdParams&, const WorkTile&, ScoreRow) {}

  INLINE float score(const FwdParams& params, float s, int) const {
    const float cap = params.softcap_log2, x = s * ptx::reciprocal(cap);
    if constexpr (F16_SPLITS == 2) return cap * ptx::tanh(x);  // fp32 inputs need the accurate tanh
    // tanh(x) = 1 - 2 / (e^2x + 1) has an absolute error, which a high cap magnifies. So a small x takes the series.
    const float x2 = x * x, series = ptx::fma(s * x2, ptx::fma(x2, 2.f / 15, -1.f / 3), s);
    const float by_exp2 = ptx::fma(-2.f * cap, ptx::reciprocal(ptx::exp2(2 * LOG2_E * x) + 1.f), cap);
    return x2 < 0.01f ? series : by_exp2;
  }

  INLINE float dscore(const FwdParams& params, float ds, float, float result, int) const {
    const float tanh = result * ptx::reciprocal(params.softcap_log2);
    return ds * ptx::fma(-tanh, tanh, 1.f);
  }
};
"""


@dataclass(frozen=True)
class Softcap(Mod):
    cap: float

    name = "softcap"
    cuda = _CUDA

    def torch_score(self, s: Tensor, coords: Coords) -> Tensor:
        return (s / self.cap).tanh() * self.cap

    def torch_dscore(self, ds: Tensor, s: Tensor, coords: Coords) -> Tensor:
        return ds.mul_(1 - (s / self.cap).tanh_().square_())

    def params(self, tables: Tables) -> dict[str, object]:
        return {"softcap_log2": self.cap * LOG2_E}

    def bound(self, tables: Tables) -> dict[str, object]:
        return {}  # It only shrinks a score.

    def refusal(self) -> str | None:
        # The kernels hold the cap and its reciprocal in fp32.
        fits = 2.0**-100 <= self.cap <= 2.0**100
        return None if fits else "the kernels take a scale up to 2^100, and a softcap from 2^-100 to 2^100"

    def probe(self, make: TableProbe) -> Mod:
        return Softcap(3.0)
