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


class Sequences(NamedTuple):
    """The entries of a batch, or the packed sequences. Each tensor is (sequences,), and counts tokens end to end."""

    query_starts: torch.Tensor
    queries: torch.Tensor
    key_starts: torch.Tensor
    keys: torch.Tensor
    """After `key_lengths`."""
    valid: torch.Tensor
    """Whether its offsets and length are in range. Valid sequences do not overlap."""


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


def sequences_of(call: Call, tensors: Tensors) -> Sequences:
    if tensors.cu_seqlens_q is None or tensors.cu_seqlens_k is None:
        entries = torch.arange(call.batch + 1, device=tensors.query.device)
        query_offsets, key_offsets = entries * call.queries, entries * call.keys
        valid = entries.new_ones(call.batch, dtype=torch.bool)
    else:
        query_offsets, key_offsets = tensors.cu_seqlens_q.long(), tensors.cu_seqlens_k.long()
        valid = _valid_offsets(query_offsets, call.queries) & _valid_offsets(key_offsets, call.keys)
    lengths = key_offsets.diff()
    if tensors.key_lengths is not None:
        valid = valid & (tensors.key_lengths >= 0) & (tensors.key_lengths <= lengths)
        lengths = tensors.key_lengths.long()
    return Sequences(query_offsets[:-1], query_offsets.diff(), key_offsets[:-1], lengths, valid)


def _batched(call: Call, tensors: Tensors, rows: torch.Tensor) -> KeyRange:
    lengths, invalid = rows.new_full((1, 1), call.keys), None
    if tensors.key_lengths is not None:
        lengths = tensors.key_lengths.long()[:, None]
        invalid = (lengths < 0) | (lengths > call.keys)
        lengths = lengths.masked_fill(invalid, 0)
    diagonal = rows + (lengths - call.queries) if call.bottom_right else rows
    return KeyRange(torch.zeros_like(rows), lengths, diagonal, invalid, None)


def _packed(call: Call, tensors: Tensors, rows: torch.Tensor) -> KeyRange:
    assert tensors.cu_seqlens_q is not None
    if not call.sequences:
        return KeyRange(rows, rows, rows, None, None)
    query_offsets = tensors.cu_seqlens_q.long()
    _, _, key_starts, lengths, valid = sequences_of(call, tensors)

    # `searchsorted` needs sorted offsets. Their running maximum is sorted, and equals them for every valid sequence.
    found = torch.searchsorted(query_offsets.cummax(0).values, rows, right=True) - 1
    sequence = found.clamp(0, call.sequences - 1)
    in_valid_sequence = (found == sequence) & valid[sequence]
    first = key_starts[sequence]
    stop = first + lengths[sequence]
    diagonal = rows + (stop - query_offsets[sequence + 1] if call.bottom_right else first - query_offsets[sequence])
    return KeyRange(
        first * in_valid_sequence,
        stop * in_valid_sequence,
        diagonal,
        _in_any_sequence(query_offsets, call.queries) & ~in_valid_sequence,
        sequence,
    )


def _valid_offsets(offsets: torch.Tensor, tokens: int) -> torch.Tensor:
    """For each sequence, whether its offsets are in bounds, ascending, and not before an earlier sequence's start."""
    starts, ends = offsets[:-1], offsets[1:]
    return (starts >= 0) & (starts == starts.cummax(0).values) & (starts <= ends) & (ends <= tokens)


def _in_any_sequence(offsets: torch.Tensor, tokens: int) -> torch.Tensor:
    """The rows that lie between the start and the end of some sequence, valid or not."""
    offsets = offsets.clamp(0, tokens)
    opens = (offsets.diff() > 0).long()
    steps = offsets.new_zeros(tokens + 1).index_add_(0, offsets[:-1], opens).index_add_(0, offsets[1:], -opens)
    return steps.cumsum(0)[None, :-1] > 0
