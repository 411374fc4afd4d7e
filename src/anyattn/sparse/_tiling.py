"""Tiling and untiling with gradients. Each is the other's transpose, so their kernels serve both passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._compat import is_traced, is_transformed
from anyattn._core.args.normalize import order_of
from anyattn._routes.sparse_ops import TILE, UNTILE
from anyattn._spec import settings
from anyattn.sparse import _steps


class Tables(NamedTuple):
    """Contiguous int32, on one device."""

    slots: Tensor
    """Each token's slot."""
    sources: Tensor
    """Each slot's token, or -1."""
    sizes: Tensor


def has_own_backward(*tensors: Tensor | None) -> bool:
    """Otherwise autograd follows the torch forms, which a compiler can fuse and `torch.func` can transform."""
    if not _steps.is_differentiated(*tensors) or is_traced(*tensors):
        return False
    return not is_transformed() and settings.read().route != "torch"


def tile(tables: Tables, operands: Sequence[Tensor], size: int, copied: int, pooled: int) -> Sequence[Tensor]:
    if copied == len(operands) and has_own_backward(*operands):
        return list(_Tile.apply(tables, size, pooled, *operands))  # type: ignore[no-untyped-call]
    return _steps.run(TILE, tables.sources, *operands, size=size, copied=copied, pooled=pooled)


def untile(
    tables: Tables, tiled: Tensor, gate: Tensor | None, coarse: Tensor | None, size: int, order: tuple[int, ...]
) -> Tensor:
    if has_own_backward(tiled, gate, coarse):
        return _Untile.apply(tables, size, order, tiled, gate, coarse)  # type: ignore[no-untyped-call, no-any-return]
    return _steps.run(UNTILE, tiled, tables.slots, gate, coarse, size=size, order=order)[0]


def _in_every_row(value: float, like: Tensor, tokens: int) -> Tensor:
    """One dense row, so that the kernel still reads 16 bytes at a time."""
    return like.new_full(like.shape[3:], value).expand(*like.shape[:2], tokens, -1)


class _Tile(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tables: Tables, size: int, pooled: int, *operands: Tensor) -> Any:
        ctx.tables, ctx.size, ctx.orders = tables, size, [order_of(operand) for operand in operands]
        ctx.set_materialize_grads(False)
        return tuple(tile(tables, operands, size, len(operands), pooled))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        tables, size, count = ctx.tables, ctx.size, len(ctx.orders)
        of_means = (*upstream[count:], *[None] * count)

        def gradient(of_copy: Tensor | None, of_mean: Tensor | None, order: tuple[int, ...]) -> Tensor | None:
            if of_mean is None:
                return None if of_copy is None else untile(tables, of_copy, None, None, size, order)
            of_copy = _in_every_row(0, of_mean, len(tables.sources)) if of_copy is None else of_copy
            shares = of_mean / tables.sizes.clamp(min=1)[:, None]
            return untile(tables, of_copy, _in_every_row(1, of_mean, len(tables.slots)), shares, size, order)

        parts = zip(ctx.needs_input_grad[3:], upstream, of_means, ctx.orders, strict=False)
        found = [gradient(of_copy, of_mean, order) if needed else None for needed, of_copy, of_mean, order in parts]
        return None, None, None, *found


class _Untile(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tables: Tables, size: int, order: tuple[int, ...], *tensors: Any) -> Tensor:
        tiled, gate, coarse = tensors
        ctx.tables, ctx.size, ctx.order = tables, size, order
        ctx.save_for_backward(gate, coarse)
        return untile(tables, tiled, gate, coarse, size, order)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        tables, size, (gate, coarse), needed = ctx.tables, ctx.size, ctx.saved_tensors, ctx.needs_input_grad[3:]
        of_tiled = of_gate = of_coarse = None
        if needed[0]:
            (of_tiled,) = tile(tables, [upstream], size, copied=1, pooled=0)
        if needed[1]:
            zeros = _in_every_row(0, upstream, len(tables.sources))
            of_gate = untile(tables, zeros, upstream, coarse, size, ctx.order)
        if needed[2]:
            (means,) = tile(tables, [upstream * gate], size, copied=0, pooled=1)
            of_coarse = means * tables.sizes[:, None]
        return None, None, None, of_tiled, of_gate, of_coarse
