"""Masks, windows, key lengths, soft caps, ALiBi, sinks, decoding and packed sequences, alone and together."""

import itertools
import math

import pytest
import torch

from support import limits, reference
from support.caller import Sweep
from support.layouts import laid_out
from support.targets import FEW, MAIN, cheap_shapes, cheap_shapes_and_work, cheap_work, gpu_kernels, on

# Rows of 272 keys start at multiples of 16 bytes in every dtype.
QUERIES, KEYS = 150, 272
SCORES = (2, 3, QUERIES, KEYS)


def additive(target, visible, dtype=None):
    return target.randn(*visible.shape, dtype=dtype).masked_fill(~visible, -math.inf)


def mask_of(target, kind, visible):
    return visible if kind == "bool" else additive(target, visible, torch.float32 if kind == "fp32" else None)


@pytest.mark.slow
@on(FEW, where=cheap_shapes_and_work)
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_mask_of_each_broadcast_shape(target, kind):
    inputs = target.inputs(QUERIES, KEYS)
    shapes = [*itertools.product(*((1, length) for length in SCORES)), SCORES[1:], SCORES[2:], (1, KEYS)]
    with Sweep() as sweep:
        for shape in shapes:
            with sweep.case(shape):
                visible = target.chance(0.7, *shape)
                visible.view(-1)[0] = True
                target.check(*inputs, attn_mask=mask_of(target, kind, visible))


@pytest.mark.slow
@on(FEW, where=cheap_shapes_and_work)
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_mask_of_any_strides(target, kind):
    inputs = target.inputs(QUERIES, 203)
    mask = mask_of(target, kind, target.chance(0.7, 2, 3, QUERIES, 203))
    with Sweep() as sweep:
        for layout in ("dense", "tokens_first", "transposed", "padded", "every_other", "shifted"):
            with sweep.case(layout):
                target.check(*inputs, attn_mask=laid_out(mask, layout))
        with sweep.case("expanded"):
            target.check(*inputs, attn_mask=mask[:, :1, :1].expand_as(mask))


@on(FEW, where=lambda target: target.dtype != torch.float32)
def test_an_fp32_mask_keeps_its_bits_with_16_bit_inputs(target):
    # Softmax ignores the 300, but a mask rounded to 16 bits would be left with steps of a quarter or more.
    mask = mask_of(target, "fp32", target.chance(0.7, 1, 3, QUERIES, KEYS)) + 300
    target.check(*target.inputs(QUERIES, KEYS), attn_mask=mask)


@on(FEW)
@pytest.mark.parametrize("kind", ["bool", "additive", "zero_or_hidden"])
def test_mask_with_hidden_visible_and_mixed_tiles(target, kind):
    inputs = target.inputs(400, 656, batch=1)
    visible = torch.zeros(1, 3, 400, 656, dtype=torch.bool, device=target.device)
    visible[:, 0, :192, 128:384] = visible[:, 0, 192:, :128] = visible[:, 0, 192:, 512:] = True
    visible[:, 1] = True
    # One score in a tile is enough to make it mixed, so each of these gets a large weight.
    for row, column in ((0, 0), (191, 127), (192, 256), (399, 655)):
        visible[:, 1, row, column], visible[:, 2, row, column] = False, True
        inputs[1][:, 1, column] = inputs[0][:, 1, row]
    mask = mask_of(target, kind, visible)
    if kind == "zero_or_hidden":
        mask = mask.masked_fill(visible, 0)
    target.check(*inputs, attn_mask=mask)


@on(FEW)
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_key_padding_mask_on_either_side(target, kind):
    columns = target.positions(KEYS)
    visible = torch.stack([columns < 131, columns >= 140]).view(2, 1, 1, KEYS)
    target.check(*target.inputs(QUERIES, KEYS), attn_mask=mask_of(target, kind, visible))


