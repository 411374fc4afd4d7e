"""From checked tensors to the form that routes take, and from a route's result back to the caller's form.

Each conversion returns its argument itself when nothing needs doing, which is how `replay.py` learns to skip it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from anyattn._core.args.tensors import BroadcastShape, cast_dtype
from anyattn._spec.call import Result, Tensors, memory_order

_INT32_MAX = 2**31 - 1


def normalize(given: Tensors, broadcast: BroadcastShape) -> Tensors:
    converted = [None if tensor is None else CONVERSIONS[slot](tensor, broadcast) for slot, tensor in enumerate(given)]
    return Tensors(*converted)  # type: ignore[arg-type]


def restore(result: Result, query: torch.Tensor, broadcast: BroadcastShape) -> Any:
    """What the public call returns. `query` is as the caller gave it."""
    output = _restore_output(result[0], query, broadcast)
    return output if result[1] is None else (output, _restore_batch(result[1], broadcast))


def _restore_output(output: torch.Tensor, query: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    if broadcast.packed:
        return output.squeeze(0).transpose(0, 1)
    output = _restore_batch(output, broadcast)
    if broadcast.rank > 4 and not _batch_merges(query, broadcast):
        return in_order_of(query, output)
    return output


def in_order_of(query: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """A copy of `output` in the query's memory order."""
    return empty_in_order_of(query, tuple(output.shape), output.dtype).copy_(output)


