"""Hidden rows and keys, and metadata that is wrong."""

import math

import pytest
import torch

from support import limits
from support.caller import Sweep
from support.targets import FEW, MAIN, cheap_shapes_and_work, kernels, on

pytestmark = pytest.mark.slow

QUERIES, KEYS = 150, 272


def as_mask(target, kind, visible):
    if kind == "bool":
        return visible
    hidden = -math.inf if kind == "inf" else torch.finfo(target.dtype).min
    return torch.zeros_like(visible, dtype=target.dtype).masked_fill(~visible, hidden)


@on(FEW)
@pytest.mark.parametrize("kind", ["bool", "inf"])
def test_masked_rows_are_zero(target, kind):
    visible = target.chance(0.8, 2, 3, QUERIES, KEYS)
    visible[:, :, [0, 77, 149]] = visible[1, 1] = False
    inputs = target.inputs(QUERIES, KEYS)
    for return_lse in (False, True):
        target.check(*inputs, attn_mask=as_mask(target, kind, visible), return_lse=return_lse)


@on(FEW)
def test_masked_rows_of_finfo_min_are_finite(target):
    inputs, visible = target.inputs(QUERIES, KEYS), target.chance(0.8, 2, 3, QUERIES, KEYS)
    visible[:, :, [0, 77, 149]] = visible[1, 1] = False
    output = target.attention(*inputs, as_mask(target, "min", visible))
    limits.assert_finite(output)
    target.judge(output.where(visible.any(-1, keepdim=True), 0), *inputs, visible)


@on(FEW)
@pytest.mark.parametrize("kind", ["bool", "inf", "min", "-1e4"])
def test_masked_first_key_tile(target, kind):
    # In the odd rows only, so that the tile is visited while those rows have no maximum yet.
    visible = torch.ones(2, 1, QUERIES, KEYS, dtype=torch.bool, device=target.device)
    visible[0, :, :, :256] = visible[1, :, 1::2, :256] = False
    mask = as_mask(target, "inf", visible).clamp_min(-1e4) if kind == "-1e4" else as_mask(target, kind, visible)
    target.check(*target.inputs(QUERIES, KEYS), attn_mask=mask)


@on(MAIN)
@pytest.mark.parametrize("window", [(2**31 - 1, 5), (5, 2**31 - 1), (2**31 - 1, 2**31 - 1), (2**40, 0)], ids=str)
def test_masked_by_a_huge_window_side(target, window):
    target.check(*target.inputs(), window=window, align="bottom_right")


@on(MAIN)
def test_masked_by_a_sink_of_100(target):
    # The other heads keep the pooled output away from numbers too small for the dtype.
    inputs, sinks = target.inputs(heads=4), torch.tensor([0, 100, -100, -math.inf], device=target.device)
    output, lse = target.attention(*inputs, sinks=sinks, return_lse=True)
    target.judge((output, lse), *inputs, sinks=sinks)
    limits.assert_nowhere((lse[:, 1] - 100).abs() > 1e-4, lse[:, 1], "the LSE is not 100")


@on(MAIN)
@pytest.mark.parametrize("keys", [0, 210])
def test_masked_row_with_a_sink(target, keys):
    keywords = {"key_lengths": target.integers([0, 0]), "sinks": target.floats(0.5, 0.5, 3)}
    output, lse = target.attention(*target.inputs(keys=keys), return_lse=True, **keywords)
    limits.assert_nowhere(output != 0, output, "the output is not 0")
    limits.assert_nowhere(~((lse - 0.5).abs() < 1e-6), lse, "the LSE is not 0.5")


def assert_padding_is_ignored(target, arguments, padding, fillers, **keywords):
    """`padding` broadcasts to the keys and values, which are the second and third arguments."""
    query, key, value, *rest = arguments
    call = target.varlen_attention if query.ndim == 3 else target.attention

    def padded_with(filler):
        return query, key.masked_fill(padding, filler), value.masked_fill(padding, filler), *rest

    output, lse = call(*padded_with(0), return_lse=True, **keywords)
    target.judge((output, lse), *padded_with(0), **keywords)
    with Sweep() as sweep:
        for filler in fillers:
            with sweep.case(f"padding of {filler}"):
                again, lse_again = call(*padded_with(filler), return_lse=True, **keywords)
                limits.assert_same_bits(again, output)
                limits.assert_same_bits(lse_again, lse, "LSE")


@on(MAIN)
def test_padding_past_key_lengths(target):
    lengths = target.integers([1, 70, 128, 209])
    padding = target.positions(210)[:, None] >= lengths.view(4, 1, 1, 1)
    assert_padding_is_ignored(target, target.inputs(100, batch=4), padding, (math.nan, math.inf), key_lengths=lengths)


@on(FEW, where=cheap_shapes_and_work)
def test_padding_past_key_lengths_in_decoding(target):
    lengths = target.integers([70, 2001])
    padding = target.positions(3000)[:, None] >= lengths.view(2, 1, 1, 1)
    inputs = target.inputs(16, 3000, heads=16, key_heads=2)
    assert_padding_is_ignored(target, inputs, padding, (math.nan,), key_lengths=lengths, enable_gqa=True)


@on(FEW)
def test_padding_in_and_past_packed_sequences(target):
    arguments = target.packed_inputs([100, 70], [90, 141], spare=30)
    arguments[0][170:] = math.nan
    tokens = target.positions(261).view(-1, 1, 1)
    padding = ((tokens >= 75) & (tokens < 90)) | (tokens >= 231)
    assert_padding_is_ignored(target, arguments, padding, (math.nan, math.inf), key_lengths=target.integers([75, 141]))


