"""The persistent scheduler visits every work tile, whatever the sections and rounds come to."""

import dataclasses
from unittest import mock

import pytest

from anyattn._core import choice, estimates, runner_cache
from anyattn._jit import devices
from anyattn._routes.cuda import loop
from support import gradients, limits, targets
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
    assert "clear" in {program.name for program in target.programs}, "fixed shares can be far from even"


@on(WGMMA)
def test_each_backward_pass_over_sections_has_its_own_counter(target):
    inputs = target.inputs(300, 300, batch=1, heads=101 if target.place.on_gpu else 3, size=256)
    with mock.patch("anyattn._routes.cuda.loop._heads_in_l2", return_value=2):
        gradients.check(target, *inputs, is_causal=True)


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


@on([*WGMMA, *targets.EMULATED_90.targets("fp8-bf16"), *targets.GPU_WGMMA.targets("fp8-bf16")])
@pytest.mark.parametrize("pieces", [2, 3])
def test_cutting_the_last_round_changes_no_bit(target, pieces):
    device = devices.device_for(target.device)
    inputs = target.inputs(500, 650, batch=1, heads=3)  # Nine work tiles, of which the last of a head is short.
    inputs[1][:, 0, 400] *= 1 if target.lossy else 50  # Some rows overflow their fixed maximum.
    results = []
    for sms in (9, 7, 9 * pieces):
        runner_cache.clear()
        with (
            mock.patch.object(device, "card", dataclasses.replace(device.card, multiprocessors=sms)),
            mock.patch("anyattn._routes.cuda.loop.pieces_for", wraps=loop.pieces_for) as cut,
        ):
            results.append(target.attention(*inputs))
        assert (loop.pieces_for(*cut.call_args.args) > 1) == (sms != 9)
        limits.assert_same_bits(results[-1], results[0])
    target.judge(results[0], *inputs)


@on(WGMMA)
@pytest.mark.parametrize("window", [None, (128, 128), (256, 0), (None, 0)])
def test_a_heads_bits_do_not_depend_on_how_many_there_are(target, window):
    inputs = target.inputs(760, 760, batch=1, heads=6)
    alone = target.attention(*(x[:, :1] for x in inputs), window=window)
    limits.assert_same_bits(alone, target.attention(*inputs, window=window)[:, :1])


@on(WGMMA)
@pytest.mark.parametrize("queries", [63, 64, 65, 192, 193])
def test_a_warpgroup_rests_only_where_it_sees_no_key(target, queries):
    inputs = target.inputs(queries, 400, batch=1, heads=9)
    for right in (0, 1, 63, 64, 65, 128, 129):
        target.check(*inputs, window=(None, right), align="top_left")
