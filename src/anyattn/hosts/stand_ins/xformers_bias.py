"""`xformers.ops.fmha.attn_bias`. Each mask is a band round a diagonal, over the whole call or each packed sequence."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.hosts.stand_ins.xformers_sequences import Device, Sequences

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
]


class Band(NamedTuple):
    """`window` and `align`, as anyattn takes them."""

    left: int | None
    right: int | None
    align: str

    def visible(self, queries: int, keys: int, device: Device) -> Tensor:
        diagonal = keys - queries if self.align == "bottom_right" else 0
        visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
        visible = visible if self.left is None else visible.triu(diagonal - self.left)
        return visible if self.right is None else visible.tril(diagonal + self.right)


class AttentionBias:
    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """The mask as a tensor to add to the scores."""
        hidden = ~self._visible(shape[-2], shape[-1], device)
        return torch.zeros(tuple(shape), dtype=dtype, device=device).masked_fill_(hidden, -math.inf)

    def to(self, device: Device) -> AttentionBias:
        return self

    def _band(self) -> Band:
        raise NotImplementedError(f"anyattn's stand-in for xformers does not know the bias {type(self).__name__}")

    def _visible(self, queries: int, keys: int, device: Device) -> Tensor:
        return self._band().visible(queries, keys, device)


@dataclasses.dataclass(kw_only=True)
class _Local:
    """Narrows a causal mask to `_window_size` keys, the diagonal included."""

    _window_size: int

    def __post_init__(self) -> None:
        if self._window_size < 1:
            raise ValueError(f"window_size is {self._window_size}; it must be at least 1")

    def _band(self) -> Band:
        return Band(self._window_size - 1, 0, super()._band().align)  # type: ignore[misc]


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: Device | None = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)

    def _band(self) -> Band:
        return Band(left=None, right=0, align="top_left")


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: Device) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)

    def _band(self) -> Band:
        return Band(left=None, right=0, align="bottom_right")


@dataclasses.dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(_Local, LowerTriangularFromBottomRightMask):
    _window_size: int


@dataclasses.dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        if min(self.window_left, self.window_right) < 0:
            raise ValueError(f"the window is ({self.window_left}, {self.window_right}); each side must be at least 0")

    def _band(self) -> Band:
        return Band(self.window_left, self.window_right, "bottom_right")


@dataclasses.dataclass
class Packed(AttentionBias):
    """Sequences that lie end to end in a batch of one, and see only themselves."""

    q_seqinfo: Sequences
    k_seqinfo: Sequences

    def to(self, device: Device) -> Packed:
        queries = self.q_seqinfo.to(device)
        keys = queries if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return dataclasses.replace(self, q_seqinfo=queries, k_seqinfo=keys)

    def _band(self) -> Band:
        return Band(left=None, right=None, align="top_left")

    def _visible(self, queries: int, keys: int, device: Device) -> Tensor:
        covered = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (queries, keys) != covered:
            raise ValueError(f"shape ends in {(queries, keys)}; for this mask it must end in {covered}")
        visible = torch.zeros(covered, dtype=torch.bool, device=device)
        for rows, columns in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            block = visible[slice(*rows), slice(*columns)]
            block.copy_(self._band().visible(block.shape[0], block.shape[1], device))
        return visible


@dataclasses.dataclass
class BlockDiagonalMask(Packed):
    _batch_sizes: Sequence[int] | None = None
    """How `split` groups the sequences. DINOv2 assigns it from outside."""

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device | None = None
    ) -> BlockDiagonalMask:
        queries = Sequences.from_seqlens(q_seqlen, device=device)
        if kv_seqlen is None:
            return cls(queries, queries)
        check_counts(q_seqlen, kv_seqlen)
        return cls(queries, Sequences.from_seqlens(kv_seqlen, device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[BlockDiagonalMask, Tensor]:
        mask = cls.from_seqlens(_lengths(tensors), device=tensors[0].device)
        mask._batch_sizes = [len(tensor) for tensor in tensors]
        return mask, _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[BlockDiagonalMask, Tensor, Tensor, Tensor | None]:
        if tensors_v is not None and _lengths(tensors_v) != _lengths(tensors_k):
            raise ValueError(f"tensors_v has lengths {_lengths(tensors_v)}; it must have {_lengths(tensors_k)}")
        mask = cls.from_seqlens(_lengths(tensors_q), _lengths(tensors_k), device=tensors_q[0].device)
        mask._batch_sizes = [len(tensor) for tensor in tensors_q]
        return mask, _joined(tensors_q), _joined(tensors_k), None if tensors_v is None else _joined(tensors_v)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("this mask's queries and keys differ in length; use split_queries or split_kv")
        return self.split_queries(tensor)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def make_causal(self) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalLocalAttentionMask, _window_size=window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, _window_size=window_size)

    def _as(self, kind: type[BlockDiagonalMask], **fields: int) -> BlockDiagonalMask:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, **fields)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _band(self) -> Band:
        return Band(left=None, right=0, align="top_left")


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def _band(self) -> Band:
        return Band(left=None, right=0, align="bottom_right")


@dataclasses.dataclass
class BlockDiagonalCausalLocalAttentionMask(_Local, BlockDiagonalCausalMask):
    pass


@dataclasses.dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(_Local, BlockDiagonalCausalFromBottomRightMask):
    pass


class BlockDiagonalPaddedKeysMask(Packed):
    """Each sequence's keys lie at the front of a slot of `kv_padding` tokens."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,  # The original ignores it too.
        *,
        device: Device | None = None,
    ) -> BlockDiagonalPaddedKeysMask:
        check_counts(q_seqlen, kv_seqlen)
        keys = Sequences.from_seqlens(kv_seqlen, device=device, slot=kv_padding)
        return cls(Sequences.from_seqlens(q_seqlen, device=device), keys)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def _band(self) -> Band:
        return Band(left=None, right=0, align="bottom_right")


def check_counts(q_seqlen: Sequence[int], kv_seqlen: Sequence[int]) -> None:
    if len(kv_seqlen) != len(q_seqlen):
        raise ValueError(f"kv_seqlen has {len(kv_seqlen)} sequences; it must have as many as q_seqlen, {len(q_seqlen)}")


def _lengths(batches: Sequence[Tensor]) -> list[int]:
    return [batch.shape[1] for batch in batches for _ in range(len(batch))]


def _joined(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([batch.flatten(0, 1) for batch in batches])[None]
