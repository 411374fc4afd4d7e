"""The range of keys that each query sees, given causality, windows, key lengths and packed sequences.

It is computed on the device, so lengths and offsets cannot be checked without a sync. Rows with bad ones are marked
`invalid`, and the passes fill them with NaN.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from anyattn._routes.fallback.block_lists import BlockLists, block_lists_of
from anyattn._spec.call import Call, Tensors


class KeyRange(NamedTuple):
    """A query sees the keys from `first` up to but not including `stop`. Each tensor is (batch or 1, 1, queries, 1)."""

    first: torch.Tensor
    stop: torch.Tensor
    diagonal: torch.Tensor
    """The index of the key on each row's diagonal, from which windows and ALiBi are measured."""
    invalid: torch.Tensor | None
    """The rows whose lengths, offsets or block list are out of range. They see no key. Block lists add a head axis."""
    sequence: torch.Tensor | None
    """Each row's packed sequence. For a row that is in no sequence, an arbitrary valid index."""
    lists: BlockLists | None = None
    is_self_attention: bool = False
    """Whether the host knows that a packed call's queries and keys have the same offsets."""


class Spans(NamedTuple):
    """The queries, or the keys, of each batch entry or packed sequence. Tokens are counted end to end."""

    starts: torch.Tensor
    ends: torch.Tensor
    """Clamped to the tokens, like `starts`."""
    lengths: torch.Tensor
    """After `key_lengths`."""


def limits_keys(call: Call) -> bool:
    """Whether some query's range may be less than all the keys."""
    return (
        call.window_left is not None
        or call.window_right is not None
        or call.has_key_lengths
        or call.sequences is not None
    )


def key_range_of(call: Call, tensors: Tensors) -> KeyRange:
    rows = torch.arange(call.queries, device=tensors.query.device).view(1, -1)
    first, stop, diagonal, invalid, sequence, *_ = (
        _batched(call, tensors, rows) if call.sequences is None else _packed(call, tensors, rows)
    )
    if call.window_left is not None:
        first = torch.maximum(first, diagonal - call.window_left)
    if call.window_right is not None:
        stop = torch.minimum(stop, diagonal + call.window_right + 1)

    def column(values: torch.Tensor) -> torch.Tensor:
        return values.expand(-1, call.queries)[:, None, :, None]

    key_range = KeyRange(
        column(first),
        column(stop),
        column(diagonal),
        None if invalid is None else column(invalid),
        None if sequence is None else column(sequence),
        is_self_attention=call.sequences is not None and tensors.cu_seqlens_q is tensors.cu_seqlens_k,
    )
    if call.blocks is None:
        return key_range
    lists = block_lists_of(call, tensors)
    bad_list = lists.invalid[:, :, rows[0] // lists.block_size, None]
    return key_range._replace(
        invalid=bad_list if key_range.invalid is None else bad_list | key_range.invalid, lists=lists
    )


def sequences_of(call: Call, tensors: Tensors) -> tuple[Spans, Spans, torch.Tensor]:
    """The queries, the keys, and whether each sequence's offsets and length are in range. Valid ones do not overlap.

    The keys are the same object as the queries if the host knows that they are equal.
    """
    queries, valid = _spans(call, tensors.cu_seqlens_q, call.queries)
    keys = queries
    if tensors.cu_seqlens_k is not tensors.cu_seqlens_q or call.keys != call.queries:
        keys, valid_keys = _spans(call, tensors.cu_seqlens_k, call.keys)
        valid = valid & valid_keys
    if tensors.key_lengths is not None:
        valid = valid & (tensors.key_lengths >= 0) & (tensors.key_lengths <= keys.lengths)
        keys = keys._replace(lengths=tensors.key_lengths.long())
    return queries, keys, valid


def invalid_rows(call: Call, queries: Spans, valid: torch.Tensor) -> torch.Tensor:
    """(batch * queries,): the rows that lie in an invalid sequence and in no valid one."""
    # A running sum counts the sequences that are open at each row. A valid one outweighs all others.
    weights = queries.lengths.clamp(0, 1).masked_fill(valid, -valid.shape[0])
    steps = weights.new_zeros(call.batch * call.queries + 1)
    steps.index_add_(0, queries.starts, weights).index_add_(0, queries.ends, weights, alpha=-1)
    return steps.cumsum(0)[:-1] > 0


def _spans(call: Call, given: torch.Tensor | None, tokens: int) -> tuple[Spans, torch.Tensor]:
    """With whether each sequence's offsets are in bounds, and not before an earlier offset."""
    if given is None:
        offsets = torch.arange(call.batch + 1, device=call.device) * tokens
        valid = offsets.new_ones(call.batch, dtype=torch.bool)
    else:
        offsets = given.long().clamp(0, tokens)
        in_order = (given == offsets) & (given == given.cummax(0).values)
        valid = in_order[:-1] & in_order[1:]
    starts, ends = offsets[:-1], offsets[1:]
    return Spans(starts, ends, ends - starts), valid


def _batched(call: Call, tensors: Tensors, rows: torch.Tensor) -> KeyRange:
    lengths, invalid = rows.new_full((1, 1), call.keys), None
    if tensors.key_lengths is not None:
        lengths = tensors.key_lengths.long()[:, None]
        invalid = (lengths < 0) | (lengths > call.keys)
        lengths = lengths.masked_fill(invalid, 0)
    diagonal = rows + (lengths - call.queries) if call.bottom_right else rows
    return KeyRange(torch.zeros_like(rows), lengths, diagonal, invalid, None)


def _packed(call: Call, tensors: Tensors, rows: torch.Tensor) -> KeyRange:
    if not call.sequences:
        return KeyRange(rows, rows, rows, None, None)
    queries, keys, valid = sequences_of(call, tensors)

    # `searchsorted` needs sorted offsets. Their running maximum is sorted, and equals them for every valid sequence.
    sequence = (torch.searchsorted(queries.starts.cummax(0).values, rows, right=True) - 1).clamp(min=0)
    first_row, end_row = queries.starts[sequence], queries.ends[sequence]
    in_valid_sequence = valid[sequence] & (rows >= first_row) & (rows < end_row)
    first = keys.starts[sequence]
    stop = first + keys.lengths[sequence]
    diagonal = rows + (stop - end_row if call.bottom_right else first - first_row)
    invalid = invalid_rows(call, queries, valid)[None]
    return KeyRange(first * in_valid_sequence, stop * in_valid_sequence, diagonal, invalid, sequence)
