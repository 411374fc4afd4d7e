"""fastvideo_kernel's tables of tile order, and its copy into that order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._routes.sparse_ops import TILE
from anyattn._spec.blocks import TILE_SIZES, tiles_in
from anyattn.hosts.stand_ins.calls import to_python
from anyattn.sparse import TileGrid, _steps

VSA_TILE_SIZE = (4, 4, 4)


def build_vsa_metadata(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int] = VSA_TILE_SIZE, device: torch.device | str = "cuda"
) -> dict[str, Any]:
    dit_seq_shape, tile_size = to_python("dit_seq_shape", dit_seq_shape), to_python("tile_size", tile_size)
    grid, size = TileGrid(dit_seq_shape, tile_size), math.prod(tile_size)
    if size not in TILE_SIZES:
        raise ValueError(f"tile_size is {tile_size!r}; its product must be 64, 128 or 256")
    tables = grid._tables(torch.device(device))
    occupied, in_tile_order = tables.slots.long().sort()
    return {
        "tile_partition_indices": in_tile_order,
        "reverse_tile_partition_indices": in_tile_order.argsort(),
        "variable_block_sizes": tables.sizes,
        "non_pad_index": occupied,
        "num_tiles": tuple([tiles_in(dit_seq_shape[axis], tile_size[axis]) for axis in range(3)]),
        "max_block_size": size,
    }


def tile_to_bhsd(
    x: Tensor, source_index: Tensor, out: Tensor, sequence: int, padded_sequence: int, heads: int, head_dim: int
) -> Tensor:
    batch = x.shape[0]
    for name, tensor, shape in (
        ("x", x, (batch, sequence, heads, head_dim)),
        ("source_index", source_index, (padded_sequence,)),
        ("out", out, (batch, heads, padded_sequence, head_dim)),
    ):
        if tuple(tensor.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; the other arguments make it {shape}")
    sources = source_index.to(x.device, torch.int32).contiguous()
    size = 1 if padded_sequence % 64 else 64
    return out.copy_(_steps.run(TILE, sources, x.transpose(1, 2), size=size, copied=1, pooled=0)[0])
