"""FastVideo's kinds of attention in float64, from their definitions. Operands are (batch, heads, tokens, size)."""

import itertools
import math

import torch


def masked(query, key, value, visible):
    """The output, and the LSE to base 2. What nothing sees or is seen by may hold anything."""
    query = query.double().where(visible.any(-1, keepdim=True), 0)
    key, value = (tensor.double().where(visible.any(-2)[..., None], 0) for tensor in (key, value))
    weights = torch.where(visible, (query @ key.mT / math.sqrt(query.shape[-1])).exp(), 0)
    total = weights.sum(-1, keepdim=True)
    return weights @ value / total.clamp(min=1e-300), total.squeeze(-1).log2()


def tile_of_slots(sizes, size):
    """Each slot's tile, or -1 for padding."""
    return torch.tensor([tile if slot < count else -1 for tile, count in enumerate(sizes) for slot in range(size)])


def tile_of_tokens(grid, tile):
    """Each token's tile, in raster order."""
    corners = [tuple(at // step for at, step in zip(place, tile, strict=True)) for place in places(grid)]
    numbers = {corner: number for number, corner in enumerate(sorted(set(corners)))}
    return torch.tensor([numbers[corner] for corner in corners])


def places(grid):
    return list(itertools.product(*map(range, grid)))


def means(tensor, tiles):
    return torch.stack([tensor[:, :, tiles == tile].double().mean(2) for tile in range(tiles.max() + 1)], 2)


def video_sparse(query, key, value, gate, query_tiles, key_tiles, kept):
    """No tile is empty. The scores that choose are those of the means in the inputs' dtype."""
    pooled = [means(query, query_tiles), means(key, key_tiles), means(value, key_tiles)]
    rounded = [mean.to(query.dtype).double() for mean in pooled]
    scores = rounded[0] @ rounded[1].mT
    chosen = scores >= scores.topk(kept).values[..., -1:]
    valid = (query_tiles >= 0)[:, None]
    fine = masked(query, key, value, chosen[:, :, query_tiles][..., key_tiles] & valid & (key_tiles >= 0))[0]
    coarse = masked(*pooled, torch.ones_like(chosen))[0][:, :, query_tiles]
    return fine + coarse * gate.double().where(valid, 0)
