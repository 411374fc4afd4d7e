"""`tolerance` as far as the plan: its checks, what `explain` and `audit` say, its memory and its self-check."""

import dataclasses
import json
import math
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._core.ops.tolerance import WithinTolerance
from anyattn._jit import nvrtc
from anyattn._mods import Softcap
from anyattn._spec.call import BlockShape
from anyattn._spec.settings import Settings
from support import tolerances
from support.descriptions import call, card, hollow
from support.machine import emulated_only, one_warning
from support.planting import Fault
from support.targets import EMULATED_90

H100 = dataclasses.replace(card("9.0"), multiprocessors=132)
QUERY = torch.ones(1, 2, 20, 8)


def choose(described, gpu=H100, precision="fp8", **settings):
    return WithinTolerance(precision, 0.05, ()).choose(described, gpu, Settings(**settings))


def methods_of(decision):
    return " ".join(each.precision + "/sparse" * each.sparse for each in decision.tolerance.methods)


@pytest.mark.parametrize("function", [anyattn.attention, anyattn.explain])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("tolerance", value, ValueError) for value in (-0.01, math.nan, 1, 1.5, math.inf)),
        *(("tolerance", value, TypeError) for value in ("0.05", True, torch.tensor([0.05]))),
        *(("dense_tokens", value, ValueError) for value in ((5, 3), (-1, 3), (0, 21), [(0, 1), (4, 99)])),
        *(("dense_tokens", value, TypeError) for value in (5, (0, 1, 2), (0.0, 4), (False, True), [(0, 1), 2])),
    ],
)
def test_a_bad_argument_is_refused_by_name(function, name, value, error):
    function(QUERY, QUERY, QUERY, tolerance=0.05, dense_tokens=(0, 1))
    with pytest.raises(error, match=name):
        function(QUERY, QUERY, QUERY, **{"tolerance": 0.05, name: value})


def test_a_packed_call_refuses_a_bad_tolerance():
    packed, offsets = QUERY[0].transpose(0, 1), torch.tensor([0, 20], dtype=torch.int32)
    with pytest.raises(ValueError, match="tolerance"):
        anyattn.varlen_attention(packed, packed, packed, offsets, offsets, 20, 20, tolerance=-1)


def test_the_op_passes_opcheck():
    query = torch.randn(1, 2, 20, 8, requires_grad=True)
    options = (None, None, None, False, 0.0, None, None, None, "fp8", False, None)
    arguments = (query, query, query, *[None] * 11, *options, False, False, False, 0.05, [0, 3])
    torch.library.opcheck(
        torch.ops.anyattn.attention_v1.default, arguments, test_utils=("test_schema", "test_faketensor")
    )


@pytest.mark.parametrize(
    ("gpu", "precision", "dtype", "methods"),
    [
        (H100, "exact", torch.bfloat16, "exact/sparse exact"),
        (H100, "fp8", torch.bfloat16, "fp8/sparse exact/sparse fp8 exact"),
        (H100, "fp16", torch.float32, "fp16/sparse exact/sparse fp16 exact"),
        (card("8.6"), "fp8", torch.bfloat16, "int8/sparse exact/sparse int8 exact"),
        (card("8.9"), "fp8", torch.float16, "fp8/sparse int8/sparse exact/sparse fp8 int8 exact"),
        (card("12.0"), "fp4", torch.bfloat16, "fp4/sparse fp8/sparse int8/sparse exact/sparse fp4 fp8 int8 exact"),
    ],
)
def test_a_long_call_may_go_down_each_arithmetic_that_is_faster_than_exact(gpu, precision, dtype, methods):
    decision = choose(call(dtype=dtype), gpu, precision)
    assert (decision.route, methods_of(decision)) == (gpu.arch.routes[0], methods)
    assert decision.reason.endswith("tiles may be skipped")


@pytest.mark.parametrize(
    "described",
    [call(12288), call(40000, 13000), call(has_key_lengths=True), call(mask=hollow(2, 1, 1, 32768, dtype=torch.bool))],
)
def test_padding_and_unequal_lengths_may_be_sparse(described):
    assert choose(described).tolerance.skips_tiles


@pytest.mark.parametrize(
    ("described", "why"),
    [
        (call(12287), "fewer than 12,288 tokens"),
        (call(window_right=0), "causality"),
        (call(window_left=9000, window_right=9000), "a window"),
        (call(mods=(Softcap(3.0),)), "softcap"),
        (call(has_sinks=True), "sinks"),
        (call(size=1), "one channel"),
        (call(return_lse=True), "the LSE"),
        (call(batch=1, sequences=2), "packed sequences"),
        (call(blocks=BlockShape(128, 1, 1, 200, False, False)), "blocks"),
        (call(mask=hollow(1, 1, 32768, 32768, dtype=torch.bool)), "differs between queries"),
    ],
)
def test_other_calls_choose_their_arithmetic_alone_and_say_why(described, why):
    decision = choose(described)
    assert methods_of(decision) == "fp8 exact"
    assert "no tiles are skipped" in decision.reason
    assert why in decision.reason
    assert choose(described, precision="exact").tolerance is None


