"""Runs packed sequences, key lengths, windows, sinks and the LSE on torch's memory-efficient kernel.

That kernel reads `cu_seqlens` on the device, so its time follows the scores that a call needs. It checks nothing, so it
gets only what `sorted_sequences.py` has repacked, one run of sequences and one group of heads at a time.

Its dropout is left unused: with `cu_seqlens`, its forward pass gives all heads one mask and its backward pass another.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn import _compat
from anyattn._routes.fallback import dense_chunks, higher_order, sdpa_backends
from anyattn._routes.fallback.chunk_inputs import repeat_kv_heads
from anyattn._routes.fallback.key_range import invalid_rows, sequences_of
from anyattn._routes.fallback.shifted_windows import is_shifted, most_lead_rows
from anyattn._routes.fallback.sorted_sequences import Repacking, Run, repack, runs_of
from anyattn._spec.call import Call, Result, Tensors

_SUPPORTED = frozenset(
    {"packed", "key_lengths", "causal", "window", "sinks", "return_lse", "gradients", "deterministic"}
)
_MAX_DECODING_QUERIES = 16
_MAX_LEAD_ROWS = 2  # For each query. Self-attention with a symmetric window needs no more.
_MAX_HEAD_ELEMENTS = 2**30  # The kernel has 32-bit offsets.
_WORKSPACE_ELEMENTS = 2**27  # 512 MiB of fp32 sums of dQ
_TILE_ROWS, _TILE_COLUMNS = 128, 64  # The largest tile of that workspace
_MAX_SPLITS = 1024
_DIM_ALIGNMENT = 8


class _Saved(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    queries: Repacking
    keys: Repacking
    lse: Tensor | None
    """With sinks: (batch, heads, queries)."""
    fill: Tensor
    """(batch, 1, queries, 1): what a row gets if it is left out. NaN if it is invalid, or else 0."""
    results: Sequence[Tensor]
    """For each group of heads, its output in slots and then the kernel's LSE of each run."""


def can_adapt(call: Call) -> bool:
    if not call.features <= _SUPPORTED or call.has_no_scores or call.dtype == torch.float64 or call.scale <= 0:
        return False
    if not _takes_window(call):
        return False
    # The chunks are faster there, since the kernel does not split keys among CTAs.
    if call.sequences is None and call.queries <= _MAX_DECODING_QUERIES:
        return False
    slots = call.batch * max(call.queries + most_lead_rows(call), call.keys)
    return slots * call.widest_head_dim < _MAX_HEAD_ELEMENTS


def _takes_window(call: Call) -> bool:
    if is_shifted(call):
        return most_lead_rows(call) <= _MAX_LEAD_ROWS * call.queries
    if call.window_right or (call.window_left is not None and call.window_right is None):
        return False
    # The backward kernel measures a window from the top left, whatever the alignment.
    return call.window_left is None or not call.needs_grad or _causality(call) != sdpa_backends.BOTTOM_RIGHT


def kernel_for(call: Call) -> str | None:
    """The kernel's name if it takes the call now. It asks torch, and runs nothing."""
    takes = can_adapt(call) and not _compat.is_transformed() and _has_kernel(call)
    return sdpa_backends.EFFICIENT if takes else None


def _has_kernel(call: Call) -> bool:
    # ROCm has another kernel under the same name, with other rules.
    if call.device.type != "cuda" or torch.version.hip is not None:
        return False
    query, value = (
        torch.empty(1, 1, 1, _aligned(dim), dtype=call.dtype, device=call.device, requires_grad=call.needs_grad)
        for dim in (call.head_dim, call.head_dim_v)
    )
    with torch.enable_grad():
        return sdpa_backends.private_op_for(query, query, value, 0.0, False, flash=False) is not None


def attend(call: Call, tensors: Tensors) -> Result:
    if call.needs_grad:
        output, lse = _VarlenAttention.apply(call, *tensors)  # type: ignore[no-untyped-call]
        return output, lse
    return _forward(call, tensors)[0]


def gradients(
    call: Call, tensors: Tensors, wanted: Sequence[bool], grad_output: Tensor, grad_lse: Tensor | None
) -> list[Tensor | None]:
    """Repeats the forward pass. Gives one gradient for each field of `Tensors`, or None where it is not `wanted`."""
    return _backward(call, tensors, _forward(call, tensors)[1], wanted, grad_output, grad_lse)


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> Any:
        result, saved = _forward(call, Tensors(*tensors))
        ctx.call = call
        ctx.save_for_backward(*tensors, *saved.queries, *saved.keys, saved.lse, saved.fill, *saved.results)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> Any:
        call, wanted, rest = ctx.call, ctx.needs_input_grad[1:], iter(ctx.saved_tensors)
        tensors, queries, keys = (kind(*[next(rest) for _ in kind._fields]) for kind in (Tensors, Repacking, Repacking))
        saved = _Saved(queries, keys, next(rest), next(rest), list(rest))  # type: ignore[arg-type]
        if grad_output is None:
            grad_output = saved.results[0].new_zeros(call.output.shape)

        def compute(_: None, grad_output: Tensor, grad_lse: Tensor | None, *tensors: Any) -> Any:
            return _backward(call, Tensors(*tensors), saved, wanted, grad_output, grad_lse)

        return None, *higher_order.gradients(compute, call, wanted, None, (grad_output, grad_lse), tensors)


