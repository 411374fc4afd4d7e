"""Random inputs that are the same in every run."""

from __future__ import annotations

import torch

from anyattn.cli.shapes import DTYPES, Shape

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name])
    return dtype


def generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(0)


def gaussians(shape: Shape, device: torch.device) -> Inputs:
    """Query, key and value of unit variance, on which the error limits are defined."""
    source, dtype = generator(device), torch_dtype(shape.dtype)

    def draw(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(shape.batch, heads, tokens, shape.size, generator=source, device=device, dtype=dtype)

    return draw(shape.heads, shape.queries), draw(shape.key_heads, shape.keys), draw(shape.key_heads, shape.keys)
