"""How a block-sparse call is cut into chunks: some query tiles, each with a copy of the keys on its list."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from anyattn._routes.fallback import dense_chunks
from anyattn._routes.fallback.block_lists import Lists
from anyattn._spec.call import Call, Tensors


class ListedChunk(NamedTuple):
    """It has the methods of `Chunk`. Its fields broadcast to its scores: (query tiles, 1, rows, listed keys)."""

    batch: torch.Tensor
    heads: torch.Tensor
    rows: torch.Tensor
    keys: torch.Tensor
    """Always in range, so a key that is not there repeats another, and is hidden."""
    hidden: torch.Tensor

    def row_numbers(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        return self[:3]

    def key_numbers(self, device: torch.device) -> torch.Tensor:
        return self.keys

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self._places_in(tensor)]

    def add_to(self, total: torch.Tensor, values: torch.Tensor) -> None:
        places = self._places_in(total)
        shape = torch.broadcast_shapes(*(place.shape for place in places))
        total.index_put_(places, values.sum_to_size(shape), accumulate=True)

    def row_index(self) -> tuple[torch.Tensor, ...]:
        return self.batch[..., 0], self.heads[..., 0], self.rows[..., 0]

    def add_to_keys(self, call: Call, total: torch.Tensor, gradient: torch.Tensor) -> None:
        total.index_put_(self._key_index(call, total), gradient, accumulate=True)

    def operands(
        self, call: Call, tensors: Tensors, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        key, value = (operand[self._key_index(call, operand)].to(dtype) for operand in (tensors.key, tensors.value))
        return tensors.query[self.row_index()].to(dtype), key, value

    def _key_index(self, call: Call, operand: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.batch[..., 0], self.heads[..., 0] // (call.heads // operand.shape[1]), self.keys[:, :, 0]

    def _places_in(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first = torch.zeros_like(self.batch)
        return tuple(first if size == 1 else place for size, place in zip(tensor.shape, self[:4], strict=True))


def chunks(call: Call, lists: Lists) -> Iterator[ListedChunk]:
    whole, tail = divmod(call.queries, lists.size)
    keys = lists.tiles.shape[3] * lists.size
    elements = max(lists.size * keys, (lists.size + keys) * (call.head_dim + call.head_dim_v), lists.size)
    together = max(1, dense_chunks.chunk_elements(call.device) // elements)
    # A short last tile goes apart, so that no chunk has a row that the output lacks.
    for first, count, rows in ((0, whole, lists.size), (whole, min(tail, 1), tail)):
        total = call.batch * call.heads * count
        for start in range(0, total, together):
            numbers = torch.arange(start, min(start + together, total), device=lists.tiles.device)
            yield chunk_of(call, lists, numbers // count, first + numbers % count, rows)


def chunk_of(call: Call, lists: Lists, flat_heads: torch.Tensor, query_tiles: torch.Tensor, rows: int) -> ListedChunk:
    """The first `rows` rows of these query tiles. `flat_heads` counts heads through the batch."""
    batch, heads = flat_heads // call.heads, flat_heads % call.heads
    tiles = lists.trimmed(lists.tiles.expand(call.batch, call.heads, -1, -1)[batch, heads, query_tiles]).long()
    within = torch.arange(lists.size, device=tiles.device)
    keys = (tiles[..., None] * lists.size + within).flatten(1)
    hidden = ((within >= lists.key_sizes[tiles][..., None]).flatten(1) | (keys >= call.keys))[:, None, None]
    if lists.query_sizes is not None:
        hidden = hidden | (within[:rows] >= lists.query_sizes[query_tiles][:, None])[:, None, :, None]
    return ListedChunk(
        batch[:, None, None, None],
        heads[:, None, None, None],
        (query_tiles[:, None] * lists.size + within[:rows])[:, None, :, None],
        keys.clamp(max=call.keys - 1)[:, None, None],
        hidden,
    )
