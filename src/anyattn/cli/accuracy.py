"""Attention in float64, and how far a result lies from it. It shares no code with the routes that it checks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from anyattn._spec.blocks import Blocks, tiles_in
from anyattn.cli.inputs import Inputs, tile_mask

SAMPLED_QUERIES = 256
LAST_ROWS = slice(-SAMPLED_QUERIES, None)


@dataclass(frozen=True)
class Errors:
    largest: float
    relative_l2: float
    cosine: float

    @classmethod
    def of(cls, result: torch.Tensor, expected: torch.Tensor) -> Errors:
        if result.shape != expected.shape:
            raise ValueError(f"the result has shape {tuple(result.shape)}, not {tuple(expected.shape)}")
        result = result.double()
        difference = result - expected
        cosine = (result * expected).sum() / (result.norm() * expected.norm())
        return cls(difference.abs().max().item(), (difference.norm() / expected.norm()).item(), cosine.item())


def head_errors(result: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The relative L2 error of each head of each batch entry, which is what a tolerance bounds."""
    errors: torch.Tensor = (result.double() - expected).flatten(2).norm(dim=2) / expected.flatten(2).norm(dim=2)
    return errors


def causal_mask(queries: int, keys: int, device: torch.device, rows: slice = slice(None)) -> torch.Tensor:
    return torch.arange(queries, device=device)[rows, None] >= torch.arange(keys, device=device)


def block_mask(blocks: Blocks, queries: int, keys: int, rows: slice = slice(None)) -> torch.Tensor:
    """(heads, queries, keys), for the first batch entry."""
    device = blocks.indices.device
    query_tiles, key_tiles = (torch.arange(tokens, device=device) // blocks.size for tokens in (queries, keys))
    return tile_mask(blocks, tiles_in(keys, blocks.size))[0][:, query_tiles[rows]][:, :, key_tiles]


def reference(inputs: Inputs, visible: torch.Tensor | None = None, scale: float | None = None) -> torch.Tensor:
    """`visible` is a bool mask of (queries, keys), or one for each head, in which every query sees a key."""
    query, key, value = inputs
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    group = query.shape[1] // key.shape[1]
    heads = []
    # One head at a time, so that long sequences fit on small GPUs.
    for head in range(query.shape[1]):
        scores = query[:, head].double() @ key[:, head // group].double().mT * scale
        if visible is not None:
            scores.masked_fill_(~(visible[head] if visible.dim() == 3 else visible), -math.inf)
        heads.append(scores.softmax(-1) @ value[:, head // group].double())
    return torch.stack(heads, 1)


def spread_rows(queries: int) -> slice:
    """For structured tokens, whose last queries are all of one corner of a frame."""
    return slice(None, None, -(-queries // SAMPLED_QUERIES))


def sample(output: torch.Tensor, rows: slice = LAST_ROWS) -> torch.Tensor:
    """Some queries of the first batch entry. A whole long call would take minutes in float64."""
    return output[:1, :, rows]


def sampled_reference(
    inputs: Inputs, causal: bool, scale: float | None = None, blocks: Blocks | None = None, rows: slice = LAST_ROWS
) -> torch.Tensor:
    """What `sample` of the output should be."""
    query, key, value = inputs
    queries, keys = query.shape[2], key.shape[2]
    visible = causal_mask(queries, keys, query.device, rows) if causal else None
    if blocks is not None:
        visible = block_mask(blocks, queries, keys, rows)
    return reference((sample(query, rows), key[:1], value[:1]), visible, scale)
