"""The backward kernels under what training wraps around them, and their self-check."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._core import runner_cache
from anyattn._core.library import gradients as op_gradients
from anyattn._jit import nvrtc
from anyattn._jit.program import KernelError
from anyattn.hosts.stand_ins import flash2_passes
from support import gradients, limits
from support.compiling import compiled
from support.gradients import FAMILIES, assert_same_bits, ours, through, upstream_for
from support.machine import KINDS, emulated_only, one_warning
from support.planting import Fault
from support.targets import gpu, on

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "error:anyattn")]
needs_nvrtc = pytest.mark.skipif(not nvrtc.find(), reason="a verdict is keyed on NVRTC's version")

WRONG = {
    "query": Fault("attention/grad.cuh", "fwd.scale_log2 * LN_2)", "fwd.scale_log2 * (TRANSPOSED ? LN_2 : 0.7f))"),
    "key": Fault("attention/bwd_tiles.cuh", "member + 1 < params.problem.group", "member + 2 < params.problem.group"),
    "value": Fault("attention/grad.cuh", "acc_dv, kept.scale(fwd))", "acc_dv, 1.02f)"),
}
WINDOW = {"window": (50, 20), "align": "top_left"}


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(op_gradients, "_histories", {})


def case_for(target, **keywords):
    inputs = target.inputs(100, 130)
    return inputs, keywords, upstream_for(target, inputs)


@on(FAMILIES)
def test_gradients_repeat_bit_for_bit(target):
    tokens = 2048 if target.place.on_gpu else 128
    inputs = target.inputs(tokens, tokens, heads=8, key_heads=2)
    keywords = {"enable_gqa": True, "sinks": target.floats(0, 1, 8), "return_lse": True}
    upstream = upstream_for(target, inputs, with_lse=True)
    torch.use_deterministic_algorithms(True)
    try:
        for walk in ({"is_causal": True}, {"blocks": target.blocks(tokens, tokens, 64, (2, 8))}):
            first, *others = (through(anyattn.attention, inputs, keywords | walk, upstream) for _ in range(3))
            for other in others:
                assert_same_bits(other, first)
    finally:
        torch.use_deterministic_algorithms(False)


@on(FAMILIES)
def test_autocast(target):
    inputs, _, upstream = case = case_for(target)
    with torch.autocast(target.device.type, target.dtype):
        found = through(anyattn.attention, [x.float() for x in inputs], {}, upstream)
    assert_same_bits(found, [x.float() for x in ours(*case)])


def checkpointed(reentrant):
    return lambda *inputs, **keywords: checkpoint(
        functools.partial(anyattn.attention, **keywords), *inputs, use_reentrant=reentrant
    )


def saving_on_cpu(*inputs, **keywords):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return anyattn.attention(*inputs, **keywords)


SAVINGS = {"reentrant": checkpointed(True), "not reentrant": checkpointed(False), "on the CPU": saving_on_cpu}


def by_backward(function, inputs, keywords, upstream):
    """A reentrant checkpoint does not allow `torch.autograd.grad`."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    function(*leaves, **keywords).backward(upstream[0])
    return [leaf.grad for leaf in leaves]


@on(FAMILIES)
@pytest.mark.parametrize("saving", SAVINGS)
def test_checkpointing(target, saving):
    # Views of one projection, and a broadcast mask: a copy of either has other strides.
    inputs = target.randn(2, 80, 3, 3, 64).permute(2, 0, 3, 1, 4).unbind()
    mask = target.chance(0.7, 2, 1, 80, 80).expand(2, 3, 80, 80)
    case = inputs, {"attn_mask": mask}, upstream_for(target, inputs)
    assert_same_bits(by_backward(SAVINGS[saving], *case), ours(*case))


