"""Video sparse attention (arXiv 2505.13389): each tile sees the tiles whose means score highest against its own."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._core import fast_path, flops
from anyattn._core.api import attention
from anyattn._core.args.normalize import order_of
from anyattn._core.args.scalars import Keywords, block_fields, check_number
from anyattn._core.args.tensors import cast_dtype
from anyattn._routes.sparse_ops import SELECT_TOP
from anyattn._spec.blocks import TILE_SIZES, Blocks
from anyattn._spec.call import Tensors
from anyattn.sparse import _operands, _steps, _tiling
from anyattn.sparse._grid import TileGrid


def video_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grid: TileGrid,
    *,
    sparsity: float = 0.8,
    gate: Tensor | None = None,
    scale: float | None = None,
    precision: str | None = None,
) -> Tensor:
    """FastVideo's VSA, on tokens in raster order. The choice of tiles is a constant for the gradients.

    Args:
        query: (batch, heads, tokens, size), with any strides.
        key: (batch, key heads, tokens, size). The key heads divide the heads, and each head chooses its own tiles.
        value: (batch, key heads, tokens, value size).
        grid: The tiles, of 64, 128 or 256 slots.
        sparsity: Each query tile keeps `ceil((1 - sparsity) * tiles)` key tiles, and at least one.
        gate: Broadcasts to the output. It weighs the coarse branch, which is attention among the tiles' means.
            None leaves that branch out.
        scale: The factor of the scores; None is `size ** -0.5`.
        precision: As in `attention`, for the kept tiles. The means and the coarse branch are exact.

    Returns:
        (batch, heads, tokens, value size), in the query's memory order.

    Raises:
        TypeError, ValueError: An argument is invalid. The message names it and says what is allowed.

    Example:
        >>> import torch, anyattn
        >>> grid = anyattn.sparse.TileGrid((8, 16, 16))  # Frames, rows and columns of tokens.
        >>> query, key, value = torch.randn(3, 1, 2, 8 * 16 * 16, 64)
        >>> anyattn.sparse.video_sparse_attention(query, key, value, grid, sparsity=0.9).shape
        torch.Size([1, 2, 2048, 64])
    """
    query, key, value, scale, precision, autocast = _operands.check_operands(query, key, value, scale, precision)
    _check_grid(grid, query, key)
    sparsity = check_number("sparsity", sparsity, 0, 1, "from 0 to 1")
    if gate is not None:
        gate = _checked_gate(gate, query, value, autocast)
    if query.numel() == 0 or value.numel() == 0:
        return attention(query, key, value, scale=scale, enable_gqa=True)
    slots, sources, sizes = grid._tables(query.device)
    attend = _attend_op if _steps.needs_op(query, key, value, gate) else _attend
    return attend(
        query, key, value, gate, slots, sources, sizes, grid._size, grid._filled_tiles, sparsity, scale, precision
    )


def _check_grid(grid: Any, query: Tensor, key: Tensor) -> None:
    if not isinstance(grid, TileGrid):
        raise TypeError(f"grid is a {type(grid).__name__}; it must be a TileGrid")
    if grid._size not in TILE_SIZES:
        raise ValueError(f"grid has tiles of {grid._size} slots; they must have 64, 128 or 256")
    for name, tensor in (("query", query), ("key", key)):
        if tensor.shape[2] != grid._tokens:
            raise ValueError(f"{name} has {tensor.shape[2]} tokens; it must have the grid's, {grid._tokens}")


def _checked_gate(gate: Any, query: Tensor, value: Tensor, autocast: torch.dtype | None) -> Tensor:
    if not isinstance(gate, Tensor):
        raise TypeError(f"gate is a {type(gate).__name__}; it must be a torch.Tensor, or None")
    if gate.device != query.device:
        raise ValueError(f"gate is on {gate.device}; it must be on the query's device, {query.device}")
    if cast_dtype(gate, autocast) != query.dtype:
        raise TypeError(f"gate has dtype {gate.dtype}; it must have the query's, {query.dtype}")
    shape = (*query.shape[:3], value.shape[3])
    axes = range(-gate.dim(), 0)
    if gate.dim() > 4 or not all(gate.shape[axis] == 1 or gate.shape[axis] == shape[axis] for axis in axes):
        raise ValueError(f"gate has shape {tuple(gate.shape)}; it must broadcast to the output's, {shape}")
    return gate.to(query.dtype).expand(shape)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor | None,
    slots: Tensor,
    sources: Tensor,
    sizes: Tensor,
    size: int,
    filled_tiles: int,
    sparsity: float,
    scale: float | None,
    precision: str,
) -> Tensor:
    # Where the kernels convert their operands anyway, they can gather them on the way.
    converts = precision not in ("exact", "fp16") or query.dtype == torch.float32
    copied = 0 if converts and not _steps.is_differentiated(query, key, value) else 3
    tables = _tiling.Tables(slots, sources, sizes)
    with _operands.without_autocast(query):
        tiled = _tiling.tile(tables, (query, key, value), size, copied, pooled=2 if gate is None else 3)
        means = tiled[copied:]
        filled = None if filled_tiles == sizes.shape[0] else (sizes > 0)[None]
        indices, counts = _select(means[0], means[1], filled, scale, _kept_tiles(sparsity, filled_tiles))

        blocks = Blocks(indices, counts, size=size, key_sizes=sizes, query_sizes=sizes)
        if copied:
            fine = attention(
                tiled[0],
                tiled[1],
                tiled[2],
                scale=scale,
                enable_gqa=True,
                precision=precision,
                blocks=blocks,
                tolerance=0,
            )
        else:
            fine = _gathered_attention(query, key, value, sources, blocks, scale, precision)
        coarse = None
        if gate is not None:
            coarse = attention(means[0], means[1], means[2], filled, scale=scale, enable_gqa=True, precision="exact")
        # The copies are as large as the inputs, and the output can have their memory.
        del tiled
        return _tiling.untile(tables, fine, gate, coarse, size, order_of(query))


def _kept_tiles(sparsity: float, tiles: int) -> int:
    # FastVideo's own expression: a sparsity of 0.7 keeps 145 of 480 tiles.
    return max(math.ceil((1 - sparsity) * tiles), 1)


def _flops(query: Tensor, key: Tensor, value: Tensor, filled_tiles: int, sparsity: float, **others: Any) -> int:
    return flops.forward(query, key, value) * _kept_tiles(sparsity, filled_tiles) // filled_tiles


def _select(
    query_means: Tensor, key_means: Tensor, filled: Tensor | None, scale: float | None, kept: int
) -> Sequence[Tensor]:
    scores = _operands.products(*_operands.for_scores(query_means, key_means, scale))
    return _steps.run(SELECT_TOP, scores if filled is None else scores.masked_fill(~filled, -math.inf), kept=kept)


def _gathered_attention(
    query: Tensor, key: Tensor, value: Tensor, sources: Tensor, blocks: Blocks, scale: float | None, precision: str
) -> Tensor:
    """Operands in raster order, and the output in tile order."""
    lists, tiling = block_fields(blocks)
    keywords = Keywords(scale=scale, enable_gqa=True, precision=precision, tiling=tiling, tolerance=0)
    output: Tensor = fast_path.run(Tensors(query, key, value, **lists, sources=sources), keywords)
    return output


_attend_op = _steps.custom_op("video_sparse_attention", _attend)
_attend_op.register_fake(lambda query, key, value, *rest: _operands.empty_output(query, value))
flops.define(torch.ops.anyattn.video_sparse_attention_v1, list(inspect.signature(_attend).parameters), _flops)
