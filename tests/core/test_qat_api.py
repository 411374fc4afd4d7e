"""`qat_attention` as a call: its checks, its place in autograd and the compiler, its route and its fall-backs."""

import math
import runpy
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn import Blocks, qat_attention
from anyattn._core import probes, runner_cache
from anyattn._core.ops import qat as qat_op
from anyattn._jit.program import KernelError
from anyattn._routes import cuda
from anyattn._routes.fallback import qat as by_torch
from emulator import CARDS
from support import limits, targets
from support.caller import Caller
from support.compiling import compiled
from support.machine import KINDS, emulated_only, one_warning
from support.planting import Fault
from support.qat_cases import FEW, assert_within, defined, each_recipe, limit_of, passes, upstream_for
from support.targets import on

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "error:anyattn")
ONE_OF_EACH = [target for target in FEW if target.place is not targets.EMULATED_86]
X = torch.zeros(2, 4, 70, 16)
LISTS = Blocks.from_mask(torch.ones(2, 2, dtype=torch.bool))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def assert_same(found, wanted):
    for got, want in zip(found, wanted, strict=True):
        limits.assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("operands", "keywords", "error", "message"),
    [
        ((X, X, X), {"recipe": "nvfp4"}, ValueError, "recipe is 'nvfp4'; it must be one of 'nvfp4-v1', 'fastvideo'"),
        ((X, X, X), {"recipe": ["fastvideo"]}, TypeError, "recipe is"),
        ((X, X, X), {"is_causal": 0}, TypeError, "is_causal is 0"),
        ((X, X, X), {"scale": math.inf}, ValueError, "scale is inf"),
        ((X, X, X), {"scale": torch.tensor(1.0)}, TypeError, "scale is tensor"),
        ((X, X, X), {"blocks": X}, TypeError, "blocks is a Tensor"),
        ((X[:, :, :64], X, X), {"blocks": LISTS}, ValueError, "blocks has 2 query tiles"),
        ((X, None, X), {}, TypeError, "key is a NoneType"),
        ((X, X.half(), X), {}, TypeError, "key has dtype torch.float16"),
        ((X[0], X[0], X[0]), {}, ValueError, r"query has shape \(4, 70, 16\)"),
        ((X, X[:1], X[:1]), {}, ValueError, "key has a batch of 1"),
        ((X, X[:, :3], X[:, :3]), {}, ValueError, "key has 3 heads for 4"),
        ((X, X, X[:, :2]), {}, ValueError, "value has 2 heads"),
        ((X, X, X[:, :, 1:]), {}, ValueError, "value has 69 tokens"),
        ([X.repeat(1, 1, 1, 9)] * 3, {}, ValueError, "query has head size 144; the recipes have sizes up to 128"),
        ((X, X, X.repeat(1, 1, 1, 9)), {}, ValueError, "value has head size 144"),
    ],
)
def test_what_is_refused_is_named(operands, keywords, error, message):
    qat_attention(X, X, X)  # whose plan must not serve
    with pytest.raises(error, match=message):
        qat_attention(*operands, **keywords)


def test_function_transforms_are_refused():
    with pytest.raises(RuntimeError, match=r"does not work under torch\.func"):
        torch.func.grad(lambda x: qat_attention(x, x, x).sum())(X)


@each_recipe
@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "value_size"])
@on(targets.EMULATED_90.targets("fp4-bf16"))
def test_empty_tensors(target, recipe, empty):
    inputs = target.inputs(**{empty: 0})
    inputs = (*inputs[:2], inputs[2][..., :0]) if empty == "value_size" else inputs
    upstream = upstream_for(target, inputs)
    found = passes(qat_attention, inputs, upstream, is_causal=True, recipe=recipe)
    assert_same(found, map(torch.zeros_like, (upstream, *inputs)))


def test_with_no_channels_to_score_attention_is_uniform():
    output = qat_attention(X[..., :0], X[..., :0], X + 3)
    torch.testing.assert_close(output, X + 3)


def test_float64_is_rounded_from_fp32_and_the_precision_setting_has_no_effect():
    inputs = torch.randn(3, 1, 2, 70, 16)
    with anyattn.settings(precision="int8", strict=True):
        wide = qat_attention(*inputs.double().requires_grad_())
    assert wide.dtype == torch.float64
    assert limits.relative_error(qat_attention(*inputs), wide.detach()) < 1e-3


def test_meta_tensors():
    query, key = torch.empty(2, 9, 4, 16, device="meta").transpose(1, 2), X.to("meta")
    output = qat_attention(query, key, key[..., :8])
    assert (output.shape, output.is_meta, output.transpose(1, 2).is_contiguous()) == ((2, 4, 9, 8), True, True)


