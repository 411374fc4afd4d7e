"""The cache of `flash_attn_with_kvcache`: rotate the new tokens, append them, and attend to what is filled."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._core.ops.page_append import append
from anyattn._routes.page_append import Appending
from anyattn._spec.blocks import INTEGERS
from anyattn.hosts.stand_ins.calls import Result, to_python
from anyattn.hosts.stand_ins.flash_calls import attend
from anyattn.hosts.stand_ins.flash_fp8 import E4M3, widened
from anyattn.hosts.stand_ins.flash_rotary import check_tables, rows_at, turn_pairs

_E4M3_MAX = torch.finfo(E4M3).max


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    lengths: int | Tensor | None
    """The filled tokens of each sequence before this call, left padding included. None is all of them."""
    slots: Tensor | None
    """Each sequence's row of the cache. None is the first rows."""
    left_padding: Tensor | None


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None
    """The position of each sequence's first new token. None is its place in the cache."""


def decode(
    query: Tensor, key: Tensor | None, value: Tensor | None, cache: Cache, rotary: Rotary, options: dict[str, Any]
) -> Result:
    if not isinstance(cache.lengths, Tensor) or cache.lengths.dim() == 0:
        cache = cache._replace(lengths=to_python("cache_seqlens", cache.lengths))
    if cache.slots is not None:
        cache = cache._replace(slots=cache.slots.to(cache.keys.device))
    _check(query, key, value, cache, rotary)
    batch, lengths = query.shape[0], cache.lengths
    with torch.no_grad():
        if key is not None and value is not None and lengths is not None:
            starts = torch.full((batch,), lengths, device=query.device) if isinstance(lengths, int) else lengths
            if rotary.cos is not None:
                first = starts.clamp(min=0) if rotary.starts is None else rotary.starts
                # Unless the call is causal or windowed, the original rotates every query by the first new position.
                ordered = options["is_causal"] or options["window"] is not None
                query = rotated(query, _positions(first, query.shape[1] if ordered else 1), rotary)
                key = rotated(key, _positions(first, key.shape[1]), rotary)
            _append(cache, key, value, starts)
            lengths = lengths + key.shape[1]

        if isinstance(lengths, Tensor):
            options, lengths = {**options, "key_lengths": lengths}, None
        rows = slice(batch) if cache.slots is None else cache.slots.clamp(0, cache.keys.shape[0] - 1)
        keys, values = cache.keys[:, :lengths][rows], cache.values[:, :lengths][rows]
        if cache.left_padding is not None:
            visible = torch.arange(keys.shape[1], device=keys.device) >= cache.left_padding[:, None]
            options = {**options, "attn_mask": visible[:, None, None]}
        output, lse = attend((query, widened(keys), widened(values)), (), options)
        if cache.slots is None:
            return output, lse
        has_no_row = ((cache.slots < 0) | (cache.slots >= cache.keys.shape[0]))[:, None, None]
        output = output.masked_fill(has_no_row[..., None], torch.nan)
        return output, None if lse is None else lse.masked_fill(has_no_row, torch.nan)


def check_new_tokens(key: Tensor | None, value: Tensor | None, cache: Cache, rotary: Rotary) -> None:
    if (key is None) != (value is None):
        raise ValueError("only one of k and v is given; pass both or neither")
    if (rotary.cos is None) != (rotary.sin is None):
        raise ValueError("only one of rotary_cos and rotary_sin is given; pass both or neither")
    if key is None and rotary.cos is not None:
        raise ValueError("rotary_cos is given without new tokens; pass k and v too, or rotate q beforehand")
    if rotary.cos is not None and rotary.sin is not None and key is not None:
        check_tables(key, rotary.cos, rotary.sin)
        last = cache.lengths + key.shape[1] if isinstance(cache.lengths, int) and key.dim() == 4 else 0
        if rotary.starts is None and last > len(rotary.cos):
            raise ValueError(f"rotary_cos has {len(rotary.cos)} positions; with the new tokens it must have {last}")
    if key is not None and cache.lengths is None:
        raise ValueError("cache_seqlens is None; with k and v it must say where in the cache they go")
    if isinstance(cache.lengths, (tuple, float)):
        raise TypeError(f"cache_seqlens is {cache.lengths}; it must be an integer, or a tensor on the cache's device")


