"""The checks of a call's tensors. They read no contents, and torch.compile can trace them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from anyattn._spec.blocks import INTEGERS, check_lists, tiles_in
from anyattn._spec.call import Tensors

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_OPERANDS, _OFFSETS = ("query", "key", "value"), ("cu_seqlens_q", "cu_seqlens_k")
_LISTS = ("blocks.indices", "blocks.counts", "blocks.key_sizes", "blocks.query_sizes")
_TABLES = ("key_lengths", "alibi_slopes", "sinks")
_NAMES = (*_OPERANDS, "attn_mask", *_TABLES, *_OFFSETS, *_LISTS, "sources", "page_table")


class BroadcastShape(NamedTuple):
    """What a call's tensors come to after broadcasting and autocast."""

    batch_shape: tuple[int, ...]
    """The dimensions before the heads: none in a packed call, or with fewer than four dimensions."""
    heads: int
    queries: int
    keys: int
    rank: int
    packed: bool
    autocast: torch.dtype | None
    paged: bool = False


def check_tensors(given: Tensors, packed: bool, enable_gqa: bool) -> BroadcastShape:
    _check_kinds(given, packed)
    autocast = _autocast_dtype(given.query)
    _check_dtypes(given, autocast)
    broadcast = _check_shapes(given, packed, enable_gqa, autocast)
    if given.mask is not None:
        _check_mask(given.mask, cast_dtype(given.query, autocast), broadcast)
    _check_metadata(given, broadcast)
    return broadcast


def check_blocks(given: Tensors, broadcast: BroadcastShape, size: int, made_for: int | None) -> None:
    check_lists(given.block_indices, given.block_counts, given.key_sizes, given.query_sizes)
    assert given.block_indices is not None
    query_tiles, key_tiles = tiles_in(broadcast.queries, size), tiles_in(broadcast.keys, size)
    shape, leading = tuple(given.block_indices.shape), (*broadcast.batch_shape, broadcast.heads)[: broadcast.rank - 2]
    if shape[-2] != query_tiles:
        raise ValueError(
            f"blocks has {shape[-2]} query tiles; {broadcast.queries} queries in tiles of {size} need {query_tiles}"
        )
    if made_for is not None and made_for != key_tiles:
        raise ValueError(
            f"blocks is from a mask of {made_for} key tiles; {broadcast.keys} keys in tiles of {size} need {key_tiles}"
        )
    if len(shape) > broadcast.rank or not _broadcasts_to(shape[:-2], leading):
        raise ValueError(f"blocks has leading dimensions {shape[:-2]}; they must broadcast to {leading}")
    if given.key_sizes is not None:
        _check_table("blocks.key_sizes", given.key_sizes, INTEGERS, [(key_tiles,)], "one for each key tile")
    if given.query_sizes is not None:
        _check_table("blocks.query_sizes", given.query_sizes, INTEGERS, [(query_tiles,)], "one for each query tile")


