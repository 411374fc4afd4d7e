"""A small case of each step, on the CPU, with several blocks and a tail. A kernel's self-check runs on it."""

from __future__ import annotations

from typing import Any

import torch

from anyattn._routes.sparse_ops.programs import Pieces

Specimen = tuple[tuple["torch.Tensor | None", ...], dict[str, Any]]
"""A step's tensors and its options."""

_TOKENS, _TILES, _SIZE = 171, 3, 64
_ORDER = (0, 2, 1, 3)


class Maker:
    """Makes tensors that need the same kernel as `pieces` do, from a private generator."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._generator = torch.Generator("cpu").manual_seed(0)

    def gaussian(self, *shape: int) -> torch.Tensor:
        return torch.randn(2, 3, *shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def operand(self, tokens: int) -> torch.Tensor:
        return self.gaussian(tokens, 136 if self._pieces.wide else 37).to(self._pieces.dtype)

    def shuffled_slots(self) -> torch.Tensor:
        return torch.randperm(_TILES * _SIZE, generator=self._generator, dtype=torch.int32, device="cpu")


def tile(make: Maker) -> Specimen:
    sources = make.shuffled_slots()
    operands = [make.operand(_TOKENS) for _ in range(4)]
    return (sources.masked_fill(sources >= _TOKENS, -1), *operands), {"size": _SIZE, "copied": 4, "pooled": 3}


def untile(make: Maker) -> Specimen:
    tensors = (
        make.operand(_TILES * _SIZE),
        make.shuffled_slots()[:_TOKENS],
        make.operand(_TOKENS),
        make.operand(_TILES),
    )
    return tensors, {"size": _SIZE, "order": _ORDER}


def join(make: Maker) -> Specimen:
    tensors = (make.operand(_TOKENS), make.gaussian(_TOKENS), make.operand(_TOKENS), make.gaussian(_TOKENS))
    return tensors, {"order": _ORDER}


def select_top(make: Maker) -> Specimen:
    # Rounded, so that there are ties.
    return (make.gaussian(5, 1601).bfloat16().float(),), {"kept": 321}


def select_above(make: Maker) -> Specimen:
    options = {"size": _SIZE, "last_size": 9, "dense_keys": (20, 23), "dense_queries": (3, 4)}
    return (make.gaussian(5, 171), make.gaussian(5, 1)), options
