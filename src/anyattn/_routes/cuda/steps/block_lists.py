"""Turns the caller's `Blocks` into a sorted, checked list of KV tiles for each query tile of a main loop.

A block is a tile of the caller's, and may be several of a kernel's.
"""

from __future__ import annotations

from typing import NamedTuple

from anyattn._jit.launch import Address
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.formats import ceil_div
from anyattn._routes.cuda.loop import Loop
from anyattn._routes.cuda.steps.clear import clear, cleared_key_flags
from anyattn._routes.cuda.tiles import Grads

TILE_LIST_BYTES = 16
_CHAINS_BYTES = 4 * 32


class TileLists(NamedTuple):
    lists: Array | None = None
    visible_keys: Array | None = None


class Chains(NamedTuple):
    """Linked lists from each block of keys to the blocks of queries that list it.

    The launch for the dQ loop writes them. That for the dK/dV loop reads them, and so transposes the lists.
    """

    chains: Array
    links: Array
    entries_used: Address
    """Two counters, for a call that has a pass for dK and another for dV."""


def empty_chains(b: PlanBuilder) -> Chains | None:
    call, blocks, extent = b.call, b.call.blocks, b.part.extent
    if blocks is None:
        return None
    batch = extent.batch if call.has_key_lengths else min(extent.batch, blocks.batch)
    heads = min(extent.heads, blocks.heads)
    query_blocks, key_blocks = ceil_div(call.queries, blocks.size), ceil_div(call.keys, blocks.size)
    links = b.scratch(batch, heads, query_blocks, 4 * blocks.width)
    size = batch * heads * key_blocks * _CHAINS_BYTES
    cleared = b.reserve(size + 16)
    clear(b, cleared, size + 16)
    return Chains(Array.dense(cleared, batch, heads, key_blocks, _CHAINS_BYTES, 4), links, cleared.plus(size))


def list_tiles(b: PlanBuilder, loop: Loop, *, mark_visible: bool = False, chains: Chains | None = None) -> TileLists:
    """Nothing for a call without blocks. With `mark_visible` it also flags the keys that any list shows."""
    blocks, block_n = b.call.blocks, loop.variant.tiles.block_n
    if blocks is None:
        return TileLists()
    query_blocks = ceil_div(b.call.queries, blocks.size)
    indices, counts = (
        Array.dense(b.address(name), blocks.batch, blocks.heads, query_blocks, 4 * width, 4).starting_at(*b.part[:2])
        for name, width in (("block_indices", blocks.width), ("block_counts", 1))
    )
    key_sizes = b.address_if(blocks.has_key_sizes, "key_sizes")
    query_sizes = b.address_if(blocks.has_query_sizes, "query_sizes")

    _, problem, tiling = loop.over(counts)
    heads, listed = problem.key_heads * problem.group, blocks.width * blocks.size // block_n
    max_entries = min(listed, loop.kv_tiles)
    entries = tiling.query_tiles * max_entries
    if problem.transposed:
        # Any one list may name every tile, but all together have no more pairs of tiles than the caller's.
        max_entries, key_sizes, query_sizes = loop.kv_tiles, query_sizes, key_sizes
        if chains and loop.variant.grads is Grads.V:
            chains = chains._replace(entries_used=chains.entries_used.plus(8))
        entries = min(query_blocks * listed * blocks.size // tiling.tile_queries, tiling.query_tiles * max_entries)

    lists = b.scratch(problem.batch, heads, tiling.query_tiles, TILE_LIST_BYTES)
    visible_keys = cleared_key_flags(b, problem) if mark_visible else None
    program = program_for("prepare/list_tiles", 128, 4096, BLOCK_N=block_n)
    count = problem.batch * heads * tiling.query_tiles
    b.launch(
        program,
        ceil_div(count, program.threads // 32),  # A warp takes a list.
        "ListTilesParams",
        problem=problem,
        tiling=tiling,
        indices=indices,
        counts=counts,
        key_sizes=key_sizes,
        query_sizes=query_sizes,
        tile_lists=lists,
        visible_keys=visible_keys,
        entries=b.reserve(4 * problem.batch * heads * entries),
        max_entries=max_entries,
        block_size=blocks.size,
        width=blocks.width,
        lists=count,
        **(chains._asdict() if chains else {}),
    )
    return TileLists(lists, visible_keys)