@on(FAMILIES)
def test_a_forward_pass_that_a_backward_pass_may_follow_has_the_bits_of_training(target):
    """In bf16, inference keeps a row's first maximum. Where one key dominates, that would spoil dQ and dK."""
    _, key, value = target.inputs(512, 512, batch=1, heads=1)
    inputs = (3 * key, key, value)
    with torch.no_grad():
        anyattn.attention(*inputs)  # Its runner must not serve the calls below.
        private = flash2_passes._flash_attn_forward(
            *(x.transpose(1, 2) for x in inputs), 0.0, 0.125, False, -1, -1, 0.0, None, False
        )
    leaves = [x.detach().requires_grad_() for x in inputs]
    training = anyattn.attention(*leaves).detach()
    limits.assert_same_bits(private[0].transpose(1, 2), training)
    with torch.no_grad():
        anyattn.attention(*leaves)
    limits.assert_same_bits(SAVINGS["reentrant"](*leaves).detach(), training)


@on(FAMILIES, where=gpu)
def test_graphs(target):
    def make():
        inputs = target.inputs(200, 300)
        return inputs, {"blocks": target.blocks(200, 300, 64)}, upstream_for(target, inputs, with_lse=True)

    def step():
        return through(anyattn.attention, inputs, keywords | {"return_lse": True}, upstream)

    (inputs, keywords, upstream), new = make(), make()
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for old, fresh in zip((*inputs, *upstream), (*new[0], *new[2]), strict=True):
        old.copy_(fresh)
    keywords["blocks"].indices.copy_(new[1]["blocks"].indices)
    graph.replay()
    assert_same_bits(found, ours(*new))


# The self-check


def kinds_run(machine):
    """Of each run of a plan since the last look, whether it was forward or backward."""
    names = [{program.name.partition("_")[0] for program in run} for run in machine.runs]
    machine.runs.clear()
    return ["backward" if "backward" in run else "forward" for run in names]


@needs_nvrtc
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backward_kernel_gives_the_right_gradients_and_one_warning(machine, name):
    machine.restart(fault=WRONG[name])
    case = case_for(machine.caller(), **WINDOW)
    with one_warning(f"the {name}'s gradient"):
        gradients.judge(through(anyattn.attention, *case), *case)
    assert kinds_run(machine) == ["forward", "backward"]
    with anyattn.settings(route="mma"), pytest.raises(KernelError, match="failed its self-check"):
        through(anyattn.attention, *case)
    gradients.judge(through(compiled(anyattn.attention)[0], *case), *case)
    assert kinds_run(machine) == []


@needs_nvrtc
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("plain", "f16"), *((kind, "bf16") for kind in ("plain", "packed", "bool mask", "blocks", "softcap", "size 5"))],
)
def test_right_backward_kernels_pass_with_room_to_spare(machine, monkeypatch, kind, dtype):
    monkeypatch.setattr("anyattn._core.ops.attention._MARGIN", 1.5 / 1.2)
    target = machine.caller(f"exact-{dtype}")
    arguments, keywords = KINDS[kind](target)
    with anyattn.settings(route="mma"):
        ours(arguments, keywords, upstream_for(target, arguments))
    assert len(machine.runs) == 4
    # The check's call always has padding.
    checked, real = (
        [{each for each in run if each.name != "zero_key_padding"} for run in runs]
        for runs in (machine.runs[:2], machine.runs[2:])
    )
    assert checked == real


@needs_nvrtc
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("output", Fault("attention/weight_mod.cuh", "first + i + lane)", "first + lane)")),
        ("mask's gradient", Fault("mask_grad.cu", "sums[i] += acc_dp", "sums[i] = acc_dp")),
        (None, None),
    ],
)
def test_the_check_covers_dropout_and_the_masks_gradient(machine, name, fault):
    machine.restart(fault=fault)
    target = machine.caller()
    case = case_for(target, **WINDOW, dropout_p=0.1, attn_mask=target.randn(100, 130).requires_grad_())
    with one_warning(f"the {name}") if fault else contextlib.nullcontext():
        gradients.judge(through(anyattn.attention, *case), *case)
    assert kinds_run(machine).count("backward") == (1 if fault else 2)


