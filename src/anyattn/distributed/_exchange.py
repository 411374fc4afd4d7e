"""Moves tensors from one way of dividing their heads and tokens among the ranks to another, with gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._spec.call import memory_order
from anyattn.distributed._ranks import Ranks


class Holding(NamedTuple):
    """What a rank has of a (batch, heads, tokens, size) tensor: these heads of these runs of tokens, end to end."""

    heads: range
    runs: tuple[range, ...]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.runs))


class Move(NamedTuple):
    """A holding for each rank, before and after."""

    before: Sequence[Holding]
    after: Sequence[Holding]
    order: list[int] | None = None
    """The result's axes, from the outermost. None takes the order of the transfer, which may save a copy."""

    def back(self, like: Tensor) -> Move:
        """The opposite move, whose result has the memory order of `like`."""
        return Move(self.after, self.before, memory_order(like.stride(), tuple(like.shape)))


def runs_of(lengths: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def even_runs(total: int, count: int) -> list[range]:
    return runs_of([total // count + (index < total % count) for index in range(count)])


def by_tokens(heads: int, lengths: Sequence[int]) -> list[Holding]:
    """How callers hold their tensors: each rank has all the heads of the next tokens."""
    return [Holding(range(heads), (run,)) for run in runs_of(lengths)]


def exchange(ranks: Ranks, moves: Sequence[Move], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """What several ranks held before is summed, and what none held is 0. The ranks must need the same gradients."""
    moved: tuple[Tensor, ...] = _Exchange.apply(ranks, moves, *tensors)  # type: ignore[no-untyped-call]
    return moved


class _Exchange(torch.autograd.Function):
    """One node for all the tensors, so that every rank sends their gradients in the same order."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, moves: Sequence[Move], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks, ctx.moves = ranks, [move.back(tensor) for move, tensor in zip(moves, tensors, strict=True)]
        # Checkpointing recomputes when a saved tensor is first read, and up to the last that was saved. With one
        # here, every rank repeats the same transfers at the same time, whatever its own work saves.
        ctx.save_for_backward(torch.empty(0))
        pending = [_start(ranks, move, tensor) for move, tensor in zip(moves, tensors, strict=True)]
        moved = tuple(finish() for finish in pending)
        wanted = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(*[tensor for tensor, needed in zip(moved, wanted, strict=True) if not needed])
        return moved

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        _ = ctx.saved_tensors
        slots = [slot for slot, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        found = iter(exchange(ctx.ranks, [ctx.moves[slot] for slot in slots], [upstream[slot] for slot in slots]))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


class _Piece(NamedTuple):
    """A part of this rank's tensor."""

    heads: range
    tokens: range

    @property
    def rows(self) -> int:
        return len(self.heads) * len(self.tokens)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[:, self.heads.start : self.heads.stop, self.tokens.start : self.tokens.stop]


def _start(ranks: Ranks, move: Move, tensor: Tensor) -> Callable[[], Tensor]:
    """Starts the transfer. The function that it returns waits for it."""
    batch, size, held = tensor.shape[0], tensor.shape[3], move.after[ranks.rank]
    sent = [_shared(move.before[ranks.rank], other) for other in move.after]
    received = [_shared(held, other) for other in move.before]

    def counts(by_rank: list[list[_Piece]]) -> list[int]:
        return [batch * size * sum(piece.rows for piece in pieces) for pieces in by_rank]

    def places(flat: Tensor, by_rank: list[list[_Piece]]) -> list[tuple[_Piece, Tensor]]:
        pieces = [piece for pieces in by_rank for piece in pieces]
        parts = flat.split([batch * size * piece.rows for piece in pieces]) if pieces else ()
        return [
            (piece, _tokens_first(part, (batch, len(piece.heads), len(piece.tokens), size)))
            for piece, part in zip(pieces, parts, strict=True)
        ]

    outgoing = tensor.new_empty(sum(counts(sent)))
    for piece, place in places(outgoing, sent):
        place.copy_(piece.of(tensor))
    arrival = ranks.all_to_all(outgoing, counts(sent), counts(received))

    def finish() -> Tensor:
        incoming = arrival()
        return _assemble(incoming, places(incoming, received), (batch, len(held.heads), held.tokens, size), move.order)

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
    """In this order, runs of tokens that arrive one after another form one tensor."""
    batch, heads, tokens, size = shape
    return flat.view(tokens, batch, heads, size).permute(1, 2, 0, 3)


def _shared(own: Holding, other: Holding) -> list[_Piece]:
    """Where `own` has what `other` has too, in the order of the tokens."""
    heads = _overlap(own.heads, other.heads, 0)
    pieces = [
        _Piece(heads, _overlap(run, other_run, place.start))
        for run, place in zip(own.runs, runs_of([len(run) for run in own.runs]), strict=True)
        for other_run in other.runs
    ]
    return [piece for piece in pieces if piece.rows]


def _overlap(own: range, other: range, first: int) -> range:
    """Renumbered so that `own` starts at `first`."""
    shift = first - own.start
    return range(max(own.start, other.start) + shift, min(own.stop, other.stop) + shift)
