"""On a kind of card that the kernels have never run on, those of a recipe are first compared with the torch route."""

from __future__ import annotations

import dataclasses

import torch

from anyattn._core import self_check
from anyattn._jit.launch import Device
from anyattn._routes import cuda
from anyattn._routes.cuda.arrays import is_16b_aligned
from anyattn._routes.fallback import qat as by_torch
from anyattn._spec.blocks import tiles_in
from anyattn._spec.call import Call, Layout, QatPasses, Tensors

# Both routes round the operands alike. They differ by the kernels' bf16, and by the few weights that a last bit flips.
_LIMIT = 0.02
_BATCH, _KEY_HEADS, _QUERIES, _KEYS = 2, 2, 299, 406
_RESULTS = ("output", "unrounded output", "log-sum-exp", "query's gradient", "key's gradient", "value's gradient")


def examine(like: Call, route: str, device: Device) -> str:
    call, tensors = specimen(like)
    found = _results(cuda.qat_plan(call, device.card, route).passes(device), tensors)
    wide = Tensors._make(map(self_check.widened, tensors))
    truths = _results(by_torch.passes(self_check.described(call, wide)), wide)
    for name, got, true in zip(_RESULTS, found, truths, strict=True):
        error = float((got.cpu().double() - true.double()).norm() / true.double().norm())
        if not error <= _LIMIT:
            return f"the {name} of {route} for {call.recipe} is off by {error:.1e}, where {_LIMIT:.1e} is allowed"
    return self_check.PASSED


def _results(passes: QatPasses, tensors: Tensors) -> list[torch.Tensor]:
    output, smooth, lse = passes.forward(tensors)
    upstream = torch.arange(output.numel(), device=output.device).remainder(7).sub(3).view(output.shape)
    # An error in the LSE is a relative one in the sum, which is 0 for an empty row.
    return [output, smooth, lse.exp(), *passes.backward(tensors, smooth, lse, upstream.to(output.dtype))]


def specimen(like: Call) -> tuple[Call, Tensors]:
    """A small call that needs the same kernels: several tiles and a tail, and operands whose centres matter."""
    generator = torch.Generator("cpu").manual_seed(0)

    def operand(layout: Layout, heads: int, tokens: int) -> torch.Tensor:
        size, start = layout.shape[3], 0 if is_16b_aligned(layout) else 1
        shape = (_BATCH, heads, tokens, size + 8 - size % 8)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.5
        return values.to(like.device, like.dtype)[..., start : start + size]

    def integers(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=like.device)

    tensors = Tensors(
        operand(like.query, _KEY_HEADS * (1 if like.heads == like.key_heads else 2), _QUERIES),
        operand(like.key, _KEY_HEADS, _KEYS),
        operand(like.value, _KEY_HEADS, _KEYS),
    )
    if like.output.strides[3] != 1:
        tensors = tensors._replace(query=tensors.query.mT.contiguous().mT)
    blocks = like.blocks
    if blocks:
        lists, width = range(tiles_in(_QUERIES, blocks.size)), tiles_in(_KEYS, blocks.size)
        sizes = [blocks.size - 5 * (tile % 2) for tile in range(width)]
        # Each list runs backwards, and all but the first lack the first tile.
        tensors = tensors._replace(
            block_indices=integers(*[*reversed(range(width))] * len(lists)).view(1, 1, -1, width),
            block_counts=integers(*(width - (row > 0) for row in lists)).view(1, 1, -1),
            key_sizes=integers(*sizes),
            query_sizes=integers(*reversed(sizes[: len(lists)])),
        )
        blocks = blocks._replace(batch=1, heads=1, width=width, has_key_sizes=True, has_query_sizes=True)
    call = dataclasses.replace(
        self_check.described(like, tensors), blocks=blocks, scale=like.head_dim**-0.5, window_right=0
    )
    return call, tensors
