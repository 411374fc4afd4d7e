"""FlashAttention 2's public functions. Each is spelled out, since transformers reads their signatures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.hosts.stand_ins import flash_cache, flash_pages
from anyattn.hosts.stand_ins.calls import to_python
from anyattn.hosts.stand_ins.flash_calls import attend, keywords, unpack

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    return _attend((q, k, v), (), dropout_p, alibi_slopes, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    return _attend(unpack("qkv", qkv, 3), (), dropout_p, alibi_slopes, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    return _attend((q, *unpack("kv", kv, 2)), (), dropout_p, alibi_slopes, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    varlen_args = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    if block_table is None:
        return _attend((q, k, v), varlen_args, dropout_p, alibi_slopes, options)
    options = {**options, "page_table": block_table, "deterministic": False}  # That concerns only gradients.
    with torch.no_grad():
        result = _attend((q, k, v), varlen_args, dropout_p, alibi_slopes, options)
    if options["return_lse"]:
        return flash_pages.with_no_backward(result[0], q, k, v), *result[1:]
    return flash_pages.with_no_backward(result, q, k, v)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    varlen_args = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    return _attend(unpack("qkv", qkv, 3), varlen_args, dropout_p, alibi_slopes, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    varlen_args = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    return _attend((q, *unpack("kv", kv, 2)), varlen_args, dropout_p, alibi_slopes, options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    options = {
        **keywords(softmax_scale, causal, window_size, softcap, return_softmax_lse),
        "alibi_slopes": alibi_slopes,
    }
    cache = flash_cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad)
    rotary = flash_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, None)
    if block_table is None:
        output, lse = flash_cache.decode(q, k, v, cache, rotary, options)
    else:
        output, lse = flash_pages.decode(
            q, k, v, cache, rotary, flash_pages.Paging(block_table, "block_table"), options
        )
    return output if lse is None else (output, lse)


def _attend(
    tensors: Sequence[Tensor],
    varlen_args: Sequence[Any],
    dropout_p: float,
    slopes: Tensor | None,
    options: dict[str, Any],
) -> Any:
    dropout_p = to_python("dropout_p", dropout_p)
    if options["return_lse"] and dropout_p > 0:
        raise ValueError(
            f"dropout_p is {dropout_p} and the attention probabilities are asked for, but anyattn keeps no record of "
            "what it dropped; pass dropout_p=0, or get the LSE from anyattn.attention"
        )
    output, lse = attend(tensors, varlen_args, {**options, "dropout_p": dropout_p, "alibi_slopes": slopes})
    return output if lse is None else (output, lse_as_v2(lse), output.new_empty(0))


def lse_as_v2(lse: Tensor) -> Tensor:
    """Version 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)
