"""FlashAttention 3, whose arguments are ordered differently from version 2's. Its scheduling arguments are ignored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.hosts.stand_ins import flash_cache, flash_pages
from anyattn.hosts.stand_ins.calls import Result, refuse
from anyattn.hosts.stand_ins.flash_calls import attend, keywords, unpack
from anyattn.hosts.stand_ins.flash_fp8 import E4M3, Descales, widened, with_descales

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _refuse_extras(qv, attention_chunk)
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    return _attend((q, k, v), (), (q_descale, k_descale, v_descale), options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    if qkv.dim() == 5:
        q, k, v = unpack("qkv", qkv, 3)
    elif num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q is {num_heads_q}; it must split qkv's {qkv.shape[2]} heads into those of q, and two equal "
            "numbers for k and v"
        )
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    _refuse_extras(None, attention_chunk)
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    return _attend((q, k, v), (), (q_descale, k_descale, v_descale), options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _refuse_extras(qv, attention_chunk)
    options = keywords(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    descales, offsets = (q_descale, k_descale, v_descale), (cu_seqlens_q, cu_seqlens_k)
    if seqused_q is not None:
        offsets, seqused_k = _unused_queries_apart(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    varlen_args = (*offsets, max_seqlen_q, max_seqlen_k)
    return _attend((q, k, v), varlen_args, descales, {**options, "key_lengths": seqused_k}, cu_seqlens_q)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    _refuse_extras(qv, attention_chunk)
    options = keywords(softmax_scale, causal, window_size, softcap, return_softmax_lse)
    cache = flash_cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad)
    rotary = flash_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)

    def decode(query: Tensor) -> Result:
        if page_table is None and cu_seqlens_q is None and cu_seqlens_k_new is None:
            return flash_cache.decode(query, k, v, cache, rotary, options)
        paging = flash_pages.Paging(page_table, "page_table", cu_seqlens_q, cu_seqlens_k_new)
        return flash_pages.decode(query, k, v, cache, rotary, paging, options)

    output, lse = with_descales(decode, (q, k_cache, v_cache), (q_descale, k_descale, v_descale), cu_seqlens_q)
    return output if lse is None else (output, lse)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges split-KV results: outputs of (splits, batch, tokens, heads, head dim), and LSEs without the last axis."""
    lse = lse_partial.logsumexp(0)
    parts = out_partial * (lse_partial - lse).exp()[..., None]
    output = parts.masked_fill((lse_partial == -math.inf)[..., None], 0).sum(0)
    return (output.to(out_dtype or output.dtype) if out is None else out.copy_(output)), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: Any,
    **named_hints: Any,
) -> Tensor:
    """Empty: anyattn schedules each call itself."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _attend(
    tensors: Sequence[Tensor],
    varlen_args: Sequence[Any],
    descales: Descales,
    options: dict[str, Any],
    query_offsets: Tensor | None = None,
) -> Any:
    if tensors[0].dtype != E4M3 and descales[0] is descales[1] is descales[2] is None:
        output, lse = attend(tensors, varlen_args, options)
    else:
        key, value = widened(tensors[1]), widened(tensors[2])
        output, lse = with_descales(
            lambda query: attend((query, key, value), varlen_args, options), tensors, descales, query_offsets
        )
    return output if lse is None else (output, lse)


def _unused_queries_apart(
    query_offsets: Tensor, key_offsets: Tensor, used_queries: Tensor, used_keys: Tensor | None
) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
    """Offsets and key lengths in which each sequence's unused queries follow it as a sequence with no keys.

    The diagonal then ends at the last used query, and the unused rows are 0 and pass no gradient on.
    """
    for name, offsets in (("cu_seqlens_q", query_offsets), ("cu_seqlens_k", key_offsets)):
        if not isinstance(offsets, Tensor):
            raise TypeError(f"{name} is {offsets!r}; it must be a tensor, even with seqused_q")
    if tuple(used_queries.shape) != (query_offsets.shape[0] - 1,):
        raise ValueError(f"seqused_q has shape {tuple(used_queries.shape)}; it must be ({len(query_offsets) - 1},)")

    def in_turn(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second.to(first.dtype)], 1).flatten()

    used_ends = query_offsets[:-1] + torch.minimum(used_queries.clamp(min=0), query_offsets.diff())
    queries = torch.cat([in_turn(query_offsets[:-1], used_ends), query_offsets[-1:]])
    keys = in_turn(key_offsets, key_offsets)[1:]
    return (queries, keys), None if used_keys is None else in_turn(used_keys, torch.zeros_like(used_keys))


def _refuse_extras(qv: Tensor | None, chunk: int) -> None:
    name = "flash_attn_interface"
    refuse(name, "join qv to q and v to k along the head size", qv=qv)
    refuse(name, "pass each chunk as a packed sequence", attention_chunk=chunk or None)