def empty_in_order_of(query: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    order = order_of(query.expand(*shape[:-1], -1), shape)
    return torch.empty_permuted(shape, order, dtype=dtype, device=query.device)


def order_of(tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Its axes from the outermost in memory to the innermost, for its own shape or a like one. It can be traced."""
    # Tracing takes a symbolic size to be 2 or more; asking it would add a guard.
    sizes = tuple([size if isinstance(size, int) else 2 for size in (tensor.shape if shape is None else shape)])
    return tuple(memory_order(tensor.stride(), sizes))


def would_copy_mask(mask: torch.Tensor | None, broadcast: BroadcastShape) -> bool:
    """Whether merging the batch dimensions into one would copy something of queries by keys."""
    if mask is None or broadcast.rank <= 4 or mask.dim() < 2 or 0 in broadcast.batch_shape:
        return False
    mask = _without_repeats(mask)
    return mask.shape[-2] != 1 and mask.shape[-1] != 1 and not _batch_merges(mask, broadcast)


def first_dimension_at(given: Tensors, index: int, broadcast: BroadcastShape) -> Tensors:
    """The part of a call of five or more dimensions that has this index in the first."""

    def part(tensor: torch.Tensor, full_rank: int) -> torch.Tensor:
        return tensor if tensor.dim() < full_rank else tensor[0 if tensor.shape[0] == 1 else index]

    return Tensors(
        part(given.query, broadcast.rank),
        part(given.key, broadcast.rank),
        part(given.value, broadcast.rank),
        None if given.mask is None else part(given.mask, broadcast.rank),
        None if given.key_lengths is None else part(given.key_lengths, broadcast.rank - 3),
        None if given.alibi_slopes is None else part(given.alibi_slopes, broadcast.rank - 2),
        given.sinks,
        block_indices=None if given.block_indices is None else part(given.block_indices, broadcast.rank),
        block_counts=None if given.block_counts is None else part(given.block_counts, broadcast.rank - 1),
        key_sizes=given.key_sizes,
        query_sizes=given.query_sizes,
    )


def _restore_batch(result: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    if broadcast.rank > 4:
        return torch.unflatten(result, 0, broadcast.batch_shape)
    for _ in range(4 - broadcast.rank):
        result = result.squeeze(0)
    return result


def _batch_merges(tensor: torch.Tensor, broadcast: BroadcastShape) -> bool:
    """Whether its broadcast batch dimensions can be viewed as one."""
    tensor = _with_rank(tensor, broadcast.rank)
    tensor = tensor.expand(*broadcast.batch_shape, -1, -1, -1)
    axes = [axis for axis, size in enumerate(broadcast.batch_shape) if size != 1]
    for place in range(1, len(axes)):
        if tensor.stride(axes[place - 1]) != tensor.stride(axes[place]) * tensor.shape[axes[place]]:
            return False
    return True


def _with_rank(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    return tensor if tensor.dim() >= rank else tensor[(None,) * (rank - tensor.dim())]


def _with_one_batch_dimension(tensor: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    if broadcast.rank < 4 or (broadcast.rank == 4 and tensor.shape[0] == broadcast.batch_shape[0]):
        return tensor
    return tensor.expand(*broadcast.batch_shape, -1, -1, -1).flatten(0, -4)


def _autocast(tensor: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    return tensor if broadcast.autocast is None else tensor.to(cast_dtype(tensor, broadcast.autocast))


def _without_repeats(mask: torch.Tensor) -> torch.Tensor:
    """Undo `expand`, so that no cast or copy can fill it out. Each repeat has a gradient of its own, though."""
    if mask.requires_grad and torch.is_grad_enabled():
        return mask
    for axis in _repeated_axes(mask):
        mask = mask.narrow(axis, 0, 1)
    return mask


def _repeated_axes(tensor: torch.Tensor) -> list[int]:
    return [axis for axis in range(tensor.dim()) if tensor.stride(axis) == 0 and tensor.shape[axis] > 1]


def _operand(tensor: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    tensor = _autocast(tensor, broadcast)
    if broadcast.packed:
        return tensor.transpose(0, 1).unsqueeze(0)
    return _with_one_batch_dimension(_with_rank(tensor, max(broadcast.rank, 4)), broadcast)


def _key_or_value(tensor: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    return _autocast(tensor, broadcast).transpose(1, 2) if broadcast.paged else _operand(tensor, broadcast)


def _query(query: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    query = _operand(query, broadcast)
    return query if query.shape[1] == broadcast.heads else query.expand(-1, broadcast.heads, -1, -1)


def _mask(mask: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    mask = _without_repeats(mask)
    # An expanded bias that needs a gradient stays as it is, since a cast would fill it out; routes take fp32 too.
    if mask.dtype != torch.float32 or not _repeated_axes(mask):
        mask = _autocast(mask, broadcast)
    return _with_four_dimensions(mask, broadcast)


def _with_four_dimensions(tensor: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    """The first is the whole batch, or 1."""
    tensor = _with_rank(tensor, max(broadcast.rank, 4))
    if broadcast.rank <= 4:
        return tensor
    if math.prod(tensor.shape[:-3]) == 1:
        return tensor.flatten(0, -4)
    return _with_one_batch_dimension(tensor, broadcast)


def as_int32(table: torch.Tensor) -> torch.Tensor:
    # What is out of range must stay so, and not wrap around into it.
    return table if table.dtype == torch.int32 else table.to(torch.int64).clamp(-1, _INT32_MAX).to(torch.int32)


def _integers(table: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    return as_int32(table).flatten().contiguous()


def _indices(indices: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    return _with_four_dimensions(as_int32(indices), broadcast).contiguous()


def _counts(counts: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    if broadcast.rank > 4:
        return _indices(counts[..., None], broadcast)[..., 0]
    return _with_rank(as_int32(counts), 3).contiguous()


def _page_table(table: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    table = as_int32(table)
    return table if table.stride(1) == 1 else table.contiguous()


def _slopes(slopes: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    return _with_rank(slopes, 2).flatten(0, -2).to(torch.float32).contiguous()


def _sinks(sinks: torch.Tensor, broadcast: BroadcastShape) -> torch.Tensor:
    return sinks.to(torch.float32).contiguous()


CONVERSIONS: tuple[Callable[[torch.Tensor, BroadcastShape], torch.Tensor], ...]
CONVERSIONS = (
    *(_query, _key_or_value, _key_or_value, _mask, _integers, _slopes, _sinks, _integers, _integers),
    *(_indices, _counts, _integers, _integers, _integers, _page_table),
)
"""One for each field of `Tensors`."""
