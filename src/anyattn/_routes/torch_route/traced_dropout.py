"""Dropout in a traced program, as torch's own operator.

The custom op redoes its dropout from a seed, which no fused kernel takes, so it would train in chunks, many times
slower. torch cannot be asked for a kernel while tracing, so only calls that are sure to get one come here.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from anyattn._spec.call import Tensors

FUSED_ON = ("cuda",)
_attention: Callable[..., torch.Tensor] = torch.ops.aten.scaled_dot_product_attention.default


def takes(tensors: Tensors, scale: float | None, left: int | None, right: int | None, bottom_right: bool) -> bool:
    query, key, value, mask, *tables = tensors
    if query.device.type not in FUSED_ON or query.dtype == torch.float64:
        return False
    if any(table is not None for table in tables) or (scale is not None and scale <= 0):
        return False
    if left is not None or (right is not None and (right != 0 or bottom_right or mask is not None)):
        return False
    if mask is not None and (
        mask.requires_grad or mask.dtype not in (torch.bool, query.dtype) or mask.shape[3] != key.shape[2]
    ):
        return False
    return all(
        operand.numel() > 0 and operand.stride(3) == 1 and operand.shape[3] % 8 == 0 for operand in (query, key, value)
    )


def attend(tensors: Tensors, dropout_p: float, is_causal: bool, scale: float | None) -> torch.Tensor:
    query, mask = tensors.query, tensors.mask
    key, value = (_for_each_head(operand, query.shape[1]) for operand in (tensors.key, tensors.value))
    if mask is None:
        return _attention(query, key, value, None, dropout_p, is_causal, scale=scale)
    if mask.dtype == torch.bool:
        mask = query.new_full(mask.shape, -math.inf).masked_fill(mask, 0)
    # As in `masked`, a wholly hidden row is opened for the kernel and cleared afterwards.
    empty = mask.amax(3, keepdim=True) <= torch.finfo(mask.dtype).min
    output = _attention(query, key, value, mask.masked_fill(empty, 0).contiguous(), dropout_p, False, scale=scale)
    return output.masked_fill(empty, 0)


def _for_each_head(operand: torch.Tensor, heads: int) -> torch.Tensor:
    if operand.shape[1] == heads:
        return operand
    return operand[:, :, None].expand(-1, -1, heads // operand.shape[1], -1, -1).flatten(1, 2)
