"""A call's description: all that the choice of a route and its plan may depend on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anyattn._mods import Dropout, Mod


class Layout(NamedTuple):
    """A tensor without its contents."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool
    """Whether it starts at a multiple of 16 bytes."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
        """That of a new contiguous tensor."""
        return cls(shape, strides_in_order_of((0,) * len(shape), shape), dtype, aligned=True)

    def transposed(self) -> Layout:
        """With the last two dimensions swapped."""
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


class Tensors(NamedTuple):
    """A call's tensors, on one device and in the form that every route takes."""

    query: torch.Tensor
    """(batch, heads, queries, head dim). Packed sequences are a batch of one."""
    key: torch.Tensor
    """(batch, key heads, keys, head dim); the key heads divide the heads."""
    value: torch.Tensor
    """(batch, value heads, keys, head dim of V); the value heads divide the heads."""
    mask: torch.Tensor | None = None
    """Four dimensions, each the scores' or 1. Bool, fp32 or the query's dtype."""
    key_lengths: torch.Tensor | None = None
    """Contiguous int32, one for each batch entry or packed sequence."""
    alibi_slopes: torch.Tensor | None = None
    """Contiguous fp32: (1, heads), or a row for each batch entry or packed sequence."""
    sinks: torch.Tensor | None = None
    """Contiguous fp32: (heads,)."""
    cu_seqlens_q: torch.Tensor | None = None
    """Contiguous int32: (sequences + 1,), like `cu_seqlens_k`."""
    cu_seqlens_k: torch.Tensor | None = None
    block_indices: torch.Tensor | None = None
    """Contiguous int32: (batch or 1, heads or 1, query tiles, width). The heads are the query's."""
    block_counts: torch.Tensor | None = None
    """Contiguous int32, with the same first three dimensions."""
    key_sizes: torch.Tensor | None = None
    """Contiguous int32, one for each tile, like `query_sizes`."""
    query_sizes: torch.Tensor | None = None
    sources: torch.Tensor | None = None
    """Contiguous int32, (slots,): the token of query, key and value in each slot, or -1 for zeros."""
    page_table: torch.Tensor | None = None
    """int32 (sequences, columns), with dense rows. Key and value are then (pages, heads, page size, head dim)."""


class BlockShape(NamedTuple):
    """Block lists without their contents. `Blocks` says what they mean."""

    size: int
    batch: int
    heads: int
    width: int
    has_key_sizes: bool
    has_query_sizes: bool


