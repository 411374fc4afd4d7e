"""docs/nvfp4.md written out in torch, for (batch, heads, tokens, size) inputs. It shares no code with anyattn.

Operands are prepared in fp32, as the page fixes them. Scores and products are float64.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from support import reference

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
BLOCK, KEY_TILE, FASTVIDEO_KEY_TILE, SAMPLES = 16, 64, 32, 256
SIGNS, ROTATION_BITS = 0x7F4A7C15, (0, 1, 2, 5, 6, 3, 4)


# The quantizer


class Quantized(NamedTuple):
    codes: torch.Tensor
    """uint8 (..., elements): e2m1, with the sign in bit 3. A negative number that rounds to zero keeps its sign."""
    scales: torch.Tensor
    """fp32 (..., blocks)."""
    outer: torch.Tensor
    """fp32, and broadcasts to both."""

    @property
    def scale_codes(self):
        return self.scales.to(torch.float8_e4m3fn).view(torch.uint8)

    @property
    def values(self):
        """φ(x), in float64."""
        grid = torch.tensor([*E2M1, *(-x for x in E2M1)], dtype=torch.float64, device=self.codes.device)
        return grid[self.codes.long()] * self.scales.double().repeat_interleave(BLOCK, -1) * self.outer.double()


def quantize(x, outer=1.0, *, underflow=True):
    """Blocks run along the last axis. Without `underflow`, a scale has three mantissa bits however small it is."""
    outer = torch.as_tensor(outer, dtype=torch.float32, device=x.device)
    y = _divide(x.float(), outer).unflatten(-1, (-1, BLOCK))
    scales = _to_e4m3(_divide(y.abs().amax(-1, keepdim=True), 6), -6 if underflow else -123)
    codes = _to_e2m1(_divide(y, scales).where(scales != 0, 0))
    return Quantized(codes.flatten(-2), scales.squeeze(-1), outer)


def outer_of(x, dims):
    """One for each set, whose elements lie along `dims`."""
    largest = x.abs().amax(dims, keepdim=True)
    exponent = (torch.frexp(largest).exponent - 11).where(largest != 0, -126).clamp(min=-126)
    return _power_of_two(exponent).where(largest.isfinite(), math.nan)


def _divide(x, divisor):
    """By a Python number, torch would multiply with the reciprocal."""
    return x / torch.as_tensor(divisor, dtype=x.dtype, device=x.device).expand_as(x)


def _power_of_two(exponent):
    return ((exponent.int() + 127) << 23).view(torch.float32)


def _to_e4m3(magnitude, least_exponent):
    magnitude = magnitude.clamp(max=448)
    step = _power_of_two((torch.frexp(magnitude).exponent - 1).clamp(least_exponent, 8) - 3)
    return (magnitude / step).round() * step


def _to_e2m1(x):
    codes, magnitude = x.signbit().to(torch.uint8) * 8, x.abs()
    for below in range(7):
        tie = (E2M1[below] + E2M1[below + 1]) / 2
        codes += magnitude >= tie if below % 2 else magnitude > tie
    return codes


# Queries, keys and values


def centre(x, counted):
    """(batch, heads, 1, size) from the tokens that the bool `counted`, (batch, heads, tokens), names."""
    n = counted.sum(-1, keepdim=True)
    m = n.clamp(1, SAMPLES)
    i = torch.arange(SAMPLES, device=x.device)
    tokens = torch.searchsorted(counted.cumsum(-1), (2 * i + 1) * n // (2 * m) + 1).clamp(max=x.shape[2] - 1)
    samples = x.gather(2, tokens[..., None].expand(-1, -1, -1, x.shape[3]))
    sums = samples.where(samples.isfinite() & (i < n)[..., None], 0) / SAMPLES
    for _ in range(8):
        sums = sums[:, :, 0::2] + sums[:, :, 1::2]
    return sums * _divide(torch.full_like(m, SAMPLES).float(), m)[..., None]


def rotate(x):
    size = x.shape[-1]
    x = x * x.new_tensor([-1 if SIGNS >> (8 * (c // 32) + c % 8) & 1 else 1 for c in range(size)])
    for bit in ROTATION_BITS:
        if 1 << bit < size:
            a, b = x.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
            x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x


class Operands(NamedTuple):
    """What `nvfp4-v1` makes of the inputs. D is 64 or 128."""

    query: Quantized
    """(batch, heads, queries, D)."""
    key: Quantized
    """(batch, key heads, key tiles, 64, D)."""
    value: Quantized
    """(batch, key heads, key tiles, value size, 64), without the gain."""
    gain: torch.Tensor
    """g, as float64 (batch, key heads, key tiles, 1, 1)."""
    query_centre: torch.Tensor
    key_centre: torch.Tensor


def prepare(query, key, value, asking=None, seen=None):
    """The bools `asking` and `seen` broadcast to (batch, heads, tokens), and are false for padding."""
    query, key, value = _padded(query.detach().float()), _padded(key.detach().float()), value.detach().float()
    asking, seen = (
        torch.ones_like(x[..., 0], dtype=torch.bool) if given is None else given.expand(x.shape[:3])
        for x, given in ((query, asking), (key, seen))
    )
    query_centre, key_centre = centre(query, asking), centre(key, seen)
    query = rotate(_kept(query - query_centre, asking))
    key = _in_runs(rotate(_kept(key - key_centre, seen)), KEY_TILE, 2)
    value = _in_runs(_kept(value, seen), KEY_TILE, 2).mT

    rounded_value = quantize(value, outer_of(value, (-2, -1)))
    before, after = (x.abs().sum((-2, -1), keepdim=True) for x in (value.double(), rounded_value.values))
    return Operands(
        quantize(query, outer_of(query, -1)),
        quantize(key, outer_of(key, (-2, -1))),
        rounded_value,
        (before / after).where(after != 0, 1),
        query_centre,
        key_centre,
    )


def _padded(x):
    assert x.shape[-1] <= 128
    return F.pad(x, (0, (64 if x.shape[-1] <= 64 else 128) - x.shape[-1]))


def _kept(x, tokens):
    return x.where(tokens[..., None], 0)


def _in_runs(x, length, dim, fill=0):
    """Splits a dimension into (runs, length)."""
    dim %= x.dim()
    x = F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, -x.shape[dim] % length), value=fill)
    return x.unflatten(dim, (-1, length))


def seen_keys(query, key, *arguments, **keywords):
    """Bool (batch, key heads, keys): those that some query of the key head sees."""
    seen = torch.zeros(*query.shape[:2], key.shape[2], dtype=torch.bool, device=query.device)

    def note(query, key, value, *, bias, visible, **_):
        seen.logical_or_((visible if bias is None else visible & (bias != -math.inf)).any(-2))
        return query, query

    reference.attention(query[..., :1], key[..., :1], key[..., :1], *arguments, **keywords, arithmetic=note)
    return seen.unflatten(1, (key.shape[1], -1)).any(2)


# Attention


def attention(query, key, value, attn_mask=None, is_causal=False, *, rows=None, **keywords):
    """The output and the LSE that `precision="fp4"` serves, for the arguments of `reference.attention`."""
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.masked_fill(attn_mask == torch.finfo(attn_mask.dtype).min, -math.inf)
    arguments = attn_mask, is_causal
    if key.shape[2] == 0:
        return reference.attention(query, key, value, *arguments, rows=rows, **keywords)
    heads = math.lcm(key.shape[1], value.shape[1])
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    with torch.no_grad():
        return _attention(query, key, value, arguments, keywords, rows, _operands_v1, _weights_v1)


def varlen_attention(*arguments, **keywords):
    return reference.varlen_attention(*arguments, **keywords, attention=attention)


def qat_attention(query, key, value, *arguments, recipe="nvfp4-v1", rows=None, **keywords):
    """The output that training sees. Autograd through it gives the page's gradients; pass float64 leaves."""
    operands, weights = {
        "nvfp4-v1": (_operands_v1, functools.partial(_weights_v1, underflow=False)),
        "fastvideo": (_operands_fastvideo, _weights_fastvideo),
    }[recipe]
    return _attention(query, key, value, arguments, keywords, rows, operands, weights)[0]


