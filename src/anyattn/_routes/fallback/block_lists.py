"""A call's block lists, checked and tidied on the device."""

from __future__ import annotations

from typing import NamedTuple

import torch

from anyattn._spec.blocks import tiles_in
from anyattn._spec.call import Call, Tensors


class Lists(NamedTuple):
    size: int
    tiles: torch.Tensor
    """(batch or 1, heads or 1, query tiles, width): each key tile once, and then the spare tile."""
    key_sizes: torch.Tensor
    """With one more entry, 0, for a spare tile after the last."""
    query_sizes: torch.Tensor | None
    invalid: torch.Tensor
    """(batch or 1, heads or 1, query tiles): those whose metadata is out of range. Their lists are empty."""

    def trimmed(self, tiles: torch.Tensor) -> torch.Tensor:
        """Some of `self.tiles`, no wider than the longest of them. Only a CPU can tell that without a wait."""
        if tiles.device.type != "cpu" or tiles.numel() == 0:
            return tiles
        return tiles[..., : int((tiles < len(self.key_sizes) - 1).sum(-1).max())]


def lists_of(call: Call, tensors: Tensors) -> Lists:
    indices, counts = tensors.block_indices, tensors.block_counts
    assert call.blocks is not None
    assert indices is not None
    assert counts is not None
    size, width = call.blocks.size, call.blocks.width
    spare = tiles_in(call.keys, size)
    sizes = indices.new_full((spare,), size) if tensors.key_sizes is None else tensors.key_sizes
    sizes = torch.cat([sizes, sizes.new_zeros(1)])

    listed = torch.arange(width, device=indices.device) < counts[..., None]
    outside = _outside(indices, spare - 1)
    tiles = indices.masked_fill(outside | ~listed, spare)
    invalid = _outside(counts, width) | ((listed & outside) | _outside(sizes, size)[tiles]).any(3)
    if tensors.query_sizes is not None:
        invalid |= _outside(tensors.query_sizes, size)

    tiles = tiles.masked_fill_(invalid[..., None], spare).sort(3).values
    tiles[..., 1:].masked_fill_(tiles[..., 1:] == tiles[..., :-1], spare)
    lists = Lists(size, tiles.sort(3).values[..., :spare], sizes, tensors.query_sizes, invalid)
    return lists._replace(tiles=lists.trimmed(lists.tiles))


def _outside(values: torch.Tensor, highest: int) -> torch.Tensor:
    return (values < 0) | (values > highest)
