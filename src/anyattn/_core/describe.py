"""From normalized tensors and checked options to a `Call`."""

from __future__ import annotations

import dataclasses

import torch

from anyattn._compat import PLAIN_TENSORS, is_forward_mode, is_inside_autograd_function, is_transformed, requires_grad
from anyattn._core.args.scalars import Options
from anyattn._mods import Alibi, Mod, Softcap
from anyattn._routes import fallback
from anyattn._spec.call import BlockShape, Call, Layout, Tensors


def describe(tensors: Tensors, options: Options, needs_grad: bool, learning: tuple[bool, bool] | None = None) -> Call:
    """`learning` says whether the mask and the slopes need gradients, inside an op, where `requires_grad` does not."""
    call = for_plain_operations(tensors, options)
    if call.dropout_p and learning is None and tensors.mask is not None and requires_grad(tensors.mask):
        # It decides torch's kernel, and so what is dropped. A reentrant checkpoint must drop alike in both passes.
        call = dataclasses.replace(call, mask_needs_grad=True)
    if needs_grad:
        mask_learns, slopes_learn = learning or [
            x is not None and requires_grad(x) for x in (tensors.mask, tensors.alibi_slopes)
        ]
        call = dataclasses.replace(
            call,
            needs_grad=True,
            needs_torchs_grad=is_transformed() or slopes_learn,
            mask_needs_grad=mask_learns,
            forward_mode=is_forward_mode(),
        )
    elif is_inside_autograd_function():
        call = dataclasses.replace(call, may_precede_backward=True)
    if options.deterministic and call.as_in_training:
        call = dataclasses.replace(call, deterministic=True)
    return dataclasses.replace(call, torch_kernel=fallback.kernel_for(call))


def for_plain_operations(tensors: Tensors, options: Options) -> Call:
    """What the call computes, without what only a choice of route needs."""
    query, key, value = (_operand_layout(operand, tensors.sources) for operand in tensors[:3])
    queries, head_dim, keys = query.shape[2], query.shape[3], key.shape[2]
    offsets, page_table = tensors.cu_seqlens_q, None if tensors.page_table is None else _layout(tensors.page_table)
    keys *= 1 if page_table is None else page_table.shape[1]
    longest = (_at_most(options.max_seqlen_q, queries), _at_most(options.max_seqlen_k, keys))
    return Call(
        device=tensors.query.device,
        query=query,
        key=key,
        value=value,
        scale=max(head_dim, 1) ** -0.5 if options.scale is None else options.scale,
        mask=None if tensors.mask is None else _layout(tensors.mask),
        window_left=_side(options.window_left, queries + keys),
        window_right=_side(options.window_right, queries + keys),
        bottom_right=options.bottom_right,
        dropout_p=options.dropout_p,
        mods=_mods(tensors, options),
        has_key_lengths=tensors.key_lengths is not None,
        has_sinks=tensors.sinks is not None,
        sequences=None if offsets is None else offsets.shape[0] - 1,
        longest=None if offsets is None else longest,
        return_lse=options.return_lse,
        blocks=_block_shape(tensors, options.block_size),
        gathered=tensors.sources is not None,
        page_table=page_table,
        recipe=options.recipe,
    )


def _mods(tensors: Tensors, options: Options) -> tuple[Mod, ...]:
    softcap = () if options.softcap is None else (Softcap(options.softcap),)
    alibi = () if tensors.alibi_slopes is None else (Alibi(tensors.alibi_slopes.shape[0]),)
    return (*softcap, *alibi, *(options.mods or ()))


def _layout(tensor: torch.Tensor) -> Layout:
    if type(tensor) in PLAIN_TENSORS and not is_transformed():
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
