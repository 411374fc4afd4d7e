"""The forward and backward passes of ring attention. Between them a rank keeps only its own tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._core.api import attention
from anyattn._core.args.normalize import empty_in_order_of
from anyattn._core.args.scalars import Keywords, check_options
from anyattn._core.describe import describe
from anyattn._core.ops import backward
from anyattn._routes.fallback.higher_order import first_order_only
from anyattn._routes.fallback.ring_backward import gradients as merged_gradients
from anyattn._spec.call import Tensors
from anyattn._spec.memory import materialized
from anyattn._spec.settings import Settings
from anyattn.distributed._agreement import Agreement
from anyattn.distributed._operands import Operands, needs_grad
from anyattn.distributed._ranks import PendingRecv, Ranks
from anyattn.distributed._schedule import BlockPair, Schedule

_KV_TAG, _GRAD_TAG = 1, 2  # KV shards and their gradients are in flight together, so each has its own tag.


class Ring(NamedTuple):
    ranks: Ranks
    schedule: Schedule
    scale: float | None
    precision: str
    tolerance: float
    """The setting, as the ranks agreed on it. Each step returns an LSE, so it governs the arithmetic alone."""
    route: str | None
    """The route setting at the forward pass. The backward pass uses it even after that `settings` block has ended."""


def run_ring_passes(ring: Ring, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    is_training = any(map(needs_grad, (query, key, value)))
    operands = map(materialized, (query, key, value))
    output: Tensor = _RingPasses.apply(ring, is_training, *operands)  # type: ignore[no-untyped-call]
    return output


class _RingPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, is_training: bool, *operands: Tensor) -> Tensor:
        output, lse = _forward(ring, Operands(*operands), is_training)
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
    """This rank's output and LSE over all KV shards, and the output's gradient."""

    output: Tensor
    lse: Tensor
    grad_output: Tensor


class KvBuffer:
    """Packs a shard's K and V, or dK and dV, into one flat tensor, so that one transfer carries both.

    Shards differ in length, so each method takes `source`, the rank at which the shard started.
    """

    def __init__(self, ring: Ring, own: Operands) -> None:
        self._ring, self._own = ring, own

    def allocate(self, source: int, dtype: torch.dtype) -> Tensor:
        return self._own.key.new_zeros(sum(self._lengths(source)), dtype=dtype)

    def unpack(self, flat: Tensor, source: int) -> list[Tensor]:
        parts = zip(flat.split(self._lengths(source)), self._shapes(source), strict=True)
        return [part[: math.prod(shape)].view(shape) for part, shape in parts]

    def send_recv(self, flat: Tensor, source: int, tag: int) -> PendingRecv:
        return self._ring.ranks.send_recv(flat, sum(self._lengths(source - 1)), tag)

    def _shapes(self, source: int) -> list[tuple[int, ...]]:
        return [(*tensor.shape[:2], self._ring.schedule.keys_of(source), tensor.shape[3]) for tensor in self._own[1:]]

    def _lengths(self, source: int) -> list[int]:
        """The elements of K and of V, padded so that V is 16-byte aligned and no transfer is empty."""
        return [(math.prod(shape) // 8 + 1) * 8 for shape in self._shapes(source)]


def _shards(ring: Ring, own: Operands) -> Iterator[tuple[int, Operands]]:
    """Yields each KV shard with its source rank, the local one first. The next is in flight while the caller works."""
    ranks, kv_buffer = ring.ranks, KvBuffer(ring, own)
    source, operands = ranks.rank, own
    if ranks.count > 1:
        flat = kv_buffer.allocate(source, own.key.dtype)
        for place, tensor in zip(kv_buffer.unpack(flat, source), own[1:], strict=True):
            place.copy_(tensor)
    for _ in range(ranks.count - 1):
        receive = kv_buffer.send_recv(flat, source, _KV_TAG)
        yield source, operands
        source, flat = (source - 1) % ranks.count, receive()
        operands = Operands(own.query, *kv_buffer.unpack(flat, source))
    yield source, operands


def _forward(ring: Ring, own: Operands, is_training: bool) -> tuple[Tensor, Tensor]:
    query, agreement = own.query, Agreement(ring.ranks)
    output = empty_in_order_of(query, (*query.shape[:3], own.value.shape[3]), _accumulator_dtype(query)).zero_()
    lse = query.new_full((*query.shape[:3], 1), -math.inf, dtype=output.dtype)
    for source, operands in _shards(ring, own):
        for pair in ring.schedule.block_pairs(ring.ranks.rank, source):
            with agreement.deferring_errors():
                part, part_lse = _attend(ring, pair, operands, is_training)
                so_far, lse_so_far = _rows(output, pair.queries), _rows(lse, pair.queries)
                # Merge by LSE: the new part's weight is sigmoid(part_lse - lse_so_far), and 0 if the row saw no key.
                log_ratio = (part_lse - lse_so_far).masked_fill_(part_lse == -math.inf, -math.inf)
                so_far.mul_(torch.sigmoid(-log_ratio)).addcmul_(part, torch.sigmoid(log_ratio))
                lse_so_far.copy_(torch.logaddexp(lse_so_far, part_lse.to(lse.dtype)))
    agreement.synchronize()
    return output.to(query.dtype), lse[..., 0]


def _backward(ring: Ring, own: Operands, merged: _Merged) -> list[Tensor]:
    """Returns dQ, dK and dV. The accumulators of a shard's dK and dV follow it round the ring, one step behind."""
    rank, dtype = ring.ranks.rank, _accumulator_dtype(own.query)
    kv_buffer, agreement = KvBuffer(ring, own), Agreement(ring.ranks)
    grad_query, own_grads = torch.zeros_like(own.query, dtype=dtype), kv_buffer.allocate(rank, dtype)

    def work(block_pairs: Sequence[BlockPair], operands: Operands, source: int, sums: Tensor) -> None:
        for pair in block_pairs:
            with agreement.deferring_errors():
                found = _gradients(ring, pair, operands, merged)
                _rows(grad_query, pair.queries).add_(found[0])
                for total, gradient in zip(kv_buffer.unpack(sums, source), found[1:], strict=True):
                    _rows(total, pair.keys).add_(gradient)

    first, last = ring.schedule.own_block_pairs(rank)
    receive = None
    for source, operands in _shards(ring, own):
        if source == rank:
            work(first, own, rank, own_grads)
            continue
        sums = kv_buffer.allocate(source, dtype)
        work(ring.schedule.block_pairs(rank, source), operands, source, sums)
        receive = kv_buffer.send_recv(sums if receive is None else sums.add_(receive()), source, _GRAD_TAG)
    work(last, own, rank, own_grads)
    if receive is not None:
        own_grads += receive()
    agreement.synchronize()
    return [total.to(own.query.dtype) for total in (grad_query, *kv_buffer.unpack(own_grads, rank))]