@on(FEW)
@pytest.mark.parametrize("kind", ["bool", "inf", "min"])
@pytest.mark.parametrize("mask_rows", [1, QUERIES], ids=["one_row", "every_row"])
def test_padding_hidden_by_a_mask(target, kind, mask_rows):
    if kind == "min" and not kernels(target):
        pytest.skip("only the kernels take finfo.min for hidden")
    padding = target.chance(0.3, 2, 3, KEYS, 1)
    padding[0, :, :130] = padding[1, :, 200:] = True
    visible = target.chance(0.9 if mask_rows > 1 else 1, 2, 3, mask_rows, KEYS) & ~padding.mT
    mask = as_mask(target, kind, visible)
    assert_padding_is_ignored(target, target.inputs(QUERIES, KEYS), padding, (1e4,), attn_mask=mask)


@on(FEW, where=lambda target: kernels(target) and target.dtype == torch.bfloat16)
@pytest.mark.parametrize("kind", ["bool", "inf", "min"])
def test_padding_whose_scores_overflow(target, kind):
    padding = target.chance(0.3, 2, 3, KEYS, 1)
    mask = as_mask(target, kind, ~padding.mT)
    assert_padding_is_ignored(target, target.inputs(QUERIES, KEYS), padding, (3e38,), attn_mask=mask)


@on(MAIN)
def test_padding_hidden_by_causality(target):
    padding = target.positions(300)[:, None] >= 100
    assert_padding_is_ignored(target, target.inputs(100, 300), padding, (1e4,), is_causal=True)


@on(MAIN)
def test_padding_hidden_by_a_window(target):
    padding = target.positions(300)[:, None] < 170
    assert_padding_is_ignored(target, target.inputs(100, 300), padding, (1e4,), window=(30, 0), align="bottom_right")


@on(FEW)
def test_padding_hidden_by_a_mask_and_causality_together(target):
    # The mask shows these keys only to queries from which causality hides them.
    rows, columns = target.positions(KEYS)[:, None], target.positions(KEYS)
    padding = columns % 5 == 3
    visible = ~padding | (rows < columns)
    inputs = target.inputs(KEYS, KEYS, batch=1)
    assert_padding_is_ignored(target, inputs, padding[:, None], (1e4,), attn_mask=visible, is_causal=True)


def assert_all_nan(got, what):
    limits.assert_nowhere(~got.isnan(), got, f"{what} is not NaN")


@on(FEW)
@pytest.mark.parametrize("queries", [150, 16])
@pytest.mark.parametrize("length", [-1, 211, 2**31 - 1, -(2**31)])
def test_bad_metadata_in_key_lengths(target, queries, length):
    inputs = target.inputs(queries, batch=3, heads=3 if queries > 16 else 16)
    lengths = target.integers([100, length, 210])
    output, lse = target.attention(*inputs, key_lengths=lengths, return_lse=True)
    assert_all_nan(output[1], "the output")
    assert_all_nan(lse[1], "the LSE")
    target.judge((output[::2], lse[::2]), *(x[::2] for x in inputs), key_lengths=lengths[::2])


def judge_sequence(target, output, arguments, rows, columns):
    query, key, value = arguments[:3]
    target.judge(*(x.transpose(0, 1)[None] for x in (output[rows], query[rows], key[columns], value[columns])))


OFFSETS = [0, 130, 260, 390, 520]


@on(FEW)
@pytest.mark.parametrize(
    ("side", "index", "offset", "bad"),
    [
        ("keys", 4, 521, [3]),
        ("keys", 4, 2**31 - 1, [3]),
        ("keys", 4, 100, [3]),
        ("keys", 0, -5, [0]),
        ("keys", 2, 10**6, [1, 2, 3]),
        ("keys", 2, -(2**31), [1, 2]),
        ("queries", 4, 521, [3]),
        ("queries", 4, 2**31 - 1, [3]),
        ("queries", 0, -5, [0]),
    ],
)
def test_bad_metadata_in_cu_seqlens(target, side, index, offset, bad):
    arguments = target.packed_inputs([130] * 4, [130] * 4)
    arguments[3 if side == "queries" else 4][index] = offset
    output = target.varlen_attention(*arguments)
    with Sweep() as sweep:
        for sequence in range(4):
            tokens = slice(*OFFSETS[sequence : sequence + 2])
            with sweep.case(f"sequence {sequence}"):
                if sequence in bad:
                    assert_all_nan(output[tokens], "the output")
                else:
                    judge_sequence(target, output, arguments, tokens, tokens)


@on(FEW)
def test_bad_metadata_in_query_offsets_that_decrease(target):
    arguments = target.packed_inputs([130] * 4, [130] * 4)
    arguments[3][4] = 300
    output = target.varlen_attention(*arguments)
    judge_sequence(target, output, arguments, slice(130), slice(130))
    judge_sequence(target, output, arguments, slice(130, 260), slice(130, 260))
    # The last rows are in a bad sequence or in none, depending on how one reads it.
    limits.assert_nowhere(~output[390:].isnan() & (output[390:] != 0), output[390:], "the output is neither NaN nor 0")


@on(FEW)
def test_bad_metadata_in_the_key_length_of_a_packed_sequence(target):
    arguments = target.packed_inputs([130] * 3, [130] * 3)
    output = target.varlen_attention(*arguments, key_lengths=target.integers([130, 131, 60]))
    assert_all_nan(output[130:260], "the output")
    judge_sequence(target, output, arguments, slice(130), slice(130))
    judge_sequence(target, output, arguments, slice(260, 390), slice(260, 320))


@on(FEW)
def test_rows_outside_every_packed_sequence_are_zero(target):
    query, key, value, cu_seqlens_q, cu_seqlens_k, *longest = target.packed_inputs([100, 70], [90, 141], spare=300)
    target.check(query, key, value, cu_seqlens_q + 37, cu_seqlens_k + 5, *longest)
