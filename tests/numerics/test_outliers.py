"""`int8` and `fp8` on outlier channels, massive tokens and attention sinks, and what their statistics may depend on."""

import math

import pytest
import torch

import anyattn
from support import limits, outliers, pretrained, reference
from support.caller import Sweep
from support.targets import EIGHT_BIT, FEW, eight_bit, on

pytestmark = pytest.mark.slow

SLACK = 1.5


def inputs(target, change, queries=256, keys=1024, **shape):
    tensors = target.inputs(queries, keys, **({"batch": 1, "heads": 2, "size": 128} | shape))
    change(*tensors)
    return tensors


def check(target, *arguments, **keywords):
    return target.check(*arguments, slack=SLACK, return_lse=False, **keywords)


@on(EIGHT_BIT)
@pytest.mark.parametrize("change", outliers.OF_QK)
def test_outliers_in_queries_and_keys(target, change):
    check(target, *inputs(target, change))


@on(FEW, where=eight_bit)
@pytest.mark.parametrize("change", [outliers.biases_under_rope, outliers.large_key_channels])
def test_outlier_channels_add_little_to_the_error_of_fp8(target, change):
    """fp8's slack would hide an error of QK that is several times the usual one."""
    tensors = inputs(target, change)
    limits.assert_output_within(target.attention(*tensors), reference.attention(*tensors)[0], 0.041)


@on(EIGHT_BIT)
def test_a_sink_leaves_the_faint_keys_their_share_of_the_output(target):
    check(target, *inputs(target, outliers.sink_without_a_value, keys=512))


@on(EIGHT_BIT)
def test_the_weights_beside_a_sink_in_every_tile_sum_to_one(target):
    query, key, value = target.inputs(256, 512, batch=1, heads=2, size=128)
    outliers.raise_scores(query, key, slice(None, None, 64), 6.5)
    output = target.attention(query, key, value.fill_(1))
    limits.assert_nowhere(~((output.double() - 1).abs() <= 0.005), output, "the output is not 1")


@on(FEW, where=eight_bit)
def test_pythias_last_layer(target):
    tensors = [tensor.to(target.device, target.dtype) for tensor in pretrained.pythias_last_layer()]
    output, (want, _) = target.attention(*tensors, is_causal=True), reference.attention(*tensors, is_causal=True)
    limits.assert_output_within(output, want, 0.07)


@on(FEW, where=eight_bit)
def test_outliers_with_groups_blocks_and_few_queries(target):
    with Sweep() as sweep:
        for change in (outliers.offset_queries, outliers.massive_key):
            with sweep.case(f"{change.__name__}, grouped"):
                check(target, *inputs(target, change, 128, heads=4, key_heads=2), enable_gqa=True)
            with sweep.case(f"{change.__name__}, sparse"):
                check(target, *inputs(target, change), blocks=target.blocks(256, 1024, 64, (1, 2)))
            with sweep.case(f"{change.__name__}, decoding"):
                check(target, *inputs(target, change, 16, heads=16, key_heads=2), enable_gqa=True)


@on(FEW, where=eight_bit)
def test_each_packed_sequence_has_its_own_statistics(target):
    """The second sequence's large channels are the first's small ones."""
    sequences = [inputs(target, change, 130, 400) for change in (outliers.offset_queries, outliers.large_key_channels)]
    packed = [torch.cat(parts, 2)[0].transpose(0, 1) for parts in zip(*sequences, strict=True)]
    arguments = (*packed, target.integers([0, 130, 260]), target.integers([0, 400, 800]), 130, 400)
    check(target, *arguments)
    alone = torch.cat([target.attention(*sequence) for sequence in sequences], 2)
    limits.assert_same_bits(target.varlen_attention(*arguments), alone[0].transpose(0, 1))


@on(FEW, where=eight_bit)
def test_the_lse_and_a_softcap_see_the_true_scores(target):
    tensors = inputs(target, outliers.large_key_channels, 150, 400)
    tensors[0][..., 4:] += 1
    target.check(*tensors, slack=SLACK)
    target.check(*tensors, slack=SLACK, softcap=3.0)


@on(FEW, where=eight_bit)
def test_a_query_that_the_sample_misses_keeps_its_channels(target):
    """The sample takes the odd rows, where half of the channels are 0. The even rows use just those."""
    query, key, value = target.inputs(256, 400, batch=1, heads=2, size=128)
    query[:, :, 1::2, :64] = query[:, :, ::2, 64:] = 0
    output = target.attention(query, key, value)
    target.judge(output, query, key, value, slack=2, rows=target.positions(128) * 2)