@needs_nvrtc
@pytest.mark.parametrize("saving", [*SAVINGS, "compiled"])
def test_the_check_may_fall_due_inside_a_checkpoint_or_a_compiled_graph(machine, saving):
    case = case_for(machine.caller(), **WINDOW)
    found = by_backward(SAVINGS.get(saving) or compiled(anyattn.attention)[0], *case)
    assert kinds_run(machine).count("backward") == 2
    assert_same_bits(found, ours(*case))


# The custom op


@on(FAMILIES)
def test_a_compiled_call_has_the_gradients_of_an_eager_one(target):
    fast, graphs = compiled(anyattn.attention, dynamic=True)
    for queries, keys in ((100, 130), (70, 200)):
        inputs = target.inputs(queries, keys, heads=4, key_heads=2)
        keywords = {"enable_gqa": True, "is_causal": True, "sinks": target.floats(0, 1, 4), "return_lse": True}
        case = inputs, keywords, upstream_for(target, inputs, with_lse=True)
        assert_same_bits(through(fast, *case), through(anyattn.attention, *case))
    assert len(graphs) == 1


@on(FAMILIES, where=gpu)
def test_inductor_keeps_what_the_backward_kernels_need(target):
    def block(*inputs):
        return anyattn.attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2).flatten(2)

    case = [target.randn(2, 200, 3, 64) for _ in range(3)], {}, (target.randn(2, 200, 192),)
    with torch._inductor.config.patch(compile_threads=1):
        assert_same_bits(through(torch.compile(block, fullgraph=True), *case), through(block, *case))


@pytest.fixture
def checked(machine, monkeypatch):
    monkeypatch.setattr("anyattn._core.self_check.needed", lambda *card: False)
    return machine


@emulated_only
@pytest.mark.parametrize(
    ("forward", "backward", "keywords", "kernels"),
    [
        ("auto", "auto", WINDOW, True),
        ("auto", "auto", {}, False),
        ("mma", "auto", {}, True),
        ("mma", "torch", {}, True),
        ("torch", "mma", WINDOW, False),
    ],
)
def test_a_compiled_backward_pass_follows_its_forward_pass(checked, forward, backward, keywords, kernels):
    inputs, _, upstream = case = case_for(checked.caller(), **keywords)
    leaves = [x.detach().requires_grad_() for x in inputs]
    with anyattn.settings(route=forward):
        output = compiled(anyattn.attention)[0](*leaves, **keywords)
    with anyattn.settings(route=backward):
        found = torch.autograd.grad(output, leaves, upstream[0])
    assert kinds_run(checked) == (["forward", "backward"] if kernels else [])
    with anyattn.settings(route=forward):
        assert_same_bits(found, through(anyattn.attention, *case))


@emulated_only
def test_an_lse_that_torch_did_not_give_is_never_read(checked):
    inputs, _, upstream = case = case_for(checked.caller())
    leaves, (fast, _) = [x.detach().requires_grad_() for x in inputs], compiled(anyattn.attention)
    by_torch = fast(*leaves)
    with anyattn.settings(route="mma"):
        fast(*(2 * x for x in leaves))
    runner_cache.clear()
    gradients.judge(torch.autograd.grad(by_torch, leaves, upstream[0]), *case)
    assert kinds_run(checked) == ["forward", "forward", "backward"]


@emulated_only
@pytest.mark.parametrize("route", ["auto", "mma"])
def test_slopes_that_learn_inside_a_compiled_graph_take_torch(checked, route):
    target = checked.caller()
    inputs, table = target.inputs(20, 30), target.floats(0, 0.1, 3).requires_grad_()

    def attend(table):
        return anyattn.attention(*inputs, alibi_slopes=2 * table, **WINDOW).sum()

    refused = pytest.raises(ValueError, match="no gradients for slopes") if route == "mma" else contextlib.nullcontext()
    with anyattn.settings(route=route), refused:
        got, want = (torch.autograd.grad(function(table), table) for function in (compiled(attend)[0], attend))
        torch.testing.assert_close(got, want)
    assert not checked.runs
