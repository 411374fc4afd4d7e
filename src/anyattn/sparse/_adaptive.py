"""Sparsity without training, after Sol-Attn (arXiv 2607.24027): a tile that scores low stands in as its mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from anyattn._compat import is_traced
from anyattn._core import checkpoints, flops, observe
from anyattn._core.api import attention
from anyattn._core.args.normalize import order_of
from anyattn._core.args.scalars import as_integer, check_number, is_integer
from anyattn._core.audit import recorder
from anyattn._core.dispatch import warn_once
from anyattn._routes.sparse_ops import JOIN, SELECT_ABOVE, TILE
from anyattn._spec import settings
from anyattn._spec.blocks import Blocks, tiles_in
from anyattn._spec.call import Tensors
from anyattn.sparse import _operands, _steps

_SIZE = 64
# Sol-Attn's 1e-6, for scores that are natural logarithms and not to base 2.
_LEAST_VARIANCE = 1e-6 * math.log(2) ** 2


def adaptive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    tau: float = 1.3,
    dense_keys: Sequence[int] | None = None,
    dense_queries: Sequence[int] | None = None,
    scale: float | None = None,
    precision: str | None = None,
) -> Tensor:
    """An approximation of unmasked attention, in tiles of 64 consecutive tokens.

    A query tile sees the key tiles whose means score over `tau` deviations above its average, and its own tile with
    both neighbours. Each other tile acts as if all its keys and values were their mean.

    Args:
        query: (batch, heads, queries, size), with any strides.
        key: (batch, key heads, keys, size). The key heads divide the heads, and each head chooses its own tiles.
        value: (batch, key heads, keys, value size).
        tau: The threshold. Of Gaussian scores, 1 keeps 16% and 1.3 keeps 10%; -inf keeps all.
        dense_keys: (start, stop) keys, such as a prompt's. Every query sees the tiles that they touch.
        dense_queries: (start, stop) queries. The tiles that they touch see every key.
        scale: The factor of the scores; None is `size ** -0.5`.
        precision: As in `attention`, for the kept tiles. The means take 16 bits or more.

    Returns:
        (batch, heads, queries, value size), in the query's memory order.

    Raises:
        TypeError, ValueError: An argument is invalid. The message names it and says what is allowed.

    Example:
        >>> import torch, anyattn
        >>> query, key, value = torch.randn(3, 1, 2, 1024, 64)
        >>> anyattn.sparse.adaptive_attention(query, key, value, tau=1.0, dense_keys=(0, 77)).shape
        torch.Size([1, 2, 1024, 64])
    """
    query, key, value, scale, precision, _ = _operands.check_operands(query, key, value, scale, precision)
    tau = check_number("tau", tau, -math.inf, math.inf, "a number or an infinity")
    keys = _tiles_of_range("dense_keys", dense_keys, key.shape[2])
    queries = _tiles_of_range("dense_queries", dense_queries, query.shape[2])
    if query.numel() == 0 or value.numel() == 0:
        return attention(query, key, value, scale=scale, enable_gqa=True)
    attend = _attend_op if _steps.needs_op(query, key, value) else _attend
    return attend(query, key, value, tau, keys, queries, scale, precision)


def _tiles_of_range(name: str, given: Any, tokens: int) -> list[int]:
    if given is None:
        return [0, 0]
    listed = isinstance(given, (tuple, list)) and len(given) == 2
    if not listed or not all(is_integer(end) for end in given):
        raise TypeError(f"{name} is {given!r}; it must be a pair of integers (start, stop), or None")
    start, stop = as_integer(given[0]), as_integer(given[1])
    if not 0 <= start <= stop <= tokens:
        raise ValueError(f"{name} is {given!r}; it must have 0 <= start <= stop <= {tokens}")
    return [start // _SIZE, tiles_in(stop, _SIZE)] if start < stop else [0, 0]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tau: float,
    dense_keys: Sequence[int],
    dense_queries: Sequence[int],
    scale: float | None,
    precision: str,
) -> Tensor:
    """The dense ranges are in tiles."""
    if is_dynamo_compiling():
        return _approximate(query, key, value, tau, dense_keys, dense_queries, scale, precision)
    checkpoints.note("tau", partial(warn_once, settings=settings.read()))
    run = partial(_approximate, query, key, value, tau, dense_keys, dense_queries, scale, precision)
    if observe.watcher is None or is_traced(query, key, value):
        return run()
    return recorder.watch_approximation("adaptive", run, Tensors(query, key, value), scale)


def _approximate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tau: float,
    dense_keys: Sequence[int],
    dense_queries: Sequence[int],
    scale: float | None,
    precision: str,
) -> Tensor:
    with _operands.without_autocast(query):
        tiled = _steps.run(TILE, None, query, key, value, size=_SIZE, copied=1, pooled=3)
        indices, counts, biases = _steps.run(
            SELECT_ABOVE,
            *_scores_and_thresholds(tiled[1], tiled[2], tau, scale),
            size=_SIZE,
            last_size=(key.shape[2] - 1) % _SIZE + 1,
            dense_keys=tuple(dense_keys),
            dense_queries=tuple(dense_queries),
        )
        skipped, skipped_lse = _attend_to_means(tiled[0], tiled[2], tiled[3], biases, scale, precision)
        # The padded query is as large as the output, which can have its memory.
        del tiled, biases
        blocks, rows = Blocks(indices, counts, size=_SIZE), slice(query.shape[2])
        kept = attention(
            query,
            key,
            value,
            scale=scale,
            enable_gqa=True,
            precision=precision,
            blocks=blocks,
            return_lse=True,
            tolerance=0,
        )
        return _steps.run(JOIN, *kept, skipped[:, :, rows], skipped_lse[:, :, rows], order=order_of(query))[0]


def _scores_and_thresholds(query_means: Tensor, key_means: Tensor, tau: float, scale: float | None) -> list[Tensor]:
    queries, keys = _operands.for_scores(query_means, key_means, scale)
    variance, mean = torch.var_mean(keys, dim=2, correction=0, keepdim=True)
    # As in Sol-Attn's default, the keys' channels are taken to be uncorrelated.
    deviations = (_operands.products(queries.square(), variance) + _LEAST_VARIANCE).sqrt()
    return [_operands.products(queries, keys), _operands.products(queries, mean) + tau * deviations]


def _attend_to_means(
    padded: Tensor, key_means: Tensor, value_means: Tensor, biases: Tensor, scale: float | None, precision: str
) -> tuple[Tensor, Tensor]:
    """Each query tile is a head of its own here, so that its biases are a mask with no query dimension."""
    groups, tiles = key_means.shape[0] * key_means.shape[1], key_means.shape[2]
    # Blocks that list everything: without them a kernel's tile has 128 rows or more, and these heads have 64.
    count = tiles_in(tiles, _SIZE)
    everything = torch.arange(count, dtype=torch.int32, device=padded.device)[None]
    output, lse = attention(
        padded.view(groups, -1, _SIZE, padded.shape[3]),
        key_means.view(groups, 1, tiles, -1),
        value_means.view(groups, 1, tiles, -1),
        biases.view(groups, -1, 1, tiles),
        scale=scale,
        precision="exact"
        if precision == "exact" or _steps.is_differentiated(padded, key_means, value_means)
        else "fp16",
        tolerance=0,
        blocks=Blocks(everything, everything.new_full((1,), count), size=_SIZE),
        return_lse=True,
    )
    return output.reshape(*padded.shape[:3], -1), lse.reshape(padded.shape[:3])


_attend_op = _steps.custom_op("adaptive_attention", _attend)
_attend_op.register_fake(lambda query, key, value, *rest: _operands.empty_output(query, value))
# The tiles that it keeps depend on the data, so it counts as dense attention.
flops.define(torch.ops.anyattn.adaptive_attention_v1, ["query", "key", "value"], flops.forward)
