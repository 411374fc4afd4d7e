"""The forward and the backward lap of a ring. Between them a rank keeps only its own tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._core import backward
from anyattn._core.api import attention
from anyattn._core.args.normalize import empty_in_order_of
from anyattn._core.args.scalars import Keywords, check_options
from anyattn._core.describe import describe
from anyattn._routes.fallback.higher_order import first_order_only
from anyattn._routes.fallback.merged import gradients as merged_gradients
from anyattn._spec.call import Tensors
from anyattn._spec.memory import materialized
from anyattn._spec.settings import Settings
from anyattn.distributed._agreement import Agreement
from anyattn.distributed._operands import Operands, needs_grad
from anyattn.distributed._ranks import Arrival, Ranks
from anyattn.distributed._schedule import Meeting, Schedule

_SHARDS, _GRADIENTS = 1, 2  # The tags of the two kinds of transfer, which are under way together.


class Ring(NamedTuple):
    ranks: Ranks
    schedule: Schedule
    scale: float | None
    precision: str
    route: str | None
    """The setting, which the backward pass follows even if its block has ended."""


def go_round(ring: Ring, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    trains = any(map(needs_grad, (query, key, value)))
    output: Tensor = _Laps.apply(ring, trains, *map(materialized, (query, key, value)))  # type: ignore[no-untyped-call]
    return output


class _Laps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, trains: bool, *operands: Tensor) -> Tensor:
        output, lse = _forward(ring, Operands(*operands), trains)
        ctx.ring = ring
        ctx.save_for_backward(*operands, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        *operands, output, lse = ctx.saved_tensors

        def compute(query: Tensor, key: Tensor, value: Tensor, upstream: Tensor) -> list[Tensor]:
            with torch.autocast(output.device.type, enabled=False):
                return _backward(ctx.ring, Operands(query, key, value), _Merged(output, lse, upstream))

        return None, None, *first_order_only("ring_attention", compute, *operands, grad_output)


class _Merged(NamedTuple):
    """Over all the shards."""

    output: Tensor
    lse: Tensor
    grad_output: Tensor


class _Parcels:
    """A shard's keys and values, or their gradients, in one flat tensor and so in one transfer."""

    def __init__(self, ring: Ring, own: Operands) -> None:
        self._ring, self._own = ring, own

    def new(self, source: int, dtype: torch.dtype) -> Tensor:
        return self._own.key.new_zeros(sum(self._lengths(source)), dtype=dtype)

    def open(self, parcel: Tensor, source: int) -> list[Tensor]:
        parts = zip(parcel.split(self._lengths(source)), self._shapes(source), strict=True)
        return [part[: math.prod(shape)].view(shape) for part, shape in parts]

    def pass_on(self, parcel: Tensor, source: int, tag: int) -> Arrival:
        return self._ring.ranks.pass_on(parcel, sum(self._lengths(source - 1)), tag)

    def _shapes(self, source: int) -> list[tuple[int, ...]]:
        return [(*tensor.shape[:2], self._ring.schedule.keys_of(source), tensor.shape[3]) for tensor in self._own[1:]]

    def _lengths(self, source: int) -> list[int]:
        """Padded, so that the values start at a multiple of 16 bytes and no transfer is empty."""
        return [(math.prod(shape) // 8 + 1) * 8 for shape in self._shapes(source)]


def _shards(ring: Ring, own: Operands) -> Iterator[tuple[int, Operands]]:
    """Each shard with the rank that it started at, the own one first. The next travels while the caller works."""
    ranks, parcels = ring.ranks, _Parcels(ring, own)
    source, operands = ranks.rank, own
    if ranks.count > 1:
        parcel = parcels.new(source, own.key.dtype)
        for place, tensor in zip(parcels.open(parcel, source), own[1:], strict=True):
            place.copy_(tensor)
    for _ in range(ranks.count - 1):
        arrival = parcels.pass_on(parcel, source, _SHARDS)
        yield source, operands
        source, parcel = (source - 1) % ranks.count, arrival()
        operands = Operands(own.query, *parcels.open(parcel, source))
    yield source, operands


def _forward(ring: Ring, own: Operands, trains: bool) -> tuple[Tensor, Tensor]:
    query, agreement = own.query, Agreement(ring.ranks)
    output = empty_in_order_of(query, (*query.shape[:3], own.value.shape[3]), _wide(query)).zero_()
    lse = query.new_full((*query.shape[:3], 1), -math.inf, dtype=output.dtype)
    for source, operands in _shards(ring, own):
        for meeting in ring.schedule.meetings(ring.ranks.rank, source):
            with agreement.deferring_errors():
                part, part_lse = _attend(ring, meeting, operands, trains)
                so_far, lse_so_far = _rows(output, meeting.queries), _rows(lse, meeting.queries)
                lead = (part_lse - lse_so_far).masked_fill_(part_lse == -math.inf, -math.inf)
                so_far.mul_(torch.sigmoid(-lead)).addcmul_(part, torch.sigmoid(lead))
                lse_so_far.copy_(torch.logaddexp(lse_so_far, part_lse.to(lse.dtype)))
    agreement.settle()
    return output.to(query.dtype), lse[..., 0]


def _backward(ring: Ring, own: Operands, merged: _Merged) -> list[Tensor]:
    """The sums for a shard's keys and values follow it round, one step behind."""
    rank, wide, parcels, agreement = ring.ranks.rank, _wide(own.query), _Parcels(ring, own), Agreement(ring.ranks)
    grad_query, at_home = torch.zeros_like(own.query, dtype=wide), parcels.new(rank, wide)

    def work(meetings: Sequence[Meeting], operands: Operands, source: int, sums: Tensor) -> None:
        for meeting in meetings:
            with agreement.deferring_errors():
                found = _gradients(ring, meeting, operands, merged)
                _rows(grad_query, meeting.queries).add_(found[0])
                for total, gradient in zip(parcels.open(sums, source), found[1:], strict=True):
                    _rows(total, meeting.keys).add_(gradient)

    first, last = ring.schedule.own_meetings(rank)
    arrival = None
    for source, operands in _shards(ring, own):
        if source == rank:
            work(first, own, rank, at_home)
            continue
        sums = parcels.new(source, wide)
        work(ring.schedule.meetings(rank, source), operands, source, sums)
        arrival = parcels.pass_on(sums if arrival is None else sums.add_(arrival()), source, _GRADIENTS)
    work(last, own, rank, at_home)
    if arrival is not None:
        at_home += arrival()
    agreement.settle()
    return [total.to(own.query.dtype) for total in (grad_query, *parcels.open(at_home, rank))]


def _gradients(ring: Ring, meeting: Meeting, operands: Operands, merged: _Merged) -> Sequence[Tensor]:
    """With the merged LSE a meeting's weights are those of the whole sequence, so no forward pass runs again."""
    tensors = Tensors(*_met(meeting, operands))
    output, lse, grad_output = (_rows(tensor, meeting.queries) for tensor in merged)
    keywords = Keywords(None, 0.0, meeting.is_causal, ring.scale, True, "exact", None, None, None, True, None)
    options = check_options(keywords, len(meeting.queries), len(meeting.keys), has_slopes=False, settings=Settings())
    found = backward.by_kernels(tensors, options, ring.route, (output, lse), (grad_output, None))
    return (found or merged_gradients(describe(tensors, options, True), tensors, output, lse, grad_output))[:3]


def _attend(ring: Ring, meeting: Meeting, operands: Operands, trains: bool) -> tuple[Tensor, Tensor]:
    """The output, and the LSE with a last dimension of 1."""
    # With `trains` the call gets the route, the precision and the warnings of one that needs gradients.
    query, key, value = (tensor.detach().requires_grad_(trains) for tensor in _met(meeting, operands))
    # Its graph is dropped at once, so the caller's hooks must not offload or recompute what it saves.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        output, lse = attention(
            query,
            key,
            value,
            is_causal=meeting.is_causal,
            scale=ring.scale,
            enable_gqa=True,
            precision=ring.precision,
            return_lse=True,
        )
    return output.detach(), lse.detach()[..., None]


def _met(meeting: Meeting, operands: Operands) -> Operands:
    return Operands(*map(_rows, operands, (meeting.queries, meeting.keys, meeting.keys)))


def _rows(tensor: Tensor, run: range) -> Tensor:
    return tensor[:, :, run.start : run.stop]


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
