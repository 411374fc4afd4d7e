"""Dropout in a traced program, as torch's own operator.

The custom op redoes its dropout from a seed, which no fused kernel takes, so it would train in chunks, many times
slower. torch cannot be asked for a kernel while tracing, so only calls that are sure to get one come here.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from anyattn._routes.fallback.sdpa_masks import without_row_offsets
from anyattn._spec.call import Tensors, memory_order

FUSED_ON = ("cuda",)
_LARGEST_BIAS = 2**26
_attention: Callable[..., torch.Tensor] = torch.ops.aten.scaled_dot_product_attention.default


def takes(tensors: Tensors, left: int | None, right: int | None, bottom_right: bool) -> bool:
    query, key, value, mask, *tables = tensors
    if query.device.type not in FUSED_ON or query.dtype == torch.float64:
        return False
    if any(table is not None for table in tables) or left is not None or (right is not None and right != 0):
        return False
    if right is not None and (mask is not None or (bottom_right and query.shape[2] != key.shape[2])):
        # Causality goes into a bias, which is built whole.
        matrices = 1 if mask is None else mask.shape[0] * mask.shape[1]
        if matrices * query.shape[2] * key.shape[2] > _LARGEST_BIAS:
            return False
    return all(operand.numel() > 0 for operand in (query, key, value))


def attend(tensors: Tensors, dropout_p: float, diagonal: int | None, scale: float | None) -> torch.Tensor:
    """With `diagonal`, query i sees only the keys up to i plus that."""
    query, mask, keys = tensors.query, tensors.mask, tensors.key.shape[2]
    if scale is None and query.shape[3] % 8:
        scale = query.shape[3] ** -0.5
    if scale is not None and scale <= 0:
        # The kernels give NaN for such a scale. Its sign moves to the query without rounding.
        query, scale = query * (-1 if scale else 0), -scale or 1.0
    # A mask must have the query's dtype, and rounding it would change the result.
    dtype = query.dtype if mask is None else torch.promote_types(query.dtype, mask.dtype)
    query, key, value = (_fitted(operand, query.shape[1], dtype) for operand in (query, tensors.key, tensors.value))
    if mask is None and not diagonal:
        output = _with_own_layout(_attention(query, key, value, None, dropout_p, diagonal is not None, scale=scale))
    else:
        bias = _additive(mask, query, keys, diagonal)
        # As in `masked`, a wholly hidden row is opened for the kernel and cleared afterwards.
        empty = bias.detach().amax(3, keepdim=True) <= torch.finfo(dtype).min
        if bias.requires_grad and not query.requires_grad:
            # torch keeps the LSE for its backward pass only if the query, the key or the value needs a gradient.
            query = query + bias[:0].sum()
        output = _attention(query, key, value, bias.masked_fill(empty, 0).contiguous(), dropout_p, False, scale=scale)
        output = _with_own_layout(output).masked_fill(empty, 0)
    return output[..., : tensors.value.shape[3]].to(tensors.query.dtype)


def _with_own_layout(output: torch.Tensor) -> torch.Tensor:
    """A view whose gradient gets the output's strides, which cuDNN's backward needs. `fused` does that by a hook."""
    # Tracing takes a symbolic size to be 2 or more; asking it would add a guard.
    order = memory_order(output.stride(), tuple([size if isinstance(size, int) else 2 for size in output.shape]))
    dense = output.permute(order)
    return dense.flatten().view(dense.shape).permute([order.index(axis) for axis in range(4)])


def _additive(mask: torch.Tensor | None, query: torch.Tensor, keys: int, diagonal: int | None) -> torch.Tensor:
    if mask is None:
        mask = query.new_zeros((1, 1, 1, 1))
    elif mask.dtype == torch.bool:
        mask = query.new_full(mask.shape, -math.inf).masked_fill(mask, 0)
    if diagonal is None:
        return mask.expand(-1, -1, -1, keys)
    rows, columns = (torch.arange(count, device=query.device) for count in (query.shape[2], keys))
    return without_row_offsets(mask.where(columns <= rows[:, None] + diagonal, -math.inf))


def _fitted(operand: torch.Tensor, heads: int, dtype: torch.dtype) -> torch.Tensor:
    if operand.shape[3] % 8:
        operand = torch.nn.functional.pad(operand, (0, -operand.shape[3] % 8))
    if operand.stride(3) != 1:
        operand = operand.contiguous()
    return _for_each_head(operand.to(dtype), heads)


def _for_each_head(operand: torch.Tensor, heads: int) -> torch.Tensor:
    if operand.shape[1] == heads:
        return operand
    return operand[:, :, None].expand(-1, -1, heads // operand.shape[1], -1, -1).flatten(1, 2)