@on(FEW, where=eight_bit)
@pytest.mark.parametrize("place", [-1, -2], ids=["unsampled", "sampled"])
@pytest.mark.parametrize("magnitude", [1880, 6e4])
def test_a_massive_key_leaves_the_rows_before_its_tile_alone(target, place, magnitude):
    query, key, value = target.inputs(512, 512, batch=1, heads=2, size=128)
    key[..., place, 5], key[..., place, 77] = magnitude, -magnitude
    output = target.attention(query, key, value, is_causal=True)
    target.judge(output, query, key, value, is_causal=True, rows=target.positions(384))


@on(FEW, where=eight_bit)
def test_a_query_that_the_sample_misses_may_use_the_channel_of_a_massive_key(target):
    query, key, value = inputs(target, outliers.massive_key)
    query[:, :, 1::2, 5], query[:, :, ::2, 5] = 0, -1
    target.judge(target.attention(query, key, value), query, key, value, slack=2.5, rows=target.positions(128) * 2)


@on(FEW, where=eight_bit)
def test_a_channel_that_is_large_in_every_key_is_balanced_in_full(target):
    query, key, value = target.inputs(128, 77, batch=1, heads=2, size=128)
    query[..., :4] /= 1000
    key[..., :4] *= 1000
    target.check(query, key, value, return_lse=False)


@on(FEW, where=eight_bit)
def test_a_massive_or_infinite_query_leaves_the_other_rows_alone(target):
    query, key, value = inputs(target, outliers.offset_queries, 128, 400, heads=3)
    query[0, 0, 0, 9], query[0, 1, 0, 9], query[0, 2, 0, 9] = 6e4, math.inf, math.nan
    output = target.attention(query, key, value)
    target.judge(output, query, key, value, slack=SLACK, rows=1 + target.positions(127))


@on(FEW, where=eight_bit)
@pytest.mark.parametrize("way", ["key_lengths", "bottom_right", "bool_mask", "additive_mask", "packed"])
def test_the_queries_of_padding_enter_no_statistics_in_self_attention(target, way):
    def real_rows(padding):
        query, key, value = (x.clone() for x in tensors)
        for x in (query, key, value):
            x[:, :, 100:] = padding
        if way == "packed":
            offsets, packed = target.integers([0, 300]), (x[0].transpose(0, 1) for x in (query, key, value))
            return target.varlen_attention(*packed, offsets, offsets, 300, 300, key_lengths=lengths)[:100]
        if way in ("key_lengths", "bottom_right"):
            align = way if way == "bottom_right" else None
            return target.attention(query, key, value, key_lengths=lengths, align=align)[:, :, :100]
        mask = (target.positions(300) < 100)[None]
        return target.attention(query, key, value, mask if way == "bool_mask" else mask.to(query).log())[:, :, :100]

    tensors, lengths = inputs(target, outliers.offset_queries, 300, 300), target.integers([100])
    limits.assert_same_bits(real_rows(1e4), real_rows(0))


@on(FEW, where=eight_bit)
def test_the_queries_before_a_bottom_right_diagonal_enter_no_statistics(target):
    def real_rows(padding):
        query[:, :, :200] = padding
        keywords = {"is_causal": True, "align": "bottom_right", "key_lengths": target.integers([100])}
        return target.attention(query, key, value, **keywords)[:, :, 200:]

    query, key, value = inputs(target, outliers.offset_queries, 300, 300)
    limits.assert_same_bits(real_rows(1e4), real_rows(0))


@on(FEW, where=eight_bit)
@pytest.mark.parametrize("feature", ["plain", "decoding", "finite_mask", "mask_by_head", "blocks_by_head"])
def test_a_head_has_the_same_bits_without_the_rest_of_its_group(target, feature):
    """Ulysses may give a rank any part of a group, down to one head."""
    query, key, value = inputs(target, outliers.large_key_channels, 4 if feature == "decoding" else 128, 300, heads=4)
    key, value = key[:, :2], value[:, :2]
    query[:, 0] *= 3000  # Its scores make up the finite mask's gap.
    masks = {
        "finite_mask": (target.positions(300) >= 100).to(query).mul(-10000).expand(1, 4, 1, 300),
        "mask_by_head": target.chance(0.5, 1, 4, 1, 300),
    }
    blocks = target.blocks(128, 300, 64, (1, 4))

    def attend(heads, key_heads):
        keywords = {"attn_mask": masks[feature][:, heads]} if feature in masks else {}
        if feature == "blocks_by_head":
            keywords["blocks"] = anyattn.Blocks(blocks.indices[:, heads], blocks.counts[:, heads])
        return target.attention(query[:, heads], key[:, key_heads], value[:, key_heads], enable_gqa=True, **keywords)

    alone = [attend(slice(head, head + 1), slice(head // 2, head // 2 + 1)) for head in range(4)]
    limits.assert_same_bits(attend(slice(4), slice(2)), torch.cat(alone, 1))