def check_four_dimensions(given: Tensors, max_head_dim: int | None = None) -> None:
    """For the calls that do not broadcast. It comes after `check_tensors`."""
    for name, tensor in (("query", given.query), ("key", given.key), ("value", given.value)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (batch, heads, tokens, size)")
        if tensor.shape[0] != given.query.shape[0]:
            raise ValueError(
                f"{name} has a batch of {tensor.shape[0]}; it must have the query's, {given.query.shape[0]}"
            )
        if max_head_dim is not None and tensor.shape[3] > max_head_dim:
            raise ValueError(
                f"{name} has head size {tensor.shape[3]}; the recipes have sizes up to {max_head_dim}. "
                "anyattn.attention takes larger ones"
            )
    if given.value.shape[1] != given.key.shape[1]:
        raise ValueError(f"value has {given.value.shape[1]} heads; it must have as many as key, {given.key.shape[1]}")


def cast_dtype(tensor: torch.Tensor, autocast: torch.dtype | None) -> torch.dtype:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return autocast if autocast is not None and eligible else tensor.dtype


def _autocast_dtype(query: torch.Tensor) -> torch.dtype | None:
    kind = query.device.type
    if kind == "meta" or query.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def _check_kinds(given: Tensors, packed: bool) -> None:
    for name, tensor in zip(_NAMES, given):  # noqa: B905 (torch 2.7 cannot trace `strict`)
        required = name in _OPERANDS or (packed and name in _OFFSETS[: 2 if given.page_table is None else 1])
        if tensor is None and not required:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
        if tensor.is_nested or tensor.layout != torch.strided:
            kind = "is nested" if tensor.is_nested else f"has layout {tensor.layout}"
            raise TypeError(f"{name} {kind}; it must be an ordinary dense tensor")
        if tensor.device != given.query.device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on the query's device, {given.query.device}")


def _check_dtypes(given: Tensors, autocast: torch.dtype | None) -> None:
    dtype = cast_dtype(given.query, autocast)
    if dtype not in _FLOATS:
        raise TypeError(f"query has dtype {dtype}; it must be float16, bfloat16, float32 or float64")
    for name, tensor in (("key", given.key), ("value", given.value)):
        if cast_dtype(tensor, autocast) != dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must have the query's, {dtype}")


def _check_shapes(given: Tensors, packed: bool, enable_gqa: bool, autocast: torch.dtype | None) -> BroadcastShape:
    paged = given.page_table is not None
    rank = 3 if paged else max(given.query.dim(), given.key.dim(), given.value.dim())
    query = _padded_shape("query", given.query, rank, packed)
    if paged:
        key, value = _paged_shapes(given)
    else:
        key, value = _padded_shape("key", given.key, rank, packed), _padded_shape("value", given.value, rank, packed)
    if key[-1] != query[-1]:
        raise ValueError(f"key has head size {key[-1]}; it must have the query's, {query[-1]}")
    if value[-2] != key[-2]:
        raise ValueError(f"value has {value[-2]} tokens; it must have as many as key, {key[-2]}")

    batch_shape, heads = query[:-3], query[-3]
    for name, shape in (("key", key), ("value", value)):
        batch_shape = _broadcast_batch(name, shape[:-3], batch_shape)
        if heads == 1 and not enable_gqa:
            heads = shape[-3]
        _check_heads(name, shape[-3], heads, enable_gqa)
    queries, keys = (query[-2], key[-2]) if given.sources is None else (given.sources.shape[0],) * 2
    return BroadcastShape(batch_shape, heads, queries, keys, rank, packed, autocast, paged)


def _paged_shapes(given: Tensors) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """(heads, tokens, head dim) of key and value, with the tokens that a row of the table holds."""
    assert given.page_table is not None
    table, key, value = tuple(given.page_table.shape), tuple(given.key.shape), tuple(given.value.shape)
    if len(table) != 2:
        raise ValueError(f"page_table has shape {table}; it must be (sequences, columns)")
    for name, shape in (("key", key), ("value", value)):
        if len(shape) != 4:
            raise ValueError(f"{name} has shape {shape}; with page_table it must be (pages, page size, heads, size)")
    if value[0] != key[0] or value[1] != key[1]:
        raise ValueError(f"value has {value[0]} pages of {value[1]} tokens; it must have key's, {key[0]} of {key[1]}")
    if given.key_lengths is None and given.cu_seqlens_k is None:
        raise ValueError("key_lengths and cu_seqlens_k are None; with page_table one must give the sequences' lengths")
    return (key[2], table[1] * key[1], key[3]), (value[2], table[1] * key[1], value[3])


def _padded_shape(name: str, tensor: torch.Tensor, rank: int, packed: bool) -> tuple[int, ...]:
    """(..., heads, tokens, head dim), with ones for the dimensions that it lacks."""
    shape = tuple(tensor.shape)
    if packed:
        if len(shape) != 3:
            raise ValueError(f"{name} has shape {shape}; packed, it must be (tokens, heads, size)")
        return (shape[1], shape[0], shape[2])
    if len(shape) < 2:
        raise ValueError(f"{name} has shape {shape}; it must have at least two dimensions, (..., tokens, size)")
    return (1,) * (max(rank, 3) - len(shape)) + shape


def _broadcast_batch(name: str, shape: tuple[int, ...], so_far: tuple[int, ...]) -> tuple[int, ...]:
    joined = []
    for axis, size in enumerate(shape):
        if size != 1 and so_far[axis] != 1 and size != so_far[axis]:
            raise ValueError(f"{name} has batch dimensions {shape}; they must broadcast with {so_far}")
        joined.append(size if so_far[axis] == 1 else so_far[axis])
    return tuple(joined)


def _check_heads(name: str, own: int, heads: int, enable_gqa: bool) -> None:
    if own == 1 or own == heads:
        return
    if own == 0 or heads % own != 0:
        remedy = "a divisor of that" if enable_gqa else "as many, or 1, or a divisor with enable_gqa=True"
        raise ValueError(f"{name} has {own} heads for {heads} query heads; it must have {remedy}")
    if not enable_gqa:
        raise ValueError(f"{name} has {own} heads for {heads} query heads; pass enable_gqa=True to share them")


def _check_mask(mask: torch.Tensor, dtype: torch.dtype, broadcast: BroadcastShape) -> None:
    if cast_dtype(mask, broadcast.autocast) not in (torch.bool, torch.float32, dtype):
        raise TypeError(f"attn_mask has dtype {mask.dtype}; it must be bool, float32 or the query's, {dtype}")
    scores = (*broadcast.batch_shape, broadcast.heads, broadcast.queries, broadcast.keys)[-broadcast.rank :]
    # As in torch on the CPU, only inputs of four dimensions need a mask of two or more.
    least = "have at least two dimensions and " if broadcast.rank == 4 else ""
    if mask.dim() > broadcast.rank or (least and mask.dim() < 2) or not _broadcasts_to(tuple(mask.shape), scores):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it must {least}broadcast to {scores}")


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return all(shape[-axis] == 1 or shape[-axis] == target[-axis] for axis in range(1, len(shape) + 1))


def _check_metadata(given: Tensors, broadcast: BroadcastShape) -> None:
    entries = broadcast.batch_shape
    if given.cu_seqlens_q is not None:
        offsets = tuple(given.cu_seqlens_q.shape)
        if len(offsets) != 1 or offsets[0] == 0:
            raise ValueError(f"cu_seqlens_q has shape {offsets}; it must be (sequences + 1,)")
        _check_table("cu_seqlens_q", given.cu_seqlens_q, INTEGERS, [offsets], "(sequences + 1,)")
        if given.cu_seqlens_k is not None:
            _check_table("cu_seqlens_k", given.cu_seqlens_k, INTEGERS, [offsets], "that of cu_seqlens_q")
        entries = (offsets[0] - 1,)
    if given.page_table is not None:
        rows = (*entries, given.page_table.shape[1])
        _check_table("page_table", given.page_table, INTEGERS, [rows], "a row for each sequence")
    entry = "sequence" if broadcast.packed else "batch entry"
    if given.key_lengths is not None:
        if len(entries) == 0:
            raise ValueError(
                f"key_lengths needs a batch, but query has shape {tuple(given.query.shape)}; "
                "pass (batch, heads, tokens, size)"
            )
        _check_table("key_lengths", given.key_lengths, INTEGERS, [entries], f"one for each {entry}")
    if given.alibi_slopes is not None:
        shapes = [(broadcast.heads,), (1, broadcast.heads), (*entries, broadcast.heads)]
        _check_table("alibi_slopes", given.alibi_slopes, _FLOATS, shapes, f"one a head, or a row for each {entry}")
    if given.sinks is not None:
        _check_table("sinks", given.sinks, _FLOATS, [(broadcast.heads,)], "one a head")


def _check_table(
    name: str, table: torch.Tensor, dtypes: tuple[torch.dtype, ...], shapes: list[tuple[int, ...]], meaning: str
) -> None:
    if table.dtype not in dtypes:
        kind = "a floating-point type, such as float32" if torch.float32 in dtypes else "an integer type, such as int32"
        raise TypeError(f"{name} has dtype {table.dtype}; it must have {kind}")
    for shape in shapes:
        if table.dim() == len(shape) and tuple(table.shape) == shape:
            return
    raise ValueError(f"{name} has shape {tuple(table.shape)}; it must be {' or '.join(map(str, shapes))}: {meaning}")
