"""A tolerance in calls that may skip tiles."""

import copy
import math
from unittest import mock

import pytest
import torch

import anyattn
from support import limits, reference
from support.caller import Sweep
from support.compiling import compiled
from support.layouts import laid_out
from support.targets import WITH_TOLERANCE, gpu, on
from support.tolerances import audited, check, clustered, errors_by_head

SPARSE = 0.5
"""The most tiles that a head of `clustered` needs."""


def usual(target):
    return target.precision == "fp8" and target.dtype != torch.float32


def one_family(target):
    return usual(target) and (gpu(target) or target.place.route == "wgmma")


def tight(target):
    """It allows only exact arithmetic. In f16 one stray key may then matter enough to make a head dense."""
    return 0.005 if target.dtype == torch.bfloat16 else 0.0006


def in_exact(target):
    exact = copy.copy(target)
    exact.precision = "exact"
    return exact


def loose(target):
    return 0.3 if target.precision == "fp4" else 0.05


@on(WITH_TOLERANCE)
def test_each_head_gets_its_own_density_and_arithmetic(target):
    # With over 32 tiles, all sizes of CTA order them.
    query, key, value = clustered(target, 2150, heads=2)
    query[:, 1], key[:, 1], value[:, 1] = target.inputs(2150, 2150, batch=1, heads=1)
    found = check(target, query, key, value, tolerance=loose(target))
    assert found.heads[target.precision] == 2
    assert 0.5 < found.tiles_kept < (1 + SPARSE) / 2
    assert found.estimated_error == pytest.approx(float(found.errors.max()), rel=0.3)
    assert found.worst_row > found.estimated_error
    limits.assert_same_bits(found.output[:, 1], target.attention(query, key, value)[:, 1])


@on(WITH_TOLERANCE, where=usual)
def test_a_tighter_tolerance_keeps_more_tiles_in_finer_arithmetic(target):
    query, key, value = clustered(target)
    value += target.randn(1100, 64)  # Rounding hardly shows where a cluster's values are alike.
    coarse, fine = (check(target, 3 * query, key, value, tolerance=each) for each in (0.1, tight(target)))
    assert coarse.tiles_kept < fine.tiles_kept
    assert coarse.tiles_kept < check(in_exact(target), 3 * query, key, value, tolerance=0.005).tiles_kept < 1
    assert coarse.heads["fp8"] == fine.heads["exact"] == 1
    output, entry = audited(target, query, key, value, tolerance=1e-5)
    assert entry.tiles_kept == entry.heads["exact"] == 1
    limits.assert_same_bits(output, anyattn.attention(query, key, value, precision="exact"))


@on(WITH_TOLERANCE)
def test_pooled_keys_make_up_for_the_skipped_tiles(target):
    """Over half of each row's weight is on the other clusters, and within a cluster the tokens are alike."""
    query, key, value = clustered(target, 1530)
    found = check(target, query / 4, key + 5, value, tolerance=loose(target) / 2)
    assert found.tiles_kept < SPARSE


@on(WITH_TOLERANCE, where=usual)
def test_the_rounding_of_pooled_keys_counts(target):
    """Flat scores skip nearly all. Alike pooled values then round alike, where the values themselves average out."""
    query, key, value = clustered(target, 2150)
    value = value + target.randn(2150, 64)
    value = value - 0.75 * value.mean(2, keepdim=True)
    assert check(target, query / 1000, key, value, tolerance=0.02).tiles_kept < SPARSE


@on(WITH_TOLERANCE, where=one_family)
@pytest.mark.parametrize(("size", "twin"), [(64, 32), (128, 32), (128, 64)])
def test_no_channels_hide_their_error_from_the_sketches(target, size, twin):
    query, key, value = target.inputs(1030, 1030, batch=1, heads=1, size=size)
    value[..., 0] *= 100
    for sign in (1, -1):
        value[..., twin] = sign * value[..., 0]
        check(target, query, key, value, tolerance=0.1)


@on(WITH_TOLERANCE, where=one_family)
def test_any_lengths(target):
    with Sweep() as sweep:
        for queries, keys in ((1024, 1024), (1025, 1025), (1087, 1087), (1030, 1400), (1400, 1030), (4161, 4161)):
            with sweep.case(f"{queries} by {keys}"):
                inputs = [laid_out(operand, "padded") for operand in clustered(target, queries, keys)]
                assert check(target, *inputs, tolerance=0.05).tiles_kept < SPARSE


