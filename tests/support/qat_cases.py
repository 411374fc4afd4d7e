"""Runs `qat_attention` and its definition, and compares their outputs and gradients."""

import pytest
import torch

from support import limits, nvfp4_reference, targets

RECIPES = ("nvfp4-v1", "fastvideo")
RESULTS = ("output", "query's gradient", "key's gradient", "value's gradient")
each_recipe = pytest.mark.parametrize("recipe", RECIPES)
FEW = [
    *targets.CPU_TORCH.targets("fp4-f32"),
    *targets.EMULATED_90.targets("fp4-bf16"),
    *targets.EMULATED_86.targets("fp4-bf16"),
    *targets.GPU_TORCH.targets("fp4-f32"),
    *targets.GPU_WGMMA.targets("fp4-bf16"),
    *targets.GPU_MMA.targets("fp4-bf16"),
]


def limit_of(target):
    """The kernels hold V̂ and dS in bf16. On torch there is the result's rounding, and weights that a last bit flips."""
    return 0.01 if target.place.runs_kernels else 0.004


def passes(function, inputs, upstream, **keywords):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves, **keywords)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]


def defined(inputs, upstream, **keywords):
    wide = [tensor.double() for tensor in inputs]
    return passes(nvfp4_reference.qat_attention, wide, upstream, enable_gqa=True, **keywords)


def upstream_for(target, inputs):
    return target.randn(*inputs[0].shape[:3], inputs[2].shape[3])


def assert_within(found, truths, limit):
    unseeing = (truths[0] == 0).all(-1, keepdim=True)
    unseen = (torch.cat(truths[2:], -1) == 0).all(-1, keepdim=True)
    for name, got, true, padding in zip(RESULTS, found, truths, (unseeing, unseeing, unseen, unseen), strict=True):
        assert got.shape == true.shape
        limits.assert_finite(got, name)
        assert limits.relative_error(got, true) <= limit, name
        limits.assert_nowhere(padding & (got != 0), got, f"the {name} of padding is not 0")