@dataclass(frozen=True)
class Call:
    """Query i sees key j when `-window_left <= j - i - diagonal <= window_right`. Causal is `window_right=0`.

    The diagonal is 0, or with `bottom_right` the sequence's keys (after `key_lengths`) less its queries.
    A score is `scale * q.k`, passed through each of `mods` in turn, plus the mask.
    """

    device: torch.device
    query: Layout
    key: Layout
    value: Layout
    scale: float
    mask: Layout | None = None
    window_left: int | None = None
    window_right: int | None = None
    bottom_right: bool = False
    dropout_p: float = 0.0
    mods: tuple[Mod, ...] = ()
    has_key_lengths: bool = False
    has_sinks: bool = False
    sequences: int | None = None
    """How many sequences are packed, or None for an ordinary batch."""
    longest: tuple[int, int] | None = None
    """The caller's word for the most queries and keys in a packed sequence. No result depends on it."""
    return_lse: bool = False
    needs_grad: bool = False
    may_precede_backward: bool = False
    """Whether it needs no gradients but a backward pass may follow all the same, as inside an autograd function."""
    needs_torchs_grad: bool = False
    """Whether a gradient is wanted that only torch's operators give: the slopes', or one under `torch.func`."""
    mask_needs_grad: bool = False
    forward_mode: bool = False
    """Whether forward-mode differentiation is at work, which no fused kernel follows."""
    deterministic: bool = False
    """Whether the gradients must repeat bit for bit. Those of torch's fused GPU kernels do not by default."""
    blocks: BlockShape | None = None
    gathered: bool = False
    """Tokens come through `sources`. The layouts then count slots, with the real strides; the output is in slots."""
    page_table: Layout | None = None
    """With one, `key` and `value` are the pools' layouts, and the queries are packed."""
    recipe: str | None = None
    """For `qat_attention`: how it rounds. Its only features are causality, a scale, blocks and grouped heads."""
    torch_kernel: str | None = "FlashAttention"
    """The fused kernel that torch would run if it were handed the call, or None. It differs by platform and flags."""

    @functools.cached_property
    def features(self) -> frozenset[str]:
        """All that it asks for beyond plain attention. Each route and table names those that it takes, and no others.

        A new field that changes the result must show here.
        """
        asked = {
            "mask": self.mask is not None,
            "causal": self.window_right == 0,
            "window": self.window_left is not None or bool(self.window_right),
            "packed": self.sequences is not None,
            "blocks": self.blocks is not None,
            "gathered": self.gathered,
            "paged": self.page_table is not None,
            "key_lengths": self.has_key_lengths,
            "sinks": self.has_sinks,
            "dropout": self.dropout_p > 0,
            "return_lse": self.return_lse,
            "gradients": self.needs_grad,
            "forward_mode": self.forward_mode,
            "deterministic": self.deterministic,
            "qat": self.recipe is not None,
        }
        return frozenset(name for name, used in asked.items() if used).union(mod.name for mod in self.mods)

    @property
    def built_in_features(self) -> frozenset[str]:
        """For the routes that take every `Mod`, since a Mod brings its own code."""
        return self.features.difference(mod.name for mod in self.mods)

    @property
    def all_mods(self) -> tuple[Mod, ...]:
        """With dropout, which is a field of its own because torch's kernels take it too."""
        return (*self.mods, Dropout(self.dropout_p)) if self.dropout_p else self.mods

    @property
    def dtype(self) -> torch.dtype:
        return self.query.dtype

    @property
    def batch(self) -> int:
        return self.query.shape[0]

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def key_heads(self) -> int:
        return self.key.shape[1]

    @property
    def queries(self) -> int:
        return self.query.shape[2]

    @property
    def keys(self) -> int:
        """In a paged call, the most that one sequence can have."""
        return self.key.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def head_dim(self) -> int:
        return self.query.shape[3]

    @property
    def head_dim_v(self) -> int:
        return self.value.shape[3]

    @property
    def widest_head_dim(self) -> int:
        return max(self.head_dim, self.head_dim_v)

    @property
    def empty(self) -> bool:
        """Whether the query, the key or the value has no elements."""
        return 0 in (*self.query.shape, *self.key.shape, *self.value.shape)

    @property
    def has_no_scores(self) -> bool:
        return self.empty or self.sequences == 0 or self.keys == 0

    @property
    def as_in_training(self) -> bool:
        """Whether to route it as if it needed gradients. Both passes of a reentrant checkpoint must drop alike."""
        return self.needs_grad or self.dropout_p > 0

    @property
    def output(self) -> Layout:
        shape = (self.batch, self.heads, self.queries, self.head_dim_v)
        return Layout(shape, strides_in_order_of(self.query.strides, shape), self.dtype, aligned=True)


def require_features(asked: Set[str], supported: Set[str]) -> None:
    """For code that has nothing to fall back to."""
    if lacking := asked - supported:
        raise NotImplementedError(f"no route takes {', '.join(sorted(lacking))} in this call")


def memory_order(strides: tuple[int, ...], shape: tuple[int, ...]) -> list[int]:
    """The axes from the outermost to the innermost. Broadcast ones and those of size 1 keep their place."""
    places = [axis for axis in range(len(shape)) if shape[axis] != 1 and strides[axis] != 0]
    order = list(range(len(shape)))
    # An insertion sort, since torch.compile cannot trace `sorted` over symbolic strides.
    for last in range(1, len(places)):
        for index in range(last, 0, -1):
            outer, inner = places[index - 1], places[index]
            if strides[order[outer]] >= strides[order[inner]]:
                break
            order[outer], order[inner] = order[inner], order[outer]
    return order


def strides_in_order_of(strides: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Dense strides for `shape`, ordered as `strides` are."""
    dense, step = [0] * len(shape), 1
    for axis in reversed(memory_order(strides, shape)):
        dense[axis] = step
        step *= max(shape[axis], 1)
    return tuple(dense)


Result = tuple[torch.Tensor, "torch.Tensor | None"]
"""The output, laid out as `Call.output`, and if it was asked for the LSE: contiguous fp32 (batch, heads, queries)."""

Runner = Callable[[Tensors], Result]
"""A route's plan for one description, good for any tensors that fit it."""


class QatPasses(NamedTuple):
    """A route's plan for a call with a recipe. Neither pass is differentiable, and their routes may differ."""

    forward: Callable[[Tensors], tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
    """Gives the output, laid out as `Call.output`, and two contiguous tensors for the backward pass.

    `out_unrounded` is the output that unrounded P gives, in bf16. `lse` is fp32, (2, batch, heads, queries): the
    natural logarithm of the `row_sum` of unrounded P, and of the sum that the output was divided by. Both are of the
    recipe's scores, from whose K the mean was subtracted, and both are -inf for an empty row.
    """
    backward: Callable[[Tensors, torch.Tensor, torch.Tensor, torch.Tensor], list[torch.Tensor]]
    """Takes the inputs, `out_unrounded`, `lse` and the output's gradient. Gives the gradients of Q, K and V."""
