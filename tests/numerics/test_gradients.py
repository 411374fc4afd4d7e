"""The backward kernels against float64: each feature, and the property test's draws of them together."""

import dataclasses
import math
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support import gradients, limits
from support.caller import Sweep
from support.gradients import FAMILIES, TRAINING, check
from support.layouts import LAYOUTS, laid_out
from support.random_cases import REPLAY, SEED, describe, draw_case, draw_variant
from support.targets import CPU_TORCH, GPU_AUTOMATIC, GPU_TORCH, on


@on([*CPU_TORCH.targets("exact-bf16", "exact-f16"), *GPU_TORCH.targets("exact-bf16", "exact-f16")])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_yardstick_errs_no_more_than_torch(target, is_causal):
    inputs, keywords = target.inputs(200, 200), {"is_causal": is_causal}
    case = (inputs, keywords, gradients.upstream_for(target, inputs))
    real = gradients.through(scaled_dot_product_attention, *case)
    for modelled, got, want in zip(gradients.torchs(*case), real, gradients.true(*case), strict=True):
        assert limits.relative_error(modelled, want) <= 1.05 * limits.relative_error(got, want)
        assert limits.relative_error(got, want) < 2 * torch.finfo(target.dtype).eps


@on([*TRAINING, *GPU_AUTOMATIC.targets("exact-bf16")])
def test_features_that_are_run_time_values(target):
    inputs = target.inputs(150, 210, heads=4, key_heads=2)
    cases = {
        "plain": {},
        "causal": {"is_causal": True},
        "a window at the bottom right": {"window": (70, 9), "align": "bottom_right"},
        "key_lengths": {"key_lengths": target.integers([0, 131]), "is_causal": True, "align": "bottom_right"},
        "a negative scale": {"scale": -0.1},
        "the LSE": {"return_lse": True},
    }
    with Sweep() as sweep:
        for name, keywords in cases.items():
            with sweep.case(name):
                check(target, *inputs, enable_gqa=True, **keywords)


@pytest.mark.slow
@on(TRAINING)
@pytest.mark.parametrize("return_lse", [False, True])
def test_sinks(target, return_lse):
    heads = 128
    inputs, sinks = target.inputs(20, 40, heads=heads, key_heads=4), target.floats(1, 3, heads)
    lengths = target.integers([40, 0])
    check(target, *inputs, sinks=sinks, key_lengths=lengths, enable_gqa=True, return_lse=return_lse, pooled_sinks=True)


@pytest.mark.slow
@on(FAMILIES)
def test_forms_of_the_upstream_gradient(target):
    inputs = target.inputs(100, 70)
    of_output, of_lse = gradients.upstream_for(target, inputs, with_lse=True)
    forms = {
        **{layout: (laid_out(of_output, layout), None) for layout in LAYOUTS},
        "of a sum": (of_output.new_ones(()).expand_as(of_output), of_lse.new_ones(()).expand_as(of_lse)),
        "of a mean over the tokens": (of_output[:, :, :1].expand_as(of_output), None),
        "with the LSE's transposed": (of_output, of_lse.mT.contiguous().mT),
    }
    with Sweep() as sweep:
        for name, upstream in forms.items():
            with sweep.case(name):
                dense = [None if x is None else x.contiguous() for x in upstream]
                gradients.assert_same_bits(gradients.ours(inputs, {}, upstream), gradients.ours(inputs, {}, dense))
        with sweep.case("of the LSE alone"):
            check(target, *inputs, upstream=(None, of_lse))


@on(FAMILIES)
def test_broadcast_inputs(target):
    query, key, value = target.inputs(100, 70)
    check(
        target, query[:1].expand_as(query), key[:, :1].expand_as(key), value[:, :, :1].expand_as(value), return_lse=True
    )


@on(FAMILIES)
def test_each_head_of_a_group_has_its_own_tiles_of_the_mask(target):
    mask = target.chance(0.5, 1, 4, 80, 144)
    mask[:, 1] = True
    check(target, *target.inputs(80, 144, batch=1, heads=4, key_heads=2), mask, enable_gqa=True)


def variants(target):
    """The emulator builds three kernels for each, so there the two dtypes share the four kinds between them."""
    for index in range(8 if target.place.on_gpu else 2):
        draw = random.Random(f"{SEED} gradients {target.name} {index}")
        variant = draw_variant(draw, largest_size=256)
        sizes = variant.padded_sizes
        if index % 2:  # Most training has these, and on Hopper they take five products.
            sizes = tuple((size - 1) % 128 + 1 for size in sizes)
        turn = (2 * (target.dtype == torch.float16) + index + index // 4) % 4
        fixed = [
            {"packed": True, "mask": None, "block_size": None, "alibi": True},
            {"packed": False, "mask": "bool", "block_size": draw.choice([64, 128])},
            {"packed": False, "mask": draw.choice(["additive", "fp32"]), "softcap": True},
            {"packed": False, "mask": None, "block_size": draw.choice([64, 128, 256])},
        ]
        yield index, dataclasses.replace(variant, padded_sizes=sizes, **fixed[turn])


@pytest.mark.slow
@on(TRAINING)
def test_drawn_gradients(target):
    with Sweep() as sweep:
        for variant_index, variant in variants(target):
            for case_index in range(12 if target.place.on_gpu else 2):
                name = f"{variant_index}.{case_index}"
                if REPLAY not in (None, name):
                    continue
                draw = random.Random(f"{SEED} gradients {target.name} {name}")
                target.generator.manual_seed(draw.getrandbits(32))
                arguments, keywords = draw_case(draw, target, variant)
                if variant_index % 3 == 0:
                    keywords["dropout_p"] = draw.choice([0.1, 0.5])
                if variant.mask in ("additive", "fp32") and keywords["attn_mask"].numel() >= limits.POOLED_ROWS:
                    keywords["attn_mask"].requires_grad_()
                of_output, of_lse = gradients.upstream_for(target, arguments, keywords.pop("return_lse"))
                in_four = of_output.view(math.prod(of_output.shape[:-3]), *of_output.shape[-3:])
                of_output = laid_out(in_four, draw.choice(LAYOUTS)).view(of_output.shape)
                shown = [*map(describe, arguments), *(f"{key}={describe(value)}" for key, value in keywords.items())]
                replay = f"ANYATTN_TEST_SEED={SEED} ANYATTN_TEST_CASE={name} pytest -k 'drawn_grad and {target.name}'"
                with sweep.case(f"{replay}\n  {', '.join(shown)}\n  "):
                    check(target, *arguments, upstream=(of_output, of_lse), **keywords)
