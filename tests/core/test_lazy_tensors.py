"""Tensors whose memory does not hold their values: the negative bit, autograd's zeros, and pending collectives."""

from functools import partial

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import anyattn
from anyattn.sparse import TileGrid, adaptive_attention, video_sparse_attention
from support import targets
from support.limits import assert_same_bits

pytestmark = pytest.mark.slow

KERNELS = [
    target
    for place in (targets.EMULATED_90, targets.EMULATED_86, targets.GPU_WGMMA, targets.GPU_MMA)
    for target in place.targets("exact-bf16")
]
GRID = TileGrid((4, 4, 8))
CALLS = {
    "attention": partial(anyattn.attention, window=(20, 0)),
    "lse": lambda *tensors: anyattn.attention(*tensors, return_lse=True)[1],
    "qat": anyattn.qat_attention,
    "video": lambda *tensors: video_sparse_attention(*tensors, GRID, sparsity=0.5, gate=tensors[2]),
    "adaptive": adaptive_attention,
    "tile": lambda query, key, value: GRID.untile(GRID.tile(value)),
}
LAZY = {
    "negative": lambda tensor: (torch._neg_view(-tensor), tensor),
    "zero": lambda x: (torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device), torch.zeros_like(x)),
    "collective": lambda tensor: (AsyncCollectiveTensor(tensor), tensor),
}
"""From a tensor to a lazy one and its equal."""


@targets.on([*targets.EMULATED_90.targets("exact-f32"), *targets.GPU_WGMMA.targets("exact-f32")])
def test_the_imaginary_part_of_a_conjugate(target):
    query, key, real = target.inputs()
    values = torch.complex(real, real.flip(2))
    # The first two leave a plan and a shortcut for this very layout.
    for value in (values.imag, values.imag, values.conj().imag):
        target.check(query, key, value, return_lse=False)


@targets.on(KERNELS)
@pytest.mark.parametrize("kind", ["negative", "zero"])
@pytest.mark.parametrize("name", CALLS)
def test_a_lazy_input(target, name, kind):
    query, key, value = target.inputs(128, 128, batch=1, heads=1)
    (lazy_key, key), (lazy_value, value) = LAZY["negative"](key), LAZY[kind](value)
    want = CALLS[name](query, key, value)
    assert_same_bits(CALLS[name](query, lazy_key, value), want)
    assert_same_bits(CALLS[name](query, key, lazy_value), want)


@targets.on(KERNELS)
def test_a_lazy_mask_and_lazy_sinks(target):
    tensors, mask, sinks = target.inputs(), target.randn(150, 210), target.floats(-1, 5, 3)
    want = anyattn.attention(*tensors, mask, sinks=sinks)
    assert_same_bits(anyattn.attention(*tensors, torch._neg_view(-mask), sinks=torch._neg_view(-sinks)), want)


@targets.on(KERNELS)
@pytest.mark.parametrize("kind", LAZY)
@pytest.mark.parametrize("name", [name for name in CALLS if name != "adaptive"])
def test_a_lazy_upstream_gradient(target, name, kind):
    leaves = [tensor.requires_grad_() for tensor in target.inputs(128, 128, batch=1, heads=1)]
    output = CALLS[name](*leaves)
    got, want = (
        torch.autograd.grad(output, leaves, upstream, retain_graph=True, materialize_grads=True)
        for upstream in LAZY[kind](torch.randn_like(output))
    )
    torch.testing.assert_close([gradient + 0 for gradient in got], list(want))


@targets.on(KERNELS)
def test_the_gradient_of_a_sign(target):
    leaves = [tensor.requires_grad_() for tensor in target.inputs(128, 128)]
    torch.sgn(anyattn.attention(*leaves, window=(20, 0))).sum().backward()
    assert not any(leaf.grad.any() for leaf in leaves)