def _forward(call: Call, tensors: Tensors) -> tuple[Result, _Saved]:
    layout, runs = call.output, runs_of(call)
    query_spans, key_spans, valid = sequences_of(call, tensors)
    queries, keys = repack(call, query_spans, key_spans, valid)
    invalid = invalid_rows(call, query_spans, valid).view(call.batch, 1, -1, 1)
    fill = torch.zeros_like(invalid, dtype=call.dtype).masked_fill_(invalid, math.nan)
    output = tensors.query.new_empty_strided(layout.shape, layout.strides)
    lse = output.new_empty(layout.shape[:3], dtype=torch.float32) if call.return_lse or call.has_sinks else None
    results = []
    for heads in _head_groups(call, runs):
        operands = _operands(call, tensors, heads, queries, keys)
        o: Any = None
        run_lses = []
        for run in runs:
            found, run_lse, *_ = _compat.efficient_forward(
                *operands, None, *_lengths(call, queries, keys, run), 0.0, _causality(call), True, **_options(call)
            )
            o = queries.merge(o, found, run)
            run_lses.append(run_lse)
        if lse is not None:
            slot_lse = _lse_in_slots(queries, runs, run_lses)
            lse[:, heads] = queries.restore(slot_lse, lse.new_full((), -math.inf))[..., 0]
        if tensors.sinks is not None:
            # Given the output and the LSE with the sink in them, the backward kernel needs nothing more.
            sinks = tensors.sinks[heads, None]
            o.mul_(torch.sigmoid(slot_lse - sinks))
            run_lses = [torch.logaddexp(run_lse, sinks) for run_lse in run_lses]
        queries.restore(_unpadded(o, call.head_dim_v), fill, _select(output, heads))
        if call.needs_grad:
            results += [o, *run_lses]

    lse_with_sinks = None
    if lse is not None and tensors.sinks is not None:
        lse_with_sinks = torch.logaddexp(lse, tensors.sinks[:, None])
        lse.copy_(lse_with_sinks)
    if lse is not None:
        lse.masked_fill_(invalid[..., 0], math.nan)
    return (output, lse if call.return_lse else None), _Saved(queries, keys, lse_with_sinks, fill, results)


def _backward(
    call: Call, tensors: Tensors, saved: _Saved, wanted: Sequence[bool], grad_output: Tensor, grad_lse: Tensor | None
) -> list[Tensor | None]:
    runs, results = runs_of(call), iter(saved.results)
    queries, keys = saved.queries, saved.keys
    grad_query, zero = torch.empty_like(tensors.query), tensors.query.new_zeros(())
    # Grouped heads are summed, in fp32.
    grad_key, grad_value = (
        torch.empty_like(operand) if operand.shape[1] == call.heads else torch.zeros_like(operand, dtype=torch.float32)
        for operand in tensors[1:3]
    )
    grad_sinks = None if tensors.sinks is None else torch.empty_like(tensors.sinks)
    for heads in _head_groups(call, runs):
        query, key, value = _operands(call, tensors, heads, queries, keys)
        o, do = next(results), _padded(queries.gather_upstream(_select(grad_output, heads)))
        dlse = None if grad_lse is None else grad_lse[:, heads, :, None]
        if tensors.sinks is not None and grad_sinks is not None and saved.lse is not None:
            delta = queries.restore((do.float() * o).sum(3, keepdim=True), zero)
            # A sink of -inf in an empty row gives NaN here, and has no weight.
            p_sink = (tensors.sinks[heads, None] - saved.lse[:, heads]).exp_().nan_to_num_()[..., None]
            grad_sinks[heads] = (p_sink * (-delta if dlse is None else dlse - delta)).sum((0, 2, 3))
        if dlse is not None:
            value, o, do = _with_lse_gradient(value, o, do, queries.gather_upstream(dlse))

        dq: Any = None
        dk: Any = None
        dv: Any = None
        no_seed = torch.empty((), dtype=torch.long, device="cpu")
        for run in runs:
            arguments = (do, query, key, value, None, o, *_lengths(call, queries, keys, run), next(results))
            found = _compat.efficient_backward(
                *arguments,
                *(0.0, no_seed, no_seed, _causality(call), False),
                num_splits_key=_splits(call, run),
                **_options(call),
            )
            dq, dk, dv = queries.merge(dq, found[0], run), keys.merge(dk, found[1], run), keys.merge(dv, found[2], run)
        queries.restore(_unpadded(dq, call.head_dim), saved.fill, _select(grad_query, heads))
        for total, part in ((grad_key, _unpadded(dk, call.head_dim)), (grad_value, _unpadded(dv, call.head_dim_v))):
            if total.shape[1] == call.heads:
                keys.restore(part, zero, _select(total, heads))
            else:
                group = dense_chunks.DenseChunk(slice(None), heads, slice(None), slice(None))
                group.add_to_keys(call, total, keys.restore(part, zero).float())
    grads = Tensors(grad_query, grad_key.to(call.dtype), grad_value.to(call.dtype), sinks=grad_sinks)
    return [grad if needed else None for grad, needed in zip(grads, wanted, strict=True)]


