"""The self-check's inputs: small calls that need the same kernels as a real one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyattn._routes.cuda import Variant
from anyattn._routes.cuda.arrays import is_16b_aligned
from anyattn._spec.blocks import tiles_in
from anyattn._spec.call import BlockShape, Call, Layout, Tensors

_BATCH, _HEADS, _KEY_HEADS = 2, 4, 2


class Probe:
    """Makes tensors for a call like `like`, from a private generator. `tables` gathers further fields of `Tensors`."""

    def __init__(self, like: Call, heads: int) -> None:
        self._like, self._heads = like, heads
        self._generator = torch.Generator("cpu").manual_seed(0)
        self.tables: dict[str, Any] = {}

    def gaussian(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self._like.device)

    def integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._like.device)

    def operand(self, like: Layout, batch: int, heads: int, tokens: int, mean: float = 0.0) -> Tensor:
        """Its rows are aligned only if those of `like` are, since unaligned ones need one more kernel."""
        head_dim, start = like.shape[3], 0 if is_16b_aligned(like) else 1
        values = self.gaussian(batch, heads, tokens, head_dim + 8 - head_dim % 8) + mean
        return values.to(like.dtype)[..., start : start + head_dim]

    def per_head(self, table: str, from_gaussians: Callable[[Tensor], Tensor]) -> None:
        self.tables[table] = from_gaussians(self.gaussian(1, self._heads))

    def blocks(self, queries: int, keys: int, *, with_query_sizes: bool) -> BlockShape | None:
        """Each list runs backwards, all but the first lack the first tile, and every other tile has padding."""
        if self._like.blocks is None:
            return None
        size = self._like.blocks.size
        lists, width = tiles_in(queries, size), tiles_in(keys, size)
        sizes = [size - 5 * (tile % 2) for tile in range(width)]
        self.tables |= {
            "block_indices": self.integers(*[*reversed(range(width))] * lists).view(1, 1, -1, width),
            "block_counts": self.integers(*(width - (row > 0) for row in range(lists))).view(1, 1, -1),
            "key_sizes": self.integers(*sizes),
            "query_sizes": self.integers(*reversed(sizes[:lists])) if with_query_sizes else None,
        }
        return BlockShape(size, 1, 1, width, has_key_sizes=True, has_query_sizes=with_query_sizes)


def attention_probe(like: Call, variant: Variant, queries: int = 171) -> tuple[Call, Tensors]:
    """It has several tiles and a tail, grouped heads, a causal diagonal, padded keys and sinks."""
    if like.page_table is not None:
        return paged_probe(like, variant)
    packed = like.sequences is not None
    queries, keys = (13, 1110) if variant.decoding else (queries, 406)
    queries = keys if like.gathered else queries
    batch, sequences = (1, _BATCH) if packed else (_BATCH, 1)
    # The rows of a head share much of their error, so a head of few channels is too small a sample.
    heads, key_heads = (count * -(-8 // like.head_dim_v) for count in (_HEADS, _KEY_HEADS))
    make = Probe(like, heads)

    if like.mask is not None:
        # With aligned rows both ways of reading it run: 16 bytes at a time in whole tiles, and by element in the tail.
        mask = make.gaussian(batch, 1, queries if variant.mask_has_rows else 1, keys + -keys % 16) / 2
        mask[..., :128], mask[..., 128:256] = -torch.inf, 0
        make.tables["mask"] = (mask > -0.25 if like.mask.dtype == torch.bool else mask.to(like.mask.dtype))[..., :keys]
    query = make.operand(like.query, batch, heads, sequences * queries)
    key, value = (make.operand(layout, batch, key_heads, sequences * keys) for layout in (like.key, like.value))
    mods = tuple(mod.probe(make) for mod in like.mods)
    blocks = make.blocks(queries, keys, with_query_sizes=False)
    tensors = Tensors(
        query,
        key,
        value,
        key_lengths=make.integers(keys, keys - 37),
        sinks=make.gaussian(heads),
        cu_seqlens_q=make.integers(0, queries - 9, 2 * queries) if packed else None,
        cu_seqlens_k=make.integers(0, keys, 2 * keys) if packed else None,
        sources=make.integers(*reversed(range(keys))) if like.gathered else None,
        **make.tables,
    )
    call = replace(
        _on(like, tensors),
        blocks=blocks,
        mods=mods,
        dropout_p=0.25 if like.dropout_p else 0.0,
        scale=like.head_dim**-0.5,
        window_left=None,
        window_right=0,
        bottom_right=True,
        has_key_lengths=True,
        has_sinks=True,
        sequences=_BATCH if packed else None,
        longest=(queries + 9, keys) if packed else None,
        return_lse=True,
    )
    return call, tensors


def paged_probe(like: Call, variant: Variant) -> tuple[Call, Tensors]:
    """Likewise, with the pages of two sequences in turn and backwards."""
    assert like.page_table is not None
    queries, keys = (13, 1110) if variant.decoding else (171, 406)
    size = like.key.shape[2] if like.page_table.shape[1] > 1 else keys
    columns = tiles_in(keys, size)
    heads, key_heads = (count * -(-8 // like.head_dim_v) for count in (_HEADS, _KEY_HEADS))
    make = Probe(like, heads)
    query = make.operand(like.query, 1, heads, _BATCH * queries)
    key, value = (make.operand(layout, _BATCH * columns, key_heads, size) for layout in (like.key, like.value))
    mods = tuple(mod.probe(make) for mod in like.mods)
    table = make.integers(*reversed(range(_BATCH * columns))).view(columns, _BATCH).T.contiguous()
    lengths, offsets = make.integers(keys, keys - 37), make.integers(0, queries - 9, _BATCH * queries)
    tables = {"sinks": make.gaussian(heads), "cu_seqlens_q": offsets, "page_table": table, **make.tables}
    tensors = Tensors(query, key, value, key_lengths=lengths, **tables)
    features: dict[str, Any] = {"has_key_lengths": True, "has_sinks": True, "return_lse": True, "mods": mods}
    features |= {"window_left": None, "window_right": 0, "bottom_right": True, "scale": like.head_dim**-0.5}
    return replace(_on(like, tensors), page_table=Layout.of(table), sequences=_BATCH, **features), tensors


def clustered_probe(like: Call) -> tuple[Call, Tensors]:
    """For skipping tiles. Each query attends to the keys of its own cluster, and the clusters are interleaved."""
    tokens, clusters = 2150, 8
    make = Probe(like, _KEY_HEADS)
    # Points on a circle, which even two channels can tell apart.
    angles = torch.arange(tokens, device=like.device)[:, None] * (2 * torch.pi / clusters)
    centres = 2 * (angles + torch.arange(like.head_dim, device=like.device) * (torch.pi / 2)).cos()
    query, key = (make.operand(layout, 1, heads, tokens) for layout, heads in ((like.query, 2), (like.key, 1)))
    value = make.operand(like.value, 1, 1, tokens)
    for operand in (query, key):
        operand.mul_(0.25).add_(centres)
    value.mul_(0.25).add_(centres[:, :1] + 3)
    mask = None
    if like.mask is not None:
        seen = (torch.arange(tokens, device=like.device) % 100 > 0).view(1, 1, 1, tokens)
        mask = seen if like.mask.dtype == torch.bool else seen.to(like.mask.dtype).log()
    tensors = Tensors(query, key, value, mask, key_lengths=make.integers(tokens - 37))
    return replace(_on(like, tensors), scale=8 / like.head_dim, has_key_lengths=True), tensors


def qat_probe(like: Call) -> tuple[Call, Tensors]:
    """It has several tiles and a tail, a causal diagonal, and operands whose means matter."""
    queries, keys, heads = 299, 406, _KEY_HEADS if like.heads == like.key_heads else _HEADS
    make = Probe(like, heads)
    query = make.operand(like.query, _BATCH, heads, queries, mean=0.5)
    key, value = (make.operand(layout, _BATCH, _KEY_HEADS, keys, mean=0.5) for layout in (like.key, like.value))
    if like.output.strides[3] != 1:
        query = query.mT.contiguous().mT
    blocks = make.blocks(queries, keys, with_query_sizes=True)
    tensors = Tensors(query, key, value, **make.tables)
    return replace(_on(like, tensors), blocks=blocks, scale=like.head_dim**-0.5, window_right=0), tensors


def in_float64(call: Call, tensors: Tensors) -> tuple[Call, Tensors]:
    """The same call on the CPU, where no setting of torch's makes a matmul less exact."""
    wide = Tensors._make(
        None if tensor is None else tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()
        for tensor in tensors
    )
    return _on(call, wide), wide


def upstream_for(output: Tensor) -> Tensor:
    """A gradient that every dtype holds exactly."""
    return torch.arange(output.numel(), device=output.device).remainder(7).sub(3).view(output.shape).to(output.dtype)


def _on(call: Call, tensors: Tensors) -> Call:
    query, key, value = map(Layout.of, (tensors.query, tensors.key, tensors.value))
    mask = None if tensors.mask is None else Layout.of(tensors.mask)
    return replace(call, device=tensors.query.device, query=query, key=key, value=value, mask=mask)
