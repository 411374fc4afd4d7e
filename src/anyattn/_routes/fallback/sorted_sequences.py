"""Repacks a call's sequences on the device, longest first, for a varlen kernel that trusts its arguments.

Such a kernel needs a true bound on the lengths, and its memory is that bound times the number of sequences. The
caller's `max_seqlen_q` is only a hint, and reading the offsets would synchronize. But of T tokens the n-th longest
sequence has at most T / n, so a run of sorted sequences has a bound that the host knows.

The repacking also leaves out invalid sequences, padding and empty rows, which the kernel would get wrong.

A short step is bound by the host, so each operation here counts, even a view.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn._routes.fallback.key_range import Spans
from anyattn._routes.fallback.shifted_windows import is_shifted, most_lead_rows, shifted
from anyattn._spec.call import Call

_RUN_SLACK = 8  # A run's sequences, padded to its bound, hold at most this many times the call's queries.
_MAX_RUN = 8192  # Each sequence, however short, takes a tile of the kernel's workspace.


class Run(NamedTuple):
    """The sorted sequences from `first` up to `stop`, none of which has more than `max_queries`."""

    first: int
    stop: int
    max_queries: int


class Repacking(NamedTuple):
    """The new order of the queries, or of the keys. Each token and lead row has a slot. Unused slots come last."""

    cu_seqlens: Tensor
    """int32, (sequences + 1,), in slots."""
    sources: Tensor
    """(slots,): the token in each slot, counted through the batch. An unused slot names some token too."""
    slots: Tensor
    """(tokens,): the slot of each token. One that is left out has some unused slot."""
    left_out: Tensor
    """(batch, 1, tokens, 1)."""
    is_lead: Tensor | None = None
    """(slots, 1, 1): the dummy rows of `shifted_windows.py`."""

    def gather(self, operand: Tensor) -> Tensor:
        """From (batch, heads, tokens, dim) to a contiguous (1, slots, heads, dim)."""
        return _as_batch(operand.transpose(1, 2), 1).index_select(1, self.sources)

    def gather_upstream(self, gradient: Tensor) -> Tensor:
        """`gather`, with zeros in the lead rows."""
        gathered = self.gather(gradient)
        return gathered if self.is_lead is None else gathered.masked_fill_(self.is_lead, 0)

    def restore(self, values: Tensor, fill: Tensor, out: Tensor | None = None) -> Tensor:
        """The inverse of `gather`. Tokens that were left out get `fill`."""
        tokens = _as_batch(values.index_select(1, self.slots), self.left_out.shape[0])
        return torch.where(self.left_out, fill, tokens.transpose(1, 2), out=out)

    def merge(self, earlier: Tensor | None, found: Tensor, run: Run) -> Tensor:
        """Joins the result of a run, which has written only its own slots, to that of the runs before it."""
        if earlier is None:
            return found
        is_earlier = torch.arange(found.shape[1], device=found.device) < self.cu_seqlens[run.first]
        return torch.where(is_earlier[:, None, None], earlier, found)


def runs_of(call: Call) -> list[Run]:
    """Their number grows with the logarithm of the number of sequences."""
    tokens, lead_rows = call.batch * call.queries, most_lead_rows(call)
    # No more sequences than that can have a query.
    sequences = min(call.batch if call.sequences is None else call.sequences, tokens)
    runs, first, slots = [], 0, tokens + lead_rows
    while first < sequences:
        max_queries = min(call.queries + lead_rows, slots // (first + 1))
        stop = min(first + min(_RUN_SLACK * slots // max_queries, _MAX_RUN), sequences)
        runs.append(Run(first, stop, max_queries))
        first = stop
    return runs


def repack(call: Call, queries: Spans, keys: Spans, valid: Tensor) -> tuple[Repacking, Repacking]:
    """Of the queries and of the keys. Every query that is kept sees a key, under the call's own alignment."""
    if is_shifted(call):
        return _repack_shifted(call, *shifted(call, queries, keys), valid)
    if keys is not queries:
        queries, keys = _trimmed(call, queries, keys)
        valid = valid & (torch.minimum(queries.lengths, keys.lengths) > 0)
    lengths, order = (queries.lengths * valid).sort(descending=True, stable=True)
    of_queries = _repacking(queries.starts.index_select(0, order), lengths, call.batch, call.queries)
    if keys is queries:
        return of_queries, of_queries
    lengths = (keys.lengths * valid).index_select(0, order)
    return of_queries, _repacking(keys.starts.index_select(0, order), lengths, call.batch, call.keys)


def _repack_shifted(
    call: Call, queries: Spans, keys: Spans, leads: Tensor, valid: Tensor
) -> tuple[Repacking, Repacking]:
    valid = valid & (torch.minimum(queries.lengths, keys.lengths) > 0)
    lengths, order = ((leads + queries.lengths) * valid).sort(descending=True, stable=True)
    by_sequence = torch.stack([queries.starts, leads, keys.starts, keys.lengths * valid])
    starts, leads, key_starts, key_lengths = by_sequence.index_select(1, order)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    slots = torch.arange(call.queries + most_lead_rows(call), device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1], slots, right=True)
    rows = slots - (offsets[:-1] + leads).index_select(0, sequence)
    is_lead = rows < 0
    sources = starts.index_select(0, sequence).add_(rows.clamp_(min=0)).remainder_(call.queries)
    inverse, left_out = _inverse(sources, slots.masked_fill(is_lead, len(slots) - 1), offsets, 1, call.queries)
    of_queries = Repacking(offsets.int(), sources, inverse, left_out, is_lead[:, None, None])
    return of_queries, _repacking(key_starts, key_lengths, 1, call.keys)


def _trimmed(call: Call, queries: Spans, keys: Spans) -> tuple[Spans, Spans]:
    """Without the rows that causality leaves empty, and from the top left the keys that it hides from all rows."""
    if call.window_right != 0:
        return queries, keys
    square = torch.minimum(queries.lengths, keys.lengths)
    if call.bottom_right:
        return queries._replace(starts=queries.ends - square, lengths=square), keys
    if call.window_left is not None:
        queries = queries._replace(lengths=torch.minimum(queries.lengths, square + call.window_left))
    return queries, keys._replace(lengths=square)


def _repacking(starts: Tensor, lengths: Tensor, batch: int, tokens_per_entry: int) -> Repacking:
    tokens, offsets = batch * tokens_per_entry, F.pad(lengths.cumsum(0), (1, 0))
    slots = torch.arange(tokens, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1], slots, right=True)
    sources = (starts - offsets[:-1]).index_select(0, sequence).add_(slots).remainder_(tokens)
    return Repacking(offsets.int(), sources, *_inverse(sources, slots, offsets, batch, tokens))


def _inverse(sources: Tensor, slots: Tensor, offsets: Tensor, batch: int, tokens: int) -> tuple[Tensor, Tensor]:
    """`Repacking.slots` and `Repacking.left_out`."""
    # Unused slots come last, so a token's lowest slot is its own. If any token is left out, the last slot is unused.
    inverse = slots.new_full((tokens,), len(slots) - 1).scatter_reduce_(0, sources, slots, "amin")
    return inverse, (inverse >= offsets[-1]).view(batch, 1, -1, 1)


def _as_batch(tokens: Tensor, batch: int) -> Tensor:
    return tokens if tokens.shape[0] == batch else tokens.reshape(batch, -1, *tokens.shape[2:])
