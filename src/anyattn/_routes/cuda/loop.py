"""One launch of a main loop, forward or backward: its tiles and its grid."""

from __future__ import annotations

from typing import Any, NamedTuple

from anyattn._mods.base import LOG2_E
from anyattn._routes.cuda import pages
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.formats import TYPE_BITS, ceil_div
from anyattn._routes.cuda.geometry import Problem, Tiling, tiling_for
from anyattn._routes.cuda.passes import heads_in_turn
from anyattn._routes.cuda.steps.clear import clear

_L2_BYTES = 24 * 2**20  # What K and V may take of Hopper's.


class Loop(NamedTuple):
    variant: Variant
    problem: Problem
    tiling: Tiling

    @classmethod
    def of(cls, b: PlanBuilder, variant: Variant) -> Loop:
        problem = b.problem.swapped() if variant.grads.transposed else b.problem
        if variant.page_size:
            return cls(variant, problem, pages.tiling_for(problem, variant, b.call, b.card))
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

    def with_short_tile_first(self) -> Loop:
        """Under a causal mask the last tile has the most keys, so it is the first that should lack queries."""
        lacking = self.tiling.query_tiles * self.tiling.tile_queries - self.problem.queries
        # Whole warpgroups, so that the tiles stay in line with those of the keys.
        return self._replace(tiling=self.tiling._replace(first_tile_lacks=lacking // 64 * 64))


def schedule(b: PlanBuilder, loop: Loop) -> tuple[int, dict[str, Any]]:
    """The loop's grid, and the fields of `FwdParams` that are neither operands nor results."""
    call, (variant, problem, tiling), sms = b.call, loop, b.card.multiprocessors
    # A persistent CTA overlaps one tile's epilogue with the next one's loads. Without a counter it takes a fixed
    # share of the tiles, so where only the device knows their work, the hardware's scheduler does better.
    uneven = (call.sequences is not None or call.has_key_lengths) and not variant.grads.sums_dq
    persistent = variant.route == "wgmma" and (not uneven or variant.tiles.pipelines > 1 or variant.lists)
    heads = problem.batch * problem.key_heads * tiling.group_tiles * tiling.splits
    work_tiles, pipelines = heads * tiling.query_tiles, variant.tiles.pipelines
    fields = {"problem": problem, "tiling": tiling, "scale_log2": call.scale * LOG2_E, "work_tiles": work_tiles}
    for mod in call.all_mods:
        fields |= mod.params(b)
    if not persistent:
        return work_tiles, fields
    grid = min(ceil_div(work_tiles, pipelines), sms * variant.tiles.ctas_per_sm)
    # Under a window a piece would visit other KV tiles than its whole, and a row's bits depend on the number of heads.
    may_cut = variant.may_rest and call.window_left is None
    if variant.grads.sums_dq:
        fields["section_heads"] = ceil_div(heads, ceil_div(heads, heads_in_turn(call)))
    elif (call.window_left is None) != (call.window_right is None) and not variant.lists:
        fields["section_heads"] = _section_heads(heads, _heads_in_l2(loop))
    elif may_cut and (pieces := pieces_for(work_tiles % sms, sms, variant.tiles.block_m)) > 1:
        whole, in_all = work_tiles - work_tiles % sms, work_tiles + (pieces - 1) * (work_tiles % sms)
        grid, fields = min(in_all, sms), fields | {"whole_tiles": whole, "pieces": pieces, "work_tiles": in_all}
    # Fixed shares even out tiles that are in one order of length. Over several sections, a CTA may get each's longest.
    is_unordered = variant.lists or fields.get("section_heads", heads) != heads
    if is_unordered and not variant.grads.sums_dq and work_tiles > grid * pipelines:
        fields["tiles_taken"] = counter = b.reserve(4)
        clear(b, counter, 4)
    return grid, fields


def _section_heads(heads: int, most: int) -> int:
    """The last section is nearly whole, so that its short tiles can fill the time of the longest."""
    size = next(size for size in range(min(most, heads), 0, -1) if -heads % size <= size // 4)
    return ceil_div(heads, ceil_div(heads, size))


def pieces_for(last_round: int, sms: int, block_m: int) -> int:
    """Into how many pieces each tile of the last round is cut. A piece has at least one warpgroup."""
    return min(sms // last_round, block_m // 64) if last_round else 1


def _heads_in_l2(loop: Loop) -> int:
    formats, problem = loop.variant.formats, loop.problem
    k_bytes = formats.qk_row_bytes * (problem.group if formats.balances else 1)
    v_bytes = formats.f16_splits * formats.head_dim_v * TYPE_BITS[formats.pv] // 8
    return max(_L2_BYTES * problem.group // max(problem.keys * (k_bytes + v_bytes), 1), 1)