@on(WITH_TOLERANCE, where=usual)
@pytest.mark.parametrize(("size", "value_size", "layout"), [(37, 72, "shifted"), (128, 128, "tokens_first")])
def test_head_dims_layouts_and_groups(target, size, value_size, layout):
    inputs = clustered(target, 1030, heads=2, key_heads=1, size=size, value_size=value_size)
    inputs[2].add_(target.randn(1030, value_size))
    inputs = [laid_out(operand, layout) for operand in inputs]
    before = [operand.clone() for operand in inputs]
    keywords = {"enable_gqa": True, "scale": 3 / math.sqrt(size)}
    for caller, tolerance in ((target, 0.1), (in_exact(target), 0.005)):
        found = check(caller, *inputs, tolerance=tolerance, **keywords)
        assert (found.heads[caller.precision], found.tiles_kept < 1) == (2, True)
    assert check(target, *inputs, tolerance=tight(target), **keywords).heads["exact"] == 2
    assert all(map(torch.equal, inputs, before))


@on(WITH_TOLERANCE, where=gpu)
@pytest.mark.parametrize("size", [5, 96, 128, 160, 256])
def test_every_head_dim_at_a_real_length(target, size):
    inputs = clustered(target, 13000, heads=4, key_heads=2, size=min(size, target.largest_size))
    assert check(target, *inputs, enable_gqa=True, tolerance=loose(target)).tiles_kept < 1


@on(WITH_TOLERANCE, where=one_family)
def test_a_head_depends_on_no_other(target):
    query, key, value = clustered(target, 1030, batch=2, heads=2, key_heads=1)
    query[0, 1] = target.randn(1030, 64)
    whole = target.attention(query, key, value, enable_gqa=True, tolerance=0.05)
    limits.assert_same_bits(whole[1:, 1:], target.attention(query[1:, 1:], key[1:], value[1:], tolerance=0.05))
    with mock.patch("anyattn._routes.cuda.builder.SCRATCH_LIMIT", 0):
        sliced, entry = audited(target, query, key, value, enable_gqa=True, tolerance=0.05)
    limits.assert_same_bits(whole, sliced)
    assert entry.heads["fp8"] > 0
    assert entry.tiles_kept < 0.75


@on(WITH_TOLERANCE, where=usual)
@pytest.mark.parametrize("hidden_by", ["key_lengths", "bool", -10000.0])
def test_padding_stays_sparse_and_changes_nothing(target, hidden_by):
    tokens = target.positions(1200)
    if hidden_by == "key_lengths":
        seen, keywords, junk = tokens < 1111, {"key_lengths": target.integers([1111])}, math.nan
    else:
        seen = (tokens < 100) | (tokens >= 170) & (tokens % 50 > 0)
        mask = seen if hidden_by == "bool" else (~seen).to(target.dtype) * hidden_by
        keywords, junk = {"attn_mask": mask.view(1, 1, 1, -1)}, 1e4 if hidden_by == "bool" else 9
    inputs = [operand * seen[:, None] for operand in clustered(target, 1200)]
    found = check(target, *inputs, tolerance=0.05, **keywords)
    assert found.tiles_kept < SPARSE
    padded = [operand.masked_fill(~seen[:, None], junk) for operand in inputs]
    limits.assert_same_bits(target.attention(*padded, tolerance=0.05, **keywords)[:, :, seen], found.output[:, :, seen])


@on(WITH_TOLERANCE, where=one_family)
def test_the_queries_of_padding_are_right_though_never_sampled(target):
    """They may be real ones, in cross-attention between sequences of one length."""
    found = check(target, *clustered(target, 1300), key_lengths=target.integers([1100]), tolerance=0.05)
    assert found.tiles_kept < 0.7
    assert errors_by_head(found.output[:, :, 1100:], found.want[:, :, 1100:]) < 0.02


@on(WITH_TOLERANCE, where=one_family)
def test_a_mask_that_is_more_than_padding_runs_dense(target):
    query, key, value = clustered(target, 1030)
    biased, lowered = target.randn(1, 1, 1, 1030), (target.positions(1030) == 77).to(target.dtype).view(1, 1, 1, -1)
    assert check(target, query, key, value, biased, tolerance=0.05).tiles_kept == 1
    # A score makes up the gap.
    query[..., 0], key[..., 0], key[:, :, 77, 0] = 20, 0, 400
    assert check(target, query, key, value, -1000 * lowered, tolerance=0.05).tiles_kept == 1


@on(WITH_TOLERANCE, where=one_family)
def test_no_keys_few_keys_and_a_bad_length(target):
    inputs = clustered(target, 1030, batch=3)
    output = target.attention(*inputs, key_lengths=target.integers([0, 40, 1031]), tolerance=0.05)
    assert not output[0].any()
    assert (
        errors_by_head(output[1:2], reference.attention(inputs[0][1:2], *(x[1:2, :, :40] for x in inputs[1:]))[0])
        < 0.05
    )
    assert output[2].isnan().all()


