"""Block-Sparse-Attention, whose package is `block_sparse_attn`. Each packed sequence is one call with `Blocks`."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from anyattn import Blocks
from anyattn._spec.blocks import tiles_in
from anyattn.hosts.stand_ins import calls, flash_calls

__all__ = ["block_sparse_attn_func", "block_streaming_attn_func", "token_streaming_attn_func"]

_TILE = 128
_DENSE, _SPARSE, _STREAMING = 0, 1, -1


def block_sparse_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    base_blockmask: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    exact_streaming: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    # The tables are read on the host. The original synchronizes too, to count the sparse heads.
    queries, keys = _ranges("q", q, cu_seqlens_q), _ranges("k", k, cu_seqlens_k)
    if len(keys) != len(queries) or v.shape[:-2] != k.shape[:-2]:
        raise ValueError("q, k and v must have as many sequences as each other, and k and v as many tokens")
    kinds = _kinds(head_mask_type, q.shape[1], streaming_info, bool(exact_streaming))
    longest = calls.to_python("max_seqlen_q_", max_seqlen_q_), calls.to_python("max_seqlen_k_", max_seqlen_k_)
    _check_mask(base_blockmask, kinds.count(_SPARSE), queries, keys, longest)
    options = flash_calls.keywords(softmax_scale, is_causal, None, None, return_attn_probs, deterministic)
    options["dropout_p"] = calls.to_python("p_dropout", p_dropout)
    if return_attn_probs:
        calls.refuse("return_attn_probs", "anyattn does not return its dropout pattern", p_dropout=p_dropout or None)

    outputs, lses = [], []
    for index, (rows, columns) in enumerate(zip(queries, keys, strict=True)):
        given = None if base_blockmask is None else base_blockmask[index]
        blocks = _blocks(kinds, given, streaming_info, len(rows), len(columns), bool(is_causal), q.device)
        tensors = [each[None, span.start : span.stop] for each, span in ((q, rows), (k, columns), (v, columns))]
        output, lse = calls.tokens_first(*tensors, blocks=blocks, **options)
        outputs.append(output[0])
        if return_attn_probs:
            # As in FlashAttention 2, a row that sees no key has +inf.
            lse = lse.masked_fill(lse == -math.inf, math.inf)
            lses.append(torch.nn.functional.pad(lse, (0, longest[0] - len(rows)), value=math.inf))
    output = outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)
    if len(output) != len(q):
        output = torch.nn.functional.pad(output, (0, 0, 0, 0, queries[0].start, len(q) - queries[-1].stop))
    return (output, torch.cat(lses), q.new_empty(0)) if return_attn_probs else output


def block_streaming_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = True,
    return_attn_probs: bool = False,
) -> Any:
    head = (q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None, max_seqlen_q_, max_seqlen_k_)
    return block_sparse_attn_func(*head, p_dropout, deterministic, softmax_scale, is_causal, False, return_attn_probs)


def token_streaming_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    return_attn_probs: bool = False,
) -> Any:
    head = (q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None, max_seqlen_q_, max_seqlen_k_)
    return block_sparse_attn_func(*head, 0.0, deterministic, softmax_scale, True, True, return_attn_probs)


def _ranges(name: str, packed: Tensor, offsets: Tensor) -> list[range]:
    if packed.dim() != 3:
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; it must be (tokens, heads, size)")
    ends = offsets.tolist()
    if offsets.dim() != 1 or len(ends) < 2 or ends != sorted(ends) or ends[0] < 0 or ends[-1] > len(packed):
        raise ValueError(
            f"cu_seqlens_{name} is {ends}; it must have two offsets or more, rising from 0 to {len(packed)}"
        )
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _kinds(head_mask_type: Tensor, heads: int, streaming_info: Tensor | None, counts_tokens: bool) -> list[int]:
    kinds: list[int] = head_mask_type.tolist()
    if tuple(head_mask_type.shape) != (heads,) or not {_DENSE, _SPARSE, _STREAMING}.issuperset(kinds):
        raise ValueError(f"head_mask_type is {kinds}; it must be 0, 1 or -1 for each of {heads} heads")
    if _STREAMING in kinds:
        remedy = "use block_streaming_attn_func, whose streaming heads count tiles of 128"
        calls.refuse("streaming heads", remedy, exact_streaming=counts_tokens or None)
        if streaming_info is None or tuple(streaming_info.shape) != (2 * heads,):
            raise ValueError(f"streaming_info is {streaming_info}; with streaming heads it must be ({2 * heads},)")
    return kinds


def _check_mask(mask: Tensor | None, heads: int, queries: list[range], keys: list[range], longest: Any) -> None:
    for name, spans, limit in zip("qk", (queries, keys), longest, strict=True):
        if (most := max(map(len, spans))) > limit:
            raise ValueError(f"max_seqlen_{name}_ is {limit}; it must be at least {most}, the longest sequence's")
    shape = (len(queries), heads, *(tiles_in(limit, _TILE) for limit in longest))
    found = None if mask is None else tuple(mask.shape)
    if heads and found != shape:
        raise ValueError(
            f"base_blockmask's shape is {found}; it must be {shape}: (batch, sparse heads, query tiles, key tiles)"
        )


def _blocks(
    kinds: list[int], given: Any, streaming_info: Any, queries: int, keys: int, is_causal: bool, device: torch.device
) -> Blocks | None:
    if set(kinds) == {_DENSE}:
        return None
    rows, columns = tiles_in(queries, _TILE), tiles_in(keys, _TILE)
    kept = torch.ones(len(kinds), rows, columns, dtype=torch.bool, device=device)
    if _SPARSE in kinds:
        kept[_heads_of(_SPARSE, kinds)] = given[:, :rows, :columns] != 0
    if _STREAMING in kinds:
        heads = _heads_of(_STREAMING, kinds)
        first, latest = streaming_info.reshape(-1, 2, 1, 1)[heads].unbind(1)
        key_tiles, stop = torch.arange(columns, device=device), torch.full((rows, 1), columns, device=device)
        if is_causal:
            shift = tiles_in(keys - queries, _TILE)  # Of the bottom-right diagonal, rounded up to whole tiles.
            stop = torch.arange(rows, device=device)[:, None] + shift + 1
        kept[heads] = (key_tiles < first) | (key_tiles >= stop - latest)
    return Blocks.from_mask(kept, size=_TILE)


def _heads_of(kind: int, kinds: list[int]) -> slice | list[int]:
    heads = [head for head, each in enumerate(kinds) if each == kind]
    return slice(None) if len(heads) == len(kinds) else heads  # A list is copied to the GPU, which takes time.
