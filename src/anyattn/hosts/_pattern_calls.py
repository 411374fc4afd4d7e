"""Turns a `Pattern` into a call of `attention` or `varlen_attention`."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from anyattn._core.api import attention, explain, varlen_attention
from anyattn.hosts._mask_patterns import Pattern

_MAX_MASK_ELEMENTS = 2**28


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
    """The pattern, unless it would run in chunks where a mask would not. None asks for the full mask."""
    if not _runs_in_chunks(pattern, query, key, value, keywords):
        return pattern
    needs_rows = pattern.offsets is not None or "window" in _window(pattern)
    if needs_rows and query.shape[0] * query.shape[2] * key.shape[2] <= _MAX_MASK_ELEMENTS:
        return None
    return dataclasses.replace(pattern, key_lengths=None, query_offsets=None, key_offsets=None)


def _runs_in_chunks(pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> bool:
    if query.is_cpu:
        # A CPU's chunks skip what a window, causality or packing hides, which makes up for their speed.
        return pattern.offsets is None and pattern.left is None and pattern.right is None
    if query.is_cuda and torch.version.hip is None and _suits_torchs_varlen_kernel(pattern, keywords):
        return False
    # Both passes of a reentrant checkpoint must drop alike, so with dropout the first answer holds.
    needs_grad = not keywords["dropout_p"] and query.requires_grad
    kind = (query.dtype, query.shape[3], value.shape[3], keywords["dropout_p"], keywords["softcap"], needs_grad)
    if kind not in pattern.on_kernels:
        # With the LSE, as with offsets, torch's dense kernels are no choice.
        pattern.on_kernels[kind] = explain(query, key, value, **keywords, return_lse=True).route != "torch"
    return not pattern.on_kernels[kind]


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
