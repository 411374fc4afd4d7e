"""Dropout in the kernels: its statistics, and that every pass drops the same weights."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._routes.cuda import builder
from support import gradients, limits
from support.compiling import compiled
from support.gradients import FAMILIES, assert_same_bits, check, through, upstream_for
from support.layouts import laid_out
from support.targets import CPU_TORCH, EMULATED_75, POSED_75, gpu, on

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "error:anyattn")]
EVERY_ROUTE = [*FAMILIES, *CPU_TORCH.targets("exact-bf16")]
FORWARD_ONLY = [target for place in (EMULATED_75, POSED_75) for target in place.targets("exact-bf16", "exact-f16")]
KEYS = 64


def kept_in_both_passes(target, dropout_p):
    """With equal scores and V the identity, the output is P. With dO the identity too, dV is its transpose."""
    zeros = torch.zeros(2, 16, KEYS, KEYS, dtype=target.dtype, device=target.device)
    value = torch.eye(KEYS).to(zeros).repeat(2, 16, 1, 1).requires_grad_()
    output = target.attention(zeros, zeros, value, dropout_p=dropout_p)
    (grad_value,) = torch.autograd.grad(output, value, value.detach())
    if dropout_p < 1:
        assert output.max().item() == pytest.approx(1 / KEYS / (1 - dropout_p), rel=0.01)
    return output != 0, grad_value.mT != 0


def assert_independent(first, second):
    correlation = torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1]
    assert abs(correlation) < 5 / math.sqrt(first.numel())


@on(EVERY_ROUTE)
@pytest.mark.parametrize("dropout_p", [0.01, 0.1, 0.5, 0.9, 1.0])
def test_it_keeps_the_stated_share_and_the_backward_pass_has_the_same_mask(target, dropout_p):
    torch.manual_seed(0)
    forward, backward = kept_in_both_passes(target, dropout_p)
    assert torch.equal(forward, backward)
    deviation = math.sqrt(dropout_p * (1 - dropout_p) / forward.numel())
    assert abs(forward.double().mean() - (1 - dropout_p)) <= 5 * deviation


@on(EVERY_ROUTE)
def test_it_is_independent_between_heads_calls_and_neighbours(target):
    torch.manual_seed(0)
    kept, again = (kept_in_both_passes(target, 0.5)[0] for _ in range(2))
    assert_independent(kept, again)
    assert_independent(kept[..., :32, 32:], kept.mT[..., :32, 32:])
    for axis in range(4):
        assert_independent(kept.narrow(axis, 0, kept.shape[axis] - 1), kept.narrow(axis, 1, kept.shape[axis] - 1))
    # A product of two hashes could show in the corners of a square, and in the spread of a row's or a column's count.
    assert_independent(kept[..., ::2, ::2] ^ kept[..., 1::2, ::2], kept[..., ::2, 1::2] ^ kept[..., 1::2, 1::2])
    for axis in (2, 3):
        assert kept.sum(axis).double().var().item() == pytest.approx(KEYS / 4, rel=0.15)


@on([*FAMILIES, *FORWARD_ONLY])
@pytest.mark.parametrize("queries", [3, 150])
def test_the_output_has_the_weights_that_the_definition_keeps(target, queries):
    """Three queries are decoding, where a tile has several heads."""
    query, key, value = target.inputs(queries, 700, heads=8, key_heads=2)
    factors = gradients.dropout_factors(query, key, 0.2)
    torch.manual_seed(gradients.DROPOUT_SEED)
    output, lse = target.attention(query, key, value, dropout_p=0.2, enable_gqa=True, return_lse=True)
    scores = query.double() @ key.double().repeat_interleave(4, 1).mT / 8
    want = (scores.softmax(3) * factors) @ value.double().repeat_interleave(4, 1)
    assert limits.relative_error(output, want) < torch.finfo(target.dtype).eps / 2
    torch.testing.assert_close(lse.double(), scores.logsumexp(3), atol=1e-4, rtol=0)


@on(FAMILIES)
def test_gradients(target):
    inputs = target.inputs(150, 210, heads=4, key_heads=2)
    check(target, *inputs, dropout_p=0.2, enable_gqa=True, is_causal=True, sinks=target.floats(0, 1, 4))
    check(target, *target.packed_inputs([70, 0, 190], [140, 5, 190], spare=3), dropout_p=0.2, return_lse=True)


@on(FAMILIES)
def test_heads_that_go_in_groups_drop_the_same_weights(target, monkeypatch):
    monkeypatch.setattr(builder, "SCRATCH_LIMIT", 1)
    inputs = [laid_out(x, "shifted") for x in target.inputs(150, 210, heads=4, key_heads=2)]  # copied to scratch
    check(target, *inputs, dropout_p=0.2, enable_gqa=True)
    assert sum(program.name.startswith("forward") for program in target.programs) == 8


@on(FAMILIES)
@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "compiled"])
def test_a_repeated_or_compiled_forward_pass_drops_the_same_weights(target, way):
    torch.compiler.reset()
    inputs, keywords = target.inputs(100, 130), {"dropout_p": 0.3, "is_causal": True}
    upstream = upstream_for(target, inputs)

    def attend(*operands):
        return anyattn.attention(*operands, **keywords)

    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(gradients.DROPOUT_SEED)
    output = (
        compiled(attend)[0](*leaves)
        if way == "compiled"
        else checkpoint(attend, *leaves, use_reentrant=way == "reentrant")
    )
    output.backward(upstream[0])
    assert any(program.name.startswith("backward") for program in target.programs)
    assert_same_bits([leaf.grad for leaf in leaves], through(anyattn.attention, inputs, keywords, upstream))


@on(FAMILIES)
def test_second_derivatives_see_the_kernels_mask(target):
    def second(inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        torch.manual_seed(0)
        output = anyattn.attention(*leaves, dropout_p=0.3, sinks=target.floats(0, 1, 3))
        (first,) = torch.autograd.grad(output.square().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaves[1])[0]

    inputs = target.inputs(40, 50)
    found = second(inputs)
    with anyattn.settings(route="torch"):
        assert limits.relative_error(found, second([x.double() for x in inputs])) < 0.03


@on(FAMILIES, where=gpu)
def test_each_replay_of_a_graph_drops_anew(target):
    kept_in_both_passes(target, 0.5)
    zeros = torch.zeros(2, 16, KEYS, KEYS, dtype=target.dtype, device=target.device)
    identity = torch.eye(KEYS).to(zeros).repeat(2, 16, 1, 1)
    value, graph = identity.clone().requires_grad_(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = anyattn.attention(zeros, zeros, value, dropout_p=0.5)
        (grad_value,) = torch.autograd.grad(output, value, identity)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(output != 0)
        assert torch.equal(masks[-1], grad_value.mT != 0)
    assert_independent(*masks)


@on(FAMILIES)
def test_a_forced_route_refuses_it_in_other_arithmetic(target):
    inputs = target.inputs()
    with pytest.raises(ValueError, match="have dropout for float16 and bfloat16 inputs, in exact precision"):
        anyattn.attention(*inputs, dropout_p=0.1, precision="int8")
    with pytest.raises(ValueError, match="have dropout for float16"):
        anyattn.attention(*(x.float() for x in inputs), dropout_p=0.1)
