"""Cuts a block-sparse call into chunks: some query tiles, each with a gathered copy of the keys on its block list."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from anyattn._routes.fallback import dense_chunks
from anyattn._routes.fallback.block_lists import BlockLists
from anyattn._spec.call import Call, Tensors


class BlockChunk(NamedTuple):
    """Has the methods of `DenseChunk`, with index tensors in place of slices.

    Its scores are (query tiles, 1, rows, listed keys), and every field broadcasts to that shape.
    """

    batch: torch.Tensor
    heads: torch.Tensor
    rows: torch.Tensor
    keys: torch.Tensor
    """Clamped to the last key, so padding repeats a real key and is marked in `hidden`."""
    hidden: torch.Tensor

    def row_ids(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        return self[:3]

    def key_ids(self, device: torch.device) -> torch.Tensor:
        return self.keys

    def select(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self._index_in(tensor)]

    def add_to(self, total: torch.Tensor, values: torch.Tensor) -> None:
        indices = self._index_in(total)
        shape = torch.broadcast_shapes(*(index.shape for index in indices))
        total.index_put_(indices, values.sum_to_size(shape), accumulate=True)

    def row_index(self) -> tuple[torch.Tensor, ...]:
        return self.batch[..., 0], self.heads[..., 0], self.rows[..., 0]

    def put_rows(self, total: torch.Tensor, values: torch.Tensor) -> None:
        total[self.row_index()] = values.to(total.dtype)

    def add_to_keys(self, call: Call, total: torch.Tensor, gradient: torch.Tensor) -> None:
        total.index_put_(self._key_index(call, total), gradient, accumulate=True)

    def operands(
        self, call: Call, tensors: Tensors, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gathers its Q, K and V."""
        key, value = (operand[self._key_index(call, operand)].to(dtype) for operand in (tensors.key, tensors.value))
        return tensors.query[self.row_index()].to(dtype), key, value

    def _key_index(self, call: Call, operand: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.batch[..., 0], self.heads[..., 0] // (call.heads // operand.shape[1]), self.keys[:, :, 0]

    def _index_in(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first = torch.zeros_like(self.batch)
        return tuple(first if size == 1 else index for size, index in zip(tensor.shape, self[:4], strict=True))


def chunks(call: Call, lists: BlockLists) -> Iterator[BlockChunk]:
    full_tiles, tail = divmod(call.queries, lists.block_size)
    keys = lists.tiles.shape[3] * lists.block_size
    elements = max(
        lists.block_size * keys, (lists.block_size + keys) * (call.head_dim + call.head_dim_v), lists.block_size
    )
    tiles_per_chunk = max(1, dense_chunks.chunk_elements(call.device) // elements)
    # A partial last tile gets chunks of its own, so that no chunk has rows past the end of the output.
    for first, count, rows in ((0, full_tiles, lists.block_size), (full_tiles, min(tail, 1), tail)):
        total = call.batch * call.heads * count
        for start in range(0, total, tiles_per_chunk):
            flat_tiles = torch.arange(start, min(start + tiles_per_chunk, total), device=lists.tiles.device)
            yield chunk_of(call, lists, flat_tiles // count, first + flat_tiles % count, rows)


def chunk_of(
    call: Call, lists: BlockLists, flat_heads: torch.Tensor, query_tiles: torch.Tensor, rows: int
) -> BlockChunk:
    """The first `rows` rows of these query tiles. `flat_heads` are flat indices over (batch, heads)."""
    batch, heads = flat_heads // call.heads, flat_heads % call.heads
    tiles = lists.trimmed(lists.tiles.expand(call.batch, call.heads, -1, -1)[batch, heads, query_tiles]).long()
    in_tile = torch.arange(lists.block_size, device=tiles.device)
    keys = (tiles[..., None] * lists.block_size + in_tile).flatten(1)
    hidden = ((in_tile >= lists.key_sizes[tiles][..., None]).flatten(1) | (keys >= call.keys))[:, None, None]
    if lists.query_sizes is not None:
        hidden = hidden | (in_tile[:rows] >= lists.query_sizes[query_tiles][:, None])[:, None, :, None]
    return BlockChunk(
        batch[:, None, None, None],
        heads[:, None, None, None],
        (query_tiles[:, None] * lists.block_size + in_tile[:rows])[:, None, :, None],
        keys.clamp(max=call.keys - 1)[:, None, None],
        hidden,
    )
