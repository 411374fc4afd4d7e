"""A mask on its way into torch's fused kernels.

They read only additive masks in the query's dtype, so a large mask of another kind is converted a band of rows at a
time. Causality can join it on the way. On a GPU they also get wholly hidden rows wrong, which is mended here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from anyattn._compat import is_transformed
from anyattn._routes.fallback import dense_chunks
from anyattn._spec.call import Call

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_ROW_ALIGNMENT = 16
_FEWEST_ROWS = 128
_LARGEST_ROW_OFFSET = 1000
_LARGEST_OFFSET = 2**31 - 1


def attend(
    call: Call,
    kernel: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    diagonal: int | None,
    mends: bool,
) -> torch.Tensor:
    """With `diagonal`, query i also sees only the keys up to i plus that. There need be no mask then."""
    # In training, mending writes to the mask.
    convert = (
        mask is None
        or diagonal is not None
        or (mends and call.as_in_training)
        or not _is_usable(call, mask, query.dtype)
    )
    mask = query.new_ones((1, 1, 1, 1), dtype=torch.bool) if mask is None else mask
    mask = mask if mask.shape[3] == call.keys else mask.expand(-1, -1, -1, call.keys)
    if call.mask_needs_grad and not query.requires_grad:
        # torch keeps the LSE for its backward pass only if the query, the key or the value needs a gradient.
        query = query.detach().requires_grad_()
    attend_band = partial(_attend_band, call, kernel, convert, mends)
    in_bands = convert or call.mask_needs_grad
    rows, converted_rows = _rows_in_band(call, mask, diagonal) if in_bands else (call.queries, call.queries)
    if call.queries <= rows:
        return attend_band(query, key, value, mask, diagonal)
    learns = query.requires_grad or key.requires_grad or value.requires_grad
    if learns and converted_rows < call.queries and not is_transformed():
        # Autograd would otherwise keep every converted band.
        attend_band = partial(checkpoint, attend_band, use_reentrant=False, preserve_rng_state=call.dropout_p > 0)
    queries = query.split(rows, 2)
    masks = mask.split(rows, 2) if mask.shape[2] > 1 else [mask] * len(queries)
    diagonals = [None if diagonal is None else diagonal + start for start in range(0, call.queries, rows)]
    bands = zip(queries, masks, diagonals, strict=True)
    return torch.cat([attend_band(band, key, value, own, shifted) for band, own, shifted in bands], 2)


def _rows_in_band(call: Call, mask: torch.Tensor, diagonal: int | None) -> tuple[int, int]:
    """And the most rows that the converted mask alone would allow."""
    elements, rows = dense_chunks.chunk_elements(call.device), call.queries
    # In training, one copy of an additive mask is kept whole: bands would take longer, and the caller holds as much.
    kept_whole = call.as_in_training and mask.is_floating_point() and call.mask is not None and call.mask.shape[3] > 1
    if diagonal is not None or (mask.shape[2] > 1 and not kept_whole):
        rows = max(_FEWEST_ROWS, 2 * elements // (mask.shape[0] * mask.shape[1] * call.keys))
    # The kernel holds the gradient of every score of a band, however small the mask is. With dropout the bands must be
    # the same in the first pass of a reentrant checkpoint, where no mask needs a gradient.
    if call.mask_needs_grad or (call.dropout_p and mask.is_floating_point()):
        return min(rows, max(_FEWEST_ROWS, 16 * elements // (call.batch * call.heads * call.keys))), rows
    return rows, rows


def _is_usable(call: Call, mask: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels can read the mask in place."""
    assert call.mask is not None
    shape, strides, _, aligned = call.mask
    if strides[3] != 1 or shape[3] != call.keys or (mask.requires_grad and not call.mask_needs_grad):
        return False
    if call.device.type == "cpu":
        return mask.dtype == dtype or (mask.dtype == torch.float32 and dtype != torch.float64)
    return (
        mask.dtype == dtype
        and aligned
        and all(stride % 8 == 0 for stride in strides[:3])
        and sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) <= _LARGEST_OFFSET
    )


def _attend_band(
    call: Call,
    kernel: Kernel,
    convert: bool,
    mends: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    diagonal: int | None,
) -> torch.Tensor:
    if diagonal is not None:
        rows, keys = query.shape[2], min(call.keys, query.shape[2] + diagonal)
        key, value, mask = key[:, :, :keys], value[:, :, :keys], mask[..., :keys]
        seen = torch.ones(rows, keys, dtype=torch.bool, device=query.device).tril_(diagonal)
        mask = mask & seen if mask.dtype == torch.bool else without_row_offsets(mask.where(seen, -math.inf))
    dtype = torch.promote_types(mask.dtype, query.dtype) if call.device.type == "cpu" else query.dtype
    given, mask = mask, _additive(call, mask, dtype) if convert else mask
    if call.mask_needs_grad and not mask.requires_grad:
        # A copy made outside grad mode. torch chooses its kernel by this flag.
        mask = mask.detach().requires_grad_()
    if not mends:
        return kernel(query, key, value, mask)
    if diagonal is None and _is_in_words(call):
        empty = ~given.view(torch.int64).any(3, keepdim=True)
    else:
        empty = mask.detach().amax(3, keepdim=True) <= torch.finfo(mask.dtype).min
    if not call.needs_grad:
        return kernel(query, key, value, mask).masked_fill_(empty, 0)
    # With one key opened, an empty row cannot put NaN into the gradients, and its upstream gradient is 0.
    mask.detach()[..., :1].masked_fill_(empty, 0)
    return torch.where(empty, 0, kernel(query, key, value, mask))


def without_row_offsets(bias: torch.Tensor) -> torch.Tensor:
    """Causality can leave a row only keys at -1e9, as with left padding. The LSE of such a row loses its sum."""
    row_max = bias.detach().amax(3, keepdim=True)
    return bias - row_max.where((row_max < -_LARGEST_ROW_OFFSET) & (row_max > torch.finfo(bias.dtype).min), 0)


def _is_in_words(call: Call) -> bool:
    """Whether the mask is bool, and can be searched eight keys at a time."""
    assert call.mask is not None
    shape, strides, dtype, aligned = call.mask
    whole = aligned and strides[3] == 1 and all(count % 8 == 0 for count in (*strides[:3], shape[3]))
    return whole and dtype == torch.bool and not is_transformed()


def _additive(call: Call, mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A new additive mask with aligned rows. torch's own conversion hides keys by a finite value on some GPUs."""
    keys = mask.shape[3]
    padded = mask.new_empty((*mask.shape[:3], keys + -keys % _ROW_ALIGNMENT), dtype=dtype)
    if mask.dtype == torch.bool or padded.shape != mask.shape:
        padded.fill_(-math.inf)
    additive = padded if padded.shape == mask.shape else padded[..., :keys]
    if mask.dtype == torch.bool:
        return additive.masked_fill_(mask, 0)
    return additive.copy_(mask if call.mask_needs_grad else mask.detach())
