"""Values that break attention kernels: extreme magnitudes, NaN, zeros, outliers, sinks and long sums."""

import math

import pytest
import torch

from support import limits, reference
from support.caller import Sweep
from support.targets import EVERY, FEW, MAIN, cheap_shapes, gpu_kernels, kernels, on, wide_range

pytestmark = pytest.mark.slow


@on(EVERY, where=wide_range)
def test_range_of_values(target):
    query, key, value = target.inputs()
    usual = target.check(query, key, value)
    with Sweep() as sweep:
        for factor in (1e5, 1e-6, 1e25, 1e-25):
            with sweep.case(f"V times {factor}"):
                assert target.check(query, key, value * factor) < 1.25 * usual


@on(EVERY)
def test_range_of_queries_against_keys(target):
    query, key, value = target.inputs()
    usual = target.check(query, key, value)
    with Sweep() as sweep:
        for factor in (1e4, 1e-4, 1e15, 1e-15) if wide_range(target) else (1e4, 1e-4):
            with sweep.case(f"K times {factor}"):
                assert target.check(query / factor, key * factor, value) < 1.25 * usual


@on(EVERY, where=cheap_shapes)
def test_range_of_a_sum_of_large_values(target):
    query, key, value = target.inputs(32, 8192, batch=1, heads=1)
    query[:, :, 16:] = 0  # every weight is then 1, and the sum as large as it can be
    output = target.attention(query, key, value.fill_(2000))
    limits.assert_nowhere(~((output.double() / 2000 - 1).abs() <= target.limit), output, "the output is not 2000")


@on(EVERY, where=lambda target: target.dtype == torch.float16 and kernels(target))
def test_range_of_the_largest_f16_value(target):
    """Rounding P or V may take their product past 65504. Peaked rows have the largest such error."""
    with Sweep() as sweep:
        for queries, spread, sign in ((150, 1, 1), (150, 4, -1), (3, 4, 1)):
            query, key, value = target.inputs(queries, 700)
            output = target.attention(query * spread, key, value.fill_(sign * 65504))
            with sweep.case(f"{queries} queries times {spread}"):
                limits.assert_output_within(output, value[:, :, :queries].double(), 1.5 * target.limit)
    value[0, 0, 5, 7] = math.inf
    assert not target.attention(query, key, value)[0, 0, :, 7].isfinite().any()


@on(EVERY)
def test_range_of_scores(target):
    query, key, value = target.inputs()
    output = target.attention(query * 50, key, value)
    if target.lossy:
        limits.assert_finite(output)
    else:
        # The error lies in the few rows whose best keys nearly tie.
        target.judge(output, query * 50, key, value, each_row=False)


@on(MAIN)
@pytest.mark.parametrize("scale", [0.0, -0.1])
@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
def test_range_of_scale(target, scale, is_causal):
    target.check(*target.inputs(), scale=scale, is_causal=is_causal)


@on(MAIN, where=wide_range)
@pytest.mark.parametrize("tokens", [1, 17])
def test_range_of_one_huge_score(target, tokens):
    huge = torch.full((1, 1, tokens, 64), 133120, dtype=target.dtype, device=target.device)
    output = target.attention(huge, huge[:, :, :1], huge[:, :, :1])
    limits.assert_output_within(output, huge.double(), target.limit)


@on(EVERY)
@pytest.mark.parametrize("holder", ["query", "key", "value"])
def test_nan(target, holder):
    inputs = target.inputs(200, 200)
    dirty = dict(zip(("query", "key", "value"), (x.clone() for x in inputs), strict=True))
    dirty[holder][1, 1, 140, 7] = math.nan
    output = target.attention(*dirty.values(), is_causal=True)

    head = output[1, 1]
    seen = {"query": head[140], "key": head[140:], "value": head[140:, 7]}[holder]
    limits.assert_nowhere(~seen.isnan(), seen, "the NaN was swallowed")

    # A hidden value is still multiplied by 0, and a lossy head shares its centre and scales. So do torch's GPU kernels
    # with a hidden key, to whose score they add -inf.
    may_spread = target.lossy or holder == "value" or (holder == "key" and not kernels(target))
    excused = torch.zeros_like(output, dtype=torch.bool)
    excused[1, 1, slice(None) if may_spread else 140 if holder == "query" else slice(140, None)] = True
    clean = target.attention(*inputs, is_causal=True)
    target.judge(torch.where(excused, clean, output), *inputs, is_causal=True)


@on(FEW, where=cheap_shapes)
@pytest.mark.parametrize("holder", [0, 1, 2], ids=["query", "key", "value"])
def test_nan_survives_the_merge_of_split_keys(target, holder):
    inputs = target.inputs(1, 3000, batch=1, heads=2)
    inputs[holder][0, 1, 0 if holder == 0 else 1700, 7] = math.nan
    output = target.attention(*inputs)
    assert output[0, 1, 0, 7].isnan()
    limits.assert_finite(output[0, 0])


@on(EVERY)
@pytest.mark.parametrize("zero", ["query", "key", "value", "value_channel"])
def test_zero_scale(target, zero):
    query, key, value = target.inputs()
    {"query": query, "key": key, "value": value, "value_channel": value[..., 5]}[zero].zero_()
    output, lse = target.attention(query, key, value, return_lse=True)
    target.judge((output, lse), query, key, value)
    if zero == "value_channel":
        limits.assert_nowhere(output[..., 5] != 0, output[..., 5], "the channel is not 0")


@on(EVERY)
def test_outliers_in_channels_of_the_keys(target):
    query, key, value = target.inputs()
    key[..., [3, 17, 40, 63]] += 50
    target.check(query, key, value, slack=1.5, return_lse=False)


@on(EVERY)
def test_outliers_in_one_token_of_the_values(target):
    query, key, value = target.inputs(150, 700)
    value[:, :, 300] *= 100
    target.check(query, key, value, slack=1.5)


@on(MAIN)
def test_sink(target):
    # The error is the same in every row, so a few rows do for the emulator.
    full_size = target.place.on_gpu
    with Sweep() as sweep:
        for place in (0, 20000, 32768) if full_size else (0,):
            query, key, value = target.inputs(256 if full_size else 32, 32769, batch=1, heads=4 if full_size else 1)
            query[..., 0], key[..., 0], key[:, :, place] = 4, 0, 0
            key[:, :, place, 0] = 14 * 8 / 4
            with sweep.case(f"key {place}"):
                target.check(query, key, value + 1, slack=1.5, pooled=full_size)


def assert_unbiased(output, query, key, value, **keywords):
    want, _ = reference.attention(query, key, value, **keywords)
    bias = float((output.double() - want).mean() / want.mean())
    assert abs(bias) < 0.005, f"mean signed error {bias:.3%}, limit 0.5%"


@on(MAIN, where=lambda target: not target.place.on_gpu)
def test_long_sums_for_a_few_queries(target):
    query, key, value = target.inputs(32, 32768, batch=1, heads=1)
    value += 3
    output = target.attention(query, key, value)
    target.judge(output, query, key, value, pooled=False)
    assert_unbiased(output, query, key, value)


@on(EVERY, where=gpu_kernels)
def test_long_sums(target):
    query, key, value = target.inputs(65536, 65536, batch=1, heads=1)
    value[:, :, :32768] += 3
    value[:, :, 32768:] -= 3
    output, rows = target.attention(query, key, value, is_causal=True), target.spread_rows(65536, 512)
    target.judge(output, query, key, value, is_causal=True, rows=rows)
    assert_unbiased(output[:, :, rows[:256]], query, key, value, is_causal=True, rows=rows[:256])
