"""The same four-dimensional tensor, laid out in memory in different ways."""

import math

import torch

LAYOUTS = ("dense", "tokens_first", "transposed", "padded", "odd_rows", "every_other", "shifted")


def laid_out(tensor, layout):
    """A copy of `tensor`. Any memory between and around its elements holds NaN, or True for a bool tensor."""
    batch, heads, rows, columns = tensor.shape

    def poison(*shape):
        return tensor.new_full(shape, True if tensor.dtype == torch.bool else math.nan)

    match layout:
        case "dense":
            view = poison(batch, heads, rows, columns)
        case "tokens_first":
            view = poison(batch, rows, heads, columns).transpose(1, 2)
        case "transposed":
            view = poison(batch, heads, columns, rows).mT
        case "padded":  # every row starts at a multiple of 16 bytes
            view = poison(batch, heads, rows + 2, columns // 16 * 16 + 16)[:, :, 1:-1, :columns]
        case "odd_rows":
            view = poison(batch, heads, rows, columns // 2 * 2 + 1)[..., :columns]
        case "every_other":
            view = poison(batch, heads, rows, 2 * columns)[..., ::2]
        case "shifted":  # by one element, off any alignment
            view = poison(tensor.numel() + 2)[1:-1].view(tensor.shape)
    return view.copy_(tensor)