def _with_lse_gradient(value: Tensor, o: Tensor, do: Tensor, dlse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adds channels that make the kernel's `delta = rowsum(dO * O)` subtract dLSE. V is 0 in them, so dP is the same.

    dLSE is split into a high and a low part, since the inputs' dtype may be too coarse for it.
    """
    high = dlse.to(o.dtype)
    parts = F.pad(torch.cat([high, (dlse - high).to(o.dtype)], 3), (0, _DIM_ALIGNMENT - 2))
    return F.pad(value, (0, _DIM_ALIGNMENT)), torch.cat([o, parts], 3), F.pad(do, (0, _DIM_ALIGNMENT), value=-1.0)


def _lse_in_slots(queries: Repacking, runs: Sequence[Run], run_lses: Sequence[Tensor]) -> Tensor:
    """(1, slots, heads, 1), from the kernel's (sequences, heads, max_queries) for each run."""
    offsets = queries.cu_seqlens.long()
    slots = torch.arange(len(queries.sources), device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1], slots, right=True)
    row = slots - offsets[sequence]
    lse: Any = None
    for run, run_lse in zip(runs, run_lses, strict=True):
        own = run_lse[(sequence - run.first).clamp(0, len(run_lse) - 1), :, row.clamp(max=run.max_queries - 1)]
        lse = queries.merge(lse, own[None, :, :, None], run)
    return lse  # type: ignore[no-any-return]


def _head_groups(call: Call, runs: Sequence[Run]) -> Iterator[slice]:
    """As many heads at a time as keep the backward kernel's workspace, and each copy of K and V, within bounds."""
    rows = max((run.stop - run.first) * _aligned(run.max_queries, _TILE_ROWS) for run in runs)
    elements = max(rows, call.batch * call.keys) * _aligned(call.widest_head_dim, _TILE_COLUMNS)
    return dense_chunks.slices(call.heads, max(1, _WORKSPACE_ELEMENTS // elements))


def _operands(call: Call, tensors: Tensors, heads: slice, queries: Repacking, keys: Repacking) -> list[Tensor]:
    query, key, value = (
        _select(operand, heads) if operand.shape[1] == call.heads else repeat_kv_heads(call, operand, heads)
        for operand in tensors[:3]
    )
    return [_padded(operand) for operand in (queries.gather(query), keys.gather(key), keys.gather(value))]


def _select(operand: Tensor, heads: slice) -> Tensor:
    return operand if heads.stop - heads.start == operand.shape[1] else operand[:, heads]


def _lengths(call: Call, queries: Repacking, keys: Repacking, run: Run) -> tuple[Tensor, Tensor, int, int]:
    """The kernel's `cu_seqlens` and `max_seqlen`. No memory depends on that of the keys."""
    own = slice(run.first, run.stop + 1)
    return queries.cu_seqlens[own], keys.cu_seqlens[own], run.max_queries, call.keys


def _causality(call: Call) -> int:
    if call.window_right is None:
        return 0
    if is_shifted(call):
        return sdpa_backends.TOP_LEFT
    is_square = call.sequences is None and not call.has_key_lengths and call.queries == call.keys
    return sdpa_backends.BOTTOM_RIGHT if call.bottom_right and not is_square else sdpa_backends.TOP_LEFT


def _options(call: Call) -> dict[str, Any]:
    window = None if call.window_left is None else call.window_left + 1 + (call.window_right or 0)
    return {"scale": call.scale, "window_size": window}


def _splits(call: Call, run: Run) -> int:
    """The CTAs that share a sequence's keys. torch's default is enough for all keys of the call, in every sequence."""
    if call.deterministic or torch.are_deterministic_algorithms_enabled():
        return 1
    likely_keys = run.max_queries * call.keys // call.queries
    return min(likely_keys // _TILE_COLUMNS + 1, _MAX_SPLITS)


def _padded(operand: Tensor) -> Tensor:
    padding = -operand.shape[3] % _DIM_ALIGNMENT
    return F.pad(operand, (0, padding)) if padding else operand


def _unpadded(result: Tensor, dim: int) -> Tensor:
    return result if result.shape[3] == dim else result[..., :dim]


def _aligned(count: int, multiple: int = _DIM_ALIGNMENT) -> int:
    return count + -count % multiple
