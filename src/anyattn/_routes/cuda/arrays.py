"""Places in a call's tensors and in its scratch memory, as the kernels are told of them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from anyattn._jit.launch import Address
from anyattn._routes.cuda.formats import round_up
from anyattn._spec.call import Layout, Tensors, strides_in_order_of


class Buffers(NamedTuple):
    """The tensors that a plan's launches are given after the call's own."""

    output: Tensor
    lse: Tensor | None
    scratch: Tensor | None
    grad_output: Tensor | None = None
    grad_lse: Tensor | None = None
    grad_query: Tensor | None = None
    grad_key: Tensor | None = None
    grad_value: Tensor | None = None
    out_unrounded: Tensor | None = None


SLOTS = {name: slot for slot, name in enumerate((*Tensors._fields, *Buffers._fields))}
"""The order of the tensors that a plan's launches are given."""


class Array(NamedTuple):
    """The kernels' structure of this name. Strides are in bytes."""

    data: Address
    batch: int = 0
    head: int = 0
    token: int = 0
    channel: int = 0

    @classmethod
    def of(cls, name: str, layout: Layout) -> Array:
        """A dimension of size 1 gets stride 0, and so broadcasts."""
        strides = [0 if size == 1 else stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
        return cls(Address(SLOTS[name]), *(stride * layout.dtype.itemsize for stride in strides))

    @classmethod
    def dense(cls, data: Address, batch: int, heads: int, tokens: int, token_bytes: int, channel_bytes: int) -> Array:
        """Here too, a dimension of size 1 broadcasts."""
        head_bytes = tokens * token_bytes
        strides = (heads * head_bytes * (batch > 1), head_bytes * (heads > 1), token_bytes * (tokens > 1))
        return cls(data, *strides, channel_bytes)

    def starting_at(self, batch: int, head: int) -> Array:
        return self._replace(data=self.data.plus(batch * self.batch + head * self.head))


def gradient_layout(layout: Layout) -> Layout:
    """In the input's order, but with dense rows."""
    order = (*(stride and stride + 1 for stride in layout.strides[:3]), 1)
    return layout._replace(strides=strides_in_order_of(order, layout.shape), aligned=True)


def is_16b_aligned(layout: Layout) -> bool:
    """Whether each row is dense and starts at a multiple of 16 bytes."""
    *outer, channel = Array.of("query", layout)[1:]
    dense = layout.shape[3] == 1 or channel == layout.dtype.itemsize
    return layout.aligned and dense and all(stride % 16 == 0 for stride in outer)


class Scratch:
    """Hands out parts of one allocation."""

    def __init__(self, used: int = 0) -> None:
        self.used = used

    def take(self, size: int) -> Address:
        start = round_up(self.used, 256)
        self.used = start + size
        return Address(SLOTS["scratch"], start)

    def array(self, batch: int, heads: int, tokens: int, token_bytes: int, channel_bytes: int = 1) -> Array:
        data = self.take(batch * heads * tokens * token_bytes)
        return Array.dense(data, batch, heads, tokens, token_bytes, channel_bytes)
