"""Which passes a backward call gets, and the sums of dQ that the pass of five products leaves to several CTAs."""

import contextlib
import math
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._core import runner_cache
from anyattn._routes.cuda import builder, passes
from support import gradients, limits
from support.caller import Sweep
from support.gradients import FAMILIES, assert_same_bits, check, through, upstream_for
from support.targets import EMULATED_80, POSED_86, gpu, on

pytestmark = pytest.mark.slow
WGMMA = [target for target in FAMILIES if target.place.route == "wgmma"]
LOAD = """
import torch
x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
print(float((x @ x).sum()), flush=True)
while True:
    (x @ x).sum().item()
"""


def passes_run(target):
    """Such as ["Q", "KV"], since the last look."""
    loops = dict.fromkeys(program for program in target.programs if program.name.startswith("backward"))
    target.programs.clear()
    return ["".join(name for name in "QKV" if f"GRAD_{name} = true" in program.config) for program in loops]


def walks(target, queries, keys):
    """Those in which a tile of keys skips some of the queries, and so must find its turn."""
    mask = target.chance(0.5, 2, 1, queries, keys)
    mask[0, :, :200, 128:256] = mask[1, :, 64:, :128] = False
    blocks = target.blocks(queries, keys, 128, (2, 1), key_sizes=[128, 0, 3, *[128] * (-(-keys // 128) - 3)])
    return {
        "causal": {"is_causal": True, "align": "bottom_right"},
        "a window": {"window": (130, 1), "align": "top_left"},
        "a left window": {"window": (0, None), "align": "bottom_right"},
        "key_lengths": {"key_lengths": target.integers([keys - 140, 0]), "is_causal": True, "align": "bottom_right"},
        "a mask": {"attn_mask": mask, "window": (300, 70), "align": "top_left"},
        "blocks": {"blocks": blocks, "is_causal": True, "align": "bottom_right"},
        "blocks and a mask": {"blocks": blocks, "attn_mask": mask},
    }


@on(WGMMA)
def test_five_products_serve_every_walk(target):
    inputs = target.inputs(450, 530, heads=2, key_heads=1)
    with Sweep() as sweep:
        for name, keywords in walks(target, 450, 530).items():
            with sweep.case(name):
                check(target, *inputs, enable_gqa=True, **keywords)
                assert passes_run(target) == ["QKV"]


@on(WGMMA)
def test_padding_keys_stay_out_of_dq(target):
    """Far below 0, the scores make a key of zeros overflow P."""
    query, key, value = target.inputs(100, 200)
    query[..., 0], key[..., 0] = 32, -32
    key[1, :, 70:] = value[1, :, 70:] = math.nan
    check(target, query, key, value, key_lengths=target.integers([200, 70]))


@on(WGMMA)
def test_heads_that_go_in_groups_keep_their_bits(target, monkeypatch):
    inputs = target.inputs(200, 300, heads=4, key_heads=2)
    case = inputs, {"enable_gqa": True, "key_lengths": target.integers([300, 150])}, upstream_for(target, inputs)
    whole = gradients.ours(*case)
    monkeypatch.setattr(builder, "SCRATCH_LIMIT", 1)
    runner_cache.clear()
    assert_same_bits(gradients.ours(*case), whole)


@on(WGMMA)
def test_long_sparse_calls_keep_two_passes(target, monkeypatch):
    monkeypatch.setattr(passes, "_SECTION_BYTES", 1)
    inputs = target.inputs(300, 400)
    check(target, *inputs, is_causal=True)
    assert passes_run(target) == ["QKV"]
    check(target, *inputs, blocks=target.blocks(300, 400, 128))
    assert passes_run(target) == ["Q", "KV"]


@on([*FAMILIES, *EMULATED_80.targets("exact-f16"), *POSED_86.targets("exact-f16")])
@pytest.mark.parametrize(("size", "value_size", "wanted"), [(256, 256, ["Q", "K", "V"]), (184, 128, ["Q", "KV"])])
def test_wide_heads(target, size, value_size, wanted):
    sizes = {"heads": 2, "key_heads": 1, "size": size, "value_size": value_size}
    check(target, *target.packed_inputs([150, 40], [150, 70], spare=3, **sizes), is_causal=True, enable_gqa=True)
    assert passes_run(target) == wanted
    if size == 256:  # Each of two passes transposes the lists.
        check(target, *target.inputs(150, 300, **sizes), blocks=target.blocks(150, 300, 64, (2, 2)), enable_gqa=True)


@on([*FAMILIES, *POSED_86.targets("exact-f16")])
def test_an_aligned_bool_mask_on_the_narrowest_tiles(target):
    """With 99 KiB of shared memory, the dK and dV passes take 16 queries at a time at head dim 256."""
    check(target, *target.inputs(64, 96, batch=1, heads=1, size=256), target.randn(64, 96) > 0)


@on(FAMILIES)
@pytest.mark.parametrize("dropout", [{}, {"dropout_p": 0.1}])
def test_a_warm_packed_step_is_the_cold_one(target, dropout):
    """Only the warm one takes its tensors with no views."""
    _, _, _, *offsets = target.packed_inputs([70, 90], [70, 90], spare=2)
    inputs = [*target.randn(162, 3, 4, 64).unbind(1), *offsets]
    upstream = target.randn(4, 162, 64).transpose(0, 1), None
    cold, warm = (gradients.ours(inputs, dropout, upstream) for _ in range(2))
    assert_same_bits(warm, cold)

    def twice():
        leaves = [x.detach().requires_grad_() for x in target.packed_inputs([70, 90], [70, 90])[:3]]
        torch.manual_seed(0)
        output = anyattn.varlen_attention(*leaves, *offsets, **dropout)
        (first,) = torch.autograd.grad(output.square().sum(), leaves[0], create_graph=True)
        return output.grad_fn.name(), torch.autograd.grad(first.square().sum(), leaves)

    state = target.generator.get_state()
    _, cold = twice()
    target.generator.set_state(state)
    name, warm = twice()
    assert name == "_PackedAttentionBackward"
    assert_same_bits(warm, cold)


@on(FAMILIES)
@pytest.mark.parametrize("first_pass", [contextlib.nullcontext, anyattn.audit])
def test_a_checkpoint_may_recompute_a_cold_packed_step_warm(target, first_pass):
    *inputs, of_queries, of_keys, _, _ = arguments = target.packed_inputs([70, 90], [70, 90])
    leaves, upstream = [x.detach().requires_grad_() for x in inputs], upstream_for(target, arguments)
    with first_pass():
        output = checkpoint(anyattn.varlen_attention, *leaves, of_queries, of_keys, 90, 90, use_reentrant=False)
    assert_same_bits(torch.autograd.grad(output, leaves, upstream[0]), gradients.ours(arguments, {}, upstream))


@on(FAMILIES, where=gpu)
def test_gradients_repeat_while_other_work_shares_the_gpu(target):
    """Another process takes the GPU in turns, and another stream holds some of its SMs."""
    inputs = target.inputs(2048, 2048, heads=8, key_heads=4, size=128)
    bias = target.randn(1, 1, 1, 2048).requires_grad_()
    cases = [{}, {"is_causal": True}, {"blocks": target.blocks(2048, 2048, 128, (2, 1))}, {"attn_mask": bias}]
    cases = [(inputs, keywords | {"enable_gqa": True}, upstream_for(target, inputs)) for keywords in cases]
    firsts = [through(anyattn.attention, *case) for case in cases]
    gradients.judge(firsts[1], *cases[1])
    side, square = torch.cuda.Stream(), target.randn(1024, 32768)
    with subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            for _ in range(100):
                for case, first in zip(cases, firsts, strict=True):
                    with torch.cuda.stream(side):
                        square @ square.T
                    assert all(map(torch.equal, through(anyattn.attention, *case), first))
            assert other.poll() is None
        finally:
            other.kill()


@on(WGMMA, where=gpu)
def test_the_sums_of_dq_stay_within_the_limit_on_scratch(target):
    tokens = 2**17
    inputs = [x.requires_grad_() for x in target.inputs(tokens, tokens, batch=1, heads=12, size=128)]
    output = target.attention(*inputs, window=(64, 64))
    upstream = output.detach().clone()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = torch.autograd.grad(output, inputs, upstream)
    assert torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in found) <= 2**29
    assert passes_run(target) == ["QKV"]
    ends = [x.detach()[:, :, -600:] for x in (*inputs, upstream)]
    want = gradients.true(ends[:3], {"window": (64, 64)}, (ends[3], None))[0]
    assert limits.relative_error(found[0][:, :, -500:], want[:, :, -500:]) < torch.finfo(target.dtype).eps
