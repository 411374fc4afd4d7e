"""The gradient of an additive mask, in the kernels."""

import dataclasses
import itertools
import math
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._jit import devices
from support import gradients
from support.caller import Sweep
from support.compiling import compiled
from support.gradients import FAMILIES, assert_same_bits, check, through, upstream_for
from support.targets import on

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "error:anyattn")]


def learnt(target, *shape, dtype=None):
    return target.randn(*shape, dtype=dtype).requires_grad_()


@on(FAMILIES)
@pytest.mark.parametrize("sms", [1, 100])
def test_every_way_to_broadcast(target, sms):
    """With many SMs the CTAs split each sum."""
    scores, device = (2, 4, 130, 150), devices.device_for(target.device)
    inputs = target.inputs(*scores[2:], heads=4, key_heads=2)
    upstream = upstream_for(target, inputs, with_lse=True)  # Without the LSE, each row of dS sums to 0.
    with mock.patch.object(device, "card", dataclasses.replace(device.card, multiprocessors=sms)), Sweep() as sweep:
        for shape in itertools.product(*((1, size) for size in scores)):
            with sweep.case(str(shape)):
                keywords = {"attn_mask": learnt(target, *shape), "enable_gqa": True, "is_causal": True}
                if math.prod(shape) > 100:
                    check(target, *inputs, upstream=upstream, **keywords)
                    continue
                # Too few elements for a limit on the pooled error. These are sums of up to 1,040 rows' dLSE.
                got, want = (way(inputs, keywords, upstream)[3] for way in (gradients.ours, gradients.true))
                torch.testing.assert_close(
                    got.double(), want, atol=0.02 * math.sqrt(1040 / want.numel()) * 4, rtol=0.01
                )
    assert "mask_grad" in {program.name for program in target.programs}


@on(FAMILIES)
def test_with_the_other_features(target):
    inputs = target.inputs(150, 210)
    mask = target.randn(1, 3, 150, 210, dtype=torch.float32).masked_fill(target.chance(0.2, 150, 210), -math.inf)
    for operand in inputs[1:]:
        operand[1, :, 131:] = math.nan
    keywords = {
        "key_lengths": target.integers([210, 131]),
        "blocks": target.blocks(150, 210, 64, query_sizes=[64, 20, 22], key_sizes=[50, 64, 64, 9]),
        "softcap": 2.0,
        "dropout_p": 0.1,
    }
    found = check(target, *inputs, attn_mask=mask.requires_grad_(), **keywords)
    assert not found[3][mask == -math.inf].any()


@on(FAMILIES)
def test_an_expanded_mask_has_a_gradient_for_each_repeat(target):
    mask = target.randn(1, 1, 100, 130).expand(2, 3, 100, 130).requires_grad_()
    check(target, *target.inputs(100, 130), attn_mask=mask)


@on(FAMILIES)
def test_only_the_mask_learns_inside_a_compiled_graph(target):
    torch.compiler.reset()
    inputs, table = target.inputs(100, 130), learnt(target, 100, 130)
    upstream = upstream_for(target, inputs)

    def attend(table):
        return anyattn.attention(*inputs, 2 * table)

    got = torch.autograd.grad(compiled(attend)[0](table), table, upstream[0])
    assert "mask_grad" in {program.name for program in target.programs}
    want = through(anyattn.attention, inputs, {"attn_mask": 2 * table}, upstream)[3]
    assert_same_bits(got, [2 * want])
