"""The steps of `video_sparse_attention`, on tokens that are already in tile order.

That call needs a grid, which is checked on the host. Here the tokens come tiled, with sizes that are on the device and
may differ between queries and keys.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from anyattn._core.api import attention
from anyattn._routes.sparse_ops import TILE
from anyattn._spec.blocks import Blocks
from anyattn.sparse import _operands, _steps
from anyattn.sparse._video import _select


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor | None,
    query_sizes: Tensor,
    key_sizes: Tensor,
    size: int,
    kept: int,
) -> Tensor:
    """No gate is a gate of 1. Padding may hold anything, in the gate too, and padded queries give 0."""
    with _operands.without_autocast(query):
        _operands.check_operands(query, key, value, None, None)
        valid, filled = _is_valid(query_sizes, size), (key_sizes > 0)[None]
        (query_means,) = _means(valid, size, query)
        key_means, value_means = _means(_is_valid(key_sizes, size), size, key, value)
        indices, counts = _select(query_means, key_means, filled, None, min(kept, key_sizes.shape[0]))
        blocks = Blocks(indices, counts, size=size, key_sizes=key_sizes, query_sizes=query_sizes)
        fine = attention(query, key, value, enable_gqa=True, blocks=blocks, tolerance=0)
        coarse = attention(query_means, key_means, value_means, filled, enable_gqa=True, precision="exact")
        weights = valid[:, None].to(fine.dtype) if gate is None else torch.where(valid[:, None], gate, 0)
        tiles = (query_sizes.shape[0], size)
        weights = weights.expand(fine.shape).unflatten(2, tiles)
        return torch.addcmul(fine.unflatten(2, tiles), weights, coarse[:, :, :, None]).flatten(2, 3)


def _is_valid(sizes: Tensor, size: int) -> Tensor:
    return (torch.arange(size, device=sizes.device) < sizes[:, None]).flatten()


def _means(valid: Tensor, size: int, *operands: Tensor) -> Sequence[Tensor]:
    sources = torch.where(valid, torch.arange(valid.shape[0], dtype=torch.int32, device=valid.device), -1)
    return _steps.run(TILE, sources, *operands, size=size, copied=0, pooled=len(operands))
