"""A differentiable all-to-all that reshards tensors from one split of heads and tokens over the ranks to another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._spec.call import memory_order
from anyattn.distributed._ranks import Ranks


class Shard(NamedTuple):
    """A rank's part of a (batch, heads, tokens, head dim) tensor: these heads of these token ranges, concatenated."""

    heads: range
    ranges: tuple[range, ...]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ranges))


class Reshard(NamedTuple):
    """Each rank's shard before and after an exchange."""

    before: Sequence[Shard]
    after: Sequence[Shard]
    order: list[int] | None = None
    """The result's memory order, outermost axis first. None keeps the receive buffer's, which may save a copy."""

    def inverse(self, like: Tensor) -> Reshard:
        """The exchange that undoes this one. Its result has the memory order of `like`."""
        return Reshard(self.after, self.before, memory_order(like.stride(), tuple(like.shape)))


def ranges_of(lengths: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def even_ranges(total: int, count: int) -> list[range]:
    return ranges_of([total // count + (index < total % count) for index in range(count)])


def by_tokens(heads: int, lengths: Sequence[int]) -> list[Shard]:
    """The callers' sharding: each rank has all heads of one contiguous range of tokens, in rank order."""
    return [Shard(range(heads), (span,)) for span in ranges_of(lengths)]


def exchange(ranks: Ranks, reshards: Sequence[Reshard], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Reshards each tensor. All ranks must agree on which tensors need gradients.

    Elements that several ranks held are summed, and those that none held are 0. So the inverse exchange is also the
    backward pass.
    """
    moved: tuple[Tensor, ...] = _Exchange.apply(ranks, reshards, *tensors)  # type: ignore[no-untyped-call]
    return moved


class _Exchange(torch.autograd.Function):
    """One autograd node for all the tensors, so that every rank sends their gradients in the same order."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, reshards: Sequence[Reshard], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks, ctx.reshards = (
            ranks,
            [reshard.inverse(tensor) for reshard, tensor in zip(reshards, tensors, strict=True)],
        )
        # Activation checkpointing recomputes when a saved tensor is first read, and stops at the last one saved.
        # Saving a dummy here makes every rank repeat the same transfers at the same time, whatever else it saves.
        ctx.save_for_backward(torch.empty(0))
        pending = [_start(ranks, reshard, tensor) for reshard, tensor in zip(reshards, tensors, strict=True)]
        moved = tuple(finish() for finish in pending)
        wanted = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(*[tensor for tensor, needed in zip(moved, wanted, strict=True) if not needed])
        return moved

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        _ = ctx.saved_tensors
        slots = [slot for slot, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        found = iter(exchange(ctx.ranks, [ctx.reshards[slot] for slot in slots], [upstream[slot] for slot in slots]))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


class _Piece(NamedTuple):
    """The part of this rank's tensor that goes to one rank or comes from one, in local indices."""

    heads: range
    tokens: range

    @property
    def rows(self) -> int:
        return len(self.heads) * len(self.tokens)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[:, self.heads.start : self.heads.stop, self.tokens.start : self.tokens.stop]


def _start(ranks: Ranks, reshard: Reshard, tensor: Tensor) -> Callable[[], Tensor]:
    """Starts the transfer. The function that it returns waits for it."""
    batch, head_dim, held = tensor.shape[0], tensor.shape[3], reshard.after[ranks.rank]
    sent = [_intersection(reshard.before[ranks.rank], other) for other in reshard.after]
    received = [_intersection(held, other) for other in reshard.before]

    def counts(by_rank: list[list[_Piece]]) -> list[int]:
        return [batch * head_dim * sum(piece.rows for piece in pieces) for pieces in by_rank]

    def places(flat: Tensor, by_rank: list[list[_Piece]]) -> list[tuple[_Piece, Tensor]]:
        pieces = [piece for pieces in by_rank for piece in pieces]
        parts = flat.split([batch * head_dim * piece.rows for piece in pieces]) if pieces else ()
        return [
            (piece, _tokens_first(part, (batch, len(piece.heads), len(piece.tokens), head_dim)))
            for piece, part in zip(pieces, parts, strict=True)
        ]

    outgoing = tensor.new_empty(sum(counts(sent)))
    for piece, place in places(outgoing, sent):
        place.copy_(piece.of(tensor))
    receive = ranks.all_to_all(outgoing, counts(sent), counts(received))

    def finish() -> Tensor:
        incoming = receive()
        return _assemble(
            incoming, places(incoming, received), (batch, len(held.heads), held.tokens, head_dim), reshard.order
        )

    return finish


def _assemble(
    incoming: Tensor, places: list[tuple[_Piece, Tensor]], shape: tuple[int, ...], order: list[int] | None
) -> Tensor:
    fills = sum(piece.rows for piece, _ in places) == shape[1] * shape[2]
    in_sequence = all(first.tokens.stop == second.tokens.start for (first, _), (second, _) in pairwise(places))
    if order is None and fills and in_sequence:
        # Detached, since autograd forbids changing a view that a function has returned.
        return _tokens_first(incoming, shape).detach()
    dtype = incoming.dtype if fills else torch.promote_types(incoming.dtype, torch.float32)
    result = torch.empty_permuted(shape, order or (0, 1, 2, 3), dtype=dtype, device=incoming.device)
    if fills:
        for piece, place in places:
            piece.of(result).copy_(place)
        return result
    result.zero_()
    for piece, place in places:
        piece.of(result).add_(place)
    return result.to(incoming.dtype)


def _tokens_first(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Views a buffer with the tokens outermost, so that consecutive ranges of tokens form one tensor with no copy."""
    batch, heads, tokens, head_dim = shape
    return flat.view(tokens, batch, heads, head_dim).permute(1, 2, 0, 3)


def _intersection(own: Shard, other: Shard) -> list[_Piece]:
    """The pieces of `own` that `other` has too, in the order of the tokens."""
    heads = _overlap(own.heads, other.heads, 0)
    pieces = [
        _Piece(heads, _overlap(span, other_span, place.start))
        for span, place in zip(own.ranges, ranges_of([len(span) for span in own.ranges]), strict=True)
        for other_span in other.ranges
    ]
    return [piece for piece in pieces if piece.rows]


def _overlap(own: range, other: range, first: int) -> range:
    """The intersection of two ranges, renumbered so that `own` starts at `first`."""
    shift = first - own.start
    return range(max(own.start, other.start) + shift, min(own.stop, other.stop) + shift)
