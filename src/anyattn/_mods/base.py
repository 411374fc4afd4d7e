"""What a score function must give, and what the routes give it in turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

LOG2_E = math.log2(math.e)
"""The kernels hold scores times this, so that the softmax is one `exp2`."""


class Coords(Protocol):
    """Where a chunk of scores lies, on the `torch` route. Every tensor broadcasts to the scores."""

    def key_offset(self) -> Tensor:
        """Each key's index less that of the key on its query's diagonal, in the scores' dtype."""

    def per_head(self, table: str) -> Tensor:
        """Each score's entry of a field of `Tensors` that is (1 or sequences, heads)."""

    def add_gradient(self, table: str, per_score: Callable[[], Tensor]) -> None:
        """Sums into the gradient of such a table, if that is wanted."""


class Tables(Protocol):
    """The part of `PlanBuilder` that a score function needs."""

    def per_head(self, table: str, rows: int) -> object:
        """The kernels' `Array` for a field of `Tensors` that is fp32 (rows, heads), by sequence and head."""

    def address(self, name: str) -> object:
        """The kernels' pointer to an input of the plan."""

    def query_numbers(self) -> tuple[int, int, int]:
        """The first query's flat index over the call's (batch, heads, queries), and the strides of the first two."""


class TableProbe(Protocol):
    """The part of the self-check's `Probe` that a score function needs."""

    def per_head(self, table: str, from_gaussians: Callable[[Tensor], Tensor]) -> None:
        """Gives the small call a field of `Tensors` that is (1, heads)."""


@dataclass(frozen=True)
class Mod:
    """A function of each scaled score, before the mask and the softmax. Every route takes every Mod.

    The kernels are compiled for the class. An instance holds one call's values.
    """

    name: ClassVar[str]
    """Its name among `Call.features`."""
    cuda: ClassVar[str]
    """C++ that defines a struct with the class's name. `_kernels/attention/score_mods.cuh` has the interface."""
    registers: ClassVar[int] = 24
    """What it needs in each thread beside the scores. Mods run in turn, so the largest count decides the tiles."""
    on_weights: ClassVar[bool] = False
    """Whether it drops weights after the softmax instead. `_kernels/attention/weight_mod.cuh` has that interface."""

    def torch_score(self, s: Tensor, coords: Coords) -> Tensor:
        """The new scores, by out-of-place operations that autograd can follow."""
        raise NotImplementedError

    def torch_dscore(self, ds: Tensor, s: Tensor, coords: Coords) -> Tensor:
        """From the gradient of the new scores to that of the old ones, `s`. It may change `ds` in place."""
        raise NotImplementedError

    def params(self, tables: Tables) -> dict[str, object]:
        """Its fields of the kernels' `FwdParams`."""
        return {}

    def bound(self, tables: Tables) -> dict[str, object] | None:
        """Its fields of `FindWeightedKeysParams`, which bound what it adds to a score's magnitude. None if unknown."""
        return None

    def refusal(self) -> str | None:
        """Why the kernels cannot take these values, or None if they can."""
        return None

    def probe(self, make: TableProbe) -> Mod:
        """The same function with values that show on the self-check's unit Gaussians."""
        return self


def cuda_source(mods: Sequence[type[Mod]]) -> str:
    """The end of a main loop's `config.cuh`: each mod's struct, the `ScoreMods` in order, and the `WeightMod`."""
    structs = "".join(mod.cuda for mod in dict.fromkeys(mods))
    names = ", ".join(mod.__name__ for mod in mods if not mod.on_weights)
    [weight_mod] = [mod.__name__ for mod in mods if mod.on_weights] or ["void"]
    aliases = f"using ScoreMods = ModList<{names}>;\nusing WeightMod = {weight_mod};\n"
    return f"#include <attention/score_mods.cuh>\n{structs}\n{aliases}"
