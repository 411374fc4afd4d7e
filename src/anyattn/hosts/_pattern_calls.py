"""Turns a `Pattern` into a call of `attention` or `varlen_attention`."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from anyattn._core.api import attention, explain, varlen_attention
from anyattn.hosts._mask_patterns import Pattern

_MAX_MASK_ELEMENTS = 2**28
# On a CPU, a score costs up to three times as much in a chunk as in torch's fused kernel, and each row of a chunk also
# computes the keys of its 256 neighbours.
_CHUNK_COST, _CHUNK_ROWS = 3, 256
_LEAST_SCORES_TO_SKIP = 2**18


def attend(pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> Tensor:
    """Takes (batch, heads, tokens, head dim), and gives (batch, tokens, heads, head dim)."""
    keywords = {**keywords, **_window(pattern), "align": pattern.align}
    if pattern.offsets is not None:
        offsets = (pattern.offsets, pattern.offsets)
    elif pattern.query_offsets is not None and pattern.key_offsets is not None:
        offsets, keywords["align"] = (pattern.query_offsets, pattern.key_offsets), "bottom_right"
    else:
        mask = pattern.real_keys if pattern.key_lengths is None else None
        output: Tensor = attention(query, key, value, mask, key_lengths=pattern.key_lengths, **keywords)
        return output.transpose(1, 2)
    packed = [operand.transpose(1, 2).flatten(0, 1) for operand in (query, key, value)]
    output = varlen_attention(packed[0], packed[1], packed[2], *offsets, query.shape[2], key.shape[2], **keywords)
    return torch.unflatten(output, 0, (query.shape[0], query.shape[2]))


def _window(pattern: Pattern) -> dict[str, Any]:
    if pattern.left is None and not pattern.right:
        return {"is_causal": pattern.right == 0}
    return {"window": (pattern.left, pattern.right)}


def fastest_form(
    pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]
) -> Pattern | None:
    """The pattern, with its padding as one row of a mask where that is faster. None asks for the full mask."""
    return (_form_on_a_cpu if query.is_cpu else _form_on_a_gpu)(pattern, query, key, value, keywords)


def _form_on_a_cpu(
    pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]
) -> Pattern | None:
    """torch's fused kernel takes a mask but no lengths, offsets or window. Those run in chunks, which skip keys."""
    if _is_padding_alone(pattern):
        return _with_a_row_mask(pattern)
    if not _needs_rows(pattern) and pattern.real_keys is None and pattern.align == "top_left":
        return pattern
    scores = query.shape[2] * key.shape[2]
    if keywords["dropout_p"] or keywords["softcap"] is not None or keywords["sinks"] is not None:
        return pattern if scores >= _LEAST_SCORES_TO_SKIP else None  # A mask would run in chunks too.
    seen = key.shape[2] if pattern.offsets is None else int(pattern.offsets.diff().max())
    if pattern.left is not None and pattern.right is not None:
        seen = min(seen, pattern.left + 1 + pattern.right)
    skips_enough = _CHUNK_COST * (seen + _CHUNK_ROWS) <= key.shape[2] and scores >= _LEAST_SCORES_TO_SKIP
    return pattern if skips_enough or scores > _MAX_MASK_ELEMENTS else None


def _form_on_a_gpu(
    pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]
) -> Pattern | None:
    if _is_padding_alone(pattern) and pattern.real_keys is not None:
        # Lengths would rule out torch's dense kernels, which lead in short calls.
        on_kernels = _goes_to_kernels(pattern, query, key, value, {**keywords, "attn_mask": pattern.real_keys})
        return pattern if on_kernels else _with_a_row_mask(pattern)
    if not _runs_in_chunks(pattern, query, key, value, keywords):
        return pattern
    if _needs_rows(pattern) and query.shape[0] * query.shape[2] * key.shape[2] <= _MAX_MASK_ELEMENTS:
        return None
    return _with_a_row_mask(pattern)


def _is_padding_alone(pattern: Pattern) -> bool:
    return pattern.offsets is None and pattern.left is None and pattern.right is None


def _needs_rows(pattern: Pattern) -> bool:
    """Whether it is more than padding and causality."""
    return pattern.offsets is not None or "window" in _window(pattern)


def _with_a_row_mask(pattern: Pattern) -> Pattern:
    return dataclasses.replace(pattern, key_lengths=None, query_offsets=None, key_offsets=None)


def _runs_in_chunks(pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> bool:
    if query.is_cuda and torch.version.hip is None and _suits_torchs_varlen_kernel(pattern, keywords):
        return False
    # With the LSE, as with offsets, torch's dense kernels are no choice.
    return not _goes_to_kernels(pattern, query, key, value, {**keywords, "return_lse": True})


def _goes_to_kernels(pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> bool:
    # Both passes of a reentrant checkpoint must drop alike, so with dropout the first answer holds.
    needs_grad = not keywords["dropout_p"] and query.requires_grad
    kind = (query.dtype, query.shape[3], value.shape[3], keywords["dropout_p"], keywords["softcap"], needs_grad)
    if kind not in pattern.on_kernels:
        pattern.on_kernels[kind] = explain(query, key, value, **keywords).route != "torch"
    return pattern.on_kernels[kind]


def _suits_torchs_varlen_kernel(pattern: Pattern, keywords: dict[str, Any]) -> bool:
    if keywords["dropout_p"] or keywords["softcap"] is not None or pattern.right:
        return False
    has_lengths = pattern.real_keys is None or pattern.key_lengths is not None
    return pattern.left is None or (pattern.right == 0 and pattern.align == "top_left" and has_lengths)


def split_at(pattern: Pattern, cu_seqlens: Tensor, batch: int, tokens: int) -> Pattern:
    """Also ends a sequence at each of `cu_seqlens`. An offset that both have gives an empty sequence."""
    own = pattern.offsets
    if own is None:
        own = torch.arange(batch + 1, dtype=torch.int32, device=cu_seqlens.device) * tokens
    offsets = torch.cat([own, cu_seqlens.clamp(0, batch * tokens).int()]).sort().values
    return Pattern(pattern.left, pattern.right, offsets=offsets)


def same_sequence(cu_seqlens: Tensor, batch: int, tokens: int) -> Tensor:
    """What `split_at` does, as a mask of (batch, 1, tokens, tokens)."""
    places = torch.arange(batch * tokens, device=cu_seqlens.device)
    ids = torch.searchsorted(cu_seqlens.long().sort().values, places, right=True).view(batch, 1, tokens, 1)
    return ids == ids.mT
