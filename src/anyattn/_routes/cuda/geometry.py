"""How a call is cut: into slices of heads that run one after another, and each slice into tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from anyattn._jit.launch import Address
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._spec.call import Call

_LEAST_SPLIT_KEYS, _MOST_SPLITS = 512, 64


class Extent(NamedTuple):
    batch: int
    key_heads: int
    group: int
    """Query heads for each key head."""

    @classmethod
    def of(cls, call: Call) -> Extent:
        """Where keys and values differ in heads, a group is the query heads that share both."""
        key_heads = math.lcm(call.key_heads, call.value.shape[1])
        return cls(call.batch, key_heads, call.heads // key_heads)

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    def ungrouped(self) -> Extent:
        """With a key head for each query head."""
        return Extent(self.batch, self.heads, 1)


class Slice(NamedTuple):
    """Neighbouring heads of neighbouring batch entries: whole groups, or a part of one."""

    first_batch: int
    first_head: int
    extent: Extent


def slices(whole: Extent, step: Extent) -> Iterator[Slice]:
    for batch in range(0, whole.batch, step.batch):
        for key_head in range(0, whole.key_heads, step.key_heads):
            for member in range(0, whole.group, step.group):
                rest = (whole.batch - batch, whole.key_heads - key_head, whole.group - member)
                yield Slice(batch, key_head * whole.group + member, Extent(*map(min, step, rest)))


class Problem(NamedTuple):
    """The kernels' struct of this name."""

    spans: Address | None
    key_lengths: Address | None
    span_count: int
    batch: int
    key_heads: int
    group: int
    queries: int
    keys: int
    head_dim: int
    head_dim_v: int
    window_left: int
    window_right: int
    bottom_right: bool
    transposed: bool = False

    def swapped(self) -> Problem:
        """With keys for queries and queries for keys, as the dK/dV loop sees it."""
        swapped = self._replace(
            queries=self.keys, keys=self.queries, window_left=self.window_right, window_right=self.window_left
        )
        return swapped._replace(transposed=not self.transposed)

    def tile_slots(self, tokens: int, tile_tokens: int) -> int:
        """The tiles of one head, with room for each packed sequence to start a new one."""
        return tokens // tile_tokens + self.span_count if self.spans else ceil_div(tokens, tile_tokens)


class Tiling(NamedTuple):
    """The kernels' struct of this name."""

    query_tiles: int
    query_bits: int
    tile_queries: int
    group_tiles: int
    tile_heads: int
    splits: int
    split_keys: int
    first_tile_lacks: int = 0


def tiling_for(problem: Problem, block_m: int, decoding: bool, shares_keys: bool) -> Tiling:
    """In decoding, the heads of a group share tiles if they share their keys."""
    if not decoding:
        return Tiling(
            query_tiles=problem.tile_slots(problem.queries, block_m),
            query_bits=8,  # 2^8 exceeds every BLOCK_M, so all of a tile's rows are queries of one head.
            tile_queries=block_m,
            group_tiles=problem.group,
            tile_heads=1,
            splits=1,
            split_keys=problem.keys,
        )
    bits = max(_ceil_log2(problem.queries), _ceil_log2(block_m) - _ceil_log2(problem.group if shares_keys else 1))
    tile_heads = block_m >> bits
    # The number of keys alone decides, so that a row's result does not depend on the batch that it is in.
    split_keys = max(_LEAST_SPLIT_KEYS, round_up(ceil_div(problem.keys, _MOST_SPLITS), 128))
    splits = ceil_div(problem.keys, split_keys)
    return Tiling(1, bits, 1 << bits, ceil_div(problem.group, tile_heads), tile_heads, splits, split_keys)


def _ceil_log2(count: int) -> int:
    return (count - 1).bit_length()