@on(FEW)
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_each_of_the_grouped_heads_has_its_own_mask(target, kind):
    # The heads of a group see different keys, so a key is padding for one and not for the next.
    visible = target.chance(0.4, 2, 6, 1, KEYS)
    inputs = target.inputs(70, KEYS, heads=6, key_heads=2)
    target.check(*inputs, attn_mask=mask_of(target, kind, visible), enable_gqa=True, is_causal=True)


@on(FEW, where=cheap_shapes)
def test_a_mask_is_read_anew_by_each_call(target):
    inputs, mask = target.inputs(QUERIES, KEYS), target.chance(0.5, *SCORES)
    mask[..., :128] = False
    target.check(*inputs, attn_mask=mask)
    target.check(*inputs, attn_mask=mask.logical_not_())


@pytest.mark.slow
@on(MAIN, where=cheap_shapes_and_work)
@pytest.mark.parametrize(
    ("queries", "keys", "align"), [(400, 400, None), (180, 450, "bottom_right"), (450, 180, "top_left")]
)
def test_window(target, queries, keys, align):
    inputs = target.inputs(queries, keys, batch=1)
    with Sweep() as sweep:
        for window in ((0, 0), (1, 0), (17, 40), (127, 128), (64, None), (None, 65), (None, None)):
            with sweep.case(window):
                target.check(*inputs, window=window, align=align)
        with sweep.case("causality closes the right side"):
            target.check(*inputs, window=(100, 30), align=align, is_causal=True)


@on(MAIN)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"is_causal": True},
        {"is_causal": True, "align": "bottom_right"},
        {"window": (40, 9), "align": "bottom_right"},
    ],
    ids=["plain", "top_left", "bottom_right", "window"],
)
def test_key_lengths(target, keywords):
    lengths = [300, 0, 1, 63, 128, 129, 257]
    inputs = target.inputs(90, 300, batch=len(lengths), heads=2)
    target.check(*inputs, key_lengths=target.integers(lengths), **keywords)


@on(FEW)
def test_key_lengths_of_int64_with_a_stride(target):
    target.check(*target.inputs(), key_lengths=target.integers([200, 5, 77, 5]).long()[::2])


@on(FEW)
@pytest.mark.parametrize("softcap", [0.5, 2.0, 50.0])
def test_softcap(target, softcap):
    target.check(*target.inputs(), softcap=softcap, is_causal=softcap == 2)


@on(FEW)
def test_softcap_sees_the_scores_of_uncentred_keys(target):
    query, key, value = target.inputs()
    target.check(query, key + 2 * target.randn(2, 3, 1, 64), value, softcap=3.0)


@on(FEW, where=cheap_shapes_and_work)
def test_alibi(target):
    for_all, for_each = target.floats(0.01, 0.5, 3), target.floats(0.3, 0.002, 6).view(2, 3)
    cases = {
        "square": (200, 200, for_all, {}),
        "causal": (200, 200, for_each, {"is_causal": True}),
        "top left": (100, 300, for_each, {"align": "top_left"}),
        "bottom right": (100, 300, for_all, {"align": "bottom_right"}),
        "more queries": (200, 150, for_all, {"align": "bottom_right"}),
        "key lengths": (100, 300, for_each, {"align": "bottom_right", "key_lengths": target.integers([140, 299])}),
    }
    with Sweep() as sweep:
        for name, (queries, keys, slopes, keywords) in cases.items():
            with sweep.case(name):
                target.check(*target.inputs(queries, keys), alibi_slopes=slopes, **keywords)


@pytest.mark.slow
@on(FEW, where=cheap_shapes_and_work)
def test_alibi_far_along_the_diagonal(target):
    # A bias made as slope * key - slope * query, in place of from the distance, loses its low bits here.
    inputs = target.inputs(90, 20000)
    target.check(*inputs, alibi_slopes=target.floats(0.1, 0.7, 3), align="bottom_right", window=(300, 0))