def test_a_warm_call_plans_nothing_and_converts_its_own_lists():
    inputs = torch.randn(3, 1, 2, 128, 16)
    first, second = (Blocks(torch.tensor(tiles)[:, None], torch.ones(2).long()) for tiles in ([0, 1], [1, 0]))
    want = qat_attention(*inputs, blocks=Blocks(second.indices.int(), second.counts.int()))
    qat_attention(*inputs, blocks=first)
    with mock.patch.object(qat_op, "passes_for", side_effect=AssertionError):
        assert torch.equal(qat_attention(*inputs, blocks=second), want)


@on(ONE_OF_EACH)
def test_autocast_casts_the_inputs_and_nothing_else(target):
    narrow = [tensor.bfloat16() for tensor in target.inputs(70, 90, batch=1)]
    upstream = upstream_for(target, narrow)
    with torch.autocast(target.device.type, torch.bfloat16):
        output, *gradients = passes(qat_attention, [tensor.float() for tensor in narrow], upstream)
    want = passes(qat_attention, narrow, upstream)
    assert_same([output, *gradients], [want[0], *(gradient.float() for gradient in want[1:])])


@on(ONE_OF_EACH)
@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "made contiguous"])
def test_checkpoints_and_hooks_change_no_bit(target, way):
    inputs = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in target.inputs(70, 90, batch=1)]
    upstream, leaves = upstream_for(target, inputs), [tensor.detach().requires_grad_() for tensor in inputs]
    if way == "made contiguous":
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
            output = qat_attention(*leaves)
    else:
        output = checkpoint(qat_attention, *leaves, use_reentrant=way == "reentrant")
    output.backward(upstream)
    assert_same([output.detach(), *(leaf.grad for leaf in leaves)], passes(qat_attention, inputs, upstream))


@on(ONE_OF_EACH)
def test_the_output_may_be_changed_in_place_and_the_upstream_gradient_broadcast(target):
    inputs = target.inputs(70, 90, batch=1)
    value = inputs[2].detach().requires_grad_()
    qat_attention(*inputs[:2], value).add_(1).sum().backward()
    assert_same([value.grad], passes(qat_attention, inputs, torch.ones_like(inputs[0]))[3:])


@pytest.mark.slow
@on(ONE_OF_EACH)
def test_one_graph_serves_every_length(target):
    def model(query, key, value, blocks):
        return qat_attention(query, key, value, is_causal=blocks is None, scale=0.2, blocks=blocks) * 2

    traced, graphs = compiled(model, dynamic=True)
    for queries, keys in ((130, 200), (200, 270)):
        # No two sizes are equal at first, or the compiler would take them for one.
        inputs = target.inputs(queries, keys, batch=1, heads=6, key_heads=2)
        inputs = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
        blocks = target.blocks(queries, keys, 64, leading=(1, 1)) if target.place.route != "wgmma" else None
        arguments = (inputs, upstream_for(target, inputs))
        found, wanted = (passes(function, *arguments, blocks=blocks) for function in (traced, model))
        assert found[0].stride() == wanted[0].stride()
        # torch adds up the gradients of listed keys with atomics.
        exactly = {} if target.place is targets.GPU_TORCH else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(found, wanted, **exactly)
    assert len(graphs) == 1


@on(FEW, where=targets.gpu_kernels)
def test_inductor_and_cuda_graphs(target):
    inputs = target.inputs()
    upstream = upstream_for(target, inputs)
    wanted = passes(qat_attention, inputs, upstream)
    assert_same(passes(torch.compile(qat_attention, fullgraph=True), inputs, upstream), wanted)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = passes(qat_attention, inputs, upstream)
    graph.replay()
    assert_same(found, wanted)


@each_recipe
@on(FEW, where=targets.kernels)
def test_the_backward_kernels_may_follow_torchs_forward_pass(target, recipe):
    inputs = target.inputs(130, 150, batch=1)
    upstream, leaves = upstream_for(target, inputs), [tensor.detach().requires_grad_() for tensor in inputs]
    with anyattn.settings(route="torch"):
        output = torch.ops.anyattn.qat_attention_v1(*leaves, *[None] * 5, True, None, recipe)[0]
    assert not target.programs
    found = [output.detach(), *torch.autograd.grad(output, leaves, upstream)]
    assert target.programs
    assert_within(found, defined(inputs, upstream, is_causal=True, recipe=recipe), limit_of(target))


@on(ONE_OF_EACH, where=lambda target: target.place.route != "mma")
def test_opcheck(target):
    inputs = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in target.inputs(70, 90, batch=1)]
    blocks = target.blocks(70, 90, 64, leading=(1, 1), key_sizes=[60, 20])
    rest = (blocks.indices, blocks.counts, blocks.key_sizes, None, None, False, 64, "nvfp4-v1")
    output, smooth, lse = torch.ops.anyattn.qat_attention_v1(*inputs, *rest)
    torch.library.opcheck(torch.ops.anyattn.qat_attention_backward_v1.default, (output, smooth, lse, *inputs, *rest))
    leaves = [tensor.requires_grad_() for tensor in inputs]
    torch.library.opcheck(torch.ops.anyattn.qat_attention_v1.default, (*leaves, *rest))


