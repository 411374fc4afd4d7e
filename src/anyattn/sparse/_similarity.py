"""The choice of tiles of SpargeAttn (arXiv 2502.18137), for its stand-in."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anyattn._spec.blocks import tiles_in
from anyattn.sparse._operands import check_operands, for_scores, products, without_autocast

TILE_SHAPE = (128, 64)
"""Queries by keys."""


@torch.no_grad()
def choose_tiles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    similarity: Tensor,
    mass: Tensor | None,
    share: Tensor | None,
    scale: float | None,
    is_causal: bool,
    centre_keys: bool,
) -> tuple[Tensor, Tensor]:
    """The kept tiles, bool (batch, heads, query tiles, key tiles), and the tiles that causality leaves visible.

    A tile's mean speaks for it only if the mean cosine between its tokens is above `similarity`. The other tiles are
    always kept. The rest are ranked by the softmax of the scores between means, and each query tile keeps the best, up
    to a sum of `mass` or a `share` of all key tiles. These three have one number for each head.
    """
    with without_autocast(query):
        scale = check_operands(query, key, value, scale, None).scale
        rows, columns = TILE_SHAPE
        query_means, query_cosines = _summaries(query, rows)
        key_means, key_cosines = _summaries(key - key.mean(2, keepdim=True) if centre_keys else key, columns)
        scores = products(*for_scores(query_means, key_means, scale))
    # Written so that a NaN keeps its tile, and so reaches the output.
    mixed_queries = ~(query_cosines > similarity[:, None])[..., None]
    mixed_keys = ~(key_cosines.repeat_interleave(query.shape[1] // key.shape[1], 1) > similarity[:, None])[:, :, None]

    key_tiles = torch.arange(scores.shape[3], device=query.device)
    diagonal = torch.arange(scores.shape[2], device=query.device)[:, None] * (rows // columns)
    visible = key_tiles < (diagonal + rows // columns if is_causal else scores.shape[3])
    weights, order = scores.masked_fill(mixed_keys | ~visible, -math.inf).softmax(3).sort(stable=True, descending=True)
    if mass is not None:
        best = weights.cumsum(3) <= mass[:, None, None]
    else:
        assert share is not None
        best = key_tiles < (share * scores.shape[3]).floor()[:, None, None]
    best = (best | (key_tiles == 0)).expand_as(order)
    kept = torch.zeros_like(order, dtype=torch.bool).scatter(3, order, best) | mixed_queries | mixed_keys
    if is_causal:
        kept = kept | (key_tiles == diagonal)  # Or else a tile's first rows might see no key.
    return kept & visible, visible


def _summaries(tokens: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each tile's mean, and the mean cosine of all pairs of its tokens: the squared length of their mean direction."""
    lengths = torch.linalg.vector_norm(tokens, dim=3, keepdim=True, dtype=_wide(tokens))
    directions = tokens / lengths.to(tokens.dtype)
    return _means(tokens, size), _means(directions, size).square().sum(3)


def _means(tokens: Tensor, size: int) -> Tensor:
    whole = tokens.shape[2] // size
    means = torch.unflatten(tokens[:, :, : whole * size], 2, (whole, size)).mean(3, dtype=_wide(tokens))
    if whole == tiles_in(tokens.shape[2], size):
        return means
    return torch.cat([means, tokens[:, :, whole * size :].mean(2, keepdim=True, dtype=means.dtype)], 2)


def _wide(tokens: Tensor) -> torch.dtype:
    return torch.promote_types(tokens.dtype, torch.float32)
