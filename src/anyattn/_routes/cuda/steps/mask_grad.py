"""The launch that gives an additive mask its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from anyattn._routes.cuda import config
from anyattn._routes.cuda.arrays import Array, is_16b_aligned
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.loop import Loop, schedule
from anyattn._routes.cuda.steps.block_lists import list_tiles
from anyattn._routes.cuda.steps.clear import clear
from anyattn._spec.call import Layout


def sum_mask_gradient(
    b: PlanBuilder, loop: Loop, operands: Sequence[Array], row_fields: dict[str, Any], layout: Layout
) -> None:
    """`operands` are Q, dO, K and V, `row_fields` are of `BwdParams`, and `layout` is the gradient's."""
    call, (query, grad_output, key, value) = b.call, operands
    score_tiles = (call.batch, call.heads, loop.tiling.query_tiles, loop.kv_tiles)
    grad_tiles = math.prod(tiles for tiles, size in zip(score_tiles, layout.shape, strict=True) if size > 1)
    terms = math.prod(score_tiles) // grad_tiles
    # A split's turn takes about as long as a term, so more splits than terms in each would gain nothing.
    splits = max(min(b.card.multiprocessors * loop.variant.tiles.ctas_per_sm // grad_tiles, math.isqrt(terms)), 1)

    fwd = lone_tile_fields(b, loop) | {"query": query, "key": key, "value": value}
    fwd["out"] = b.view("grad_mask", layout).array
    partial = turns = None
    if splits > 1:
        partial = Array.of(b.reserve(4 * math.prod(layout.shape)), layout._replace(dtype=torch.float32))
        turns = b.reserve(4 * grad_tiles + 4)
        fwd["tiles_taken"] = turns.plus(4 * grad_tiles)
        clear(b, turns, 4 * grad_tiles + 4)
    b.launch(
        config.backward(loop.variant, "mask_grad"),
        grad_tiles * splits,
        "MaskGradParams",
        bwd={"fwd": fwd, "grad_out": grad_output, **row_fields},
        partial=partial,
        turns=turns,
        key_tiles=loop.kv_tiles,
        grad_tiles=grad_tiles,
        terms=terms,
        splits=splits,
    )


def lone_tile_fields(b: PlanBuilder, loop: Loop) -> dict[str, Any]:
    """The fields of `FwdParams` that a kernel on `_kernels/attention/lone_tile.cuh` needs beside its operands."""
    assert b.call.mask is not None
    mask = b.view("mask", b.call.mask).array
    aligned = mask.channel != 0 and is_16b_aligned(b.call.mask)
    return schedule(b, loop)[1] | {"mask": mask, "mask_aligned": aligned, "tile_lists": list_tiles(b, loop).lists}
