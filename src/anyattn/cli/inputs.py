"""Random inputs that are the same in every run."""

from __future__ import annotations

import math

import torch

from anyattn._spec.blocks import Blocks, tiles_in
from anyattn.cli.shapes import DTYPES, Shape

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_LEADS = (12.0, 9.0)
"""In the first and the last head of a synthetic video, by how much a token's own score is above a stranger's."""
_DRIFT, _WAVE_NUMBER, _NOISE = 0.15, 4.0, 0.5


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


def inputs_for(shape: Shape, device: torch.device) -> Inputs:
    return (synthetic_video if shape.structured else gaussians)(shape, device)


def synthetic_video(shape: Shape, device: torch.device) -> Inputs:
    """Tokens in raster order, of frames that are divided among drifting regions.

    A query attends to its own region in every frame, and most to the nearby part of it. Heads differ in how sharply.
    """
    query, key, value = inputs = gaussians(shape, device)
    source = torch.Generator(device).manual_seed(1)

    def draw(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, generator=source, device=device)

    def features(places: torch.Tensor, regions: torch.Tensor, code: torch.Tensor) -> torch.Tensor:
        """Of unit variance. `code` has the waves' frequencies and phases, and then a row for each region."""
        return 0.8 * code[4:][regions] + 0.85 * (_WAVE_NUMBER * places @ code[:3] + math.tau * code[3]).cos()

    # With fewer regions, a long video would need far fewer of its tiles than real activations do.
    count, group = min(max(shape.keys // 384, 13), 256), shape.heads // shape.key_heads
    for entry in range(shape.batch):
        paths = torch.rand(count, 2, generator=source, device=device), _DRIFT * draw(count, 2)
        of_queries, of_keys = (_places_and_regions(tokens, *paths) for tokens in (shape.queries, shape.keys))
        # One head at a time, so that long sequences fit on small GPUs.
        for head, lead in enumerate(torch.linspace(*_LEADS, shape.key_heads).tolist()):
            code, value_code = draw(2, 4 + count, shape.head_dim)
            size = (lead / shape.head_dim**0.5) ** 0.5
            query[entry, head * group : (head + 1) * group].mul_(_NOISE).add_(features(*of_queries, code), alpha=size)
            key[entry, head].mul_(_NOISE).add_(features(*of_keys, code), alpha=size)
            value[entry, head].mul_(_NOISE).add_(features(*of_keys, value_code))
    return inputs


def _places_and_regions(tokens: int, starts: torch.Tensor, drifts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's time, row and column, from 0 to 1, and the region whose centre is nearest to it at that time."""
    side, index = math.ceil(1.25 * tokens ** (1 / 3)), torch.arange(tokens, device=starts.device)
    places = torch.stack([index // side**2 * side**2 / tokens, index // side % side / side, index % side / side], 1)
    centres = starts + places[:, :1, None] * drifts
    return places, (centres - places[:, None, 1:]).square().sum(2).argmin(1)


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