@on(MAIN)
@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
def test_sinks(target, is_causal):
    inputs = target.inputs(90, heads=6, key_heads=3)
    target.check(*inputs, sinks=target.floats(-3, 7, 6), is_causal=is_causal, enable_gqa=True)


@on(MAIN)
def test_sinks_are_weighed_against_the_scores_of_uncentred_keys(target):
    query, key, value = target.inputs()
    target.check(query, key + 2 * target.randn(2, 3, 1, 64), value, sinks=target.floats(4, 6, 3), return_lse=False)


def every_feature(target, heads, key_lengths):
    return {
        "enable_gqa": True,
        "align": "bottom_right",
        "key_lengths": target.integers(key_lengths),
        "softcap": 4.0,
        "alibi_slopes": target.floats(0.001, 0.05, len(key_lengths) * heads).view(-1, heads),
        "sinks": target.floats(-1, 3, heads),
    }


@on(FEW)
@pytest.mark.parametrize("keywords", [{"is_causal": True}, {"window": (130, 20)}], ids=["causal", "window"])
def test_everything_at_once(target, keywords):
    inputs = target.inputs(QUERIES, 400, heads=4, key_heads=2)
    mask = additive(target, target.chance(0.8, 2, 1, QUERIES, 400))
    target.check(*inputs, attn_mask=mask, **every_feature(target, 4, [400, 133]), **keywords)


@pytest.mark.slow
@on(FEW, where=cheap_shapes_and_work)
@pytest.mark.parametrize(
    ("queries", "keys", "batch", "heads", "key_heads"),
    [
        (1, 333, 4, 128, 8),
        (1, 40, 8, 64, 64),
        (3, 1, 4, 48, 4),
        (5, 700, 3, 35, 5),
        (16, 130, 2, 16, 16),
        (16, 9001, 1, 32, 2),
        (7, 2500, 2, 80, 2),
    ],
)
def test_decoding(target, queries, keys, batch, heads, key_heads):
    query, key, value = target.inputs(queries, keys, batch=batch, heads=heads, key_heads=key_heads)
    query = laid_out(query, "tokens_first")
    target.check(query, key, value, enable_gqa=True, is_causal=queries > 3, align="bottom_right")


@pytest.mark.slow
@on(FEW, where=cheap_shapes_and_work)
def test_decoding_merges_parts_of_the_keys_that_are_empty_or_unequal(target):
    query, key, value = target.inputs(8, 6000, batch=4, heads=16, key_heads=2)
    lengths = {"key_lengths": target.integers([6000, 0, 70, 3333]), "enable_gqa": True, "align": "bottom_right"}
    with Sweep() as sweep:
        with sweep.case("sinks count once"):
            target.check(query, key, value, sinks=target.floats(5, 10, 16), **lengths)
        with sweep.case("window"):
            target.check(query, key, value, window=(900, 0), **lengths)
        with sweep.case("top left"):
            target.check(query, key, value, is_causal=True, enable_gqa=True)
        with sweep.case("repeats"):
            limits.assert_same_bits(*(target.attention(query, key, value, **lengths) for _ in range(2)))


@pytest.mark.slow
@on(FEW, where=cheap_work)
def test_decoding_with_everything_at_once(target):
    inputs = target.inputs(11, 3008, heads=24, key_heads=4)
    mask = target.chance(0.7, 2, 24, 11, 3008)
    mask[:, ::2, :, :2000] = False
    target.check(*inputs, attn_mask=mask, is_causal=True, **every_feature(target, 24, [3008, 2100]))


@on(FEW, where=gpu_kernels)
def test_decoding_against_32768_keys(target):
    query, key, value = target.inputs(1, 32768, batch=4, heads=128, key_heads=4)
    sinks = target.floats(5, 12, 128)
    output = target.attention(query, key, value, enable_gqa=True, sinks=sinks)
    # Without sinks a group's heads are just more queries, which spares the reference 32 copies of the keys.
    want, lse = reference.attention(query.view(4, 4, 32, 64), key, value)
    want = want * torch.sigmoid(lse - sinks.view(4, 32))[..., None]
    limits.assert_output_within(output, want.view(output.shape), target.limit)


