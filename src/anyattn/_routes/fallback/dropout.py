"""Dropout as a hash of a seed and a score's position, so that the backward pass recomputes it with no stored mask."""

from __future__ import annotations

import torch

_LOW_32_BITS = 2**32 - 1


def draw_seed(device: torch.device) -> torch.Tensor:
    return torch.randint(0, 2**31 - 1, (2,), device=device)


def dropped(seed: torch.Tensor, rows: torch.Tensor, keys: torch.Tensor, probability: float) -> torch.Tensor:
    """True for each dropped score. `rows` are flat indices over (batch, heads, queries), and broadcast with `keys`."""
    return _mix(_mix(_mix(rows + 1) + seed[0]) ^ _mix(keys + seed[1])) < round(probability * 2**32)


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """A 32-bit xorshift-multiply hash, in place on int64. Both factors are below 2^31, so nothing overflows."""
    bits &= _LOW_32_BITS
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits ^= bits >> shift
        bits *= factor
        bits &= _LOW_32_BITS
    bits ^= bits >> 15
    return bits
