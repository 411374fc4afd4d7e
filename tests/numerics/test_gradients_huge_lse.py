"""Gradients of rows that an additive mask leaves only huge scores, so that their LSE cannot hold log(row_sum)."""

import pytest
import torch

from support import gradients
from support.caller import Sweep
from support.gradients import FAMILIES, check, upstream_for
from support.targets import on

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:anyattn")]

TOKENS, PADDING = 210, (70, 0)


def left_padding(target, bias, dtype=torch.float32):
    """Under causality, each sequence's first rows see only its padding."""
    is_padding = torch.arange(TOKENS, device=target.device) < target.integers(PADDING)[:, None]
    return (is_padding * bias).to(dtype)[:, None, None]


def padded_inputs(target, **shape):
    """The padding's queries are 0. Beside -1e9, fp32 loses a score that the float64 reference would keep."""
    query, key, value = target.inputs(TOKENS, TOKENS, **shape)
    query[0, :, : PADDING[0]] = 0
    return query, key, value


@on(FAMILIES)
def test_left_padding_under_causality(target):
    with Sweep() as sweep:
        for bias in (-1e5, -1e9, -1e30, 1e9):
            with sweep.case(str(bias)):
                query, key, value = padded_inputs(target, heads=4, key_heads=2)
                if bias > 0:  # Then the later rows see only the padding too.
                    query[0] = 0
                mask = left_padding(target, bias)
                check(target, query, key, value, attn_mask=mask, is_causal=True, enable_gqa=True, return_lse=True)
    assert "shift_rows" in {program.name for program in target.programs}


@on(FAMILIES)
def test_a_learnt_mask_with_dropout_and_blocks(target):
    mask = target.randn(1, 3, TOKENS, TOKENS)
    mask[:, :, 5 : PADDING[0] : 3] = -1e9
    query, key, value = target.inputs(TOKENS, TOKENS)
    query[:, :, : PADDING[0]] = 0
    blocks = target.blocks(TOKENS, TOKENS, 64, query_sizes=[64, 20, 22, 18], key_sizes=[50, 64, 64, 9])
    keywords = {"key_lengths": target.integers([TOKENS, 131]), "blocks": blocks, "softcap": 2.0, "dropout_p": 0.1}
    check(target, query, key, value, attn_mask=mask.requires_grad_(), **keywords)


@on(FAMILIES)
@pytest.mark.parametrize("sink", [0.0, 1e9])
def test_a_sink_keeps_its_share(target, sink):
    """An LSE may be huge because of the sink, and the keys then have no weight."""
    inputs, sinks = padded_inputs(target), torch.tensor([sink, 0.0, 1.0], device=target.device)
    keywords = {"attn_mask": left_padding(target, -1e9), "is_causal": True, "sinks": sinks}
    upstream = upstream_for(target, inputs)
    gradients.judge(gradients.ours(inputs, keywords, upstream)[:3], inputs, keywords, upstream)


@on(FAMILIES)
@pytest.mark.parametrize("bias", [-3e4, -1e7, -1e9])
def test_each_rows_weights_sum_to_one_whatever_its_scores(target, bias):
    """So dV and dO have the same sum over the tokens."""
    inputs = target.inputs(TOKENS, TOKENS)
    grad_output = torch.ones_like(inputs[0])
    keywords = {"attn_mask": left_padding(target, bias), "is_causal": True}
    grad_value = gradients.ours(inputs, keywords, (grad_output, None))[2]
    torch.testing.assert_close(grad_value.float().sum(2), grad_output.float().sum(2), rtol=0.003, atol=0)
