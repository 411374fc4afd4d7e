"""The tiling, VSA and adaptive attention in float64, token by token and with dense masks. Nothing here uses anyattn."""

import itertools
import math

import torch


def members(grid, tile):
    """For each tile, its tokens in the order of its slots."""
    numbers = torch.arange(math.prod(grid)).view(grid)
    corners = itertools.product(*(range(0, length, step) for length, step in zip(grid, tile, strict=True)))
    return [numbers[t : t + tile[0], y : y + tile[1], x : x + tile[2]].flatten() for t, y, x in corners]


def slots_of(tiles, size):
    slots = torch.empty(sum(map(len, tiles)), dtype=torch.long)
    for number, tokens in enumerate(tiles):
        slots[tokens] = number * size + torch.arange(len(tokens))
    return slots


def tiled(x, tiles, size):
    result = x.new_zeros(*x.shape[:-2], len(tiles) * size, x.shape[-1])
    result[..., slots_of(tiles, size).to(x.device), :] = x
    return result


def means(x, tiles, dtype):
    """Rounded to `dtype`, with the gradient of the plain mean."""
    exact = torch.stack([x[:, :, tokens.to(x.device)].mean(2) for tokens in tiles], 2)
    return exact + (exact.to(dtype).double() - exact).detach()


def _widened(query, key, value, scale):
    group = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(group, 1) for x in (key, value))
    return query.double(), key, value, query.shape[3] ** -0.5 if scale is None else scale


def video(query, key, value, tiles, sparsity, gate=None, scale=None):
    dtype, tiles = query.dtype, [tokens for tokens in tiles if len(tokens)]
    query, key, value, scale = _widened(query, key, value, scale)
    tile_of = (slots_of(tiles, 1000) // 1000).to(query.device)
    scores = scale * means(query, tiles, dtype) @ means(key, tiles, dtype).mT
    earlier = torch.ones(len(tiles), len(tiles), dtype=torch.bool, device=query.device).tril(-1)
    own, other = scores[..., None], scores[..., None, :]
    beaten_by = ((other > own) | ((other == own) & earlier)).sum(-1)
    kept = beaten_by < min(max(math.ceil((1 - sparsity) * len(tiles)), 1), len(tiles))
    fine = (scale * query @ key.mT).masked_fill(~kept[:, :, tile_of][..., tile_of], -math.inf).softmax(-1) @ value
    if gate is None:
        return fine
    return fine + gate.double() * (scores.softmax(-1) @ means(value, tiles, dtype))[:, :, tile_of]


def adaptive(query, key, value, tau, dense_keys=(0, 0), dense_queries=(0, 0), scale=None):
    """The output, and which tiles were kept. A skipped tile's keys are each replaced by their mean."""
    dtype, device = query.dtype, query.device
    query, key, value, scale = _widened(query, key, value, scale)
    rows, columns = (torch.arange(x.shape[2], device=device) for x in (query, key))
    query_means, key_means = means(query, rows.split(64), dtype), means(key, columns.split(64), dtype)
    factor, centre = scale * math.log2(math.e), key_means.mean(2, keepdim=True)
    variance = query_means.square() @ (key_means - centre).square().mean(2, keepdim=True).mT
    threshold = factor * query_means @ centre.mT + tau * (factor**2 * variance + 1e-6).sqrt()
    kept = factor * query_means @ key_means.mT > threshold
    kept |= (rows[::64, None] - columns[::64]).abs() <= 64
    kept[..., columns[slice(*dense_keys)] // 64] = True
    kept[..., rows[slice(*dense_queries)] // 64, :] = True

    exact = kept[:, :, rows // 64][..., columns // 64]
    weights = (scale * torch.where(exact, query @ key.mT, query @ key_means[:, :, columns // 64].mT)).softmax(-1)
    value_means = means(value, columns.split(64), dtype)[:, :, columns // 64]
    return (weights * exact) @ value + (weights * ~exact) @ value_means, kept
