"""One launch of a main loop, forward or backward: its tiles and its grid."""

from __future__ import annotations

from typing import Any, NamedTuple

from anyattn._mods.base import LOG2_E
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.formats import ceil_div
from anyattn._routes.cuda.geometry import Problem, Tiling, tiling_for


class Loop(NamedTuple):
    variant: Variant
    problem: Problem
    tiling: Tiling

    @classmethod
    def of(cls, b: PlanBuilder, variant: Variant, *, transposed: bool = False) -> Loop:
        """The dK/dV loop is `transposed`: its rows are keys, and it iterates over queries."""
        problem = b.problem.swapped() if transposed else b.problem
        tiling = tiling_for(problem, variant.tiles.block_m, variant.decoding, not variant.formats.balances)
        return cls(variant, problem, tiling)

    @property
    def kv_tiles(self) -> int:
        return self.problem.tile_slots(self.problem.keys, self.variant.tiles.block_n)

    def over(self, *arrays: Array) -> Loop:
        """For a kernel that reads only these arrays. Along a dimension that they all broadcast, one pass serves."""
        problem, tiling = self.problem, self.tiling._replace(splits=1)
        if not any(array.batch for array in arrays) and not problem.key_lengths:
            problem = problem._replace(batch=1)
        if not any(array.head for array in arrays):
            problem, tiling = problem._replace(key_heads=1, group=1), tiling._replace(group_tiles=1)
        return Loop(self.variant, problem, tiling)


def schedule(b: PlanBuilder, loop: Loop) -> tuple[int, dict[str, Any]]:
    """The loop's grid, and the fields of `FwdParams` that are neither operands nor results."""
    call, (variant, problem, tiling), sms = b.call, loop, b.card.multiprocessors
    # A persistent CTA overlaps one tile's epilogue with the next one's loads. But it takes a fixed share of the tiles,
    # so where their work differs in ways that only the device knows, the hardware's scheduler does better.
    uneven = call.sequences is not None or call.has_key_lengths or call.blocks is not None
    persistent = variant.route == "wgmma" and (not uneven or variant.tiles.pipelines > 1)
    heads_and_splits = problem.batch * problem.key_heads * tiling.group_tiles * tiling.splits
    # Under causality a tile's work grows with its index, so the first goes with the last, and so on.
    one_sided = (call.window_left is None) != (call.window_right is None)
    paired = persistent and one_sided and heads_and_splits * tiling.query_tiles > sms
    work_units = heads_and_splits * (ceil_div(tiling.query_tiles, 2) if paired else tiling.query_tiles)
    fields = {
        "problem": problem,
        "tiling": tiling,
        "scale_log2": call.scale * LOG2_E,
        "work_units": work_units,
        "paired": paired,
    }
    for mod in call.mods:
        fields |= mod.params(b)
    if not persistent:
        return work_units, fields
    return min(ceil_div(work_units, variant.tiles.pipelines), sms * variant.tiles.ctas_per_sm), fields