PACKED_QUERIES, PACKED_KEYS = [130, 1, 64, 200, 17], [70, 300, 64, 257, 1]


@on(FEW)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"is_causal": True},
        {"is_causal": True, "align": "bottom_right"},
        {"window": (33, 5), "align": "bottom_right"},
    ],
    ids=["plain", "top_left", "bottom_right", "window"],
)
def test_packed(target, keywords):
    target.check(*target.packed_inputs(PACKED_QUERIES, PACKED_KEYS), **keywords)


@on(FEW)
def test_packed_views_of_a_fused_projection(target):
    lengths = [100, 3, 190]
    *_, cu_seqlens, _, longest, _ = target.packed_inputs(lengths, lengths)
    query, key, value = target.randn(sum(lengths), 3, 4, 64).unbind(1)
    target.check(query, key, value, cu_seqlens.long(), cu_seqlens.long(), longest, longest, return_lse=False)


@on(FEW)
def test_packed_with_everything_at_once(target):
    arguments = target.packed_inputs(PACKED_QUERIES, PACKED_KEYS, heads=6, key_heads=3)
    target.check(*arguments, window=(150, 7), **every_feature(target, 6, [70, 131, 0, 200, 1]))


@on(FEW)
def test_packed_sequences_have_their_own_centres_and_scales(target):
    lengths = [140, 131, 150]
    query, key, value, *offsets = target.packed_inputs(lengths, lengths)
    sequences = list(zip(*(x.split(lengths) for x in (query, key, value)), strict=True))
    for (its_query, its_key, its_value), magnitude, centre in zip(
        sequences, (1, 128, 1 / 128), (3, 0, -3), strict=True
    ):
        its_query.div_(magnitude)
        its_key.add_(centre).mul_(magnitude)
        its_value.mul_(magnitude)
    output = target.varlen_attention(query, key, value, *offsets)
    # Judged one by one: pooled, the largest would hide the others.
    with Sweep() as sweep:
        for index, (its_output, inputs) in enumerate(zip(output.split(lengths), sequences, strict=True)):
            with sweep.case(f"sequence {index}"):
                target.judge(*(x.transpose(0, 1)[None] for x in (its_output, *inputs)))


@on(FEW)
def test_a_packed_sequence_does_not_depend_on_its_neighbours(target):
    query, key, value, *offsets = target.packed_inputs([70, 100, 90], [50, 141, 90])
    output = target.varlen_attention(query, key, value, *offsets)
    query[:70] = query[170:] = key[:50] = key[191:] = value[:50] = value[191:] = math.nan
    limits.assert_same_bits(target.varlen_attention(query, key, value, *offsets)[70:170], output[70:170])


@on(FEW)
@pytest.mark.parametrize("longest", [20, 100_000])
def test_no_result_depends_on_max_seqlen(target, longest):
    target.check(*target.packed_inputs(PACKED_QUERIES, PACKED_KEYS)[:5], longest, longest)


@pytest.mark.slow
@on(FEW, where=cheap_shapes_and_work)
def test_packed_decoding(target):
    arguments = target.packed_inputs([1, 4, 1, 16, 0, 2], [900, 33, 1, 2100, 50, 128], heads=24, key_heads=3)
    target.check(*arguments, enable_gqa=True, is_causal=True, align="bottom_right", sinks=target.floats(0, 6, 24))


@on(FEW, where=gpu_kernels)
def test_long_packed_sequences(target):
    lengths = [100, 5000, 1234, 777, 3001, 129, 2048, 640]
    target.check(*target.packed_inputs(lengths, lengths, heads=2), is_causal=True)
