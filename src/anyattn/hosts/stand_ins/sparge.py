"""SpargeAttn, whose package is `spas_sage_attn`. `pvthreshd` has no effect: every kept tile is computed in full."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn import Blocks
from anyattn._spec.blocks import tiles_in
from anyattn.hosts.stand_ins import calls
from anyattn.sparse import _similarity

__all__ = [
    "block_sparse_sage2_attn_cuda",
    "spas_sage2_attn_meansim_cuda",
    "spas_sage2_attn_meansim_topk_cuda",
    "spas_sage_attn_meansim_cuda",
    "spas_sage_attn_meansim_topk_cuda",
]

PerHead = float | Tensor

_TILE = 64
_TILE_SHAPES = ((128, 64), (64, 128))
"""Queries by keys. The original has the second on Hopper, and callers choose by their GPU."""


def block_sparse_sage2_attn_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_id: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    smooth_k: bool = True,
    pvthreshd: PerHead = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_sparsity: bool = False,
) -> Any:
    tensors = _heads_first(q, k, v, tensor_layout)
    if not isinstance(mask_id, Tensor):
        raise TypeError(f"mask_id is {mask_id!r}; it must be a tensor of (batch, heads, query tiles, key tiles)")
    kept = mask_id != 0
    tile_shape = _tile_shape(kept, *tensors[:2])
    if attention_sink:
        kept[..., 0] = True
    options = {"precision": "fp8", "dropout_p": dropout_p, "scale": scale}
    output = _attend(tensors, _blocks(kept, tile_shape, *tensors[:2]), tensor_layout, output_dtype, options)
    return (output, 1 - kept.float().mean().item()) if return_sparsity else output


def _by_mass(name: str, precision: str) -> Any:
    by_share = _by_share(name, precision)

    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        smooth_k: bool = True,
        simthreshd1: PerHead = 0.6,
        cdfthreshd: PerHead = 0.98,
        pvthreshd: PerHead = 50,
        attention_sink: bool = False,
        tensor_layout: str = "HND",
        output_dtype: torch.dtype = torch.float16,
        return_sparsity: bool = False,
    ) -> Any:
        head = (q, k, v, attn_mask, dropout_p, is_causal, scale, smooth_k, simthreshd1, cdfthreshd)
        return by_share(*head, None, pvthreshd, attention_sink, tensor_layout, output_dtype, return_sparsity)

    function.__name__ = function.__qualname__ = name
    return function


def _by_share(name: str, precision: str) -> Any:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        smooth_k: bool = True,
        simthreshd1: PerHead = -0.1,
        cdfthreshd: PerHead | None = None,
        topk: PerHead | None = 0.5,
        pvthreshd: PerHead = 50,
        attention_sink: bool = False,
        tensor_layout: str = "HND",
        output_dtype: torch.dtype = torch.float16,
        return_sparsity: bool = False,
    ) -> Any:
        tensors = query, key, _ = _heads_first(q, k, v, tensor_layout)
        if (cdfthreshd is None) == (topk is None):
            raise ValueError(f"cdfthreshd is {cdfthreshd} and topk is {topk}; exactly one of them must be None")
        options = {"precision": precision, "dropout_p": dropout_p, "scale": scale, "is_causal": bool(is_causal)}
        if attn_mask is not None:
            # The choice of tiles knows no mask, and could leave a row with only hidden keys.
            output = _attend(tensors, None, tensor_layout, output_dtype, {**options, "attn_mask": attn_mask})
            return (output, 0.0) if return_sparsity else output
        kept, visible = _similarity.choose_tiles(
            *tensors,
            similarity=_per_head("simthreshd1", simthreshd1, query),
            mass=None if cdfthreshd is None else _per_head("cdfthreshd", cdfthreshd, query),
            share=None if topk is None else _per_head("topk", topk, query),
            scale=calls.to_python("scale", scale),
            is_causal=bool(is_causal),
            centre_keys=bool(smooth_k),
        )
        if attention_sink:
            kept[..., :1] = True
        blocks = _blocks(kept, _similarity.TILE_SHAPE, query, key)
        output = _attend(tensors, blocks, tensor_layout, output_dtype, options)
        return (output, 1 - (kept.sum() / visible.expand_as(kept).sum()).item()) if return_sparsity else output

    function.__name__ = function.__qualname__ = name
    return function


spas_sage_attn_meansim_cuda = _by_mass("spas_sage_attn_meansim_cuda", "int8")
spas_sage2_attn_meansim_cuda = _by_mass("spas_sage2_attn_meansim_cuda", "fp8")
spas_sage_attn_meansim_topk_cuda = _by_share("spas_sage_attn_meansim_topk_cuda", "int8")
spas_sage2_attn_meansim_topk_cuda = _by_share("spas_sage2_attn_meansim_topk_cuda", "fp8")


def _heads_first(query: Tensor, key: Tensor, value: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(layout, str) or layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout is {layout!r}; it must be 'HND' or 'NHD'")
    calls.check_ranks(query, key, value, token_axis=2 if layout == "HND" else 1)
    # The original casts K and V itself, so its callers may mix dtypes.
    tensors = query, key.to(query.dtype), value.to(query.dtype)
    query, key, value = tensors if layout == "HND" else (tensor.transpose(1, 2) for tensor in tensors)
    return query, key, value


def _per_head(name: str, given: PerHead, query: Tensor) -> Tensor:
    heads = query.shape[1]
    if not isinstance(given, Tensor):
        return torch.full((heads,), given, dtype=torch.float32, device=query.device)
    if tuple(given.shape) not in ((), (heads,)):
        raise ValueError(f"{name} has shape {tuple(given.shape)}; it must be one number, or ({heads},)")
    return given.detach().to(query.device, torch.float32).expand(heads)


def _tile_shape(mask: Tensor, query: Tensor, key: Tensor) -> tuple[int, int]:
    """The mask's shape tells: where both tilings have the same, there is only one tile."""
    shapes = [(tiles_in(query.shape[2], rows), tiles_in(key.shape[2], columns)) for rows, columns in _TILE_SHAPES]
    for tile_shape, shape in zip(_TILE_SHAPES, shapes, strict=True):
        if mask.dim() == 4 and tuple(mask.shape[2:]) == shape:
            return tile_shape
    raise ValueError(
        f"mask_id has shape {tuple(mask.shape)}; for {query.shape[2]} queries and {key.shape[2]} keys it must be "
        f"(batch, heads) and then {shapes[0]} for tiles of 128 x 64, or {shapes[1]} for tiles of 64 x 128"
    )


def _blocks(kept: Tensor, tile_shape: tuple[int, int], query: Tensor, key: Tensor) -> Blocks:
    for axis, size, tensor in zip((2, 3), tile_shape, (query, key), strict=True):
        if size != _TILE:
            kept = kept.repeat_interleave(size // _TILE, axis).narrow(axis, 0, tiles_in(tensor.shape[2], _TILE))
    return Blocks.from_mask(kept, size=_TILE)


def _attend(
    tensors: tuple[Tensor, Tensor, Tensor], blocks: Blocks | None, layout: str, dtype: torch.dtype, options: Any
) -> Tensor:
    numbers = {name: calls.to_python(name, options[name]) for name in ("dropout_p", "scale")}
    output = calls.heads_first(*tensors, blocks=blocks, **{**options, **numbers})[0]
    # Under its default, fp16, the original returns bf16 for bf16.
    if dtype is not None and (dtype, output.dtype) != (torch.float16, torch.bfloat16):
        output = output.to(dtype)
    # Callers use `.view` on the original's output, which is contiguous with the heads first.
    return output.contiguous() if layout == "HND" else output.transpose(1, 2)