@on(WITH_TOLERANCE, where=one_family)
@pytest.mark.parametrize("keys", [2100, 2000])
def test_dense_tokens_are_never_skipped(target, keys):
    """A few queries want one key each, which no tile's mean query shows, and the tolerance is too loose to care."""
    query, key, value = clustered(target, 2100, keys)
    asking, wanted = target.positions(6) * 301 + 150, target.positions(6) + 1001
    query[..., :6] = key[..., :6] = 0
    query[0, 0, asking, :6] = key[0, 0, wanted.flip(0), :6] = 3 * torch.eye(6, device=target.device, dtype=target.dtype)
    query[0, 0, asking, :6] *= 30

    def error_of_asking(dense_tokens):
        found = check(target, query, key, value, tolerance=0.3, dense_tokens=dense_tokens)
        assert found.tiles_kept < 0.6
        return errors_by_head(found.output[:, :, asking], found.want[:, :, asking])

    assert error_of_asking(None) > 0.3
    assert error_of_asking((1001, 1007)) < 0.05
    assert error_of_asking([(int(query), int(query) + 1) for query in asking]) < 0.05


@on(WITH_TOLERANCE, where=one_family)
def test_stray_queries_get_the_tiles_of_their_own_cluster(target):
    """A query that is unlike its own key lies in another cluster's tile, and several such share a tile."""
    query, key, value = clustered(target, 4200)
    value += target.randn(4200, 64)
    strays = target.positions(120) * 6
    query[:, :, strays] = query[:, :, strays + 1 + target.positions(120) % 5]
    found = check(target, 3 * query, key, value, tolerance=0.01)
    assert found.tiles_kept < 1
    assert errors_by_head(found.output[:, :, strays], found.want[:, :, strays]) < 0.03


@on(WITH_TOLERANCE, where=one_family)
def test_a_nan_reaches_the_rows_that_see_it(target):
    query, key, value = clustered(target, 1030, heads=3)
    query[0, 0, 500, 3] = key[0, 1, 600, 3] = value[0, 2, 700, 3] = math.nan
    is_nan = target.attention(query, key, value, tolerance=0.05).isnan()[0]
    assert is_nan[0].any(-1).nonzero().tolist() == [[500]]
    assert is_nan[1].all()
    assert is_nan[2, :, 3].all()


@on(WITH_TOLERANCE, where=lambda target: one_family(target) and target.dtype == torch.bfloat16)
def test_magnitudes(target):
    query, key, value = clustered(target, 1030)
    with Sweep() as sweep:
        for name, inputs, keywords, skips in [
            ("large V", (query, key, value * 1e5), {}, True),
            ("small V", (query, key, value * 1e-6), {}, True),
            ("V whose squares underflow", (query, key, value * 1e-24), {}, False),
            ("V whose squares overflow", (query, key, value * 1e24), {}, False),
            ("small Q and large K", (query * 1e-4, key * 1e4, value), {}, True),
            ("a negative scale", (-query, key, value), {"scale": -0.125}, True),
            ("nearly flat scores", (query / 1000, key, value), {}, True),
            ("a scale of 0", (query, key, value), {"scale": 0.0}, None),
            ("no Q", (query * 0, key, value), {}, None),
            ("no K", (query, key * 0, value), {}, None),
            ("sharp scores", (query * 50, key, value), {}, None),
        ]:
            with sweep.case(name):
                assert skips in (None, check(target, *inputs, tolerance=0.05, **keywords).tiles_kept < SPARSE)


@on(WITH_TOLERANCE, where=one_family)
def test_compiled_whole_it_gives_the_same_bits(target):
    def attend(*inputs):
        return anyattn.attention(*inputs, precision="fp8", dense_tokens=[(0, inputs[0].shape[2] // 100)])

    function, graphs = compiled(attend, dynamic=True)
    with anyattn.settings(tolerance=0.05):
        for tokens in (1030, 1100):
            inputs = clustered(target, tokens)
            with anyattn.audit() as audit:
                output = function(*inputs)
            assert audit.calls[0].tiles_kept < SPARSE
            limits.assert_same_bits(output, attend(*inputs))
    assert len(graphs) == 1


@on(WITH_TOLERANCE, where=gpu)
def test_a_graph_decides_anew_for_other_inputs(target):
    others = [clustered(target, 4000, heads=2), target.inputs(4000, 4000, batch=1, heads=2)]
    inputs, graph = [operand.clone() for operand in others[0]], torch.cuda.CUDAGraph()

    def attend(*inputs):
        return anyattn.attention(*inputs, precision=target.precision, tolerance=0.02, dense_tokens=(0, 77))

    attend(*inputs)
    with torch.cuda.graph(graph):
        output = attend(*inputs)
    for other in reversed(others):
        for operand, new in zip(inputs, other, strict=True):
            operand.copy_(new)
        graph.replay()
        limits.assert_same_bits(output, attend(*other))
