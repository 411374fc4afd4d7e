"""Repacks a call's sequences on the device, longest first, for a varlen kernel that trusts its arguments.

Such a kernel needs a true bound on the lengths, and its memory is that bound times the number of sequences. The
caller's `max_seqlen_q` is only a hint, and reading the offsets would synchronize. But of T tokens the n-th longest
sequence has at most T / n, so a run of sorted sequences has a bound that the host knows.

The repacking also leaves out invalid sequences, padding and empty rows, which the kernel would get wrong.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn._routes.fallback.key_range import sequences_of
from anyattn._spec.call import Call, Tensors

_RUN_SLACK = 8  # A run's sequences, padded to its bound, hold at most this many times the call's queries.
_MAX_RUN = 8192  # Each sequence, however short, takes a tile of the kernel's workspace.


class Run(NamedTuple):
    """The sorted sequences from `first` up to `stop`, none of which has more than `max_queries`."""

    first: int
    stop: int
    max_queries: int


class Repacking(NamedTuple):
    """The new order of the queries, or of the keys. It has a slot for each token, and the unused slots come last."""

    cu_seqlens: Tensor
    """int32, (sequences + 1,), in slots."""
    sources: Tensor
    """(slots,): the token in each slot, counted through the batch. An unused slot names some token too."""
    slots: Tensor
    """(tokens,): the slot of each token, or 0 if it is left out."""
    left_out: Tensor

    def gather(self, operand: Tensor) -> Tensor:
        """From (batch, heads, tokens, dim) to a contiguous (1, slots, heads, dim)."""
        return operand.transpose(1, 2).flatten(0, 1).index_select(0, self.sources)[None]

    def restore(self, values: Tensor, batch: int, fill: float = 0.0) -> Tensor:
        """The inverse of `gather`. Tokens that were left out get `fill`."""
        tokens = values[0].index_select(0, self.slots).masked_fill_(self.left_out[:, None, None], fill)
        return torch.unflatten(tokens, 0, (batch, -1)).transpose(1, 2)

    def merge(self, earlier: Tensor | None, found: Tensor, run: Run) -> Tensor:
        """Joins the result of a run, which has written only its own slots, to that of the runs before it."""
        if earlier is None:
            return found
        is_earlier = torch.arange(found.shape[1], device=found.device) < self.cu_seqlens[run.first]
        return torch.where(is_earlier[:, None, None], earlier, found)


def runs_of(call: Call) -> list[Run]:
    """Their number grows with the logarithm of the number of sequences."""
    tokens = call.batch * call.queries
    # No more sequences than that can have a query.
    sequences = min(call.batch if call.sequences is None else call.sequences, tokens)
    runs, first = [], 0
    while first < sequences:
        max_queries = min(call.queries, tokens // (first + 1))
        stop = min(first + min(_RUN_SLACK * tokens // max_queries, _MAX_RUN), sequences)
        runs.append(Run(first, stop, max_queries))
        first = stop
    return runs


def repack(call: Call, tensors: Tensors) -> tuple[Repacking, Repacking]:
    """Of the queries and of the keys. Every query that is kept sees a key, under the call's own alignment."""
    query_starts, queries, key_starts, keys, valid = sequences_of(call, tensors)
    if call.window_right == 0 and call.bottom_right:
        kept = torch.minimum(queries, keys)
        query_starts, queries = query_starts + (queries - kept), kept
    elif call.window_right == 0:
        keys = torch.minimum(queries, keys)
        if call.window_left is not None:
            queries = torch.minimum(queries, keys + call.window_left)
    lengths = torch.stack([queries, keys])
    lengths = lengths * (valid & (lengths.amin(0) > 0))
    order = lengths[0].argsort(descending=True, stable=True)
    offsets = F.pad(lengths.index_select(1, order).cumsum(1), (1, 0))
    shifts = torch.stack([query_starts, key_starts]).index_select(1, order) - offsets[:, :-1]
    return (
        _repacking(offsets[0], shifts[0], call.batch * call.queries),
        _repacking(offsets[1], shifts[1], call.batch * call.keys),
    )


def _repacking(offsets: Tensor, shifts: Tensor, tokens: int) -> Repacking:
    """`shifts` is, for each sorted sequence, its first token less its first slot."""
    slots = torch.arange(tokens, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1], slots, right=True)
    # Unused slots all go to one spare token past the end.
    sources = (slots + shifts[sequence]).masked_fill_(slots >= offsets[-1], tokens)
    inverse = slots.new_full((tokens + 1,), -1).scatter_(0, sources, slots)[:-1]
    return Repacking(offsets.int(), sources.clamp(max=tokens - 1), inverse.clamp(min=0), inverse < 0)
