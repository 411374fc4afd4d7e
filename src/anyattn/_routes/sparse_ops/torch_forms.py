"""The steps in plain torch: for any device, differentiable and traceable. Operands are (batch, heads, tokens, size).

Tables are contiguous int32. An entry that is out of range gives a row of NaN.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def tile(sources: Tensor | None, *operands: Tensor, size: int, copied: int, pooled: int) -> list[Tensor]:
    """The first `copied` operands in tile order, then the tile means of the first `pooled`; all contiguous.

    `sources` has whole tiles of `size` slots, with each slot's token or -1. None leaves the tokens in order. Padding is
    0, and so is the mean of an empty tile.
    """
    copies, means = [], []
    for index, operand in enumerate(operands):
        table = _in_order(operand, size) if sources is None else sources
        padding = table == -1
        tiled = _rows(operand, table).masked_fill(padding[:, None], 0).contiguous()
        if index < copied:
            copies.append(tiled)
        if index < pooled:
            tiles = (table.shape[0] // size, size)
            sums = tiled.unflatten(2, tiles).sum(3, dtype=torch.promote_types(operand.dtype, torch.float32))
            means.append((sums / (~padding).view(tiles).sum(1, keepdim=True).clamp(min=1)).to(operand.dtype))
    return copies + means


def untile(
    tiled: Tensor, slots: Tensor, gate: Tensor | None, coarse: Tensor | None, *, size: int, order: tuple[int, ...]
) -> list[Tensor]:
    """Each token's row from its slot, plus its gate times its tile's row of `coarse`, with the axes in `order`."""
    rows = _rows(tiled, slots)
    if gate is not None and coarse is not None:
        rows = torch.addcmul(rows, gate, _rows(coarse, slots // size))
    return [_laid_out(rows, order, tiled.dtype)]


def join(
    first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor, *, order: tuple[int, ...]
) -> list[Tensor]:
    """Attention over two sets of keys from that over each, with the axes in `order`. One set may be empty."""
    lead = (first_lse - second_lse)[..., None]
    return [_laid_out(first * lead.sigmoid() + second * (-lead).sigmoid(), order, first.dtype)]


def select_top(scores: Tensor, *, kept: int) -> list[Tensor]:
    """Ascending lists of each row's `kept` highest scores, and their counts. Ties go to the lower index."""
    # A radix sort would tell the signs of NaN and of zero apart.
    best = (
        (scores + 0.0).masked_fill(scores.isnan(), math.nan).argsort(dim=-1, descending=True, stable=True)[..., :kept]
    )
    counts = torch.full(scores.shape[:-1], kept, dtype=torch.int32, device=scores.device)
    return [best.sort(dim=-1).values.int(), counts]


def select_above(
    scores: Tensor,
    thresholds: Tensor,
    *,
    size: int,
    last_size: int,
    dense_keys: tuple[int, int],
    dense_queries: tuple[int, int],
) -> list[Tensor]:
    """Lists of the tiles that adaptive attention keeps, ending in -1; their counts; and a bias for each tile's mean.

    The bias is the logarithm of a skipped tile's size, and -inf for a kept one. The dense ranges are in tiles.
    """
    rows = torch.arange(scores.shape[-2], device=scores.device)[:, None]
    columns = torch.arange(scores.shape[-1], device=scores.device)
    always = (rows - columns).abs() <= 1
    always = always | (columns >= dense_keys[0]) & (columns < dense_keys[1])
    always = always | (rows >= dense_queries[0]) & (rows < dense_queries[1])
    skipped = (scores <= thresholds) & ~always
    counts = (~skipped).sum(-1, dtype=torch.int32)
    indices = skipped.to(torch.uint8).argsort(dim=-1, stable=True).int().masked_fill(columns >= counts[..., None], -1)
    sizes = torch.where(columns < scores.shape[-1] - 1, size, last_size).to(scores.dtype)
    return [indices, counts, torch.where(skipped, sizes.log(), -math.inf)]


def _in_order(operand: Tensor, size: int) -> Tensor:
    tokens = operand.shape[2]
    slots = torch.arange((tokens + size - 1) // size * size, dtype=torch.int32, device=operand.device)
    return slots.masked_fill(slots >= tokens, -1)


def _rows(operand: Tensor, table: Tensor) -> Tensor:
    nearest = table.clamp(0, operand.shape[2] - 1)
    rows = operand.index_select(2, nearest)
    return rows.masked_fill((nearest != table)[:, None], math.nan) if rows.is_floating_point() else rows


def _laid_out(rows: Tensor, order: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(rows.shape, order, dtype=dtype, device=rows.device).copy_(rows)
