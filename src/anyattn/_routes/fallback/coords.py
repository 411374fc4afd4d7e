"""`ChunkCoords`: the positions of a chunk's scores, for score functions. `_mods.base.Coords` documents its methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn._mods import Mod
from anyattn._routes.fallback.block_chunks import BlockChunk
from anyattn._routes.fallback.dense_chunks import DenseChunk
from anyattn._routes.fallback.key_range import KeyRange
from anyattn._routes.fallback.packed_chunks import PackedChunk
from anyattn._spec.call import Call, Tensors


def mods_of(call: Call) -> tuple[Mod, ...]:
    # A packed call with no sequences hides every score, and a per-sequence table would have no row to index.
    return () if call.sequences == 0 else call.mods


class ChunkCoords(NamedTuple):
    tensors: Tensors
    key_range: KeyRange
    chunk: DenseChunk | BlockChunk | PackedChunk
    dtype: torch.dtype
    gradients: Tensors | None = None
    """In the backward pass, the gradient accumulators, with None for those that are not wanted."""

    def key_offset(self) -> Tensor:
        keys = self.chunk.key_ids(self.tensors.query.device)
        return (keys - self.chunk.select(self.key_range.diagonal)).to(self.dtype)

    def per_head(self, table: str) -> Tensor:
        values: Tensor = getattr(self.tensors, table)
        if (index := self._index_in(values)) is None:
            return self.chunk.select(values[:, :, None, None]).to(self.dtype)
        return values[index].to(self.dtype)

    def add_gradient(self, table: str, per_score: Callable[[], Tensor]) -> None:
        if (grad := getattr(self.gradients, table)) is None:
            return
        per_row = per_score().sum(3, keepdim=True)
        if (index := self._index_in(grad)) is None:
            self.chunk.add_to(grad[:, :, None, None], per_row)
        else:
            shape = torch.broadcast_shapes(*(part.shape for part in index))
            grad.index_put_(index, per_row.sum_to_size(shape), accumulate=True)

    def _index_in(self, table: Tensor) -> tuple[Tensor, Tensor] | None:
        """If `table` has a row for each packed sequence, the entry that each query uses. Otherwise None."""
        if self.key_range.sequence is None or table.shape[0] == 1:
            return None
        sequences = self.chunk.select(self.key_range.sequence)
        if isinstance(self.chunk, PackedChunk):  # A tile lies in one sequence.
            sequences = sequences[:, :, :1]
        return sequences, self.chunk.row_ids(table.device)[1]
