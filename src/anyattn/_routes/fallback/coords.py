"""Where a chunk's scores lie, as a score function sees it. `_mods.base.Coords` says what each method means."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn._mods import Mod
from anyattn._routes.fallback.block_chunks import ListedChunk
from anyattn._routes.fallback.dense_chunks import Chunk
from anyattn._routes.fallback.key_range import KeyRange
from anyattn._spec.call import Call, Tensors


def mods_of(call: Call) -> tuple[Mod, ...]:
    # Without sequences no key is seen, and a table for each sequence has no row to read.
    return () if call.sequences == 0 else call.mods


class ChunkCoords(NamedTuple):
    tensors: Tensors
    key_range: KeyRange
    chunk: Chunk | ListedChunk
    dtype: torch.dtype
    gradients: Tensors | None = None
    """In a backward pass, the sums so far, with None for those that are not wanted."""

    def key_offset(self) -> Tensor:
        keys = self.chunk.key_numbers(self.tensors.query.device)
        return (keys - self.chunk.of(self.key_range.diagonal)).to(self.dtype)

    def per_head(self, table: str) -> Tensor:
        values: Tensor = getattr(self.tensors, table)
        if (sequences := self._sequences(values)) is None:
            return self.chunk.of(values[:, :, None, None]).to(self.dtype)
        return values[:, self.chunk.heads].index_select(0, sequences).T[None, :, :, None].to(self.dtype)

    def add_gradient(self, table: str, per_score: Callable[[], Tensor]) -> None:
        if (total := getattr(self.gradients, table)) is None:
            return
        per_row = per_score().sum(3)
        if (sequences := self._sequences(total)) is None:
            self.chunk.add_to(total[:, :, None, None], per_row[..., None])
        else:
            total[:, self.chunk.heads].index_put_((sequences,), per_row[0].T, accumulate=True)

    def _sequences(self, table: Tensor) -> Tensor | None:
        """Each query's row of a table that has one for each packed sequence, or None for any other table."""
        sequence = self.key_range.sequence
        return None if sequence is None or table.shape[0] == 1 else sequence[0, 0, self.chunk.rows, 0]
