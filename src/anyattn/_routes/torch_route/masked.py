"""A mask on its way into torch's fused kernels.

They read only additive masks in the query's dtype, so a large mask of another kind is converted a band of rows at a
time. On a GPU they also get wholly hidden rows wrong, which is mended here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from anyattn._routes.torch_route import walk
from anyattn._spec.call import Call

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_ROW_ALIGNMENT = 16
_FEWEST_ROWS = 128
_LARGEST_OFFSET = 2**31 - 1


def specimen(mask: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """A stand-in for the converted mask, for asking torch which kernel it would use."""
    return query.new_empty(mask.shape[3]).expand(mask.shape)


def attend(
    call: Call, kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    convert = not _is_usable(call, mask, query.dtype)
    attend_band = partial(_attend_band, call, kernel, convert)
    rows = max(_FEWEST_ROWS, 2 * walk.chunk_elements(call.device) * mask.shape[2] // mask.numel())
    if not convert or mask.shape[2] <= rows:
        return attend_band(query, key, value, mask)
    if query.requires_grad or key.requires_grad or value.requires_grad:
        # Autograd would otherwise keep every converted band.
        attend_band = partial(checkpoint, attend_band, use_reentrant=False, preserve_rng_state=call.dropout_p > 0)
    bands = zip(query.split(rows, 2), mask.split(rows, 2), strict=True)
    return torch.cat([attend_band(query_band, key, value, mask_band) for query_band, mask_band in bands], 2)


def _is_usable(call: Call, mask: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels can read the mask in place."""
    assert call.mask is not None
    shape, strides, _, aligned = call.mask
    if strides[3] != 1 or mask.requires_grad:
        return False
    if call.device.type == "cpu":
        return mask.dtype == dtype or (mask.dtype == torch.float32 and dtype != torch.float64)
    return (
        mask.dtype == dtype
        and not call.needs_grad
        and aligned
        and all(stride % 8 == 0 for stride in strides[:3])
        and sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) <= _LARGEST_OFFSET
    )


def _attend_band(
    call: Call,
    kernel: Kernel,
    convert: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
) -> torch.Tensor:
    if call.device.type == "cpu":
        dtype = torch.promote_types(mask.dtype, query.dtype)
        return kernel(query, key, value, _additive(mask, dtype) if convert else mask)
    given, mask = mask, _additive(mask, query.dtype) if convert else mask
    if _is_in_words(call):
        empty = ~given.view(torch.int64).any(3, keepdim=True)
    else:
        empty = mask.amax(3, keepdim=True) <= torch.finfo(mask.dtype).min
    if not call.needs_grad:
        return kernel(query, key, value, mask).masked_fill_(empty, 0)
    # With one key opened, an empty row cannot put NaN into the gradients, and its upstream gradient is 0.
    mask[..., :1].masked_fill_(empty, 0)
    return torch.where(empty, 0, kernel(query, key, value, mask))


def _is_in_words(call: Call) -> bool:
    """Whether the mask is bool, and can be searched eight keys at a time."""
    assert call.mask is not None
    shape, strides, dtype, aligned = call.mask
    whole = aligned and strides[3] == 1 and all(count % 8 == 0 for count in (*strides[:3], shape[3]))
    return whole and dtype == torch.bool and not torch._C._are_functorch_transforms_active()


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A new additive mask with aligned rows. torch's own conversion hides keys by a finite value on some GPUs."""
    keys = mask.shape[3]
    padded = mask.new_empty((*mask.shape[:3], keys + -keys % _ROW_ALIGNMENT), dtype=dtype)
    if mask.dtype == torch.bool or padded.shape != mask.shape:
        padded.fill_(-math.inf)
    additive = padded[..., :keys]
    return additive.masked_fill_(mask, 0) if mask.dtype == torch.bool else additive.copy_(mask.detach())
