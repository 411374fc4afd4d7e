"""The public calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from anyattn._compat import constant_when_compiled
from anyattn._core.args.scalars import Keywords, unpack_blocks
from anyattn._core.fast_path import run_plain
from anyattn._core.pipeline import choice_for, run
from anyattn._spec import settings
from anyattn._spec.blocks import Blocks
from anyattn._spec.call import Tensors
from anyattn._spec.choice import Choice

if TYPE_CHECKING:
    from typing_extensions import Unpack

Window = Sequence[int | None]


class _SharedKeywords(TypedDict, total=False):
    scale: float | None
    enable_gqa: bool
    precision: str | None
    window: Window | None
    align: str | None
    key_lengths: Tensor | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


class _BatchedKeywords(_SharedKeywords, total=False):
    blocks: Blocks | None


class _PackedKeywords(_SharedKeywords, total=False):
    dropout_p: float
    is_causal: bool


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_BatchedKeywords],
) -> Tensor: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_BatchedKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: bool,
    **keywords: Unpack[_BatchedKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
    window: Window | None = None,
    align: str | None = None,
    key_lengths: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    blocks: Blocks | None = None,
    return_lse: bool = False,
) -> Any:
    """Scaled dot-product attention. With torch's arguments alone, it means what torch's call means on the CPU.

    Beyond torch, the arguments combine: a mask with `is_causal`, a window with either. A row that sees no key is 0.

    Args:
        query: (batch, heads, queries, size), with any strides. As in torch, it may have two dimensions or more,
            and the leading ones of query, key and value broadcast.
        key: (batch, key heads, keys, size).
        value: (batch, value heads, keys, value size).
        attn_mask: Bool, where True lets a query see a key, or added to the scores. It broadcasts to
            (batch, heads, queries, keys). torch's `CausalBias` objects work too.
        dropout_p: The probability of dropping each weight. It applies whenever it is above 0.
        is_causal: Hide the keys after the diagonal.
        scale: The factor of the scores; None is `size ** -0.5`.
        enable_gqa: Let groups of query heads share a key head and a value head.
        precision: The coarsest arithmetic allowed: "exact", "fp16", "int8", "fp8" or "fp4". None takes the setting.
        window: (left, right) keys around the diagonal, inclusive; None for an open side.
        align: "top_left" or "bottom_right": where the diagonal lies. None is top-left, but is refused with `window`
            or `alibi_slopes` when queries and keys differ in number.
        key_lengths: (batch,) integers on the device. Later keys are padding and may hold anything; "bottom_right"
            aligns to these lengths. One that is out of range makes its batch entry NaN.
        softcap: Turn each scaled score x into `softcap * tanh(x / softcap)`, before any bias.
        alibi_slopes: (heads,) or (batch, heads). Each score loses the slope times its distance from the diagonal.
        sinks: (heads,) logits that join the softmax's denominator, and so the LSE.
        blocks: The key tiles that each query tile sees. The others cost nothing.
        return_lse: Also return the natural log-sum-exp: fp32, (batch, heads, queries), and -inf for an empty row.

    Returns:
        (batch, heads, queries, value size), in the query's memory order; with `return_lse`, that and the LSE.
    """
    no_others = attn_mask is None and key_lengths is None and alibi_slopes is None and sinks is None and blocks is None
    if no_others and window is None and align is None and softcap is None and return_lse is False:
        return run_plain(query, key, value, dropout_p, is_causal, scale, enable_gqa, precision)
    given: tuple[Any, ...] = (query, key, value, attn_mask, key_lengths, alibi_slopes, sinks, None, None)
    tiling = None
    if blocks is not None:
        lists, tiling = unpack_blocks(blocks)
        given += lists
    return run(
        given,
        (window, dropout_p, is_causal, scale, enable_gqa, precision, align, softcap, tiling, return_lse, None),
    )


@overload
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_PackedKeywords],
) -> Tensor: ...
@overload
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_PackedKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool,
    **keywords: Unpack[_PackedKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
    window: Window | None = None,
    align: str | None = None,
    key_lengths: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within each of several sequences that are packed end to end. The keywords are `attention`'s.

    `key_lengths`, and `alibi_slopes` of two dimensions, have an entry for each sequence. Rows outside every sequence
    are 0. A sequence whose offsets are negative, decrease, start below an earlier one or pass the tokens is NaN.

    Args:
        query: (query tokens, heads, size).
        key: (key tokens, key heads, size).
        value: (key tokens, value heads, value size).
        cu_seqlens_q: (sequences + 1,) integers on the device: where each sequence starts, and where the last ends.
        cu_seqlens_k: The same for key and value.
        max_seqlen_q: The most queries in a sequence. It is a hint for speed; no result depends on it.
        max_seqlen_k: The same for keys.

    Returns:
        (query tokens, heads, value size); with `return_lse`, that and the LSE, (heads, query tokens).
    """
    longest = (max_seqlen_q, max_seqlen_k)
    return run(
        (query, key, value, None, key_lengths, alibi_slopes, sinks, cu_seqlens_q, cu_seqlens_k),
        (window, dropout_p, is_causal, scale, enable_gqa, precision, align, softcap, None, return_lse, longest),
    )


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
    window: Window | None = None,
    align: str | None = None,
    key_lengths: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    blocks: Blocks | None = None,
    return_lse: bool = False,
) -> Choice:
    """Say where `attention` would run with these arguments, in which precision, and why, without running it."""
    lists, tiling = ((), None) if blocks is None else unpack_blocks(blocks)
    return choice_for(
        Tensors(query, key, value, attn_mask, key_lengths, alibi_slopes, sinks, None, None, *lists),
        Keywords(window, dropout_p, is_causal, scale, enable_gqa, precision, align, softcap, tiling, return_lse, None),
        settings.read(),
    )


def deterministic_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *packing: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
    window: Window | None = None,
    align: str | None = None,
    key_lengths: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """For the stand-ins: `attention` with gradients that repeat bit for bit on every route.

    With `packing`, the two offsets and the two longest lengths, it is `varlen_attention`.
    """
    own = not _is_torch_deterministic()
    offsets, longest = (packing[:2], packing[2:]) if packing else ((None, None), None)
    return run(
        (query, key, value, attn_mask, key_lengths, alibi_slopes, sinks, *offsets),
        (window, dropout_p, is_causal, scale, enable_gqa, precision, align, softcap, None, return_lse, longest, own),
    )


@constant_when_compiled
def _is_torch_deterministic() -> bool:
    return torch.get_deterministic_debug_mode() == 2
