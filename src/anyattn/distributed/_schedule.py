"""Which tokens each rank of a ring holds, and which queries attend to which keys at each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyattn.distributed._exchange import even_ranges, ranges_of

Ranges = tuple[range, ...]


class BlockPair(NamedTuple):
    """One local attention call: a range of this rank's queries and one of a KV shard's keys, in local indices."""

    queries: range
    keys: range
    is_causal: bool = False


class Schedule(NamedTuple):
    """Each rank's ranges of queries, and the ranges of keys in the KV shard that starts there."""

    queries: Sequence[Ranges]
    keys: Sequence[Ranges]
    is_causal: bool

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], is_causal: bool) -> Schedule:
        """`queries` and `keys` are the callers' numbers of tokens, by rank."""
        if not is_causal:
            return cls([(span,) for span in ranges_of(queries)], [(span,) for span in ranges_of(keys)], False)
        # Zigzag: each rank takes one chunk from the front and its mirror from the back, so each step's work is even.
        ranges = even_ranges(sum(queries), 2 * len(queries))
        pairs = [(ranges[rank], ranges[-1 - rank]) for rank in range(len(queries))]
        # No query sees the keys after the last query, so they are left out of the ring.
        return cls(
            pairs, [tuple(range(span.start, min(span.stop, sum(keys))) for span in pair) for pair in pairs], True
        )

    def keys_of(self, rank: int) -> int:
        return sum(map(len, self.keys[rank % len(self.keys)]))

    def block_pairs(self, rank: int, source: int) -> list[BlockPair]:
        """The work of `rank` on the KV shard that started at `source`: one pair, or none if it would be empty."""
        queries, keys = range(sum(map(len, self.queries[rank]))), range(self.keys_of(source))
        if self.is_causal and source < rank:
            keys = keys[: len(self.keys[source][0])]
        elif self.is_causal and source > rank:
            queries = queries[len(self.queries[rank][0]) :]
        return _not_empty(BlockPair(queries, keys, self.is_causal and source == rank))

    def own_block_pairs(self, rank: int) -> tuple[list[BlockPair], list[BlockPair]]:
        """The work on the rank's own shard, in two halves that overlap the backward's first and last transfers."""
        queries, keys = range(sum(map(len, self.queries[rank]))), range(self.keys_of(rank))
        if len(self.queries) == 1:
            return self.block_pairs(rank, rank), []
        if not self.is_causal:
            half = len(keys) // 2
            return _not_empty(BlockPair(queries, keys[:half])), _not_empty(BlockPair(queries, keys[half:]))
        half = len(self.queries[rank][0])
        return _not_empty(BlockPair(queries, keys[:half], True)), _not_empty(
            BlockPair(queries[half:], keys[half:], True)
        )


def _not_empty(pair: BlockPair) -> list[BlockPair]:
    return [pair] if pair.queries and pair.keys else []