def _attention(query, key, value, arguments, keywords, rows, operands, weights):
    blocks, asking = keywords.get("blocks"), torch.ones(query.shape[2], dtype=torch.bool, device=query.device)
    if blocks is not None:
        asking = reference.valid_tokens(query.shape[2], blocks.size, blocks.query_sizes, query.device)
    seen = seen_keys(query.detach(), key.detach(), *arguments, **keywords)
    if keywords.get("scale") is None:
        keywords = keywords | {"scale": query.shape[3] ** -0.5}
    query, key, value, taken = operands(query, key, value, asking, seen)
    # The reference passes a few queries at a time, so what K's centring took travels as their last channel.
    query, arithmetic = torch.cat([query, taken], -1), functools.partial(_arithmetic, weights)
    return reference.attention(query, key, value, *arguments, **keywords, rows=rows, arithmetic=arithmetic)


def _straight_through(x, rounded):
    return rounded + (x - x.detach())


def _operands_v1(query, key, value, asking, seen):
    """Queries and keys whose dot products have both terms of s, V̂, and q · k̄."""
    made, keys = prepare(query, key, value, asking, seen), key.shape[2]
    query, key = _kept(_padded(query.double()), asking), _kept(_padded(key.double()) - made.key_centre, seen)
    rounded_query = _straight_through(rotate(query), made.query.values)
    rounded_key = _straight_through(rotate(key), made.key.values.flatten(2, 3)[:, :, :keys])
    rounded_value = (made.value.values * made.gain).mT.flatten(2, 3)[:, :, :keys]
    key_centre = made.key_centre.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return (
        torch.cat([rounded_query / query.shape[3], made.query_centre.double().expand_as(query)], -1),
        torch.cat([rounded_key, key], -1),
        _straight_through(_kept(value.double(), seen), rounded_value),
        (query * key_centre).sum(-1, keepdim=True),
    )


