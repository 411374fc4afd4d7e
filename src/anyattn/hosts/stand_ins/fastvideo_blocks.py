"""fastvideo_kernel's block-sparse functions. Those that it builds for a single architecture run on any GPU here."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anyattn import Blocks
from anyattn._spec.blocks import TILE_SIZES
from anyattn.hosts.stand_ins import calls

_LOG2_E = math.log2(math.e)


def block_sparse_attn(q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor) -> calls.Result:
    return _attend(q, k, v, _of_map(block_map, variable_block_sizes, 64))


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> calls.Result:
    return _attend(q, k, v, Blocks(q2k_idx, q2k_num, size=64, key_sizes=variable_block_sizes))


def block_sparse_attn_128(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_128: Tensor, logical_variable_block_sizes_128: Tensor
) -> calls.Result:
    return _attend(q, k, v, _of_map(logical_block_map_128, logical_variable_block_sizes_128, 128))


def block_sparse_attn_128_bshd(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_128: Tensor, logical_variable_block_sizes_128: Tensor
) -> calls.Result:
    return _attend(q, k, v, _of_map(logical_block_map_128, logical_variable_block_sizes_128, 128), token_axis=1)


def block_sparse_attn_256(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_256: Tensor, logical_variable_block_sizes_256: Tensor
) -> calls.Result:
    return _attend(q, k, v, _of_map(logical_block_map_256, logical_variable_block_sizes_256, 256))


def block_sparse_attn_256_bshd(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_256: Tensor, logical_variable_block_sizes_256: Tensor
) -> calls.Result:
    return _attend(q, k, v, _of_map(logical_block_map_256, logical_variable_block_sizes_256, 256), token_axis=1)


def block_sparse_attn_sm100a(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q2k_idx: Tensor,
    q2k_num: Tensor,
    variable_block_sizes: Tensor,
    need_lse: bool = True,
) -> calls.Result:
    blocks = Blocks(q2k_idx, q2k_num, size=_implied_size(k, variable_block_sizes), key_sizes=variable_block_sizes)
    return _attend(q, k, v, blocks, need_lse=bool(need_lse))


block_sparse_attn_ptx_blackwell = block_sparse_attn_sm100a


def block_sparse_attn_ptx_blackwell_op(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> calls.Result:
    return block_sparse_attn_sm100a(q, k, v, q2k_idx, q2k_num, variable_block_sizes)


def block_sparse_attn_ptx_blackwell_from_mask(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> calls.Result:
    blocks = _of_map(block_map, variable_block_sizes, _implied_size(k, variable_block_sizes))
    return _attend(q, k, v, blocks, need_lse=False)


def block_sparse_attn_sm121(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> calls.Result:
    return block_sparse_attn_sm100a(q, k, v, q2k_idx, q2k_num, variable_block_sizes, need_lse=False)


def is_supported(q: Tensor, variable_block_sizes: Tensor) -> bool:
    sizes = variable_block_sizes
    if q.dim() != 4 or q.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        return False
    if sizes.dim() != 1 or sizes.dtype not in (torch.int32, torch.int64) or sizes.device != q.device:
        return False
    return any(q.shape[2] == size * sizes.shape[0] for size in TILE_SIZES)


_ptx_blackwell_backward_is_supported = is_supported


def within_launch_limits(q: Tensor, num_blocks: int) -> bool:
    """anyattn's only limit is memory."""
    return True


def map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    if block_map.dim() != 4:
        raise ValueError(f"block_map has shape {tuple(block_map.shape)}; it must be (batch, heads, tiles, key tiles)")
    blocks = Blocks.from_mask(block_map.bool())
    unused = torch.arange(block_map.shape[3], device=block_map.device) >= blocks.counts[..., None]
    return blocks.indices.masked_fill(unused, -1), blocks.counts.contiguous()


def check_whole_tiles(name: str, tokens: int, size: int) -> None:
    if tokens % size:
        raise ValueError(f"{name} has {tokens} tokens; it must be padded to whole tiles of {size}")


def _of_map(block_map: Tensor, sizes: Tensor, size: int) -> Blocks:
    # The originals take a map of any dtype.
    return Blocks.from_mask(block_map.bool(), size=size, key_sizes=sizes)


def _implied_size(key: Tensor, sizes: Tensor) -> int:
    for size in TILE_SIZES:
        if key.dim() == 4 and key.shape[2] == size * sizes.numel():
            return size
    raise ValueError(
        f"k has shape {tuple(key.shape)}; it must be (batch, heads, tokens, size), with 64, 128 or 256 tokens for each "
        f"of the {sizes.numel()} entries of variable_block_sizes"
    )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, token_axis: int = 2, need_lse: bool = True
) -> calls.Result:
    calls.check_ranks(query, key, value, token_axis)
    check_whole_tiles("q", query.shape[token_axis], blocks.size)
    check_whole_tiles("k", key.shape[token_axis], blocks.size)
    call = calls.heads_first if token_axis == 2 else calls.tokens_first
    output, lse = call(query, key, value, blocks=blocks, return_lse=need_lse)
    return output, lse * _LOG2_E if need_lse else None
