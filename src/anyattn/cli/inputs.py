"""Random inputs that are the same in every run."""

from __future__ import annotations

import torch

from anyattn._spec.blocks import Blocks, tiles_in
from anyattn.cli.shapes import DTYPES, Shape

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name])
    return dtype


def generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(0)


def gaussians(shape: Shape, device: torch.device) -> Inputs:
    """Query, key and value of unit variance, on which the error limits are defined."""
    source, dtype = generator(device), torch_dtype(shape.dtype)

    def draw(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(shape.batch, heads, tokens, shape.head_dim, generator=source, device=device, dtype=dtype)

    return draw(shape.heads, shape.queries), draw(shape.key_heads, shape.keys), draw(shape.key_heads, shape.keys)


def random_blocks(shape: Shape, device: torch.device) -> Blocks | None:
    """Sorted block lists of equal length that differ for each head, or None for a dense shape."""
    if shape.tile is None:
        return None
    lists = (shape.batch, shape.heads, tiles_in(shape.queries, shape.tile))
    draws = torch.rand(*lists, tiles_in(shape.keys, shape.tile), generator=generator(device), device=device)
    indices = draws.topk(shape.kept_tiles).indices.sort().values.int()
    return Blocks(indices, indices.new_full(lists, shape.kept_tiles), size=shape.tile)


def tile_mask(blocks: Blocks, key_tiles: int) -> torch.Tensor:
    """The lists as a bool mask of (batch, heads, query tiles, key tiles). Every list must be full."""
    kept = blocks.indices.new_zeros((*blocks.counts.shape, key_tiles), dtype=torch.bool)
    return kept.scatter_(3, blocks.indices.long(), True)
