"""The torch definition of the 4-bit recipes: against figures worked by hand, and the page's own formulas."""

import math

import pytest
import torch

from support import limits, reference
from support import nvfp4_reference as nvfp4


def inputs(queries=130, keys=200, size=64):
    generator = torch.Generator().manual_seed(0)
    shapes = ((1, 4, queries, size), (1, 2, keys, size), (1, 2, keys, size))
    return [torch.randn(shape, generator=generator).double() for shape in shapes]


def test_ties_go_to_the_even_code():
    block = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    wanted = [0, 1, 1, 2, 2, 4, 4, 6]
    assert nvfp4.quantize(torch.cat([block, -block])).values.tolist() == [*wanted, *(-x for x in wanted)]


def test_scales_are_those_of_torch():
    largest = 6 * torch.arange(2**20, dtype=torch.float32)[::37] / 2**11
    largest = torch.cat([largest, largest / 2**12])
    scales = nvfp4.quantize(largest[:, None].expand(-1, 16)).scales[:, 0]
    assert torch.equal(scales, (largest.double() / 6).float().clamp(max=448).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("size", [64, 128])
def test_the_rotation_multiplies_dot_products_by_the_size(size):
    matrix = nvfp4.rotate(torch.eye(size))
    assert torch.equal(matrix @ matrix.T, size * torch.eye(size))


@pytest.mark.parametrize("keywords", [{}, {"is_causal": True, "softcap": 3.0}, {"sinks": torch.arange(4.0)}])
def test_the_recipe_is_attention(keywords):
    query, key, value = inputs(size=80)
    arguments = query + 0.2, key - 0.2, value
    (output, lse), (want, want_lse) = (
        module.attention(*arguments, enable_gqa=True, **keywords) for module in (nvfp4, reference)
    )
    assert 0.05 < limits.relative_error(output, want) < limits.LOSSY_LIMITS["fp4"]
    assert (lse - want_lse).square().mean().sqrt() < 0.06


def test_uniform_attention_in_the_fastvideo_recipe():
    """6 e4m3(1 / 6) = 1.03125."""
    query, key, value = inputs()
    output = nvfp4.qat_attention(query * 0, key, value * 0 + 6, recipe="fastvideo", enable_gqa=True)
    assert torch.allclose(output, torch.full_like(output, 6 * 1.03125))


def test_the_gradients_are_those_of_the_page():
    query, key, value = (x[:, :1].clone().requires_grad_() for x in inputs(keys=192))
    upstream = query.detach().flip(2)
    output = nvfp4.qat_attention(query, key, value)
    got = torch.autograd.grad(output, (query, key, value), upstream)

    made = nvfp4.prepare(query, key, value)
    q, k, v = made.query.values, made.key.values.flatten(2, 3), (made.value.values * made.gain).mT.flatten(2, 3)
    centre = made.query_centre.double()
    scores = (q @ k.mT / 64 + centre @ (key.detach() - made.key_centre).mT) / 8
    p, tiles = scores.softmax(-1), (scores / math.log(2)).unflatten(-1, (-1, 64))
    b = tiles.amax(-1, keepdim=True).ceil()
    w = (nvfp4.quantize((tiles - b).exp2(), 2**-11).values * b.exp2()).flatten(-2)
    w = w / w.sum(-1, keepdim=True)
    ds = p * (upstream @ v.mT - (upstream * (p @ v)).sum(-1, keepdim=True)) / 8
    back = nvfp4.rotate(torch.eye(64).double()).T / 64
    wanted = ds @ k @ back, ds.mT @ (q @ back + centre), w.mT @ upstream
    for one, other in zip((output, *got), (w @ v, *wanted), strict=True):
        assert limits.relative_error(one.detach(), other) < 1e-9