def check_table(name: str, table: object, count: int | None, cache: Cache) -> None:
    """A `count` of None allows any shape."""
    if not isinstance(table, Tensor):
        return
    if count is not None and tuple(table.shape) != (count,):
        raise ValueError(f"{name} has shape {tuple(table.shape)}; it must be ({count},)")
    if table.dtype not in INTEGERS or table.device != cache.keys.device:
        raise ValueError(f"{name} is {table.dtype} on {table.device}; it must be integers on {cache.keys.device}")


def check_fit(key: Tensor, value: Tensor, leading: tuple[int, ...], cache: Cache) -> None:
    """`leading` is the new tokens' shape before their heads."""
    for name, new, pool in (("k", key, cache.keys), ("v", value, cache.values)):
        if tuple(new.shape) != (*leading, *pool.shape[2:]):
            raise ValueError(f"{name} has shape {tuple(new.shape)}; it must be {(*leading, *pool.shape[2:])}")
        if new.dtype != pool.dtype or new.device != pool.device or pool.device != cache.keys.device:
            raise ValueError(f"{name} is {new.dtype} on {new.device}; its cache is {pool.dtype} on {pool.device}")


def _check(query: Tensor, key: Tensor | None, value: Tensor | None, cache: Cache, rotary: Rotary) -> None:
    """Runs before the cache is written, so that a refused call leaves it unchanged."""
    check_new_tokens(key, value, cache, rotary)
    batch = query.shape[0]
    if cache.slots is None and cache.keys.shape[0] < batch:
        raise ValueError(f"k_cache has {cache.keys.shape[0]} rows; it must have one for each of {batch} sequences")
    tables = (("cache_seqlens", cache.lengths), ("cache_batch_idx", cache.slots), ("cache_leftpad", cache.left_padding))
    for name, table in tables:
        check_table(name, table, batch, cache)
    if key is not None and value is not None:
        check_fit(key, value, (batch, key.shape[1]), cache)
    room = cache.keys.shape[1] - (0 if key is None else key.shape[1])
    if isinstance(cache.lengths, int) and not 0 <= cache.lengths <= room:
        raise ValueError(f"cache_seqlens is {cache.lengths}; in this cache it must be from 0 to {room}")


def _positions(starts: Tensor, tokens: int) -> Tensor:
    return starts[:, None].long() + torch.arange(tokens, device=starts.device)


def _append(cache: Cache, key: Tensor, value: Tensor, starts: Tensor) -> None:
    """Each row of the cache is a page, so a token that has no place is dropped."""
    numbers = torch.arange(key.shape[0] + 1, dtype=torch.int32, device=key.device)
    rows = numbers[:-1] if cache.slots is None else cache.slots
    new = (key.flatten(0, 1), value.flatten(0, 1), rows[:, None], starts, numbers * key.shape[1])
    append(Appending(cache.keys, cache.values, *new))


def rotated(tokens: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """A token whose position is outside the tables is NaN."""
    assert rotary.cos is not None
    assert rotary.sin is not None
    cos, sin = (table[:, :, None].float() for table in rows_at(rotary.cos, rotary.sin, positions))
    result = tokens.float() if tokens.dtype == E4M3 else tokens.clone()
    turn_pairs(result, cos, sin, rotary.interleaved)
    # A rotation can leave e4m3's range. The original then saturates, and older releases of torch give NaN.
    return result.clamp_(-_E4M3_MAX, _E4M3_MAX).to(E4M3) if tokens.dtype == E4M3 else result
