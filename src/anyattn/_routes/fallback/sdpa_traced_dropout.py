"""Attention with dropout under `torch.compile` or `torch.export`, traced as torch's own SDPA operator.

anyattn's custom op recomputes its dropout from a seed. None of torch's fused kernels takes one, so the op has only
anyattn's kernels, which lose on small calls, and the chunks. torch cannot be asked for its backend while tracing, so
`takes` accepts only calls that are sure to get a fused one. The adaptations are those of `sdpa.py` and `sdpa_masks.py`,
in a form that can be traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from anyattn._routes.fallback.sdpa_masks import shift_very_negative_rows
from anyattn._spec.call import Tensors, memory_order

FUSED_ON = ("cuda",)
_MAX_BIAS_ELEMENTS = 2**26
_attention: Callable[..., torch.Tensor] = torch.ops.aten.scaled_dot_product_attention.default


def takes(tensors: Tensors, window_left: int | None, window_right: int | None, bottom_right: bool) -> bool:
    query, key, value, mask, *tables = tensors
    if query.device.type not in FUSED_ON or query.dtype == torch.float64:
        return False
    if (
        any(table is not None for table in tables)
        or window_left is not None
        or (window_right is not None and window_right != 0)
    ):
        return False
    if window_right is not None and (mask is not None or (bottom_right and query.shape[2] != key.shape[2])):
        # Causality has to be folded into an additive mask, which is materialized whole.
        matrices = 1 if mask is None else mask.shape[0] * mask.shape[1]
        if matrices * query.shape[2] * key.shape[2] > _MAX_BIAS_ELEMENTS:
            return False
    return all(operand.numel() > 0 for operand in (query, key, value))


def attend(tensors: Tensors, dropout_p: float, diagonal: int | None, scale: float | None) -> torch.Tensor:
    """`diagonal` adds causality: query i sees only the keys up to `i + diagonal`."""
    query, mask, keys = tensors.query, tensors.mask, tensors.key.shape[2]
    if scale is None and query.shape[3] % 8:
        scale = query.shape[3] ** -0.5
    if scale is not None and scale <= 0:
        # The kernels give NaN for a scale of 0 or less. Multiplying Q by its sign is exact.
        query, scale = query * (-1 if scale else 0), -scale or 1.0
    # A mask must have the query's dtype, and rounding it would change the result.
    dtype = query.dtype if mask is None else torch.promote_types(query.dtype, mask.dtype)
    query, key, value = (_adapted(operand, query.shape[1], dtype) for operand in (query, tensors.key, tensors.value))
    if mask is None and not diagonal:
        output = _with_own_layout(_attention(query, key, value, None, dropout_p, diagonal is not None, scale=scale))
    else:
        bias = _additive(mask, query, keys, diagonal)
        # An empty row is unmasked for the kernel, which would get it wrong, and its output is zeroed afterwards.
        empty = bias.detach().amax(3, keepdim=True) <= torch.finfo(dtype).min
        if bias.requires_grad and not query.requires_grad:
            # torch keeps the LSE for its backward pass only if the query, the key or the value needs a gradient.
            query = query + bias[:0].sum()
        output = _attention(query, key, value, bias.masked_fill(empty, 0).contiguous(), dropout_p, False, scale=scale)
        output = _with_own_layout(output).masked_fill(empty, 0)
    return output[..., : tensors.value.shape[3]].to(tensors.query.dtype)


def _with_own_layout(output: torch.Tensor) -> torch.Tensor:
    """A view whose gradient gets the output's strides, which cuDNN's backward needs. `sdpa.py` uses a hook."""
    # Tracing assumes that a symbolic size is 2 or more, and comparing it would add a guard.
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
    return shift_very_negative_rows(mask.where(columns <= rows[:, None] + diagonal, -math.inf))


def _adapted(operand: torch.Tensor, heads: int, dtype: torch.dtype) -> torch.Tensor:
    if operand.shape[3] % 8:
        operand = torch.nn.functional.pad(operand, (0, -operand.shape[3] % 8))
    if operand.stride(3) != 1:
        operand = operand.contiguous()
    return _repeat_kv_heads(operand.to(dtype), heads)


def _repeat_kv_heads(operand: torch.Tensor, heads: int) -> torch.Tensor:
    if operand.shape[1] == heads:
        return operand
    return operand[:, :, None].expand(-1, -1, heads // operand.shape[1], -1, -1).flatten(1, 2)
