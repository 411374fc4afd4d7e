"""Which tokens each rank of a ring works on, and which of its queries meet which keys of each shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyattn.distributed._exchange import even_runs, runs_of

Runs = tuple[range, ...]


class Meeting(NamedTuple):
    """Queries of this rank and keys of one shard, both numbered as they are held."""

    queries: range
    keys: range
    is_causal: bool = False


class Schedule(NamedTuple):
    """The runs of tokens that each rank holds while the keys go round."""

    queries: Sequence[Runs]
    keys: Sequence[Runs]
    is_causal: bool

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], is_causal: bool) -> Schedule:
        """From the numbers of tokens that the ranks were given."""
        if not is_causal:
            return cls([(run,) for run in runs_of(queries)], [(run,) for run in runs_of(keys)], False)
        # A run from the front and its mirror from the back: then all ranks have equal work at every step.
        runs = even_runs(sum(queries), 2 * len(queries))
        pairs = [(runs[rank], runs[-1 - rank]) for rank in range(len(queries))]
        # Keys after the last query are seen by none, and stay at home.
        return cls(pairs, [tuple(range(run.start, min(run.stop, sum(keys))) for run in pair) for pair in pairs], True)

    def keys_of(self, rank: int) -> int:
        return sum(map(len, self.keys[rank % len(self.keys)]))

    def meetings(self, rank: int, source: int) -> list[Meeting]:
        """With the shard that started at `source`: one, or none if it would be empty."""
        queries, keys = range(sum(map(len, self.queries[rank]))), range(self.keys_of(source))
        if self.is_causal and source < rank:
            keys = keys[: len(self.keys[source][0])]
        elif self.is_causal and source > rank:
            queries = queries[len(self.queries[rank][0]) :]
        return _not_empty(Meeting(queries, keys, self.is_causal and source == rank))

    def own_meetings(self, rank: int) -> tuple[list[Meeting], list[Meeting]]:
        """The work on the rank's own shard in two parts, to cover a first transfer and a last one."""
        queries, keys = range(sum(map(len, self.queries[rank]))), range(self.keys_of(rank))
        if len(self.queries) == 1:
            return self.meetings(rank, rank), []
        if not self.is_causal:
            half = len(keys) // 2
            return _not_empty(Meeting(queries, keys[:half])), _not_empty(Meeting(queries, keys[half:]))
        half = len(self.queries[rank][0])
        return _not_empty(Meeting(queries, keys[:half], True)), _not_empty(Meeting(queries[half:], keys[half:], True))


def _not_empty(meeting: Meeting) -> list[Meeting]:
    return [meeting] if meeting.queries and meeting.keys else []
