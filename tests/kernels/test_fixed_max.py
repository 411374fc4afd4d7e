"""In bf16 a row's maximum stays that of its first tile. Rows that overflow then get their work tile run again."""

import math

import pytest
import torch

from support import limits, targets
from support.caller import Sweep
from support.targets import on

PLACES = (targets.EMULATED_90, targets.EMULATED_90_MMA, targets.EMULATED_86, targets.GPU_WGMMA, targets.GPU_MMA)
EXACT = [target for place in (*PLACES, targets.POSED_86) for target in place.targets("exact-bf16")]
INT8 = [target for place in (targets.EMULATED_90, *PLACES[-2:]) for target in place.targets("int8-bf16")]
LATE_KEY = 300


def inputs_for(target, size=64):
    """Each SM gets several work tiles. Channel 0 adds nothing to any score."""
    query, key, value = target.inputs(700, 700, batch=1, heads=150 if target.place.on_gpu else 2, size=size)
    query[..., 0] = key[..., 0] = 0
    return query, key, value


def with_jump(query, key, rows, score, late_key=LATE_KEY):
    """These rows give so much more to one key."""
    query, key = query.clone(), key.clone()
    query[:, :, rows, 0], key[:, :, late_key, 0] = score, math.sqrt(query.shape[3])
    return query, key


def assert_fixed(target):
    assert all("FIXED_MAX = true" in each.config for each in target.programs if each.name.startswith("forward"))


@on(EXACT)
@pytest.mark.parametrize("size", [64, 128])
def test_a_score_at_any_height_above_the_first_tile(target, size):
    query, key, value = inputs_for(target, size)
    heights = target.floats(0, 140, 700).to(target.dtype)
    target.check(*with_jump(query, key, slice(None), heights), value)
    target.check(*with_jump(query, key, slice(None), 100 * heights), value, is_causal=True)
    if size == 64 or target.place.route == "wgmma":  # At 128, `mma` may have two M tiles.
        assert_fixed(target)


@on(EXACT)
def test_other_rows_keep_their_bits_wherever_the_overflow_is(target):
    query, key, value = inputs_for(target)
    for keywords in ({}, {"blocks": target.blocks(700, 700, 64, leading=(1, 1))}):
        usual = target.attention(*with_jump(query, key, [], 0), value, return_lse=True, **keywords)
        with Sweep() as sweep:
            for rows in ([0], [699], [200, 400], list(range(0, 700, 50))):
                with sweep.case(f"rows {rows}, {list(keywords)}"):
                    inputs = (*with_jump(query, key, rows, 200), value)
                    found = target.attention(*inputs, return_lse=True, **keywords)
                    target.judge(found, *inputs, **keywords)
                    others = ~torch.isin(target.positions(700), target.integers(rows))
                    for got, want in zip(found, usual, strict=True):
                        limits.assert_same_bits(got[:, :, others], want[:, :, others])


@on(EXACT)
def test_values_that_overflow_only_beside_a_large_weight(target):
    query, key, value = inputs_for(target)
    target.check(*with_jump(query, key, slice(None, None, 3), 40), value * 1e30)


@on(EXACT)
def test_a_large_sum_survives_a_later_maximum(target):
    """The last tile is not plain, and so moves the maximum, by a factor that may underflow."""
    query, key, value = inputs_for(target)
    query, key = with_jump(query, key, slice(None), target.floats(80, 95, 700).to(target.dtype))
    key[:, :, -1, 0] = key[:, :, LATE_KEY, 0]
    target.check(query, key, value)


@on(INT8)
def test_int8_scores(target):
    query, key, value = inputs_for(target)
    target.check(*with_jump(query, key, slice(None, None, 7), 120), value, return_lse=False)
    assert_fixed(target)
