"""Classifies each tile of a dense mask, so that a main loop skips hidden tiles and reads no mask for open ones."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from anyattn._routes.cuda.arrays import Array, is_16b_aligned
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.formats import ceil_div
from anyattn._routes.cuda.geometry import Problem
from anyattn._routes.cuda.loop import Loop
from anyattn._routes.cuda.steps.clear import clear, cleared_key_flags


class Biases(NamedTuple):
    """The largest bias of an additive mask in each row and in each column."""

    query_biases: Array
    key_biases: Array


class MaskTiles(NamedTuple):
    params: dict[str, Any]
    """The fields of `FwdParams` that concern the mask."""
    visible_keys: Array | None = None
    biases: Biases | None = None


def classify_mask_tiles(
    b: PlanBuilder, loop: Loop, tile_lists: Array | None, *, mark_visible: bool = False, find_biases: bool = False
) -> MaskTiles:
    """Nothing for a call without a mask. With `mark_visible` it also flags the keys that any query sees.

    `find_biases` goes with `mark_visible`, and does nothing for a bool mask.
    """
    if b.call.mask is None or loop.variant.mask is None:
        return MaskTiles({})
    mask, layout = b.view("mask", b.call.mask)
    # A mask with one row needs one row of kinds, whatever the lists say. But the visible keys depend on both.
    lists = tile_lists if mask.token or mark_visible else None
    _, problem, tiling = loop.over(mask, lists or mask)
    block_n, kv_tiles = loop.variant.tiles.block_n, loop.kv_tiles

    # A mask is fastest to read along its rows, and transposing a tile does not change its kind. So for the dK/dV loop
    # it is classified as it lies, unless that must follow the transposed lists.
    transpose_after = problem.transposed and lists is None
    if transpose_after:
        problem, block_m = problem.swapped(), block_n
        block_n, kv_tiles = tiling.tile_queries, tiling.query_tiles
        tiling = tiling._replace(query_tiles=loop.kv_tiles, tile_queries=block_m)
    elif problem.transposed:
        mask, layout = mask.transposed(), layout.transposed()
    finds_biases = find_biases and loop.variant.mask != "bool"
    has_window = b.call.window_left is not None or b.call.window_right is not None
    # One row stands for all, except that under a window each has its own largest bias.
    if not mask.token and lists is None and not (finds_biases and has_window):
        unbounded = b.call.queries + b.call.keys
        problem = problem._replace(queries=1, window_left=unbounded, window_right=unbounded)
        tiling = tiling._replace(query_tiles=1)

    head_tiles = problem.key_heads * tiling.group_tiles
    kinds = b.scratch(problem.batch, head_tiles, tiling.query_tiles, kv_tiles)
    visible_keys = cleared_key_flags(b, problem) if mark_visible else None
    biases = _cleared_biases(b, problem) if finds_biases else None
    aligned = mask.channel != 0 and is_16b_aligned(layout)
    program = program_for(
        "prepare/classify_mask_tiles", 128, Mask=loop.variant.mask, BLOCK_N=block_n, FIND_BIASES=finds_biases
    )
    b.launch(
        program,
        problem.batch * head_tiles * tiling.query_tiles * ceil_div(kv_tiles, program.threads // 32),  # A warp a tile.
        "ClassifyMaskTilesParams",
        problem=problem,
        tiling=tiling,
        mask=mask,
        tile_kinds=kinds,
        tile_lists=lists,
        visible_keys=visible_keys,
        key_tiles=kv_tiles,
        aligned=aligned,
        **(biases._asdict() if biases else {}),
    )
    if transpose_after:
        mask, kinds, aligned = mask.transposed(), kinds.transposed(), False
    columns_aligned = loop.problem.transposed and mask.token != 0 and is_16b_aligned(b.call.mask)
    params = {"mask": mask, "tile_kinds": kinds, "mask_aligned": aligned, "mask_columns_aligned": columns_aligned}
    return MaskTiles(params, visible_keys, biases)


def _cleared_biases(b: PlanBuilder, problem: Problem) -> Biases:
    heads = (problem.batch, problem.key_heads)
    row_bytes, column_bytes = (4 * math.prod(heads) * tokens for tokens in (problem.queries, problem.keys))
    data = b.reserve(row_bytes + column_bytes)
    clear(b, data, row_bytes + column_bytes)
    return Biases(
        Array.dense(data, *heads, problem.queries, 4, 0), Array.dense(data.plus(row_bytes), *heads, problem.keys, 4, 0)
    )
