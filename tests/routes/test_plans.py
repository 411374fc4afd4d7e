"""How a call is cut: slices that keep scratch memory small, and each shape of the wgmma kernel's tiles."""

import dataclasses

import pytest
import torch

from anyattn._core import runner_cache
from anyattn._routes import cuda
from anyattn._routes.cuda import builder, geometry, tiles
from anyattn._routes.cuda.geometry import Extent
from anyattn._spec.call import BlockShape
from support import descriptions, limits
from support.targets import EMULATED_86, EMULATED_90, GPU_MMA, GPU_WGMMA, POSED_86, on

MIB = 2**20
BATCH, KEY_HEADS, GROUP = 3, 3, 3
HEADS = KEY_HEADS * GROUP
SLICED = [
    *EMULATED_90.targets("fp8-bf16"),
    *EMULATED_86.targets("int8-f16"),
    *GPU_WGMMA.targets("exact-f32", "fp8-bf16"),
    *GPU_MMA.targets("int8-f16"),
    *POSED_86.targets("fp8-bf16"),
]


def extras(target, sequences):
    return {
        "alibi_slopes": target.floats(0.001, 0.1, sequences * HEADS).view(sequences, HEADS),
        "sinks": target.floats(-1, 4, HEADS),
        "align": "bottom_right",
        "enable_gqa": True,
    }


def masked_call(target, queries=40, keys=140):
    inputs = target.inputs(queries, keys, batch=BATCH, heads=HEADS, key_heads=KEY_HEADS)
    mask = target.chance(0.6, BATCH, HEADS, queries, keys)
    # Keys that a whole slice does not see stay out of its scales. So the heads of a group must agree on those.
    mask[:, :, 0] = True
    mask[1, GROUP : 2 * GROUP, :, :128] = False
    return (*inputs, mask), {"key_lengths": target.integers([keys - 70, keys, keys - 1]), **extras(target, BATCH)}


def decoding_call(target):
    return masked_call(target, 3, 600)


def packed_call(target):
    arguments = target.packed_inputs([30, 0, 45], [140, 5, 60], heads=HEADS, key_heads=KEY_HEADS, spare=2)
    return arguments, {"key_lengths": target.integers([133, 5, 50]), "is_causal": True, **extras(target, 3)}


@on(SLICED)
@pytest.mark.parametrize("make", [masked_call, decoding_call, packed_call])
def test_slices_give_the_same_bits(target, monkeypatch, make):
    arguments, keywords = make(target)
    call = target.varlen_attention if make is packed_call else target.attention
    made, steps = [], []
    real_plans = cuda.plans_for
    monkeypatch.setattr(cuda, "plans_for", lambda *given: made.append(given) or real_plans(*given))
    monkeypatch.setattr(builder, "slices", lambda whole, step: steps.append(step) or geometry.slices(whole, step))
    whole = call(*arguments, return_lse=True, **keywords)
    target.judge(whole, *arguments, pooled=False, **keywords)

    # Steps of 2 leave a last slice that is smaller than the others.
    wanted = {Extent(2, KEY_HEADS, GROUP), Extent(1, 2, GROUP), Extent(1, 1, 2), Extent(1, 1, 1)}
    if make is packed_call:
        wanted.remove(Extent(2, KEY_HEADS, GROUP))
    (plan,) = real_plans(*made[0])
    while steps[-1] != Extent(1, 1, 1):
        limit = plan.scratch_bytes - 1
        monkeypatch.setattr(builder, "SCRATCH_LIMIT", limit)
        (plan,) = real_plans(*made[0])
        assert plan.scratch_bytes <= limit
        if steps[-1] in wanted:
            wanted.remove(steps[-1])
            runner_cache.clear()
            for got, want in zip(call(*arguments, return_lse=True, **keywords), whole, strict=True):
                limits.assert_same_bits(got, want, f"result of slices of {steps[-1]}")
    assert not wanted


@on(SLICED)
@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 3), (1, 6), (6, 2)])
def test_keys_and_values_may_differ_in_heads(target, key_heads, value_heads):
    query, key, _ = target.inputs(50, 140, heads=6, key_heads=key_heads)
    target.check(query, key, target.randn(2, value_heads, 140, 64), enable_gqa=True)


def scratch_bytes(described, capability, precision):
    card, route = descriptions.card(capability), "wgmma" if capability == "9.0" else "mma"
    plans = cuda.plans_for(described, card, cuda.variant_for(described, card, route, precision))
    return sum(plan.scratch_bytes for plan in plans)


@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0", "12.0"])
@pytest.mark.parametrize("key_heads", [40, 1])
def test_scratch_memory_of_a_long_video_stays_within_512_mib(capability, key_heads):
    mask = descriptions.hollow(1, 1, 1, 75600, dtype=torch.bool)
    for precision in ("exact", "fp16", "int8", "fp8"):
        for dtype in (torch.bfloat16, torch.float32):
            described = descriptions.call(75600, batch=1, heads=40, key_heads=key_heads, dtype=dtype, mask=mask)
            assert scratch_bytes(described, capability, precision) <= 512 * MIB


def test_a_head_that_passes_the_limit_runs_alone():
    tokens = 2**21
    one, three = (scratch_bytes(descriptions.call(tokens, batch=1, heads=heads), "9.0", "fp8") for heads in (1, 3))
    assert 512 * MIB < one == three < 1.1 * 3 * tokens * 128


@pytest.mark.parametrize("capability", ["8.9", "9.0"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("size", [None, 64, 128, 256])
def test_scratch_memory_of_training_is_linear_in_the_length(capability, padded, size):
    def scratch(tokens):
        mask = descriptions.hollow(2, 1, 1, tokens, dtype=torch.bool) if padded else None
        blocks = size and BlockShape(size, 2, 16, 8, has_key_sizes=True, has_query_sizes=True)
        return scratch_bytes(descriptions.call(tokens, mask=mask, blocks=blocks, needs_grad=True), capability, "exact")

    assert 1.99 * scratch(2**20) < scratch(2**21) <= 2 * scratch(2**20)


def test_an_exact_16_bit_call_needs_no_scratch_memory():
    assert scratch_bytes(descriptions.call(75600, batch=1, heads=40), "9.0", "exact") == 0


@pytest.mark.slow
@on([*EMULATED_90.targets("exact-bf16", "fp8-bf16"), *GPU_WGMMA.targets("exact-bf16", "int8-f16", "fp8-bf16")])
@pytest.mark.parametrize("keys", [64, 128])
@pytest.mark.parametrize("groups", [1, 2, 3])
def test_wgmma_with_each_shape_of_tile(target, monkeypatch, groups, keys):
    real_tiles = tiles.forward_tiles

    def forward_tiles(*given, **named):
        shape = tiles.Tiles.of_warpgroups(groups, keys, stages=2)
        usual = real_tiles(*given, **named)[0]
        sizes = {"block_m": shape.block_m, "block_n": keys, "threads": shape.threads, "stages": 2}
        return [dataclasses.replace(usual, **sizes, pingpong=groups > 1)]

    monkeypatch.setattr(tiles, "forward_tiles", forward_tiles)
    inputs = target.inputs(401, 530, batch=1, heads=2)
    target.check(*inputs)
    target.check(*inputs, is_causal=True, align="bottom_right")
    (config,) = {program.config for program in target.programs if program.name == "forward_wgmma"}
    assert f"int BLOCK_M = {64 * groups};" in config
    assert f"int BLOCK_N = {keys};" in config
