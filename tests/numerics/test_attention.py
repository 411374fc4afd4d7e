"""Plain attention on every route: precisions, dtypes, sizes, causality, grouped heads, and what a result promises."""

import math

import pytest
import torch

import anyattn
from support import limits
from support.caller import Sweep, poisoned_allocations
from support.targets import EVERY, FEW, MAIN, cheap_shapes, gpu_kernels, kernels, on


@on(EVERY, where=kernels)
def test_a_forced_route_runs_its_kernels(target):
    inputs = target.inputs()
    choice = anyattn.explain(*inputs, precision=target.precision)
    assert (choice.route, choice.precision) == (target.place.route, target.precision)
    error = target.check(*inputs)
    assert target.programs
    if target.lossy:
        assert error > target.limit / 5, "a finer kernel stood in"


@on(EVERY)
@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
def test_many_tiles(target, is_causal):
    target.check(*target.inputs(600, 600, batch=1), is_causal=is_causal, return_lse=False)


@on(MAIN)
@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
def test_size_128(target, is_causal):
    target.check(*target.inputs(410, 410, batch=1, size=128), is_causal=is_causal)


@on(MAIN)
@pytest.mark.parametrize("align", [None, "top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(100, 333), (333, 100)])
def test_causal_alignment(target, queries, keys, align):
    target.check(*target.inputs(queries, keys), is_causal=True, align=align)


@on(MAIN)
@pytest.mark.parametrize(("key_heads", "value_heads"), [(1, 1), (3, 3), (2, 3)])
def test_grouped_heads(target, key_heads, value_heads):
    query, key, value = target.inputs(70, heads=6)
    target.check(query, key[:, :key_heads], value[:, :value_heads], enable_gqa=True)


@pytest.mark.quick
@on(MAIN)
def test_scale(target):
    query, key, value = target.inputs()
    target.check(query * 4, key, value, scale=0.02)


@on(MAIN, where=cheap_shapes)
def test_asking_for_the_lse_returns_a_pair(target):
    inputs = target.inputs()
    alone = target.attention(*inputs)
    output, lse = target.attention(*inputs, return_lse=True)
    assert lse.is_contiguous()
    target.judge(alone, *inputs)
    target.judge((output, lse), *inputs)


@on(MAIN)
def test_the_lse_includes_what_centring_the_keys_takes_out(target):
    query, key, value = target.inputs()
    target.check(query, key + 2 * target.randn(2, 3, 1, 64), value)


@on(MAIN)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2, 3), (0, 1, 3, 2)], ids=str)
def test_the_output_has_the_querys_memory_order(target, order):
    query, key, value = target.inputs()
    query = query.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
    output = target.attention(query, key, value)
    assert output.stride() == query.stride()
    target.judge(output, query, key, value)


@on(MAIN)
def test_results_repeat_bit_for_bit(target):
    # On a card, more blocks than it runs at once, so that their timing varies.
    inputs = target.inputs(1500, 1500, heads=16) if target.place.on_gpu else target.inputs(150, 400, batch=1)
    for is_causal in (False, True):
        output, lse = target.attention(*inputs, is_causal=is_causal, return_lse=True)
        repeats = 20 if target.place.on_gpu else 1
        for again, lse_again in [
            target.attention(*inputs, is_causal=is_causal, return_lse=True) for _ in range(repeats)
        ]:
            limits.assert_same_bits(again, output)
            limits.assert_same_bits(lse_again, lse, "LSE")


@on(MAIN)
@pytest.mark.parametrize("factor", [100, math.nan])
def test_a_head_does_not_depend_on_other_heads(target, factor):
    inputs = target.inputs()
    output, lse = target.attention(*inputs, return_lse=True)
    others = [(target.randn(*x.shape) + 1) * factor for x in inputs]
    for other, x in zip(others, inputs, strict=True):
        other[1, 1] = x[1, 1]
    again, lse_again = target.attention(*others, return_lse=True)
    limits.assert_same_bits(again[1, 1], output[1, 1])
    limits.assert_same_bits(lse_again[1, 1], lse[1, 1], "LSE")


@on(MAIN)
def test_a_plan_serves_new_tensors(target):
    first, second = target.inputs(), target.inputs()
    results = [target.attention(*inputs, return_lse=True) for inputs in (first, second)]
    target.judge(results[0], *first)
    target.judge(results[1], *second)


@on(EVERY)
def test_equal_scores_average_ones_to_one(target):
    query, key, value = target.inputs()
    output, lse = target.attention(query * 0, key, torch.ones_like(value), is_causal=True, return_lse=True)
    limits.assert_nowhere(~((output.double() - 1).abs() <= target.limit), output, "the output is not 1")
    limits.assert_lse_within(lse, (target.positions(150) + 1).double().log().expand(2, 3, 150), target.limit)


@on(MAIN)
def test_a_query_that_matches_one_key_gets_its_value(target):
    _, key, value = target.inputs()
    key = key.sign()
    chosen = target.positions(150) * 11 % 210
    # The match scores 64, and another key 8 times a Gaussian.
    output = target.attention(key[:, :, chosen], key, value, scale=1.0)
    limits.assert_output_within(output, value[:, :, chosen].double(), target.limit)


@on(MAIN)
def test_every_output_element_is_written(target):
    # Whole query tiles see no key, and one batch entry has none at all.
    inputs = target.inputs(500, 70)
    keywords = {"is_causal": True, "align": "bottom_right", "key_lengths": target.integers([70, 0])}
    with poisoned_allocations():
        assert torch.empty_strided((4, 4), (1, 4), dtype=target.dtype, device=target.device).isnan().all()
        target.check(*inputs, **keywords)


@on(FEW, where=cheap_shapes)
def test_other_ranks_and_broadcasting(target):
    query, key, value = target.inputs(batch=4, heads=4, queries=130, keys=100)
    with Sweep() as sweep:
        with sweep.case("three dimensions"):
            target.judge(target.attention(query[0], key[0], value[0])[None], query[:1], key[:1], value[:1])
        with sweep.case("five dimensions"):
            output = target.attention(*(x.unflatten(0, (2, 2)) for x in (query, key, value)))
            target.judge(output.flatten(0, 1), query, key, value)
        with sweep.case("keys of one batch entry"):
            target.judge(target.attention(query, key[:1], value[0]), query, key[:1], value[:1])
        with sweep.case("queries of one batch entry"):
            target.judge(target.attention(query[:1], key, value), query[:1].expand_as(query), key, value)


@on(MAIN, where=gpu_kernels)
@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
def test_a_full_card(target, is_causal):
    inputs = target.inputs(4096, 4096, heads=12, size=128)
    target.check(*inputs, is_causal=is_causal, rows=target.spread_rows(4096, 128))


@on(FEW, where=kernels)
def test_a_forced_route_refuses_what_it_cannot_run(target):
    with pytest.raises(ValueError, match="fp4"):
        anyattn.attention(*target.inputs(size=136), precision="fp4")
    with pytest.raises(ValueError, match="384"):
        target.attention(*target.inputs(size=384))
    with pytest.raises(ValueError, match="dropout"):
        anyattn.attention(*target.inputs(), dropout_p=0.1, precision="fp8")
    assert not target.programs
