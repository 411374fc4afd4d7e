"""Cuts a packed call into chunks: a batch of tiles from `packed_tiles.py`, each with a gathered copy of its keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._routes.fallback import dense_chunks, packed_tiles
from anyattn._routes.fallback.dense_chunks import DenseChunk, kv_head_ids
from anyattn._routes.fallback.packed_tiles import Tiles
from anyattn._spec.call import Call, Tensors

_LEAST_BATCH = 8  # Tiles so large that fewer fill a chunk are faster one by one, with nothing gathered or padded.


class PackedChunk(NamedTuple):
    """Has the methods of `DenseChunk`. Its scores are (tiles, heads, rows, keys)."""

    heads: slice
    rows: Tensor
    """(tiles, rows). Padding names some other row."""
    keys: Tensor
    """(tiles, keys). Padding names keys outside the range of the tile's rows."""
    hidden: Tensor
    """(tiles, 1, rows, 1): the rows that are padding."""

    def row_ids(self, device: torch.device) -> tuple[Tensor, ...]:
        heads = torch.arange(self.heads.start, self.heads.stop, device=device)
        return heads.new_zeros(()), heads[:, None, None], self.rows[:, None, :, None]

    def key_ids(self, device: torch.device) -> Tensor:
        return self.keys[:, None, None]

    def select(self, tensor: Tensor) -> Tensor:
        """`tensor` varies by head or by query. A packed call has no mask, which could vary by more."""
        if tensor.shape[2] == 1:
            return tensor if tensor.shape[1] == 1 else tensor[:, self.heads]
        return tensor[0, 0][self.rows][:, None]

    def add_to(self, total: Tensor, values: Tensor) -> None:
        """`total` has one entry for each head."""
        part = total[:, self.heads]
        part += values.masked_fill(self.hidden, 0).sum_to_size(part.shape)

    def row_index(self) -> tuple[Any, ...]:
        """Only for reading, since padding repeats rows."""
        heads = torch.arange(self.heads.start, self.heads.stop, device=self.rows.device)
        return 0, heads[:, None], self.rows[:, None]

    def put_rows(self, total: Tensor, values: Tensor) -> None:
        """These rows of `total` must hold zeros. Each gets one term that is not 0, so the sum's order has no effect."""
        terms = values.masked_fill(self.hidden, 0).transpose(0, 1).flatten(1, 2)
        total[0, self.heads].index_add_(1, self.rows.flatten(), terms.to(total.dtype))

    def add_to_keys(self, call: Call, total: Tensor, gradient: Tensor) -> None:
        """Tiles share keys. The sum has a fixed order with `index_add_` on a CPU, and with `index_put_` on a GPU."""
        if call.device.type == "cpu":
            group = call.heads // total.shape[1]
            for head, own in enumerate(gradient.unbind(1), self.heads.start):
                total[0, head // group].index_add_(0, self.keys.flatten(), own.flatten(0, 1))
            return
        total, index = total[0], self._key_index(call, total)
        # `index_put_` would copy all of a tensor that is not contiguous.
        if not total.is_contiguous():
            total, index = total.transpose(0, 1), index[::-1]
        total.index_put_(index, gradient, accumulate=True)

    def operands(self, call: Call, tensors: Tensors, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Gathers its Q, K and V."""
        key, value = (operand[0][self._key_index(call, operand)].to(dtype) for operand in tensors[1:3])
        return tensors.query[self.row_index()].to(dtype), key, value

    def _key_index(self, call: Call, operand: Tensor) -> tuple[Tensor, ...]:
        return kv_head_ids(call, operand, self.heads)[:, None], self.keys[:, None]


def chunks(call: Call, groups: Sequence[Tiles]) -> Iterator[PackedChunk | DenseChunk]:
    budget = dense_chunks.chunk_elements(call.device)
    for tiles in groups:
        elements = max(tiles.rows * tiles.keys, (tiles.rows + tiles.keys) * (call.head_dim + call.head_dim_v))
        head_groups = list(dense_chunks.slices(call.heads, max(1, budget // elements)))
        batch, count = max(1, budget // (elements * call.heads)), len(tiles.first_rows)
        if packed_tiles.reads_offsets(call) and (batch < _LEAST_BATCH or count == 1):
            for first_row, stop_row, *keys in torch.stack(tiles[:4], 1).tolist():
                for heads in head_groups:
                    yield DenseChunk(slice(0, 1), heads, slice(first_row, stop_row), slice(*keys))
            continue
        for part in dense_chunks.slices(count, batch):
            indices = _indices(call, tiles, part)
            for heads in head_groups:
                yield PackedChunk(heads, *indices)


def _indices(call: Call, tiles: Tiles, part: slice) -> tuple[Tensor, Tensor, Tensor]:
    device = tiles.first_rows.device
    rows = tiles.first_rows[part, None] + torch.arange(tiles.rows, device=device)
    # Near the last key the padding comes first, so that no key is named twice.
    keys = tiles.first_keys[part, None].clamp(max=call.keys - tiles.keys) + torch.arange(tiles.keys, device=device)
    return rows % call.queries, keys, (rows >= tiles.stop_rows[part, None])[:, None, :, None]
