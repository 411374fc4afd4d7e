"""Soft capping, as in Gemma 2: `s` becomes `cap * tanh(s / cap)`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from anyattn._mods.base import LOG2_E, Coords, Mod, TableProbe, Tables


@dataclass(frozen=True)
class Softcap(Mod):
    cap: float

    name = "softcap"
    cuda = ""

    def torch_score(self, s: Tensor, coords: Coords) -> Tensor:
        return (s / self.cap).tanh() * self.cap

    def torch_dscore(self, ds: Tensor, s: Tensor, coords: Coords) -> Tensor:
        return ds.mul_(1 - (s / self.cap).tanh_().square_())

    def params(self, tables: Tables) -> dict[str, object]:
        return {"softcap_log2": self.cap * LOG2_E}

    def refusal(self) -> str | None:
        # The kernels hold the cap and its reciprocal in fp32.
        fits = 2.0**-100 <= self.cap <= 2.0**100
        return None if fits else "the kernels take a scale up to 2^100, and a softcap from 2^-100 to 2^100"

    def probe(self, make: TableProbe) -> Mod:
        return Softcap(3.0)
