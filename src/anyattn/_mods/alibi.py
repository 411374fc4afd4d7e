"""ALiBi: each score loses its head's slope times the key's distance from the diagonal."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from anyattn._mods.base import Coords, Mod, TableProbe, Tables

_SLOPES = "alibi_slopes"


@dataclass(frozen=True)
class Alibi(Mod):
    rows: int
    """Of the slopes: 1, or one for each batch entry or packed sequence."""

    name = "alibi"
    cuda = ""

    def torch_score(self, s: Tensor, coords: Coords) -> Tensor:
        return torch.addcmul(s, coords.per_head(_SLOPES), coords.key_offset().abs(), value=-1)

    def torch_dscore(self, ds: Tensor, s: Tensor, coords: Coords) -> Tensor:
        coords.add_gradient(_SLOPES, lambda: ds * -coords.key_offset().abs())
        return ds

    def params(self, tables: Tables) -> dict[str, object]:
        return {"alibi_slopes": tables.per_head(_SLOPES, self.rows)}

    def probe(self, make: TableProbe) -> Mod:
        make.per_head(_SLOPES, lambda gaussians: gaussians.abs() / 256)
        return Alibi(rows=1)
