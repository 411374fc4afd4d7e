"""`fastvideo_kernel.ops`: video sparse attention and sliding tile attention, on tokens that are in tile order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyattn._core.args.scalars import is_integer
from anyattn._spec.blocks import TILE_SIZES
from anyattn.hosts.stand_ins import calls
from anyattn.hosts.stand_ins.fastvideo_blocks import check_whole_tiles
from anyattn.sparse import TileGrid, _tiled_video, sliding_tile_blocks

__all__ = ["sliding_tile_attention", "video_sparse_attn", "video_sparse_attn_bshd"]

_SLIDING_TILE = (6, 8, 8)


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    calls.check_ranks(q, k, v, token_axis=2)
    size = _slots_in(block_size, TILE_SIZES)
    query_sizes = _checked_sizes("q_variable_block_sizes", q_variable_block_sizes, "q", q, size)
    key_sizes = _checked_sizes("variable_block_sizes", variable_block_sizes, "k", k, size)
    topk = calls.to_python("topk", topk)
    if not is_integer(topk) or topk < 1:
        raise (ValueError if is_integer(topk) else TypeError)(f"topk is {topk!r}; it must be an integer above 0")
    gate = compress_attn_weight
    if gate is not None and (gate.dim() > 4 or not _broadcasts(gate.shape, (*q.shape[:3], v.shape[3]))):
        raise ValueError(f"compress_attn_weight has shape {tuple(gate.shape)}; it must broadcast to the output's")
    return _tiled_video.attend(q, k, v, gate, query_sizes, key_sizes, size, topk)


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    calls.check_ranks(q, k, v, token_axis=1)
    _slots_in(block_size, (128, 256))
    gate = compress_attn_weight
    if gate is not None:
        gate = gate[(None,) * (4 - gate.dim())].transpose(1, 2)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    output = video_sparse_attn(q, k, v, variable_block_sizes, q_variable_block_sizes, topk, block_size, gate)
    return output.transpose(1, 2)


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Sequence[Sequence[int]],
    text_length: int,
    has_text: bool = True,
    seq_shape: str = "30x48x80",
) -> Tensor:
    calls.check_ranks(q, k, v, token_axis=2)
    window_size, text_length = calls.to_python("window_size", window_size), calls.to_python("text_length", text_length)
    shape = _grid_of(seq_shape)
    video, tokens = math.prod(shape), q.shape[2]
    if k.shape[2] != tokens or tokens < video or (tokens > video and not has_text):
        wanted = f"{video}, and then the same text" if has_text else f"{video}, as has_text is False"
        raise ValueError(f"q and k have {tokens} and {k.shape[2]} tokens; for {seq_shape} each must have {wanted}")
    if len(window_size) != q.shape[1]:
        raise ValueError(f"window_size has {len(window_size)} windows; it must have one for each of {q.shape[1]} heads")
    key_lengths = None
    if has_text:
        if not 0 <= text_length <= tokens - video:
            raise ValueError(f"text_length is {text_length}; it must be from 0 to the {tokens - video} after the video")
        key_lengths = torch.full((k.shape[0],), video + text_length, dtype=torch.int32, device=k.device)
    grid = TileGrid(shape, _SLIDING_TILE)
    blocks = sliding_tile_blocks(grid, window_size, text_tokens=tokens - video, device=q.device)
    return calls.heads_first(q, k, v, blocks=blocks, key_lengths=key_lengths)[0]


def _slots_in(block_size: int | Sequence[int], allowed: tuple[int, ...]) -> int:
    """The tokens in a tile. As in the original, an integer n means (n, n, n), so even the default of 64 is refused."""
    block_size = calls.to_python("block_size", block_size)
    slots = math.prod(block_size) if isinstance(block_size, Sequence) else block_size**3
    for size in allowed:
        if slots == size:
            return size
    raise ValueError(
        f"block_size is {block_size!r}, which gives tiles of {slots} tokens; it must be a shape such as (4, 8, 8), "
        f"whose product is {' or '.join([str(size) for size in allowed])}"
    )


def _checked_sizes(name: str, sizes: Tensor, operand_name: str, operand: Tensor, size: int) -> Tensor:
    check_whole_tiles(operand_name, operand.shape[2], size)
    tiles = operand.shape[2] // size
    if sizes.dim() != 1 or sizes.shape[0] != tiles:
        raise ValueError(f"{name} has shape {tuple(sizes.shape)}; it must be ({tiles},), for {operand_name}'s tiles")
    return sizes.to(operand.device)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return all(shape[axis] == 1 or shape[axis] == to[axis] for axis in range(-len(shape), 0))


def _grid_of(seq_shape: str) -> list[int]:
    shape = [int(part) if part.isdecimal() else 0 for part in seq_shape.split("x")]
    if len(shape) != 3 or any(shape[axis] == 0 or shape[axis] % _SLIDING_TILE[axis] for axis in range(3)):
        raise ValueError(f"seq_shape is {seq_shape!r}; it must be whole tiles of 6x8x8, such as '30x48x80'")
    return shape