def _gradients(ring: Ring, pair: BlockPair, operands: Operands, merged: _Merged) -> Sequence[Tensor]:
    """One pair's dQ, dK and dV. The merged LSE gives the P of the whole sequence, so no forward pass runs again."""
    tensors = Tensors(*_operands_of(pair, operands))
    output, lse, grad_output = (_rows(tensor, pair.queries) for tensor in merged)
    keywords = Keywords(is_causal=pair.is_causal, scale=ring.scale, enable_gqa=True, precision="exact", return_lse=True)
    options = check_options(keywords, len(pair.queries), len(pair.keys), has_slopes=False, settings=Settings())
    found = backward.by_kernels(tensors, options, ring.route, (output, lse), (grad_output, None))
    return (found or merged_gradients(describe(tensors, options, True), tensors, output, lse, grad_output))[:3]


def _attend(ring: Ring, pair: BlockPair, operands: Operands, is_training: bool) -> tuple[Tensor, Tensor]:
    """The output, and the LSE with a last dimension of 1."""
    # In training the inputs require gradients, so that the call gets a training call's route, precision and warnings.
    query, key, value = (tensor.detach().requires_grad_(is_training) for tensor in _operands_of(pair, operands))
    # This call's graph is dropped at once, so the caller's saved-tensor hooks must not offload or recompute for it.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        output, lse = attention(
            query,
            key,
            value,
            is_causal=pair.is_causal,
            scale=ring.scale,
            enable_gqa=True,
            precision=ring.precision,
            return_lse=True,
            tolerance=ring.tolerance,
        )
    return output.detach(), lse.detach()[..., None]


def _operands_of(pair: BlockPair, operands: Operands) -> Operands:
    return Operands(*map(_rows, operands, (pair.queries, pair.keys, pair.keys)))


def _rows(tensor: Tensor, span: range) -> Tensor:
    return tensor[:, :, span.start : span.stop]


def _accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
