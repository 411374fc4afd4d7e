"""Padding under a finite bias in `int8` and `fp8`. It stays out of the means and scales only if it has no weight."""

import math

import pytest

import anyattn
from support import limits
from support.targets import EIGHT_BIT, FEW, eight_bit, on

pytestmark = pytest.mark.slow

REAL = 100


def padded(target, queries=256, keys=1024, **shape):
    """As LTX has it. The padding is ten times as large as the real keys and values."""
    query, key, value = target.inputs(queries, keys, **({"batch": 1, "heads": 2, "size": 128} | shape))
    key[:, :, REAL:] *= 10
    value[:, :, REAL:] *= 10
    return query, key, value, (target.positions(keys) >= REAL).to(query)[None] * -10000


def check(target, *arguments, **keywords):
    target.check(*arguments, slack=1.5, return_lse=False, **keywords)


@on(EIGHT_BIT)
def test_large_padding(target):
    check(target, *padded(target))


@on(FEW, where=eight_bit)
@pytest.mark.parametrize("feature", ["rows", "unaligned", "causal", "groups", "blocks", "mods", "decoding", "offset"])
def test_large_padding_beside_a_feature(target, feature):
    shape = {"groups": {"heads": 4, "key_heads": 2}, "decoding": {"queries": 16, "heads": 16}}.get(feature, {})
    *tensors, mask = padded(target, **({"queries": 128, "keys": 301 if feature == "unaligned" else 384} | shape))
    keywords = {"is_causal": feature == "causal", "enable_gqa": feature == "groups"}
    if feature in ("rows", "unaligned"):
        mask = (mask + target.randn(128, mask.shape[1])).masked_fill(target.chance(0.5, 128, mask.shape[1]), -math.inf)
    elif feature == "blocks":
        keywords["blocks"] = anyattn.Blocks(target.integers([[1, 4]] * 2), target.integers([2, 2]))
    elif feature == "mods":
        keywords |= {"softcap": 30.0, "alibi_slopes": target.floats(0.01, 0.02, 2), "align": "top_left"}
    elif feature == "offset":
        mask = mask.float() / 2 + 5000
    check(target, *tensors, mask, **keywords)


@on(FEW, where=eight_bit)
def test_padding_that_repeats_one_vector(target):
    query, key, value, mask = padded(target, 128, 384)
    key[:, :, REAL:] = key[:, :, -1:].clone()
    check(target, query, key, value, mask)


@on(FEW, where=eight_bit)
def test_a_row_that_is_wholly_masked_sees_every_key(target):
    query, key, value = target.inputs(128, 384, batch=1, heads=2, size=128)
    mask = padded(target, 128, 384)[3].repeat(128, 1)
    mask[77] = -10000
    output = target.attention(query, key, value, mask)
    target.judge(output, query, key, value, mask)
    target.judge(output, query, key, value, mask, slack=2, pooled=False, rows=target.integers([77]).long())


@on(FEW, where=eight_bit)
@pytest.mark.parametrize("hider", ["causality", "window", "blocks"])
def test_rows_that_see_only_padding_give_it_weight(target, hider):
    query, key, value = target.inputs(256, 256, batch=1, heads=2, size=128)
    mask = (target.positions(256) < REAL).to(query)[None] * -10000
    diagonal = anyattn.Blocks(target.positions(4).int()[:, None], target.integers([1] * 4))
    keywords = {"causality": {"is_causal": True}, "window": {"window": (20, 20)}, "blocks": {"blocks": diagonal}}
    check(target, query, key, value, mask, **keywords[hider])


@on(FEW, where=eight_bit)
@pytest.mark.parametrize("maker", ["query", "key", "scale", "alibi"])
def test_a_score_that_makes_up_the_gap_wins(target, maker):
    query, key, value, mask = padded(target, 128, 384)
    # The last key wins in the last row. A positive bias for distance is ALiBi with a negative slope.
    query[..., 0], key[..., 0] = 0, 0
    query[:, :, -1, 0], key[:, :, -1, 0] = {"query": (6e4, 200), "key": (200, 6e4), "scale": (200, 200)}.get(
        maker, (0, 0)
    )
    keywords = {"scale": {"scale": 1.0}, "alibi": {"alibi_slopes": target.floats(-200, -200, 2), "align": "top_left"}}
    output = target.attention(query, key, value, mask, **keywords.get(maker, {}))
    limits.assert_output_within(output[:, :, -1], value[:, :, -1].double(), target.limit)


@on(FEW, where=eight_bit)
def test_opposite_scores_that_only_just_make_up_the_gap(target):
    """The real keys score -5,120 and the padding 5,120, which is 1,240 more than its bias takes away."""
    query, key, value, mask = padded(target, 128, 384)
    query.zero_(), key.zero_()
    query[..., 0], key[..., :REAL, 0], key[..., REAL:, 0] = 64, -80, 80
    value[:, :, :REAL], value[:, :, REAL:] = 0, 1
    output = target.attention(query, key, value, mask.float().sign() * 9000, scale=1.0)
    limits.assert_output_within(output, value[:, :, -128:].double(), target.limit)


@on(FEW, where=eight_bit)
def test_a_small_bias_leaves_its_keys_a_weight(target):
    query, key, value, mask = padded(target, 128, 384)
    value[:, :, :REAL] = 0
    check(target, query / 100, key, value, mask / 2000)


@on(FEW, where=eight_bit)
@pytest.mark.parametrize("holder", [1, 2], ids=["key", "value"])
def test_a_nan_under_a_finite_mask_is_seen(target, holder):
    arguments = padded(target, 128, 384)
    arguments[holder][0, 1, 300, 7] = math.nan
    output = target.attention(*arguments)
    assert output[0, 1, :, 7].isnan().all()
    limits.assert_finite(output[0, 0])