def _operands_fastvideo(query, key, value, asking, seen):
    def rounded(x):
        values = quantize(_in_runs(x.detach(), BLOCK, -1).flatten(-2)).values
        return _straight_through(x.double(), values[..., : x.shape[-1]])

    query = rounded(_kept(query, asking))
    return query, rounded(_kept(key, seen)), rounded(_kept(value, seen)), torch.zeros_like(query[..., :1])


def _weights_v1(s, top, underflow=True):
    """w / 2^top, and the terms of the denominator."""
    tiles = _in_runs(s, KEY_TILE, -1, -math.inf)
    w = _rounded_below(tiles, tiles.amax(-1, keepdim=True).ceil(), top, 2.0**-11, underflow)[..., : s.shape[-1]]
    return w, w


def _weights_fastvideo(s, top):
    tiles = _in_runs(s, FASTVIDEO_KEY_TILE, -1, -math.inf)
    running = tiles.amax(-1, keepdim=True).cummax(-2).values
    return _rounded_below(tiles, running, top, 1, True)[..., : s.shape[-1]], (s - top).exp2()


def _rounded_below(tiles, peaks, top, outer, underflow):
    rounded = quantize((tiles - peaks.masked_fill(peaks == -math.inf, 0)).exp2(), outer, underflow=underflow).values
    return (rounded * (peaks - top[..., None]).exp2()).flatten(-2)


def _arithmetic(weights, query, key, value, *, scale, softcap, bias, visible, sinks):
    scores, taken = scale * (query[..., :-1] @ key.mT), scale * query[..., -1:]
    if softcap is not None:
        scores, taken = softcap * torch.tanh((scores + taken) / softcap), torch.zeros_like(taken)
    if bias is not None:
        scores = scores + bias
    s = scores.masked_fill(~visible, -math.inf) / math.log(2)
    sink = torch.full_like(taken, -math.inf) if sinks is None else (sinks[:, None, None] - taken) / math.log(2)
    top = torch.maximum(s.amax(-1, keepdim=True), sink).detach()
    empty = top == -math.inf
    top = top.masked_fill(empty, 0)

    def total(terms):
        return (terms.sum(-1, keepdim=True) + (sink - top).exp2()).masked_fill(empty, 1)

    w, terms = weights(s.detach(), top)
    output = w @ value / total(terms).detach()
    if s.requires_grad:
        unrounded = (s - top).exp2()
        output = _straight_through(unrounded @ value.detach() / total(unrounded), output)
    lse = (top + total(terms).log2()) * math.log(2) + taken
    return output, lse.masked_fill(empty, -math.inf).squeeze(-1)
