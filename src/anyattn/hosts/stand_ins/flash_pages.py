"""`flash_attn_with_kvcache` with a page table or with packed tokens. An unpaged cache has a page for each row."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._compat import needs_grad
from anyattn._core.ops.page_append import append
from anyattn._routes.page_append import Appending
from anyattn.hosts.stand_ins.calls import Result, to_python
from anyattn.hosts.stand_ins.flash_cache import Cache, Rotary, check_fit, check_new_tokens, check_table, rotated
from anyattn.hosts.stand_ins.flash_calls import attend
from anyattn.hosts.stand_ins.pages import Pages, sequence_of_each


class Paging(NamedTuple):
    table: Tensor | None
    table_name: str
    query_offsets: Tensor | None = None
    """None if the queries are a batch, and likewise `new_offsets` for the new keys and values."""
    new_offsets: Tensor | None = None


def decode(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: Cache,
    rotary: Rotary,
    paging: Paging,
    options: dict[str, Any],
) -> Result:
    if not isinstance(cache.lengths, Tensor) or cache.lengths.dim() == 0:
        cache = cache._replace(lengths=to_python("cache_seqlens", cache.lengths))
    check_new_tokens(key, value, cache, rotary)
    sequences = _check(query, key, value, cache, paging)
    with torch.no_grad():
        pages = _pages_of(cache, paging.table, sequences)
        packed, offsets = _packed(query, paging.query_offsets)
        if key is not None and value is not None:
            alike = paging.query_offsets is None is paging.new_offsets and key.shape[1] == query.shape[1]
            key, new_offsets = _packed(key, offsets if alike else paging.new_offsets)
            if rotary.cos is not None:
                # A padding row has a length of -1, and must not become NaN.
                first = pages.lengths.clamp(min=0) if rotary.starts is None else rotary.starts
                # Unless the call is causal or windowed, the original rotates every query by the first new position.
                ordered = options["is_causal"] or options["window"] is not None
                packed = _rotated(packed, offsets, first, rotary, ordered=ordered)
                key = _rotated(key, new_offsets, first, rotary, ordered=True)
            new = (key, value.flatten(0, -3), pages.table, pages.lengths, new_offsets)
            pages = pages._replace(lengths=append(Appending(pages.keys, pages.values, *new)))
        if pages.keys.dtype == torch.float8_e4m3fn:
            pages = pages.to(query.dtype)
        if cache.left_padding is not None:
            pages = pages.without_first(cache.left_padding)
        options = {**options, "page_table": pages.table, "key_lengths": pages.lengths}
        longest = (packed.shape[0], pages.table.shape[1] * pages.keys.shape[1])
        output, lse = attend((packed, pages.keys, pages.values), (offsets, None, *longest), options)
    if paging.query_offsets is not None:
        return output, lse
    batched_lse = None if lse is None else lse.unflatten(1, query.shape[:2]).transpose(0, 1).contiguous()
    return output.unflatten(0, query.shape[:2]), batched_lse


def with_no_backward(output: Tensor, *inputs: Tensor) -> Tensor:
    """The original takes inputs that need gradients, so it is the backward pass that must refuse."""
    return _NoBackward.apply(output, *inputs) if needs_grad(*inputs) else output  # type: ignore[no-untyped-call]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("a call with block_table has no gradients; to train, pass packed keys and values")


def _check(query: Tensor, key: Tensor | None, value: Tensor | None, cache: Cache, paging: Paging) -> int:
    """Runs before the cache is written, so that a refused call leaves it unchanged. Gives the number of sequences."""
    _check_tokens("q", query, paging.query_offsets)
    sequences = query.shape[0] if paging.query_offsets is None else max(paging.query_offsets.numel() - 1, 0)
    if cache.keys.dim() != 4 or cache.values.dim() != 4 or cache.values.shape[:2] != cache.keys.shape[:2]:
        shapes = f"k_cache has shape {tuple(cache.keys.shape)} and v_cache {tuple(cache.values.shape)}"
        raise ValueError(f"{shapes}; they must be (pages, page size, heads, size), with the same pages")
    if paging.table is not None and paging.table.dim() != 2:
        raise ValueError(f"{paging.table_name} has shape {tuple(paging.table.shape)}; it must be (sequences, columns)")
    name, rows = ("k_cache", cache.keys) if paging.table is None else (paging.table_name, paging.table)
    if rows.shape[0] < (sequences if cache.slots is None else 1):
        raise ValueError(f"{name} has {rows.shape[0]} rows; it must have one for each of {sequences} sequences")

    for name, table, count in (
        (paging.table_name, paging.table, None),
        ("cache_seqlens", cache.lengths, sequences),
        ("cache_batch_idx", cache.slots, sequences),
        ("cache_leftpad", cache.left_padding, sequences),
        ("cu_seqlens_q", paging.query_offsets, sequences + 1),
        ("cu_seqlens_k_new", paging.new_offsets, sequences + 1),
    ):
        check_table(name, table, count, cache)

    room = cache.keys.shape[1] * (1 if paging.table is None else paging.table.shape[1])
    if key is not None and value is not None:
        _check_tokens("k", key, paging.new_offsets)
        leading = (sequences, key.shape[1]) if paging.new_offsets is None else (key.shape[0],)
        room -= key.shape[1] if paging.new_offsets is None else 0
        check_fit(key, value, leading, cache)
    elif paging.new_offsets is not None:
        raise ValueError("cu_seqlens_k_new is given without new tokens; pass k and v too")
    if isinstance(cache.lengths, int) and not 0 <= cache.lengths <= room:
        raise ValueError(f"cache_seqlens is {cache.lengths}; in this cache it must be from 0 to {room}")
    return sequences


def _check_tokens(name: str, tokens: Tensor, offsets: Tensor | None) -> None:
    if tokens.dim() != (4 if offsets is None else 3):
        layout = "(batch, tokens, heads, size)" if offsets is None else "(tokens, heads, size), since it has offsets"
        raise ValueError(f"{name} has shape {tuple(tokens.shape)}; it must be {layout}")


def _pages_of(cache: Cache, table: Tensor | None, sequences: int) -> Pages:
    device, slots, lengths = cache.keys.device, cache.slots, cache.lengths
    if table is None:
        table = (torch.arange(sequences, dtype=torch.int32, device=device) if slots is None else slots)[:, None]
    elif slots is not None:
        # An index of -1 would choose the last row, which is another sequence's.
        rows = slots.long().clamp(0, table.shape[0] - 1)
        table = table[rows].where((rows == slots)[:, None], -1)
    elif table.shape[0] != sequences:
        table = table[:sequences]
    if not isinstance(lengths, Tensor):
        length = table.shape[1] * cache.keys.shape[1] if lengths is None else lengths
        lengths = torch.full((sequences,), length, dtype=torch.int32, device=device)
    return Pages(cache.keys, cache.values, table, lengths)


def _packed(tokens: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    if offsets is None:
        batch, step = tokens.shape[:2]
        offsets = torch.arange(0, (batch + 1) * max(step, 1), max(step, 1), dtype=torch.int32, device=tokens.device)
        offsets = offsets if step else offsets.zero_()
    return tokens.flatten(0, -3), offsets


def _rotated(tokens: Tensor, offsets: Tensor, first: Tensor, rotary: Rotary, *, ordered: bool) -> Tensor:
    sequence, places = sequence_of_each(tokens, offsets), torch.arange(tokens.shape[0], device=tokens.device)
    # Padding after the last sequence could run off the end of the rotary tables.
    steps = (places - offsets[sequence]).where((places >= offsets[0]) & (places < offsets[-1]), 0)
    return rotated(tokens[None], (first[sequence] + steps * ordered)[None], rotary)[0]
