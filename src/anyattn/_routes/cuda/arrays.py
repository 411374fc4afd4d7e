"""Tensors as the kernels are told of them: an address and strides in bytes."""

from __future__ import annotations

from typing import NamedTuple

from anyattn._jit.launch import Address
from anyattn._spec.archs import Card
from anyattn._spec.call import Layout, strides_in_order_of


class Array(NamedTuple):
    """The kernels' struct of this name. Strides are in bytes."""

    data: Address
    batch: int = 0
    head: int = 0
    token: int = 0
    channel: int = 0

    @classmethod
    def of(cls, data: Address, layout: Layout) -> Array:
        return cls(data, *byte_strides(layout))

    @classmethod
    def dense(cls, data: Address, batch: int, heads: int, tokens: int, token_bytes: int, channel_bytes: int) -> Array:
        """A dimension of size 1 broadcasts."""
        head_bytes = tokens * token_bytes
        strides = (heads * head_bytes * (batch > 1), head_bytes * (heads > 1), token_bytes * (tokens > 1))
        return cls(data, *strides, channel_bytes)

    def starting_at(self, batch: int, head: int) -> Array:
        return self._replace(data=self.data.plus(batch * self.batch + head * self.head))

    def from_token(self, token: int) -> Array:
        return self._replace(data=self.data.plus(token * self.token))

    def transposed(self) -> Array:
        return self._replace(token=self.channel, channel=self.token)


class HeadFilter(NamedTuple):
    """The kernels' struct of this name."""

    verdicts: Array
    method: int


class View(NamedTuple):
    """One slice of heads of a tensor."""

    array: Array
    layout: Layout
    """Of the whole tensor."""


class QKV(NamedTuple):
    query: View
    key: View
    value: View


def byte_strides(layout: Layout) -> list[int]:
    """A dimension of size 1 gets stride 0, and so broadcasts."""
    pairs = zip(layout.shape, layout.strides, strict=True)
    return [0 if size == 1 else stride * layout.dtype.itemsize for size, stride in pairs]


def is_16b_aligned(layout: Layout) -> bool:
    """Whether each row is dense and starts at a multiple of 16 bytes, as vector loads, `cp.async` and TMA need."""
    *outer, channel = byte_strides(layout)
    dense = layout.shape[3] == 1 or channel == layout.dtype.itemsize
    return layout.aligned and dense and all(stride % 16 == 0 for stride in outer)


def has_16b_rows(layout: Layout) -> bool:
    """Whether each row also ends at a multiple of 16 bytes."""
    return is_16b_aligned(layout) and layout.shape[3] * layout.dtype.itemsize % 16 == 0


def is_loadable(layout: Layout, card: Card) -> bool:
    """Whether the main loops can read it in place. Only `cp.async` and TMA can stop within 16 bytes."""
    return has_16b_rows(layout) if "cp_async" in card.arch.lacks else is_16b_aligned(layout)


def gradient_layout(layout: Layout) -> Layout:
    """In the input's memory order, but with dense rows."""
    order = (*(stride and stride + 1 for stride in layout.strides[:3]), 1)
    return layout._replace(strides=strides_in_order_of(order, layout.shape), aligned=True)
