"""The public calls. They hand their arguments, unchecked, to `fast_path.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from anyattn._compat import constant_when_compiled, is_forward_mode, is_traced, is_transformed
from anyattn._core import pipeline
from anyattn._core.args.scalars import Keywords, block_fields, flat_ranges, unpack_blocks
from anyattn._core.fast_path import run, run_plain
from anyattn._spec import settings
from anyattn._spec.blocks import Blocks
from anyattn._spec.call import Tensors
from anyattn._spec.choice import Choice

if TYPE_CHECKING:
    from typing_extensions import Unpack

Window = Sequence[int | None]
DenseTokens = Sequence[int] | Sequence[Sequence[int]]
RECIPES = ("nvfp4-v1", "fastvideo")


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
    tolerance: float | None


class _BatchedKeywords(_SharedKeywords, total=False):
    blocks: Blocks | None
    dense_tokens: DenseTokens | None


class _PackedKeywords(_SharedKeywords, total=False):
    dropout_p: float
    is_causal: bool
    page_table: Tensor | None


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
    tolerance: float | None = None,
    dense_tokens: DenseTokens | None = None,
) -> Any:
    """Scaled dot-product attention. With torch's arguments alone, it means what torch's call means on the CPU.

    Beyond torch, the arguments combine: a mask with `is_causal`, a window with either. A row that sees no key is 0.

    Args:
        query: (batch, heads, queries, head dim), with any strides. As in torch, it may have two dimensions or more,
            and the leading ones of query, key and value broadcast.
        key: (batch, key heads, keys, head dim).
        value: (batch, value heads, keys, value head dim).
        attn_mask: Bool, where True lets a query see a key, or added to the scores. It broadcasts to
            (batch, heads, queries, keys). torch's `CausalBias` objects work too.
        dropout_p: The probability of dropping each weight. It applies whenever it is above 0.
        is_causal: Hide the keys after the diagonal.
        scale: The factor of the scores; None is `head_dim ** -0.5`.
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
        tolerance: The relative L2 error that each head may have, as estimated from a sample of its rows. Within it a
            long call skips tiles, and each head gets the coarsest arithmetic, up to `precision`, that its rows allow.
            0 is off. None takes the setting, unless this call says `precision="exact"`.
        dense_tokens: (start, stop), or a list of such: positions, such as a prompt's, that a tolerance never skips, as
            queries or as keys.

    Returns:
        (batch, heads, queries, value head dim), in the query's memory order; with `return_lse`, that and the LSE.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or a forced route cannot take the call.
        RuntimeError: A kernel of a forced route fails, or the settings are strict and anyattn would warn.

    Example:
        >>> import torch, anyattn
        >>> query, key, value = torch.randn(3, 2, 8, 256, 64)
        >>> anyattn.attention(query, key, value, is_causal=True).shape
        torch.Size([2, 8, 256, 64])
        >>> output, lse = anyattn.attention(query, key, value, window=(128, 0), precision="fp8", return_lse=True)
        >>> lse.shape
        torch.Size([2, 8, 256])
    """
    no_others = attn_mask is None and key_lengths is None and alibi_slopes is None and sinks is None and blocks is None
    no_tolerance = tolerance is None and dense_tokens is None
    if no_others and no_tolerance and window is None and align is None and softcap is None and return_lse is False:
        return run_plain(query, key, value, dropout_p, is_causal, scale, enable_gqa, precision)
    # Plain tuples with the fields of `Tensors` and `Keywords`, as the warm path takes them.
    given: tuple[Any, ...] = (query, key, value, attn_mask, key_lengths, alibi_slopes, sinks, None, None)
    tiling = None
    if blocks is not None:
        lists, tiling = unpack_blocks(blocks)
        given += lists
    keywords = (window, dropout_p, is_causal, scale, enable_gqa, precision, align, softcap, tiling, return_lse, None)
    return run(given, keywords if no_tolerance else (*keywords, False, tolerance, flat_ranges(dense_tokens)))


@overload
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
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
    cu_seqlens_k: Tensor | None,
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
    cu_seqlens_k: Tensor | None,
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
    cu_seqlens_k: Tensor | None,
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
    tolerance: float | None = None,
    page_table: Tensor | None = None,
) -> Any:
    """Attention within each of several sequences that are packed end to end. The keywords are `attention`'s.

    `key_lengths`, and `alibi_slopes` of two dimensions, have an entry for each sequence. Rows outside every sequence
    are 0. A sequence whose offsets are negative, decrease, start below an earlier one or pass the tokens is NaN.
    A `tolerance` chooses the arithmetic for each head of each sequence, and skips no tiles.

    Args:
        query: (query tokens, heads, head dim).
        key: (key tokens, key heads, head dim).
        value: (key tokens, value heads, value head dim).
        cu_seqlens_q: (sequences + 1,) integers on the device: where each sequence starts, and where the last ends.
        cu_seqlens_k: The same for key and value.
        max_seqlen_q: The most queries in a sequence. It is a hint for speed; no result depends on it.
        max_seqlen_k: The same for keys.
        page_table: (sequences, columns) integers on the device, for a paged KV cache. Key and value are then pools,
            (pages, page size, heads, head dim), and key j of sequence i is in page `page_table[i, j // page size]`.
            `key_lengths` gives the lengths, and `cu_seqlens_k` may be None; without `key_lengths`, its differences
            do. A sequence that sees a page outside the pool is NaN. The call runs exact, with no gradients or dropout.

    Returns:
        (query tokens, heads, value head dim); with `return_lse`, that and the LSE, (heads, query tokens).

    Raises:
        TypeError, ValueError, RuntimeError: As `attention` does.

    Example:
        >>> import torch, anyattn
        >>> query, key, value = torch.randn(3, 100 + 28, 8, 64)
        >>> offsets = torch.tensor([0, 100, 128], dtype=torch.int32)
        >>> anyattn.varlen_attention(query, key, value, offsets, offsets, 100, 100, is_causal=True).shape
        torch.Size([128, 8, 64])
    """
    longest = (max_seqlen_q, max_seqlen_k)
    keywords = (window, dropout_p, is_causal, scale, enable_gqa, precision, align, softcap, None, return_lse, longest)
    given = (query, key, value, None, key_lengths, alibi_slopes, sinks, cu_seqlens_q, cu_seqlens_k)
    return run(
        given if page_table is None else (*given, None, None, None, None, None, page_table),
        keywords if tolerance is None else (*keywords, False, tolerance),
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
    tolerance: float | None = None,
    dense_tokens: DenseTokens | None = None,
) -> Choice:
    """Say where `attention` would run with these arguments, in which precision, and why, without running it.

    Raises:
        TypeError, ValueError: As `attention` does.

    Example:
        >>> import torch, anyattn
        >>> query, key, value = torch.randn(3, 1, 8, 256, 64)
        >>> choice = anyattn.explain(query, key, value, precision="fp8")
        >>> choice.route, choice.precision  # The tensors are on the CPU.
        ('torch', 'exact')
    """
    lists, tiling = block_fields(blocks)
    tables = {"key_lengths": key_lengths, "alibi_slopes": alibi_slopes, "sinks": sinks}
    keywords = Keywords(window, dropout_p, is_causal, scale, enable_gqa, precision, align, softcap, tiling, return_lse)
    keywords = keywords._replace(tolerance=tolerance, dense_tokens=flat_ranges(dense_tokens))
    return pipeline.choice_for(Tensors(query, key, value, attn_mask, **tables, **lists), keywords, settings.read())


def qat_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    blocks: Blocks | None = None,
    recipe: str = "nvfp4-v1",
) -> Tensor:
    """Attention with the roundings of `precision="fp4"`, on any device, and gradients that pass straight through them.

    A model that is fine-tuned with it learns to tolerate those roundings. The setting `precision` has no effect on it.

    Args:
        query: (batch, heads, queries, head dim), with any strides. Head dims are at most 128.
        key: (batch, key heads, keys, head dim). The key heads divide the heads.
        value: (batch, key heads, keys, value head dim).
        is_causal: Hide the keys after the diagonal, which starts at the top left.
        scale: The factor of the scores; None is `head_dim ** -0.5`.
        blocks: The key tiles that each query tile sees.
        recipe: "nvfp4-v1", which `precision="fp4"` serves, or "fastvideo", the roundings of FastVideo's Attn-QAT.

    Returns:
        (batch, heads, queries, value head dim), in the query's memory order.

    Raises:
        TypeError, ValueError: As `attention` does.
        RuntimeError: Under `torch.func` or forward-mode differentiation.

    Example:
        >>> import torch, anyattn
        >>> query, key, value = (torch.randn(1, 2, 128, 64, requires_grad=True) for _ in range(3))
        >>> anyattn.qat_attention(query, key, value, is_causal=True).sum().backward()
        >>> query.grad.shape
        torch.Size([1, 2, 128, 64])
    """
    lists, tiling = block_fields(blocks)
    if is_forward_mode() or (is_transformed() and not is_traced()):
        raise RuntimeError("qat_attention does not work under torch.func or forward-mode AD; use torch.autograd")
    settings.check_one_of("recipe", recipe, RECIPES)
    keywords = Keywords(
        is_causal=is_causal, scale=scale, enable_gqa=True, precision="exact", tiling=tiling, recipe=recipe
    )
    output: Tensor = run(Tensors(query, key, value, **lists), keywords)
    return output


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
    blocks: Blocks | None = None,
    return_lse: bool = False,
) -> Any:
    """For the stand-ins: `attention` with gradients that repeat bit for bit on every route.

    With `packing`, the two offsets and the two longest lengths, it is `varlen_attention`.
    """
    own = not _is_torch_deterministic()
    offsets, longest = (packing[:2], packing[2:]) if packing else ((None, None), None)
    lists, tiling = ((), None) if blocks is None else unpack_blocks(blocks)
    return run(
        (query, key, value, attn_mask, key_lengths, alibi_slopes, sinks, *offsets, *lists),
        (window, dropout_p, is_causal, scale, enable_gqa, precision, align, softcap, tiling, return_lse, longest, own),
    )


@constant_when_compiled
def _is_torch_deterministic() -> bool:
    return torch.get_deterministic_debug_mode() == 2
