"""Passes a mask to torch's fused kernels.

- They read only additive masks in Q's dtype. Any other mask is converted, a band of query rows at a time if it is
  large, so that the copy stays small.
- Causality is folded into the mask during that conversion.
- On a GPU they give wrong results for empty rows, so those rows are set to 0 here.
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
_MIN_BAND_ROWS = 128
_MAX_ROW_OFFSET = 1000
_MAX_ELEMENT_OFFSET = 2**31 - 1


def attend(
    call: Call,
    kernel: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    diagonal: int | None,
    fix_empty_rows: bool,
) -> torch.Tensor:
    """`diagonal` adds causality: query i sees only the keys up to `i + diagonal`. `mask` may then be None."""
    # In training, the fix for empty rows writes to the mask, so it needs a copy.
    convert = (
        mask is None
        or diagonal is not None
        or (fix_empty_rows and call.as_in_training)
        or not _is_readable_in_place(call, mask, query.dtype)
    )
    mask = query.new_ones((1, 1, 1, 1), dtype=torch.bool) if mask is None else mask
    mask = mask if mask.shape[3] == call.keys else mask.expand(-1, -1, -1, call.keys)
    if call.mask_needs_grad and not query.requires_grad:
        # torch keeps the LSE for its backward pass only if the query, the key or the value needs a gradient.
        query = query.detach().requires_grad_()
    attend_band = partial(_attend_band, call, kernel, convert, fix_empty_rows)
    in_bands = convert or call.mask_needs_grad
    rows, converted_rows = _rows_in_band(call, mask, diagonal) if in_bands else (call.queries, call.queries)
    if call.queries <= rows:
        return attend_band(query, key, value, mask, diagonal)
    requires_grad = query.requires_grad or key.requires_grad or value.requires_grad
    if requires_grad and converted_rows < call.queries and not is_transformed():
        # Autograd would otherwise keep every converted band.
        attend_band = partial(checkpoint, attend_band, use_reentrant=False, preserve_rng_state=call.dropout_p > 0)
    queries = query.split(rows, 2)
    masks = mask.split(rows, 2) if mask.shape[2] > 1 else [mask] * len(queries)
    diagonals = [None if diagonal is None else diagonal + start for start in range(0, call.queries, rows)]
    bands = zip(queries, masks, diagonals, strict=True)
    return torch.cat([attend_band(band, key, value, own, shifted) for band, own, shifted in bands], 2)


def _rows_in_band(call: Call, mask: torch.Tensor, diagonal: int | None) -> tuple[int, int]:
    """The rows in each band, and the larger number that the converted mask's size alone would allow."""
    elements, rows = dense_chunks.chunk_elements(call.device), call.queries
    # In training an additive mask is converted whole: bands would be slower, and the copy is the size of the caller's.
    kept_whole = call.as_in_training and mask.is_floating_point() and call.mask is not None and call.mask.shape[3] > 1
    if diagonal is not None or (mask.shape[2] > 1 and not kept_whole):
        rows = max(_MIN_BAND_ROWS, 2 * elements // (mask.shape[0] * mask.shape[1] * call.keys))
    # For a mask's gradient the kernel allocates dS for the whole band, even if the mask broadcasts. Dropout gets the
    # same bands, since both passes of a reentrant checkpoint must drop alike, and the first needs no gradient.
    if call.mask_needs_grad or (call.dropout_p and mask.is_floating_point()):
        return min(rows, max(_MIN_BAND_ROWS, 16 * elements // (call.batch * call.heads * call.keys))), rows
    return rows, rows


def _is_readable_in_place(call: Call, mask: torch.Tensor, dtype: torch.dtype) -> bool:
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
        and sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) <= _MAX_ELEMENT_OFFSET
    )


def _attend_band(
    call: Call,
    kernel: Kernel,
    convert: bool,
    fix_empty_rows: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    diagonal: int | None,
) -> torch.Tensor:
    if diagonal is not None:
        rows, keys = query.shape[2], min(call.keys, query.shape[2] + diagonal)
        key, value, mask = key[:, :, :keys], value[:, :, :keys], mask[..., :keys]
        causal = torch.ones(rows, keys, dtype=torch.bool, device=query.device).tril_(diagonal)
        mask = mask & causal if mask.dtype == torch.bool else shift_very_negative_rows(mask.where(causal, -math.inf))
    dtype = torch.promote_types(mask.dtype, query.dtype) if call.device.type == "cpu" else query.dtype
    given, mask = mask, _additive(call, mask, dtype) if convert else mask
    if call.mask_needs_grad and not mask.requires_grad:
        # The copy was made outside grad mode and lost the flag, by which torch chooses its kernel.
        mask = mask.detach().requires_grad_()
    if not fix_empty_rows:
        return kernel(query, key, value, mask)
    if diagonal is None and _views_as_int64(call):
        empty = ~given.view(torch.int64).any(3, keepdim=True)
    else:
        empty = mask.detach().amax(3, keepdim=True) <= torch.finfo(mask.dtype).min
    if not call.needs_grad:
        return kernel(query, key, value, mask).masked_fill_(empty, 0)
    # Unmask the first key of each empty row, so that the backward kernel makes no NaN. `where` zeroes that row's dO.
    mask.detach()[..., :1].masked_fill_(empty, 0)
    return torch.where(empty, 0, kernel(query, key, value, mask))


def shift_very_negative_rows(bias: torch.Tensor) -> torch.Tensor:
    """Subtracts its maximum from each row whose scores are all very negative, which does not change the softmax.

    With left padding, causality can leave a row only keys at -1e9. Its LSE is then -1e9 + log(row_sum), the second term
    is lost in fp32, and the backward pass recomputes a wrong P.
    """
    row_max = bias.detach().amax(3, keepdim=True)
    return bias - row_max.where((row_max < -_MAX_ROW_OFFSET) & (row_max > torch.finfo(bias.dtype).min), 0)


def _views_as_int64(call: Call) -> bool:
    """Whether the mask is bool and can be viewed as int64, to look for empty rows eight keys at a time."""
    assert call.mask is not None
    shape, strides, dtype, aligned = call.mask
    whole = aligned and strides[3] == 1 and all(count % 8 == 0 for count in (*strides[:3], shape[3]))
    return whole and dtype == torch.bool and not is_transformed()


def _additive(call: Call, mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A new additive mask with aligned rows. torch's own conversion uses a finite value for -inf on some GPUs."""
    keys = mask.shape[3]
    padded = mask.new_empty((*mask.shape[:3], keys + -keys % _ROW_ALIGNMENT), dtype=dtype)
    if mask.dtype == torch.bool or padded.shape != mask.shape:
        padded.fill_(-math.inf)
    additive = padded if padded.shape == mask.shape else padded[..., :keys]
    if mask.dtype == torch.bool:
        return additive.masked_fill_(mask, 0)
    return additive.copy_(mask if call.mask_needs_grad else mask.detach())