@pytest.mark.parametrize(("card", "route"), [("9.0", "wgmma"), ("8.6", "mma")])
def test_the_automatic_route_takes_the_kernels_and_the_audit_says_so(card, route):
    inputs = torch.randn(3, 1, 2, 70, 64).bfloat16()
    with targets.Place("automatic", route, card=card).entered(), anyattn.audit(measure_error=True) as audit:
        qat_attention(*inputs)
        qat_attention(*inputs.double(), recipe="fastvideo")
    assert [(entry.route, entry.precision, entry.features, entry.count) for entry in audit.calls] == [
        (route, "fp4", ("qat nvfp4-v1",), 1),
        ("torch", "fp4", ("qat fastvideo",), 1),
    ]
    assert "float64" in audit.calls[1].reason
    assert all(0.05 < entry.error < 0.25 and __file__ in entry.caller for entry in audit.calls)


def test_a_forced_route_that_cannot_run_raises():
    with anyattn.settings(route="mma"), pytest.raises(ValueError, match=r'route is "mma".*NVIDIA card'):
        qat_attention(X, X, X)
    with targets.EMULATED_86.entered(), anyattn.settings(route="wgmma"), pytest.raises(ValueError, match="has 8"):
        qat_attention(X, X, X)


def runs_in_a_right_step(machine, queries=150):
    before, target = len(machine.runs), machine.caller()
    inputs = target.inputs(queries, 130, batch=1, heads=2)
    upstream = upstream_for(target, inputs)
    assert_within(passes(qat_attention, inputs, upstream), defined(inputs, upstream), limit_of(target))
    return len(machine.runs) - before


def test_a_right_kernel_is_checked_once(machine):
    assert [runs_in_a_right_step(machine, queries) for queries in (150, 150, 99)] == [4, 2, 2]


@emulated_only
def test_a_wrong_kernel_gives_the_right_result_and_one_warning(machine):
    machine.restart(fault=Fault("prepare/qat_bwd_postprocess.cu", "params.scale", "-params.scale"))
    with one_warning("failed its self-check"):
        assert [runs_in_a_right_step(machine, queries) for queries in (150, 150, 99)] == [2, 0, 0]
    with anyattn.settings(strict=True), pytest.raises(RuntimeError, match=r"strict is set.*failed its self-check"):
        runs_in_a_right_step(machine)
    with anyattn.settings(route="mma"), pytest.raises(KernelError, match="failed its self-check"):
        runs_in_a_right_step(machine)


@pytest.mark.parametrize("card", ["8.6", "12.0"])
@pytest.mark.parametrize("kind", ["plain", "blocks", "misaligned", "channels first", "size 1", "size 40"])
def test_the_checks_probe_needs_the_calls_own_kernels(card, kind):
    operands, keywords = KINDS[kind](Caller(kind, targets.CPU_TORCH, "fp4", torch.float16, []))
    with anyattn.settings(route="torch"), mock.patch.object(by_torch, "passes", wraps=by_torch.passes) as planned:
        runner_cache.clear()
        qat_attention(*operands, **keywords)
    (call,) = planned.call_args.args
    calls = (call, probes.qat_probe(call)[0])
    own, checked = (set(cuda.programs_of(cuda.qat_plans(each, CARDS[card], "mma"))) for each in calls)
    assert own == checked


def test_an_unchecked_kernel_waits_for_a_call_outside_a_capture(machine):
    call = partial(qat_attention, *machine.caller().inputs(70, 90, batch=1))
    with anyattn.settings(route="torch"):
        want = call()
    with one_warning("cannot be captured"):
        assert limits.relative_error(machine.captured(call), want.double()) < 0.01
    assert machine.runs == []
    checked = call()
    assert len(machine.runs) == 3
    assert torch.equal(machine.captured(call), checked)


@emulated_only
def test_without_nvrtc_torch_serves_with_one_warning(machine):
    machine.restart(nvrtc=None)
    with one_warning("NVRTC was not found"):
        assert [runs_in_a_right_step(machine, queries) for queries in (150, 99)] == [0, 0]


def test_the_fine_tuning_benchmark_trains_and_reports_both_figures(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/qat_finetune.py"))["main"](["--tiny"])
    rows = [line.split()[-2:] for line in capsys.readouterr().out.splitlines() if line.startswith("fine-tuned")]
    losses = {float(loss) for row in rows for loss in row}
    assert len(rows) == 2
    assert len(losses) > 1
    assert max(losses) < 0.7 * math.log(256)
