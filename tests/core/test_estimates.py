"""The rules of speed on Hopper, each from both sides, and that no call makes the estimate fail."""

import dataclasses
import itertools
import math
import random

import pytest
import torch

from anyattn._core import estimates
from anyattn._core.choice import choose
from anyattn._mods import Softcap
from anyattn._spec.call import BlockShape
from support.descriptions import call, call_on, card, hollow

BF16, F32 = torch.bfloat16, torch.float32
HOPPER = card("9.0")


def route_of(described, precision="exact"):
    return choose(described, HOPPER, precision, None).route


@pytest.mark.parametrize(
    ("described", "queries", "keys"),
    [
        (call(1000, 3000), 1000, 3000),
        (call(1000, window_right=0), 500, 500),
        (call(1000, 9000, window_right=0), 500, 500),
        (call(1000, 9000, window_right=0, bottom_right=True), 1000, 9000),
        (call(1000, window_left=10, window_right=20), 31, 31),
        (call(1000, 3000, batch=1, sequences=4), 250, 750),
        (call(1000, blocks=BlockShape(64, 1, 1, 3, False, False)), 1000, 192),
    ],
)
def test_the_tokens_that_meet(described, queries, keys):
    assert estimates.lengths(described) == (queries, keys)
    assert estimates.work(described) == described.batch * 16 * 1000 * keys * 256


def test_grouped_heads_share_the_cost_of_v_but_not_of_k():
    assert [estimates.reuse(call(100, 9000, key_heads=count)) for count in (16, 2)] == [100, 2 * 100 * 8 // (8 + 1)]


def test_a_thin_last_wave_takes_shorter_tiles():
    """The usual tiles have 192 rows. The card has 100 multiprocessors."""
    full, thin = (call(tiles * 192, batch=1, heads=1) for tiles in (100, 101))
    assert choose(full, HOPPER, "exact", None).tiles is None
    assert [choose(thin, HOPPER, "exact", route).tiles.block_m for route in (None, "wgmma")] == [128, 128]
    assert choose(thin, HOPPER, "exact", "mma").tiles is None
    assert choose(dataclasses.replace(thin, window_left=5000, window_right=5000), HOPPER, "exact", None).tiles is None


def test_f16_needs_a_running_maximum_and_so_gains_less():
    gains = [estimates.speedup(call(size=64, dtype=dtype), HOPPER, "exact") for dtype in (torch.bfloat16, torch.half)]
    assert gains[0] > 1.1 * gains[1]


@pytest.mark.parametrize(
    ("size", "route"), [(32, "wgmma"), (80, "wgmma"), (96, "wgmma"), (160, "wgmma"), (192, "torch"), (256, "wgmma")]
)
def test_exact_takes_the_kernels_at_the_head_sizes_where_they_lead(size, route):
    assert route_of(call(size=size)) == route
    assert route_of(call(512, size=size, batch=256)) == "torch"


def test_quantizing_must_pay_for_its_passes():
    def precision_of(described, asked):
        return choose(described, HOPPER, asked, None).precision

    assert [precision_of(call(tokens, batch=64), "fp8") for tokens in (1024, 16384)] == ["exact", "fp8"]
    assert [precision_of(call(size=size), "int8") for size in (64, 96, 192)] == ["exact", "exact", "int8"]
    assert precision_of(call(16384, size=128), "int8") == "exact"


def test_fp32_inputs_are_converted_in_any_case_and_so_take_fp8_sooner():
    calls = (call(4096, batch=1, heads=25, dtype=dtype) for dtype in (torch.bfloat16, F32))
    assert [choose(each, HOPPER, "fp8", None).precision for each in calls] == ["exact", "fp8"]


def test_a_long_causal_prompt_is_worth_quantizing_and_a_medium_one_is_not():
    h100 = dataclasses.replace(HOPPER, multiprocessors=132)
    prompts = call(8192, batch=1, heads=32, key_heads=8, window_right=0), call(4096, heads=24, window_right=0)
    assert [choose(prompt, h100, "fp8", None).precision for prompt in prompts] == ["fp8", "exact"]


def test_fp32_decoding_takes_the_kernels_where_torch_would_leave_the_card_idle():
    def decoding(keys, batch):
        return route_of(call(1, keys, batch=batch, dtype=F32))

    assert (decoding(8192, 1), decoding(512, 1), decoding(8192, 8)) == ("wgmma", "torch", "torch")


def test_a_small_fp32_call_goes_to_torch_only_in_torchs_order():
    heads_first, tokens_first = hollow(1, 4, 128, 64, dtype=F32), hollow(1, 128, 4, 64, dtype=F32).transpose(1, 2)
    assert [route_of(call_on(x, x, x)) for x in (heads_first, tokens_first)] == ["wgmma", "torch"]


@pytest.mark.parametrize(
    ("rows", "dtype", "needs_grad", "at_small_sizes"),
    [
        (4096, BF16, False, "torch"),
        (4096, torch.bool, True, "torch"),
        (4096, torch.bool, False, "wgmma"),
        (1, BF16, True, "wgmma"),
    ],
)
def test_a_mask_with_rows_goes_to_torch_where_reading_it_is_most_of_the_work(rows, dtype, needs_grad, at_small_sizes):
    mask = hollow(1, 1, rows, 4096, dtype=dtype)
    routes = [route_of(call(4096, size=size, mask=mask, needs_grad=needs_grad)) for size in (64, 96, 128)]
    assert routes == [at_small_sizes, at_small_sizes, "wgmma"]


def drawn_call(draw, size, value_size):
    dtype, heads = draw.choice([BF16, F32]), draw.choice([1, 32])
    queries, keys = draw.choice([1, 17, 5000]), draw.choice([1, 77, 100_000])
    mask = hollow(1, 1, draw.choice([1, queries]), keys, dtype=draw.choice([torch.bool, dtype, F32]))
    blocks = BlockShape(draw.choice([64, 128, 256]), 1, 1, draw.choice([0, 100]), False, False)
    form = draw.choice([{}, {"mask": mask}, {"blocks": blocks}, {"mask": mask, "blocks": blocks}, {"sequences": 9999}])
    sides = {side: draw.choice([None, 0, 500]) for side in ("window_left", "window_right")}
    shapes = ((heads, queries, size), (1, keys, size), (1, keys, value_size))
    operands = (hollow(1, *shape, dtype=dtype) for shape in shapes)
    return call_on(*operands, **form, **sides, mods=draw.choice([(), (Softcap(3.0),)]))


def test_every_call_that_the_kernels_take_has_a_gain():
    draw, sizes = random.Random(0), (1, *range(32, 257, 32))
    for size, value_size, _ in itertools.product(sizes, sizes, range(8)):
        described = drawn_call(draw, size, value_size)
        for precision in ("exact", "int8", "fp8"):
            assert 0 < estimates.speedup(described, HOPPER, precision) < math.inf, described
