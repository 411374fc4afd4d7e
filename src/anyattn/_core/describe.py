"""From normalized tensors and checked options to a `Call`, and from there to its route."""

from __future__ import annotations

import torch

from anyattn._core import dispatch, plans
from anyattn._core.observe import watched
from anyattn._core.options import Options
from anyattn._routes import torch_route
from anyattn._spec import settings
from anyattn._spec.call import BlockShape, Call, Layout, Runner, Tensors
from anyattn._spec.choice import Choice


def needs_grad(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and _learns(*tensors)


def describe(tensors: Tensors, options: Options, needs_grad: bool) -> Call:
    query, key, value = (_operand_layout(operand, tensors.sources) for operand in tensors[:3])
    queries, size, keys = query.shape[2], query.shape[3], key.shape[2]
    offsets = tensors.cu_seqlens_q
    longest = (_at_most(options.max_seqlen_q, queries), _at_most(options.max_seqlen_k, keys))
    return Call(
        device=tensors.query.device,
        query=query,
        key=key,
        value=value,
        scale=max(size, 1) ** -0.5 if options.scale is None else options.scale,
        mask=None if tensors.mask is None else _layout(tensors.mask),
        left=_side(options.left, queries + keys),
        right=_side(options.right, queries + keys),
        bottom_right=options.bottom_right,
        dropout_p=options.dropout_p,
        softcap=options.softcap,
        has_key_lengths=tensors.key_lengths is not None,
        alibi_slopes=None if tensors.alibi_slopes is None else _layout(tensors.alibi_slopes),
        has_sinks=tensors.sinks is not None,
        sequences=None if offsets is None else offsets.shape[0] - 1,
        longest=None if offsets is None else longest,
        return_lse=options.return_lse,
        needs_grad=needs_grad,
        needs_torchs_grad=needs_grad and (plans.is_transformed() or _learns(tensors.mask, tensors.alibi_slopes)),
        blocks=_block_shape(tensors, options.block_size),
        gathered=tensors.sources is not None,
    )


def choice_for(call: Call, precision: str) -> Choice:
    if is_empty(call):
        return Choice("torch", "exact", "the call is empty")
    return dispatch.choice_for(call, precision, settings.current)


def runner_for(call: Call, precision: str) -> Runner:
    if is_empty(call):
        return watched(torch_route.plan(call), call, choice_for(call, precision))
    return dispatch.runner_for(call, precision, settings.current)


def _learns(*tensors: torch.Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def is_empty(call: Call) -> bool:
    return call.empty or call.sequences == 0


def _layout(tensor: torch.Tensor) -> Layout:
    if type(tensor) in plans.PLAIN_TENSORS and not plans.is_transformed():
        return Layout.of(tensor)
    # A fake or wrapped tensor has no address; its storage would be aligned.
    aligned = tensor.storage_offset() * tensor.element_size() % 16 == 0
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, aligned)


def _operand_layout(operand: torch.Tensor, sources: torch.Tensor | None) -> Layout:
    layout = _layout(operand)
    return layout if sources is None else layout._replace(shape=(*layout.shape[:2], len(sources), layout.shape[3]))


def _block_shape(tensors: Tensors, size: int | None) -> BlockShape | None:
    if tensors.block_indices is None:
        return None
    assert size is not None
    batch, heads, _, width = tensors.block_indices.shape
    return BlockShape(size, batch, heads, width, tensors.key_sizes is not None, tensors.query_sizes is not None)


def _side(side: int | None, tokens: int) -> int | None:
    return None if side is None or side >= tokens else side


def _at_most(count: int | None, limit: int) -> int:
    return limit if count is None else min(count, limit)
