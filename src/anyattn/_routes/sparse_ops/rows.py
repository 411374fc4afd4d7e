"""What the ops that move whole rows of tokens share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._jit.launch import Address
from anyattn._routes.cuda.arrays import Array, has_16b_rows
from anyattn._routes.cuda.builder import launch_of
from anyattn._routes.cuda.formats import TYPE_NAMES, ceil_div
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.sparse_ops.base import THREADS, sparse_program
from anyattn._spec.call import Layout

_MAX_COLUMN_BITS = 4  # So that one thread for each channel can finish the tile means.
_LOADS_IN_FLIGHT = 4


class Vec(NamedTuple):
    """What a thread moves in one access: 16 bytes if every tensor allows it, and otherwise one element."""

    dtype: torch.dtype
    size: int

    @classmethod
    def of(cls, leading: Layout, *others: Layout | None) -> Vec:
        aligned = all(has_16b_rows(layout) for layout in (leading, *others) if layout is not None)
        return cls(leading.dtype, 16 // leading.dtype.itemsize if aligned else 1)

    @property
    def constants(self) -> dict[str, Any]:
        return {"Element": TYPE_NAMES[self.dtype], "VEC_SIZE": self.size}

    def row_chunks(self, layout: Layout) -> dict[str, int]:
        """The kernels' `RowChunks`, but for its count."""
        _, heads, _, head_dim = layout.shape
        column_bits = min((head_dim // self.size - 1).bit_length(), _MAX_COLUMN_BITS)
        return {"heads": heads, "head_dim": head_dim, "column_bits": column_bits}


def arrays(*layouts: Layout | None) -> list[Any]:
    """The kernels' `Array` for each of a launch's tensors, in order."""
    return [
        layout and Array(Address(slot), *(stride * layout.dtype.itemsize for stride in layout.strides))
        for slot, layout in enumerate(layouts)
    ]


def with_tokens(like: Layout, tokens: int, order: Sequence[int] | None = None) -> Layout:
    shape = (*like.shape[:2], tokens, like.shape[3])
    strides = torch.empty_permuted(shape, tuple(order or range(4)), device="meta").stride()
    return Layout(shape, strides, like.dtype, aligned=True)


def plan_by_output_rows(name: str, struct: str, output: Layout, vec: Vec, fields: dict[str, Any]) -> Plan:
    batch, heads, tokens, _ = output.shape
    chunks = vec.row_chunks(output)
    chunks["count"] = ceil_div(tokens, _LOADS_IN_FLIGHT * THREADS >> chunks["column_bits"])
    program = sparse_program(name, **vec.constants, LOADS_IN_FLIGHT=_LOADS_IN_FLIGHT)
    launch = launch_of(program, batch * heads * chunks["count"], struct, **fields, chunks=chunks, tokens=tokens)
    return Plan((launch,), (output,))


def gather(operand: Tensor, table: Tensor) -> Tensor:
    nearest = table.clamp(0, operand.shape[2] - 1)
    rows = operand.index_select(2, nearest)
    return rows.masked_fill((nearest != table)[:, None], math.nan) if rows.is_floating_point() else rows


def in_order(rows: Tensor, order: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(rows.shape, order, dtype=dtype, device=rows.device).copy_(rows)
