"""The fp32 sums of dQ in a backward pass of five products, which `_kernels/wgmma/dq_sum.cuh` explains."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from anyattn._jit.launch import Address
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import Variant, program_for
from anyattn._routes.cuda.loop import Loop
from anyattn._routes.cuda.steps.block_lists import Chains, list_tiles
from anyattn._routes.cuda.tiles import SLOT_QUERIES, Grads


class DqSums(NamedTuple):
    by_queries: Loop
    """The main loop's tiles, with queries for rows."""
    arrays: dict[str, Array | None]
    """Fields of `BwdParams`."""
    tiles_taken: Address


def reserve_counters(b: PlanBuilder) -> Address:
    """One for each tile of dQ, and then the scheduler's. The launch for the row statistics clears them."""
    return b.reserve(4 * math.prod(_shape(b)) + 4)


def _shape(b: PlanBuilder) -> tuple[int, int, int]:
    return b.part.extent.batch, b.part.extent.heads, b.problem.tile_slots(b.call.queries, SLOT_QUERIES)


def reserve(b: PlanBuilder, variant: Variant, counters: Address, chains: Chains | None) -> DqSums:
    tiles = replace(variant.tiles, block_m=variant.tiles.block_n, block_n=variant.tiles.block_m)
    loop = Loop.of(b, replace(variant, tiles=tiles, grads=Grads.Q))
    shape = _shape(b)
    arrays = {
        "dq_lists": list_tiles(b, loop, chains=chains).lists,
        "dq_turns": Array.dense(counters, *shape, 4, 0),
        "dq_sums": b.scratch(*shape, 4 * tiles.block_m * variant.formats.head_dim),
    }
    return DqSums(loop, arrays, counters.plus(4 * math.prod(shape)))


def store(b: PlanBuilder, sums: DqSums, grad_query: Array) -> None:
    variant, problem, tiling = sums.by_queries
    program = program_for(
        "prepare/bwd_postprocess",
        128,
        HEAD_DIM=variant.formats.head_dim,
        BLOCK_N=variant.tiles.block_n,
        HAS_BLOCK_LISTS=variant.lists,
        Output=variant.output,
        WIDE_STORES=variant.wide_stores,
    )
    b.launch(
        program,
        problem.batch * b.part.extent.heads * tiling.query_tiles,
        "BwdPostprocessParams",
        **sums.arrays,
        problem=problem,
        tiling=tiling,
        grad_query=grad_query,
        scale=b.call.scale,
    )
