"""A tolerance in calls that skip no tiles: each head runs in a precision that its sampled rows allow."""

import math

import pytest
import torch

from support import limits, pretrained, reference
from support.caller import Sweep
from support.targets import LOSSY_WITH_TOLERANCE, on
from support.tolerances import audited, check, errors_by_head, sampled_rows

TOKENS = 330


def first_of_each_family(target):
    return target.precision == "fp8" and target.dtype != torch.float32


def with_an_easy_head(target, **shape):
    """Head 0's values share a large offset, so its rounding hardly shows. Head 1's scores are sharp, so it shows."""
    query, key, value = target.inputs(TOKENS, TOKENS, **{"batch": 1, "heads": 2} | shape)
    value[:, 0] += 30
    query[:, 1] *= 8
    return query, key, value


@on(LOSSY_WITH_TOLERANCE)
def test_each_head_gets_the_arithmetic_that_its_rows_allow(target):
    inputs = with_an_easy_head(target)
    plain = target.attention(*inputs, is_causal=True)
    easy, hard = errors_by_head(plain, reference.attention(*inputs, is_causal=True)[0]).tolist()
    found = check(target, *inputs, is_causal=True, tolerance=math.sqrt(easy * hard))
    assert found.heads[target.precision] == 1
    assert found.tiles_kept is None
    limits.assert_same_bits(found.output[:, 0], plain[:, 0])
    assert found.errors[1] < hard / 1.5


@on(LOSSY_WITH_TOLERANCE)
def test_a_tighter_tolerance_goes_down_the_precisions_to_exact(target):
    inputs, used = target.inputs(TOKENS, TOKENS, batch=1, heads=1), []
    for tolerance in (0.3, 0.06, 0.018, 0.004, 1e-4):
        output, entry = audited(target, *inputs, is_causal=True, tolerance=tolerance)
        used += [name for name, count in entry.heads.items() if count]
        if used[-1] != "exact":
            (error,) = errors_by_head(output, reference.attention(*inputs, is_causal=True)[0])
            assert error <= tolerance
            assert entry.estimated_error == pytest.approx(float(error), rel=0.25)
    assert list(dict.fromkeys(used)) == list(entry.heads)
    target.precision, target.lossy, target.limit = "exact", False, limits.fixed_limit("exact", target.dtype)
    target.judge(output, *inputs, is_causal=True, pooled=False)


@on(LOSSY_WITH_TOLERANCE, where=first_of_each_family)
@pytest.mark.parametrize("first", [0, 1])
def test_the_sample_meets_every_other_row_too(target, first):
    """Evenly spaced samples of so many rows would all be even."""
    query, key, value = target.inputs(768, 768, batch=1, heads=1)
    query[:, :, first::2] *= 8
    check(target, query, key, value + 1, is_causal=True, tolerance=0.01)


def features_of(target):
    queries, keys = 520, 2100  # With so many keys the sample passes split them.
    inputs = target.inputs(queries, keys, batch=2, heads=2, key_heads=1)
    mask = target.randn(2, 1, queries, keys).masked_fill(target.chance(0.5, queries, keys), -math.inf)
    mask[:, :, :200, 128:1500] = -math.inf
    scores = {"softcap": 2.0, "alibi_slopes": target.floats(0.002, 0.02, 2), "sinks": target.floats(3, 6, 2)}
    return inputs, {
        "causal": {"is_causal": True, "align": "bottom_right", "key_lengths": target.integers([keys, 600])},
        "window": {"window": (30, 7), "align": "top_left"},
        "mask and score functions": {"attn_mask": mask, "align": "bottom_right", **scores},
        "blocks": {"blocks": target.blocks(queries, keys, 128, (2, 2)), "is_causal": True, "align": "bottom_right"},
    }


@on(LOSSY_WITH_TOLERANCE, where=first_of_each_family)
def test_the_sampled_rows_see_what_their_queries_see(target):
    inputs, features = features_of(target)
    with Sweep() as sweep:
        for name, keywords in features.items():
            with sweep.case(name):
                results = []

                def call(keywords=keywords, results=results):
                    results += target.attention(*inputs, enable_gqa=True, return_lse=True, tolerance=0.1, **keywords)

                tokens, norms = sampled_rows(target, call)
                want, _ = reference.attention(*inputs, enable_gqa=True, **keywords)
                torch.testing.assert_close(norms.double(), want.square().sum(-1).gather(2, tokens), rtol=0.02, atol=0)
                error = target.judge(tuple(results), *inputs, enable_gqa=True, **keywords)
                assert error > 0.01, "it ran exact"


@on(LOSSY_WITH_TOLERANCE, where=first_of_each_family)
def test_each_packed_sequence_is_judged_on_its_own_rows(target):
    lengths = [700, 0, 90, 600]
    arguments = target.packed_inputs(lengths, lengths, heads=2, spare=3)
    arguments[2][:700, 0] += 30
    want, _ = reference.varlen_attention(*arguments, is_causal=True)
    output, entry = audited(target, *arguments, is_causal=True, tolerance=0.015)
    assert entry.heads["fp8"] == 1
    assert sum(entry.heads.values()) == 2 * len(lengths)
    for rows in (slice(0, 700), slice(700, 790), slice(790, 1390)):
        assert errors_by_head(*(x[None, rows].transpose(1, 2) for x in (output, want))).max() <= 0.015
    assert not output[1390:].any()

    tokens, norms = sampled_rows(target, lambda: target.varlen_attention(*arguments, is_causal=True, tolerance=0.015))
    for span, start, stop in ((1, 0, 700), (4, 790, 1390)):
        assert start <= tokens[span].min() < tokens[span].max() < stop
        torch.testing.assert_close(
            norms[span].double(), want.square().sum(-1).T.gather(1, tokens[span]), rtol=0.02, atol=0
        )


@on(LOSSY_WITH_TOLERANCE, where=first_of_each_family)
def test_bad_offsets_give_nan_to_their_own_sequence(target):
    query, key, value, offsets, *_ = target.packed_inputs([300, 300], [300, 300], heads=1)
    output = target.varlen_attention(
        query, key, value, offsets, target.integers([0, 300, 900]), 300, 300, tolerance=0.1
    )
    assert output[:300].isfinite().all()
    assert output[300:].isnan().all()


@on(LOSSY_WITH_TOLERANCE, where=first_of_each_family)
def test_a_call_too_small_to_sample_runs_exact(target):
    for queries in (1, 200):
        inputs = target.inputs(queries, 300, batch=1, heads=2)
        found = check(target, *inputs, tolerance=0.5)
        assert found.precision == "exact"
        assert found.errors.max() < 0.004


@on(LOSSY_WITH_TOLERANCE, where=lambda target: target.dtype != torch.float32)
@pytest.mark.parametrize("tolerance", [0.02, 0.05])
def test_pythias_last_layer(target, tolerance):
    inputs = [tensor.to(target.device, target.dtype) for tensor in pretrained.pythias_last_layer()]
    check(target, *inputs, is_causal=True, tolerance=tolerance)