@pytest.mark.parametrize(
    ("described", "gpu", "settings", "why"),
    [
        (call(8192, batch=1, heads=32, window_right=0), H100, {}, "too small to check its rounding"),
        (call(8192, batch=1, heads=3), H100, {}, "too small to check its rounding"),
        (call(131072, window_left=512, window_right=0), card("8.9"), {}, "too small to check its rounding"),
        (call(), card("10.0"), {}, "torch's dense kernel is too far ahead"),
        (call(), H100, {"route": "torch"}, "torch runs exact and dense"),
        (call(), None, {}, "torch runs exact and dense"),
        (call(needs_grad=True), H100, {}, "gradients"),
        (call(dropout_p=0.1), H100, {}, "dropout"),
        (call(size=512), H100, {}, "up to 256"),
    ],
)
def test_where_it_can_gain_nothing_the_call_is_exact_and_dense(described, gpu, settings, why):
    decision = choose(described, gpu, **settings)
    assert (decision.precision, decision.tolerance) == ("exact", None)
    assert why in decision.reason


def test_on_10_x_only_a_forced_route_skips():
    assert choose(call(), card("10.0")).route == "torch"
    assert choose(call(), card("10.0"), route="mma").tolerance.skips_tiles


def test_training_is_warned_that_it_runs_dense():
    (warning,) = choose(call(needs_grad=True), precision="exact").warnings
    assert "a tolerance has no gradients" in warning


@pytest.mark.parametrize("gpu", [H100, card("8.9"), card("12.0")], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(("heads", "tokens"), [(40, 75600), (12, 327600)])
def test_scratch_memory_keeps_its_limit(gpu, heads, tokens):
    described, op = call(tokens, batch=1, heads=heads), WithinTolerance("fp4", 0.05, (0, 256))
    (plan,) = op.plans(described, gpu, op.choose(described, gpu, Settings()))
    assert plan.scratch_bytes <= 512 * 2**20


@pytest.fixture
def hopper():
    with EMULATED_90.targets("fp8-bf16")[0].opened() as target:
        yield target


def test_the_setting_holds_unless_the_call_says_exact_or_0(hopper):
    inputs = tolerances.clustered(hopper, 1024)

    def skips(**keywords):
        return "tiles may be skipped" in anyattn.explain(*inputs, **keywords).reason

    with anyattn.settings(tolerance=0.05):
        assert (skips(), skips(precision="fp8"), skips(precision="exact", tolerance=0.1)) == (True, True, True)
        assert (skips(precision="exact"), skips(tolerance=0)) == (False, False)
    assert not skips()


def test_an_audit_adds_up_the_verdicts_and_a_warm_call_follows_the_setting(hopper):
    inputs = tolerances.clustered(hopper, 1024)
    with anyattn.audit(measure_error=True) as audit:
        for tolerance in (0, 0, 0.04, 0.04):
            with anyattn.settings(tolerance=tolerance):
                hopper.attention(*inputs)
    plain, within = json.loads(audit.to_json())["calls"]
    assert (plain["count"], plain["heads"], plain["tiles_kept"]) == (2, None, None)
    assert within["heads"] == {"fp8": 2, "exact": 0}
    assert within["tiles_kept"] < 0.5
    assert 0.3 * within["error"] < within["estimated_error"] < min(0.04, within["worst_row"])
    assert "estimated error  worst row  heads" in str(audit)
    assert "2 fp8" in str(audit)


@pytest.mark.slow
def test_the_functions_of_sparse_ignore_the_setting(hopper):
    inputs = hopper.inputs(300, 300, batch=1, heads=1)
    before = anyattn.sparse.adaptive_attention(*inputs, precision="fp8")
    with anyattn.settings(tolerance=0.001):
        assert torch.equal(anyattn.sparse.adaptive_attention(*inputs, precision="fp8"), before)


@pytest.mark.slow
@pytest.mark.skipif(not nvrtc.find(), reason="a verdict is keyed on NVRTC's version")
@pytest.mark.filterwarnings("error:anyattn")
@emulated_only
@pytest.mark.parametrize(
    "fault",
    [
        None,
        Fault("attention/epilogue.cuh", "REGROUPED && params.query_order.data", "false"),
        Fault("tolerance/judge_heads.cu", "fits ? 0 : threshold + 1", "threshold + 1"),
    ],
    ids=["none", "rows out of order", "no head is allowed"],
)
def test_the_first_use_checks_every_method(machine, fault):
    machine.restart(fault=fault)
    target = machine.caller("fp8-bf16")
    inputs = tolerances.clustered(target, 1024)
    with mock.patch("anyattn._core.methods.LEAST_TOKENS", 0), mock.patch("anyattn._core.choice._LEAST_WORK", 0):
        if fault:
            with one_warning("failed its self-check"):
                assert tolerances.check(target, *inputs, tolerance=0.05).route == "torch"
        else:
            assert tolerances.check(target, *inputs, tolerance=0.05).tiles_kept < 0.5
            *checks, real = machine.runs
            assert len(checks) == 4
            assert real <= set().union(*checks)
