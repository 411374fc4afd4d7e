"""`flash_attn.ops.triton.rotary`: the rotary position embedding, in plain torch."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from anyattn._compat import needs_grad
from anyattn.hosts.stand_ins.calls import to_python

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    if x.dim() != (4 if cu_seqlens is None else 3):
        layout = "(batch, tokens, heads, size)" if cu_seqlens is None else "(tokens, heads, size) with cu_seqlens"
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be {layout}")
    cos, sin = tables_for(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    return rotate(x, cos, -sin if conjugate else sin, bool(interleaved), bool(inplace))


def tables_for(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The cosines and sines of each token of `x`, shaped to broadcast over its heads."""
    check_tables(x, cos, sin)
    batch, longest = x.shape[:2] if cu_seqlens is None else (cu_seqlens.shape[0] - 1, max_seqlen)
    if not isinstance(offsets, Tensor):
        offsets = to_python("seqlen_offsets", offsets)
    _check_offsets(offsets, batch, 0 if longest is None or isinstance(longest, Tensor) else longest, cos.shape[0])
    wide = torch.promote_types(x.dtype, torch.float32)
    tables = cos.detach(), sin.detach()

    if cu_seqlens is not None:
        tokens = torch.arange(x.shape[0], device=x.device)
        inside = ((tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1]))[:, None]
        sequence = torch.bucketize(tokens, cu_seqlens[1:-1].long(), right=True)
        positions = tokens - cu_seqlens[sequence] + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
        cos, sin = rows_at(*tables, positions)
        return cos.where(inside, 1).to(wide)[:, None], sin.where(inside, 0).to(wide)[:, None]
    if isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        cos, sin = rows_at(*tables, positions)
    else:
        cos, sin = (table[None, offsets : offsets + x.shape[1]] for table in tables)
    shape = (*cos.shape[:2], *[1] * (x.dim() - 3), cos.shape[2])
    return cos.to(wide).reshape(shape), sin.to(wide).reshape(shape)


def check_tables(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; both must be (positions, pairs), with "
            f"at most {x.shape[-1] // 2} pairs"
        )


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inplace: bool, part: tuple[int, int] | None = None
) -> Tensor:
    """`part` is the (start, stop) of dimension 2 to rotate, such as the queries and keys of a packed QKV."""
    if not needs_grad(x):
        return _rotated(x, cos, sin, interleaved, inplace, part)
    if torch.compiler.is_compiling():
        # The compiler traces autograd's own writes, which may not go to a leaf.
        output = _rotated(x, cos, sin, interleaved, inplace and not x.is_leaf, part)
        if inplace and x.is_leaf:
            with torch.no_grad():
                x.copy_(output)
        return output
    return _Rotation.apply(x, cos, sin, interleaved, inplace, part)  # type: ignore[no-untyped-call, no-any-return]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inplace: bool, part: Any) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.part = interleaved, part
        return _rotated(x, cos, sin, interleaved, inplace, part)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return rotate(upstream, cos, -sin, ctx.interleaved, False, ctx.part), None, None, None, None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inplace: bool, part: Any) -> Tensor:
    output = x if inplace else x.clone()
    # The original writes unseen by autograd. Callers rely on that: they rotate leaves, and views of one tensor.
    target = output if torch.compiler.is_compiling() else output.data
    turn_pairs(target if part is None else target[:, :, part[0] : part[1]], cos, sin, interleaved)
    return output


def turn_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    real, imaginary = x[..., first], x[..., second]
    x[..., first], x[..., second] = real * cos - imaginary * sin, real * sin + imaginary * cos


def _check_offsets(offsets: Any, batch: int, longest: int, positions: int) -> None:
    if isinstance(offsets, Tensor):
        if tuple(offsets.shape) != (batch,) or offsets.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"seqlen_offsets is {offsets.dtype} of shape {tuple(offsets.shape)}; it must be ({batch},) integers"
            )
        offsets = 0
    if offsets < 0 or offsets + longest > positions:
        raise ValueError(
            f"cos has {positions} positions; it must hold those of {longest} tokens from seqlen_offsets, {offsets}"
        )


def rows_at(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A position outside the tables gets a cosine of NaN. Raising would take a GPU sync."""
    clamped = positions.clamp(0, cos.shape[0] - 1)
    return cos[clamped].where((clamped == positions)[..., None], math.nan), sin[clamped]
