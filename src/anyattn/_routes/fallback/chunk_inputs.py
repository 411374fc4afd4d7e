"""Iterates over a call's chunks, dense, packed or block-sparse, and gives each its Q, K and V in the compute dtype."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from anyattn._routes.fallback import block_chunks, dense_chunks, packed_chunks, packed_tiles
from anyattn._routes.fallback.dense_chunks import DenseChunk
from anyattn._routes.fallback.key_range import KeyRange
from anyattn._routes.fallback.softmax import Chunk
from anyattn._spec.call import Call, Tensors, require_features

FEATURES = frozenset(
    {"mask", "causal", "window", "packed", "blocks", "gathered", "key_lengths", "sinks", "dropout", "return_lse"}
    | {"gradients", "forward_mode", "deterministic"}
)
"""What the `torch` route computes in chunks, beside every `Mod`."""


def chunks_of(
    call: Call, tensors: Tensors, key_range: KeyRange, may_pad_rows: bool = True
) -> Iterator[tuple[Chunk, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Each chunk with its Q, K and V. Grouped K and V heads are repeated, one for each query head."""
    require_features(call.built_in_features, FEATURES | {"qat"})  # `qat.py` has rounded its operands already.
    dtype = compute_dtype(call)
    if key_range.lists is not None:
        for chunk in block_chunks.chunks(call, key_range.lists):
            yield chunk, *chunk.operands(call, tensors, dtype)
        return
    if may_pad_rows and (tiles := packed_tiles.tiles_of(call, key_range)) is not None:
        for part in packed_chunks.chunks(call, tiles):
            if isinstance(part, DenseChunk):
                key, value = (repeat_kv_heads(call, x[:, :, part.keys], part.heads).to(dtype) for x in tensors[1:3])
                yield part, tensors.query[part.row_index()].to(dtype), key, value
            else:
                yield part, *part.operands(call, tensors, dtype)
        return
    bands = dense_chunks.bands_of(call, key_range)
    for batch, heads in dense_chunks.head_groups(call, bands):
        key, value = (
            repeat_kv_heads(call, operand[batch], heads).to(dtype) for operand in (tensors.key, tensors.value)
        )
        for rows, keys in bands:
            query = tensors.query[batch, heads, rows].to(dtype)
            yield DenseChunk(batch, heads, rows, keys), query, key[:, :, keys], value[:, :, keys]


def repeat_kv_heads(call: Call, operand: torch.Tensor, heads: slice) -> torch.Tensor:
    if operand.shape[1] == call.heads:
        return operand[:, heads]
    return operand.index_select(1, dense_chunks.kv_head_ids(call, operand, heads))


def compute_dtype(call: Call) -> torch.dtype:
    """fp32, or fp64 if the inputs are fp64 or torch is set to round fp32 matmuls to TF32 or bf16.

    That setting is shared by all threads, so it is worked around and not changed.
    """
    # TF32 is harmless for 16-bit inputs: it holds them exactly, and rounds P no more than a fused kernel does.
    at_risk = call.device.type == "cpu" or (call.device.type == "cuda" and call.dtype == torch.float32)
    if call.dtype == torch.float64 or (at_risk and _rounds_fp32_matmuls(call.device)):
        return torch.float64
    return torch.float32


def _rounds_fp32_matmuls(device: torch.device) -> bool:
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    try:
        return backend.matmul.fp32_precision in ("tf32", "bf16")
    except AttributeError:  # Before torch 2.9 there is one setting for all backends.
        return torch.get_float32_matmul_precision() != "highest"
