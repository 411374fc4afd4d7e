"""Validates, sorts and deduplicates a call's block lists, on the device so that nothing syncs.

Lists are padded with a sentinel: the index one past the last key tile, whose size is 0.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from anyattn._spec.blocks import tiles_in
from anyattn._spec.call import Call, Tensors


class BlockLists(NamedTuple):
    block_size: int
    tiles: torch.Tensor
    """(batch or 1, heads or 1, query tiles, width): each listed key tile once, in order, then sentinels."""
    key_sizes: torch.Tensor
    """The number of real keys in each key tile, and a last 0 for the sentinel."""
    query_sizes: torch.Tensor | None
    invalid: torch.Tensor
    """(batch or 1, heads or 1, query tiles): True where a count, index or size is out of range."""

    def trimmed(self, tiles: torch.Tensor) -> torch.Tensor:
        """Cuts some of `self.tiles` to the width of their longest list. Only on a CPU, as a GPU would need a sync."""
        if tiles.device.type != "cpu" or tiles.numel() == 0:
            return tiles
        return tiles[..., : int((tiles < len(self.key_sizes) - 1).sum(-1).max())]


def block_lists_of(call: Call, tensors: Tensors) -> BlockLists:
    """An invalid list is emptied. The passes then fill its rows with NaN."""
    indices, counts = tensors.block_indices, tensors.block_counts
    assert call.blocks is not None
    assert indices is not None
    assert counts is not None
    block_size, width = call.blocks.size, call.blocks.width
    sentinel = tiles_in(call.keys, block_size)
    sizes = indices.new_full((sentinel,), block_size) if tensors.key_sizes is None else tensors.key_sizes
    sizes = torch.cat([sizes, sizes.new_zeros(1)])

    listed = torch.arange(width, device=indices.device) < counts[..., None]
    outside = _out_of_range(indices, sentinel - 1)
    tiles = indices.masked_fill(outside | ~listed, sentinel)
    invalid = _out_of_range(counts, width) | ((listed & outside) | _out_of_range(sizes, block_size)[tiles]).any(3)
    if tensors.query_sizes is not None:
        invalid |= _out_of_range(tensors.query_sizes, block_size)

    tiles = tiles.masked_fill_(invalid[..., None], sentinel).sort(3).values
    tiles[..., 1:].masked_fill_(tiles[..., 1:] == tiles[..., :-1], sentinel)
    lists = BlockLists(block_size, tiles.sort(3).values[..., :sentinel], sizes, tensors.query_sizes, invalid)
    return lists._replace(tiles=lists.trimmed(lists.tiles))


def _out_of_range(values: torch.Tensor, highest: int) -> torch.Tensor:
    return (values < 0) | (values > highest)
