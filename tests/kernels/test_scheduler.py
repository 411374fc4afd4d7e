"""The persistent scheduler visits every work tile, whatever the sections and rounds come to."""

from unittest import mock

import pytest

from anyattn._core import choice, estimates, runner_cache
from support import limits, targets
from support.targets import on

WGMMA = [*targets.EMULATED_90.targets("exact-bf16"), *targets.GPU_WGMMA.targets("exact-bf16")]


@on(WGMMA)
@pytest.mark.parametrize("window", [(None, 0), (0, None)])
@pytest.mark.parametrize("heads_in_l2", [1, 2, 3])
def test_sections_of_heads_under_a_one_sided_window(target, window, heads_in_l2):
    inputs = target.inputs(410, 410, batch=1, heads=101 if target.place.on_gpu else 5)
    with mock.patch("anyattn._routes.cuda.loop._heads_in_l2", return_value=heads_in_l2) as sections:
        target.check(*inputs, window=window)
    assert sections.called


@on(WGMMA)
def test_the_counter_of_sparse_tiles_starts_anew_in_each_call(target):
    heads = 200 if target.place.on_gpu else 4
    inputs, blocks = target.inputs(500, 300, batch=1, heads=heads), target.blocks(500, 300, 64, leading=(1, heads))
    first = target.attention(*inputs, blocks=blocks)
    assert "clear" in {program.name for program in target.programs}
    target.judge(first, *inputs, blocks=blocks)
    limits.assert_same_bits(target.attention(*inputs, blocks=blocks), first)


@on(WGMMA)
@pytest.mark.parametrize("size", [64, 128])
def test_the_height_of_its_tile_changes_no_bit_of_a_row(target, size):
    inputs = target.inputs(330, 650, batch=1, heads=2, size=size)
    inputs[1][:, 0, 400] = 50  # Some rows overflow their fixed maximum.
    usual = target.attention(*inputs)
    runner_cache.clear()
    with mock.patch.object(choice, "_LEAST_WORK", 0), mock.patch.object(estimates, "_cost_of_shorter", return_value=0):
        shorter = target.attention(*inputs)
    assert ["BLOCK_M = 128;" in program.config for program in target.programs] == [False, True]
    target.judge(shorter, *inputs)
    limits.assert_same_bits(shorter, usual)
