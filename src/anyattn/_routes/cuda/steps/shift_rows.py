"""The launch that keeps the backward passes right for rows that an additive mask leaves only keys at -1e9."""

from __future__ import annotations

from typing import Any

from anyattn._jit.launch import Address
from anyattn._routes.cuda import config
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.loop import Loop
from anyattn._routes.cuda.steps.mask_grad import lone_tile_fields
from anyattn._routes.cuda.tiles import Grads


def shift_rows(b: PlanBuilder, query: Array, key: Array, row_stats: Array, any_shift: Address) -> dict[str, Any]:
    """Gives its fields of `BwdParams`. `any_shift` must be cleared."""
    call, extent = b.call, b.part.extent
    loop = Loop.of(b, config.backward_candidates(call, b.card, "mma", Grads.MASK)[0])
    shifts = {"row_shifts": b.scratch(extent.batch, extent.heads, call.queries, 4), "any_shift": any_shift}
    fwd = lone_tile_fields(b, loop) | {"query": query, "key": key}
    fwd["sinks"] = b.address("sinks").plus(4 * b.part.first_head) if call.has_sinks else None
    grid = extent.batch * extent.heads * loop.tiling.query_tiles
    b.launch(config.backward(loop.variant, "shift_rows"), grid, "BwdParams", fwd=fwd, row_stats=row_stats, **shifts)
    return shifts
