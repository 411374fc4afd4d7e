"""Page tables that are rewritten on the device, for what `varlen_attention` has no argument."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Pages(NamedTuple):
    """`varlen_attention`'s key, value, `page_table` and `key_lengths`."""

    keys: Tensor
    values: Tensor
    table: Tensor
    lengths: Tensor

    def without_first(self, tokens: Tensor) -> Pages:
        """Drops so many leading keys of each sequence. That may cut a page, so each token becomes a page."""
        size, columns = self.keys.shape[1], self.table.shape[1]
        dropped = torch.minimum(tokens, self.lengths).clamp(min=0)
        places = dropped[:, None] + torch.arange(columns * size, device=tokens.device)
        pages = self.table.gather(1, (places // size).clamp(max=columns - 1)).long().clamp(-1, len(self.keys))
        table = (pages * size + places % size).where(places < columns * size, -1)
        keys, values = (pool.flatten(0, 1)[:, None] for pool in (self.keys, self.values))
        return Pages(keys, values, table, self.lengths - dropped)

    def to(self, dtype: torch.dtype) -> Pages:
        """Converts only the pages that the table names, since the pools may be most of the GPU's memory."""
        in_pool = (self.table >= 0) & (self.table < len(self.keys))
        numbers = self.table.where(in_pool, 0).flatten()
        table = torch.arange(len(numbers), device=numbers.device).view_as(in_pool).where(in_pool, -1)
        return Pages(self.keys[numbers].to(dtype), self.values[numbers].to(dtype), table, self.lengths)


def sequence_of_each(tokens: Tensor, offsets: Tensor) -> Tensor:
    """For packed tokens. One that is in no sequence gets the nearest."""
    places = torch.arange(tokens.shape[0], device=tokens.device)
    return torch.bucketize(places, offsets[1:-1].long(), right=True)
