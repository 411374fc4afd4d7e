"""Fake quantization by the recipes of `docs/nvfp4.md`: fp32 in, and fp32 out with the values that NVFP4 would hold.

Only elementwise fp32 operations are used, so torch's TF32 settings cannot change a bit.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

KEY_TILE = 64
_FASTVIDEO_KEY_TILE = 32
_BLOCK, _SAMPLES = 16, 256
_SIGNS, _BUTTERFLY_BITS = 0x7F4A7C15, (0, 1, 2, 5, 6, 3, 4)
_EXPONENT_BITS, _MIN_NORMAL = 0x7F800000, 2.0**-126


class _Format(NamedTuple):
    """A small floating-point format."""

    mantissa_bits: int
    min_normal: float
    largest: float

    def nearest(self, values: Tensor) -> Tensor:
        """Rounds to nearest, ties to even, and saturates."""
        values = values.clamp(-self.largest, self.largest)
        step = _floor_pow2(values).clamp_(min=self.min_normal).mul_(2.0**-self.mantissa_bits)
        return values.div_(step).round_().mul_(step)


_E2M1, _E4M3 = _Format(1, 1, 6), _Format(3, 2.0**-6, 448)
_E4M3_WITHOUT_UNDERFLOW = _E4M3._replace(min_normal=2.0**-120)


class Quantized(NamedTuple):
    """A score is `scale * (query . key * factor + bias)`. All tensors are fp32, and padding is 0."""

    query: Tensor
    key: Tensor
    value: Tensor
    factor: float = 1.0
    query_mean: Tensor | None = None
    """(batch, heads, 1, head dim), if the recipe subtracts the means of Q and K and rotates them."""
    bias: Tensor | None = None
    """(batch, heads, 1, keys): `query_mean . key`, which restores to the scores what was subtracted from Q."""


def quantize_operands(recipe: str, query: Tensor, key: Tensor, value: Tensor, real: Tensor, seen: Tensor) -> Quantized:
    """`real` and `seen` are (batch or 1, heads or 1, tokens, 1): the queries and the keys that are not padding."""
    # Contiguous, so that the order of later sums does not follow the caller's strides.
    kept = ((query, real), (key, seen), (value, seen))
    query, key, value = (operand.float().where(tokens, 0).contiguous() for operand, tokens in kept)
    if recipe == "fastvideo":
        return Quantized(_quantize_one_level(query), _quantize_one_level(key), _quantize_one_level(value))

    query_mean = _sampled_mean(query, real)
    query, key = (query - query_mean).where(real, 0), (key - _sampled_mean(key, seen)).where(seen, 0)
    bias = (query_mean.unflatten(1, (key.shape[1], -1)) * key[:, :, None]).sum(4).flatten(1, 2)[:, :, None]
    query, key_tiles = rotate(query), _in_tiles(rotate(key))
    key = _quantize_two_level(key_tiles, (3, 4)).flatten(2, 3)[:, :, : key.shape[2]]
    return Quantized(_quantize_two_level(query, (3,)), key, _quantize_v(value), 1 / query.shape[3], query_mean, bias)


def quantize_p(recipe: str, s: Tensor, row_max: Tensor, p: Tensor) -> Tensor:
    """`p` is `2 ** (s - row_max)`. Each row is a whole number of KV tiles, and its `row_max` is an integer."""
    if recipe != "fastvideo":
        return _quantize(p.float(), _E4M3_WITHOUT_UNDERFLOW).to(p.dtype)
    tiles = s.unflatten(3, (-1, _FASTVIDEO_KEY_TILE))
    running_max = tiles.amax(4, keepdim=True).cummax(3).values
    quantized = _quantize((tiles - running_max.masked_fill(running_max == -math.inf, 0)).exp2_().float(), _E4M3)
    return torch.mul(quantized, (running_max - row_max[..., None]).exp2_()).flatten(3)


def rotate(tokens: Tensor) -> Tensor:
    """Pads the head dim to 64 or 128, flips fixed signs, and applies an unnormalized Hadamard transform."""
    head_dim = tokens.shape[-1]
    return _hadamard(_flip_signs(pad(tokens, (0, (64 if head_dim <= 64 else 128) - head_dim))))


def rotate_back(tokens: Tensor, head_dim: int) -> Tensor:
    """The transpose of `rotate`."""
    return _flip_signs(_hadamard(tokens))[..., :head_dim]


def _flip_signs(tokens: Tensor) -> Tensor:
    channels = torch.arange(tokens.shape[-1], device=tokens.device)
    flipped = (torch.full_like(channels, _SIGNS) >> (channels // 32 * 8 + channels % 8)) & 1
    return tokens * (1 - 2 * flipped).to(tokens.dtype)


def _hadamard(tokens: Tensor) -> Tensor:
    for bit in _BUTTERFLY_BITS:
        if 2**bit < tokens.shape[-1]:
            low, high = tokens.unflatten(-1, (-1, 2, 2**bit)).unbind(-2)
            tokens = torch.stack((low + high, low - high), -2).flatten(-3)
    return tokens


def _sampled_mean(tokens: Tensor, counted: Tensor) -> Tensor:
    """The mean of up to 256 evenly spaced `counted` tokens, summed in the recipe's fixed order."""
    ranks = counted[..., 0].cumsum(2)
    total, sample_ids = ranks[..., -1:], torch.arange(_SAMPLES, device=tokens.device)
    sampled = total.clamp(1, _SAMPLES)
    token_ids = torch.searchsorted(ranks, (2 * sample_ids + 1) * total // (2 * sampled), right=True)
    token_ids = token_ids.clamp_(max=tokens.shape[2] - 1)[..., None]
    sums = tokens.gather(2, token_ids.expand(*tokens.shape[:2], -1, tokens.shape[3]))
    sums = sums.where(sums.isfinite() & (sample_ids < sampled)[..., None], 0) / _SAMPLES
    while sums.shape[2] > 1:
        sums = sums[:, :, 0::2] + sums[:, :, 1::2]
    return sums * (sums.new_full((), _SAMPLES) / sampled.float())[..., None]


def _quantize_v(value: Tensor) -> Tensor:
    """Blocks run along the keys. Each KV tile is then rescaled to keep its sum of magnitudes."""
    tiles = _in_tiles(value).mT
    outer = _outer_scale(tiles, (3, 4))
    scaled = tiles / outer
    quantized = _quantize(scaled, _E4M3)
    before, after = (side.abs().sum((3, 4), keepdim=True) for side in (scaled, quantized))
    correction = (before / after).masked_fill_(after == 0, 1)
    return quantized.mul_(outer).mul_(correction).mT.flatten(2, 3)[:, :, : value.shape[2]]


def _in_tiles(tokens: Tensor) -> Tensor:
    tiles = -(-tokens.shape[2] // KEY_TILE)
    return torch.unflatten(pad(tokens, (0, 0, 0, -tokens.shape[2] % KEY_TILE)), 2, (tiles, KEY_TILE))


def _outer_scale(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The power-of-two scale above the blocks' own. A NaN or infinity makes it infinite, and so the whole set NaN."""
    return _floor_pow2(values.abs().amax(axes, keepdim=True)).mul_(2.0**-10).clamp_(min=_MIN_NORMAL)


def _quantize_two_level(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    outer = _outer_scale(values, axes)
    return _quantize(values / outer, _E4M3).mul_(outer)


def _quantize_one_level(tokens: Tensor) -> Tensor:
    head_dim = tokens.shape[3]
    # Saturation would turn an overflow in the model into a plausible number.
    tokens = pad(tokens.where(tokens.isfinite(), math.nan), (0, -head_dim % _BLOCK))
    return _quantize(tokens, _E4M3)[..., :head_dim]


def _quantize(values: Tensor, scales: _Format) -> Tensor:
    """Rounds to e2m1 in blocks of 16 along the last axis, each with a scale in the format `scales`."""
    blocks = values.unflatten(-1, (values.shape[-1] // _BLOCK, _BLOCK))
    # On a GPU torch divides by a Python number through its reciprocal, which rounds twice.
    scale = scales.nearest(blocks.abs().amax(-1, keepdim=True) / values.new_full((), _E2M1.largest))
    return _E2M1.nearest(blocks / scale.masked_fill(scale == 0, 1)).mul_(scale).flatten(-2)


def _floor_pow2(values: Tensor) -> Tensor:
    """The largest power of two that is at most the magnitude, by masking off the sign and the mantissa."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
