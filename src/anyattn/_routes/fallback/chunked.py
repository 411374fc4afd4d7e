"""Attention in chunks of plain torch operations. Backward redoes each chunk, so that only the inputs are kept."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from anyattn._compat import is_functionalizing
from anyattn._routes.fallback import composite, higher_order
from anyattn._routes.fallback.chunk_inputs import chunks_of, working_dtype
from anyattn._routes.fallback.coords import ChunkCoords, mods_of
from anyattn._routes.fallback.dropout import draw_seed
from anyattn._routes.fallback.key_range import KeyRange, key_range_of
from anyattn._routes.fallback.softmax import AnyChunk, dropout_factors, softmax_of, visible_product
from anyattn._spec.call import Call, Result, Tensors


def attend(call: Call, tensors: Tensors, seed: torch.Tensor | None = None) -> Result:
    if seed is None and call.dropout_p > 0:
        seed = draw_seed(tensors.query.device)
    if call.forward_mode or is_functionalizing():
        output, lse = composite.attend(call, tensors, seed)
    elif call.needs_grad:
        output, lse = _Differentiable.apply(call, seed, *tensors)  # type: ignore[no-untyped-call]
    else:
        output, lse = _forward(call, tensors, seed)
    return output, lse if call.return_lse else None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
        call, seed, *tensors = arguments
        return _forward(call, Tensors(*tensors), seed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> Any:
        return higher_order.vmap_by_loop(_Differentiable, info.batch_size, axes, arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        (seed, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]

        def compute(seed: torch.Tensor | None, grad_output: torch.Tensor, grad_lse: torch.Tensor, *tensors: Any) -> Any:
            return backward(ctx.call, Tensors(*tensors), seed, wanted, grad_output, grad_lse)

        return None, None, *higher_order.gradients(compute, ctx.call, wanted, seed, upstream, tensors)


def _forward(call: Call, tensors: Tensors, seed: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    layout = call.output
    output = tensors.query.new_empty_strided(layout.shape, layout.strides)
    lse = tensors.query.new_empty(layout.shape[:3], dtype=torch.float32)
    key_range = key_range_of(call, tensors)
    with torch.autocast(call.device.type, enabled=False):
        for chunk, query, key, value in chunks_of(call, tensors, key_range):
            softmax = softmax_of(call, tensors, key_range, chunk, query, key)
            if seed is not None:
                softmax.weights.mul_(dropout_factors(call, seed, chunk, query.dtype))
            rows = chunk.row_index()
            output[rows] = visible_product(softmax.weights, value, softmax.hidden).div_(softmax.total).to(call.dtype)
            lse[rows] = softmax.lse[..., 0].float()
    if key_range.invalid is not None:
        output.masked_fill_(key_range.invalid, math.nan)
        lse.masked_fill_(key_range.invalid[..., 0], math.nan)
    return output, lse


def backward(
    call: Call,
    tensors: Tensors,
    seed: torch.Tensor | None,
    wanted: Sequence[bool],
    grad_output: torch.Tensor,
    grad_lse: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    """One gradient for each field of `Tensors`, None unless wanted."""
    dtype = working_dtype(call)
    sums: Any = [
        torch.zeros_like(tensor, dtype=dtype) if needed and tensor is not None else None
        for tensor, needed in zip(tensors, wanted, strict=True)
    ]
    key_range = key_range_of(call, tensors)
    with torch.autocast(call.device.type, enabled=False):
        for chunk, *operands in chunks_of(call, tensors, key_range):
            rows = chunk.row_index()
            upstream = grad_output[rows].to(dtype), None if grad_lse is None else grad_lse[rows][..., None]
            _add_gradients(call, tensors, seed, key_range, chunk, operands, upstream, Tensors(*sums))
    if key_range.invalid is not None and sums[0] is not None:
        sums[0].masked_fill_(key_range.invalid, math.nan)
    return [
        None if tensor is None or total is None else total.to(tensor.dtype)
        for tensor, total in zip(tensors, sums, strict=True)
    ]


def _add_gradients(
    call: Call,
    tensors: Tensors,
    seed: torch.Tensor | None,
    key_range: KeyRange,
    chunk: AnyChunk,
    operands: list[torch.Tensor],
    upstream: tuple[torch.Tensor, torch.Tensor | None],
    sums: Any,
) -> None:
    query, key, value = operands
    grad_output, grad_lse = upstream
    softmax = softmax_of(call, tensors, key_range, chunk, query, key)
    hidden_from_keys = None if softmax.hidden is None else softmax.hidden.mT

    def visible(values: torch.Tensor) -> torch.Tensor:
        return values if softmax.hidden is None else values.masked_fill_(softmax.hidden, 0)

    weights = kept = visible(softmax.weights.div_(softmax.total))
    grad_weights = visible(grad_output @ value.mT)
    if seed is not None:
        factors = dropout_factors(call, seed, chunk, query.dtype)
        grad_weights *= factors
        kept = factors.mul_(weights)
    if sums.value is not None:
        chunk.add_to_keys(call, sums.value, visible_product(kept.mT, grad_output, hidden_from_keys))

    baseline = (weights * grad_weights).sum(3, keepdim=True)
    if grad_lse is not None:
        baseline -= grad_lse
    grad_scores = visible(grad_weights.sub_(baseline).mul_(weights))
    if sums.sinks is not None and softmax.sink_weight is not None:
        chunk.add_to(sums.sinks[None, :, None, None], -softmax.sink_weight / softmax.total * baseline)
    if sums.mask is not None:
        chunk.add_to(sums.mask, grad_scores)

    coords = ChunkCoords(tensors, key_range, chunk, query.dtype, sums)
    for mod, scores in zip(reversed(mods_of(call)), reversed(softmax.mod_inputs), strict=True):
        grad_scores = visible(mod.torch_dscore(grad_scores, scores, coords))
    if sums.query is not None:
        sums.query[chunk.row_index()] = visible_product(grad_scores, key, softmax.hidden).mul_(call.scale)
    if sums.key is not None:
        grad_key = visible_product(grad_scores.mT, query, hidden_from_keys).mul_(call.scale)
        chunk.add_to_keys(call, sums.key, grad_key)
