"""The roundings of `docs/nvfp4.md`. They use elementwise fp32 alone, which no setting of torch's makes less exact."""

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
_EXPONENT_BITS, _LEAST_NORMAL = 0x7F800000, 2.0**-126


class _Format(NamedTuple):
    mantissa_bits: int
    least_normal: float
    largest: float

    def nearest(self, values: Tensor) -> Tensor:
        values = values.clamp(-self.largest, self.largest)
        step = _power_below(values).clamp_(min=self.least_normal).mul_(2.0**-self.mantissa_bits)
        return values.div_(step).round_().mul_(step)


_E2M1, _E4M3 = _Format(1, 1, 6), _Format(3, 2.0**-6, 448)
_E4M3_WITHOUT_UNDERFLOW = _E4M3._replace(least_normal=2.0**-120)


class Rounded(NamedTuple):
    """A score is `scale * (query . key * factor + bias)`. All is fp32, and padding is 0."""

    query: Tensor
    key: Tensor
    value: Tensor
    factor: float = 1.0
    query_centre: Tensor | None = None
    """(batch, heads, 1, size), if queries and keys were centred and rotated."""
    bias: Tensor | None = None
    """(batch, heads, 1, keys)."""


def round_operands(recipe: str, query: Tensor, key: Tensor, value: Tensor, real: Tensor, seen: Tensor) -> Rounded:
    """`real` and `seen` are (batch or 1, heads or 1, tokens, 1): the queries and the keys that are not padding."""
    # Contiguous, so that the order of later sums does not follow the caller's strides.
    kept = ((query, real), (key, seen), (value, seen))
    query, key, value = (operand.float().where(tokens, 0).contiguous() for operand, tokens in kept)
    if recipe == "fastvideo":
        return Rounded(_without_outer_scale(query), _without_outer_scale(key), _without_outer_scale(value))

    query_centre = _centre(query, real)
    query, key = (query - query_centre).where(real, 0), (key - _centre(key, seen)).where(seen, 0)
    bias = (query_centre.unflatten(1, (key.shape[1], -1)) * key[:, :, None]).sum(4).flatten(1, 2)[:, :, None]
    query, key_tiles = rotate(query), _in_tiles(rotate(key))
    key = _with_outer_scale(key_tiles, (3, 4)).flatten(2, 3)[:, :, : key.shape[2]]
    return Rounded(_with_outer_scale(query, (3,)), key, _round_values(value), 1 / query.shape[3], query_centre, bias)


def round_weights(recipe: str, scores: Tensor, peak: Tensor, weights: Tensor) -> Tensor:
    """`weights` is `2 ** (scores - peak)`, with whole key tiles in each row and an integer for its peak."""
    if recipe != "fastvideo":
        return _quantize(weights.float(), _E4M3_WITHOUT_UNDERFLOW).to(weights.dtype)
    tiles = scores.unflatten(3, (-1, _FASTVIDEO_KEY_TILE))
    running = tiles.amax(4, keepdim=True).cummax(3).values
    rounded = _quantize((tiles - running.masked_fill(running == -math.inf, 0)).exp2_().float(), _E4M3)
    return torch.mul(rounded, (running - peak[..., None]).exp2_()).flatten(3)


def rotate(tokens: Tensor) -> Tensor:
    size = tokens.shape[-1]
    return _butterflies(_flip_signs(pad(tokens, (0, (64 if size <= 64 else 128) - size))))


def rotate_back(tokens: Tensor, size: int) -> Tensor:
    """The transpose of `rotate`."""
    return _flip_signs(_butterflies(tokens))[..., :size]


def _flip_signs(tokens: Tensor) -> Tensor:
    channels = torch.arange(tokens.shape[-1], device=tokens.device)
    flipped = (torch.full_like(channels, _SIGNS) >> (channels // 32 * 8 + channels % 8)) & 1
    return tokens * (1 - 2 * flipped).to(tokens.dtype)


def _butterflies(tokens: Tensor) -> Tensor:
    for bit in _BUTTERFLY_BITS:
        if 2**bit < tokens.shape[-1]:
            low, high = tokens.unflatten(-1, (-1, 2, 2**bit)).unbind(-2)
            tokens = torch.stack((low + high, low - high), -2).flatten(-3)
    return tokens


def _centre(tokens: Tensor, counted: Tensor) -> Tensor:
    ranks = counted[..., 0].cumsum(2)
    total, numbers = ranks[..., -1:], torch.arange(_SAMPLES, device=tokens.device)
    sampled = total.clamp(1, _SAMPLES)
    places = torch.searchsorted(ranks, (2 * numbers + 1) * total // (2 * sampled), right=True)
    places = places.clamp_(max=tokens.shape[2] - 1)[..., None]
    sums = tokens.gather(2, places.expand(*tokens.shape[:2], -1, tokens.shape[3]))
    sums = sums.where(sums.isfinite() & (numbers < sampled)[..., None], 0) / _SAMPLES
    while sums.shape[2] > 1:
        sums = sums[:, :, 0::2] + sums[:, :, 1::2]
    return sums * (sums.new_full((), _SAMPLES) / sampled.float())[..., None]


def _round_values(value: Tensor) -> Tensor:
    tiles = _in_tiles(value).mT
    outer = _outer_scale(tiles, (3, 4))
    scaled = tiles / outer
    rounded = _quantize(scaled, _E4M3)
    before, after = (side.abs().sum((3, 4), keepdim=True) for side in (scaled, rounded))
    gain = (before / after).masked_fill_(after == 0, 1)
    return rounded.mul_(outer).mul_(gain).mT.flatten(2, 3)[:, :, : value.shape[2]]


def _in_tiles(tokens: Tensor) -> Tensor:
    tiles = -(-tokens.shape[2] // KEY_TILE)
    return torch.unflatten(pad(tokens, (0, 0, 0, -tokens.shape[2] % KEY_TILE)), 2, (tiles, KEY_TILE))


def _outer_scale(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Infinite for a set that is not finite, which makes all of it NaN."""
    return _power_below(values.abs().amax(axes, keepdim=True)).mul_(2.0**-10).clamp_(min=_LEAST_NORMAL)


def _with_outer_scale(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    outer = _outer_scale(values, axes)
    return _quantize(values / outer, _E4M3).mul_(outer)


def _without_outer_scale(tokens: Tensor) -> Tensor:
    size = tokens.shape[3]
    # Saturation would turn an overflow in the model into a plausible number.
    tokens = pad(tokens.where(tokens.isfinite(), math.nan), (0, -size % _BLOCK))
    return _quantize(tokens, _E4M3)[..., :size]


def _quantize(values: Tensor, scales: _Format) -> Tensor:
    """In blocks along the last axis."""
    blocks = values.unflatten(-1, (values.shape[-1] // _BLOCK, _BLOCK))
    # On a GPU torch divides by a Python number through its reciprocal, which rounds twice.
    scale = scales.nearest(blocks.abs().amax(-1, keepdim=True) / values.new_full((), _E2M1.largest))
    return _E2M1.nearest(blocks / scale.masked_fill(scale == 0, 1)).mul_(scale).flatten(-2)


def _power_below(values: Tensor) -> Tensor:
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
