"""xformers' paged masks. Key and value are (1, pages x page size, ...), and a table says which pages a sequence has."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.hosts.stand_ins import calls
from anyattn.hosts.stand_ins.pages import Pages
from anyattn.hosts.stand_ins.xformers_bias import AttentionBias, Band, check_counts
from anyattn.hosts.stand_ins.xformers_sequences import Device, Sequences

__all__ = [
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask",
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask",
    "PagedBlockDiagonalGappyKeysMask",
    "PagedBlockDiagonalPaddedKeysMask",
]


@dataclasses.dataclass
class Paged(AttentionBias):
    q_seqinfo: Sequences
    k_seqinfo: Sequences
    """Its `seqlen` is where each sequence's keys end, within its own pages."""
    block_tables: Tensor
    page_size: int

    def to(self, device: Device) -> Paged:
        return type(self)(
            self.q_seqinfo.to(device), self.k_seqinfo.to(device), self.block_tables.to(device), self.page_size
        )

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """As in the original, its columns are the pool's, as far as the last page in the table."""
        return super().materialize((*shape[:-1], (int(self.block_tables.max()) + 1) * self.page_size), dtype, device)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> calls.Result:
        """The tensors are (tokens, heads, head dim)."""
        self.q_seqinfo.check("query", query[None])
        if key.shape[0] % self.page_size:
            raise ValueError(f"key has {key.shape[0]} tokens; for this mask it must have pages of {self.page_size}")
        moved = self.to(query.device)
        pages = moved._pages(*(pool.unflatten(0, (-1, self.page_size)) for pool in (key, value)))
        packing = (moved.q_seqinfo.seqstart, None, self.q_seqinfo.max_seqlen, self.k_seqinfo.max_seqlen)
        return calls.varlen(query, *pages[:2], *packing, key_lengths=pages.lengths, page_table=pages.table, **keywords)

    def _pages(self, keys: Tensor, values: Tensor) -> Pages:
        assert self.k_seqinfo.seqlen is not None
        return Pages(keys, values, self.block_tables, self.k_seqinfo.seqlen)

    def _first_key(self, sequence: int) -> int:
        return 0

    def _band(self) -> Band:
        return Band(left=None, right=None, align="top_left")

    def _visible(self, queries: int, keys: int, device: Device) -> Tensor:
        assert self.k_seqinfo.seqlen_py is not None
        visible = torch.zeros(queries, keys, dtype=torch.bool, device=device)
        for sequence, (start, stop) in enumerate(self.q_seqinfo.intervals()):
            places = torch.arange(self._first_key(sequence), self.k_seqinfo.seqlen_py[sequence], device=device)
            pages = self.block_tables[sequence].to(device)[places // self.page_size]
            seen = self._band().visible(stop - start, len(places), device)
            visible[start:stop, pages * self.page_size + places % self.page_size] = seen
        return visible


class PagedBlockDiagonalPaddedKeysMask(Paged):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> PagedBlockDiagonalPaddedKeysMask:
        check_counts(q_seqlen, kv_seqlen)
        keys = Sequences.from_seqlens(kv_seqlen, device=device, slot=block_tables.shape[1] * page_size)
        return cls(Sequences.from_seqlens(q_seqlen, device=device), keys, block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    def _band(self) -> Band:
        return Band(left=None, right=0, align="bottom_right")


class PagedBlockDiagonalGappyKeysMask(Paged):
    """Each sequence's keys start at `k_seqinfo.seqstart`, within its own pages."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> PagedBlockDiagonalGappyKeysMask:
        check_counts(q_seqlen, kv_seqlen)
        starts = [int(start) for start in kv_seqstarts]
        if len(starts) != len(kv_seqlen) or min([*starts, *kv_seqlen], default=0) < 0:
            raise ValueError(f"kv_seqstarts is {starts} and kv_seqlen {list(kv_seqlen)}; they must be pairs of counts")
        device = block_tables.device if device is None else device
        ends = [start + length for start, length in zip(starts, kv_seqlen, strict=True)]
        keys = Sequences.from_seqlens(ends, device=device, slot=block_tables.shape[1] * page_size)
        keys = dataclasses.replace(keys, seqstart=keys.seqstart.new_tensor([*starts, -1]), seqstart_py=[*starts, -1])
        return cls(Sequences.from_seqlens(q_seqlen, device=device), keys, block_tables, page_size)

    def _pages(self, keys: Tensor, values: Tensor) -> Pages:
        return super()._pages(keys, values).without_first(self.k_seqinfo.seqstart[:-1])

    def _first_key(self, sequence: int) -> int:
        return self.k_seqinfo.seqstart_py[sequence]


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    def _band(self) -> Band:
        return Band(left=None, right=0, align="bottom_right")
