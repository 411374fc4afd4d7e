"""The self-check of a kernel's first use, and what users get when a kernel is wrong, unchecked or not to be had."""

import contextlib
import functools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._core.ops import attention
from anyattn._jit import devices, nvrtc
from anyattn._jit.program import KernelError, OutOfMemory
from anyattn._spec.settings import Settings
from anyattn.sparse import TileGrid
from emulator import CARDS
from support import descriptions, watch
from support.machine import KINDS, emulated_only, one_warning
from support.planting import Fault
from support.targets import DTYPES

pytestmark = [
    pytest.mark.skipif(not nvrtc.find(), reason="a verdict is keyed on NVRTC's version"),
    pytest.mark.filterwarnings("error:anyattn"),
]

WRONG = Fault("mma/gemm.cuh", "a[m], b + 2,", "a[m], b,")
NOT_A_NUMBER = Fault("attention/epilogue.cuh", "if (seq.invalid) sum", "if (row.query == 170) sum")
WRONG_LSE = Fault("attention/epilogue.cuh", "lse_log2 * LN_2", "lse_log2")
WRONG_EDGE = Fault("attention/modify_scores.cuh", "problem.window_right + 1", "problem.window_right + 2")
UNBUILDABLE = Fault("mma/gemm.cuh", "constexpr bool BIASED_S", "#error planted\nconstexpr bool BIASED_S")


@pytest.mark.parametrize(
    "fault", [WRONG, NOT_A_NUMBER, WRONG_LSE, WRONG_EDGE], ids=["fragment", "one row of NaN", "LSE", "edge"]
)
def test_a_wrong_kernel_gives_the_right_result_and_one_warning(machine, fault):
    machine.restart(fault=fault)
    with one_warning("failed its self-check"):
        assert [machine.check(queries) for queries in (150, 150, 99)] == [1, 0, 0]


def test_a_wrong_kernel_raises_if_strict_or_forced(machine):
    machine.restart(fault=WRONG)
    for _ in ("the check", "its verdict"):
        with anyattn.settings(strict=True), pytest.raises(RuntimeError, match=r"strict is set.*failed its self-check"):
            machine.check()
        with anyattn.settings(route="mma"), pytest.raises(KernelError, match="failed its self-check"):
            machine.check()


def test_a_wrong_kernel_leaves_the_others_in_use(machine):
    machine.restart(fault=Fault("prepare/combine_splits.cu", "out * factor", "out"))
    target = machine.caller()
    with one_warning("failed its self-check"):
        target.check(*target.inputs(16, 700, heads=16))
    assert machine.check() == 2


@pytest.mark.slow
def test_a_verdict_is_kept_by_kernel_card_and_driver(machine):
    assert [machine.check(queries) for queries in (150, 150, 99)] == [2, 1, 1]
    machine.restart()
    assert machine.check() == 1
    for change in ({"driver_version": 13010}, {"name": "another card"}, {"capability": "8.9"}):
        machine.restart(**change)
        assert machine.check() == 2, change
    target = machine.caller("exact-f16")
    target.check(*target.inputs())
    assert len(machine.runs) == 4


@pytest.mark.slow
@emulated_only
def test_a_verdict_reaches_other_processes(machine):
    machine.restart(fault=WRONG)
    with one_warning("failed its self-check"):
        machine.check()
    # Its kernels are right, so only the stored verdict can make it refuse them.
    code = """
import torch, anyattn, emulator
with emulator.emulate("8.6") as device:
    device.driver_version = 13000
    anyattn.attention(*torch.randn(3, 1, 1, 99, 64).bfloat16(), return_lse=True)
    assert not device.launched
"""
    variables = {name: value for name, value in os.environ.items() if name.startswith("ANYATTN_") and "CACHE" in name}
    folders = os.pathsep.join(str(Path(file).parents[up]) for file, up in ((anyattn.__file__, 1), (__file__, 1)))
    done = watch.fresh_python(code, PYTHONPATH=folders, **variables)
    assert done.returncode == 0, done.stderr
    assert "failed its self-check" in done.stderr


@emulated_only
def test_a_measured_card_is_not_checked(machine):
    machine.restart("9.0")
    assert machine.check() == 1


def test_the_check_leaves_torchs_generators_alone(machine):
    target = machine.caller()
    inputs = target.inputs()
    states = torch.get_rng_state, *([torch.cuda.get_rng_state] if machine.on_gpu else [])
    before = [state() for state in states]
    target.attention(*inputs, return_lse=True)
    assert len(machine.runs) == 2
    assert all(torch.equal(state(), old) for state, old in zip(states, before, strict=True))


ARITHMETICS = [
    *(("8.6", f"{precision}-{dtype}") for precision in ("exact", "int8", "fp8") for dtype in DTYPES),
    *(("8.6", "fp16-f32"), ("8.0", "int8-bf16"), ("8.9", "fp8-bf16"), ("12.0", "fp8-bf16")),
    *(("7.5", arithmetic) for arithmetic in ("exact-bf16", "exact-f16", "exact-f32", "int8-f16")),
]
_IN_TURN = [("8.6", "exact-bf16"), ("8.9", "fp8-bf16"), ("8.6", "int8-f16"), ("8.6", "exact-f32")]
VARIANTS = [
    *(("plain", *arithmetic) for arithmetic in ARITHMETICS),
    *((kind, *_IN_TURN[number % 4]) for number, kind in enumerate(list(KINDS)[1:])),
    ("misaligned", "8.6", "exact-bf16"),
    ("size 5", "7.5", "exact-f16"),
    # The fewer the channels and the coarser the arithmetic, the noisier the measure.
    ("size 1", "8.9", "fp8-bf16"),
    ("decoding at size 1", "8.9", "fp8-bf16"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "capability", "arithmetic"), dict.fromkeys(VARIANTS))
def test_a_right_kernel_passes_with_room_to_spare(machine, monkeypatch, kind, capability, arithmetic):
    if machine.on_gpu and (capability == "12.0" or machine.real.card.capability < CARDS[capability].capability):
        pytest.skip("the card may lack this instruction")
    machine.restart(capability)
    monkeypatch.setattr(attention, "_MARGIN", attention._MARGIN / 1.4)
    target = machine.caller(arithmetic)
    arguments, keywords = KINDS[kind](target)
    with anyattn.settings(route="mma"):
        (target.varlen_attention if kind == "packed" else target.attention)(*arguments, **keywords)
    probe, real = machine.runs
    assert probe == real


@pytest.mark.slow
def test_the_check_finds_a_wrong_instruction_of_turings(machine):
    machine.restart("7.5", fault=Fault("ptx/ampere_on_turing.cuh", "(d, a[2], a[3], b1)", "(d, a[3], a[2], b1)"))
    with one_warning("failed its self-check"):
        machine.check()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_the_check_reads_a_mask_16_bytes_at_a_time_too(machine, dtype):
    machine.restart(fault=Fault("attention/dense_mask.cuh", "transpose_in_quad(vecs[r][i / N]);", ";"))
    target = machine.caller()
    mask = target.chance(0.7, 150, 256).to(dtype)
    with one_warning("failed its self-check"):
        target.check(*target.inputs(150, 256), mask)


def test_an_unchecked_kernel_falls_back_in_a_graph_and_is_used_afterwards(machine):
    target = machine.caller()
    inputs = target.inputs()

    def call():
        return anyattn.attention(*inputs, return_lse=True)

    with anyattn.settings(route="torch"):
        call()  # cuBLAS cannot start up in a capture.
    with one_warning("cannot be captured"):
        for _ in ("a new plan", "a kept plan"):
            target.judge(machine.captured(call), *inputs)
    assert not machine.runs
    target.judge(call(), *inputs)
    assert len(machine.runs) == 2
    target.judge(machine.captured(call), *inputs)
    assert len(machine.runs) == 3
    machine.restart()
    target.judge(machine.captured(call), *inputs)
    assert len(machine.runs) == 1


@emulated_only
def test_an_unchecked_kernel_in_a_graph_raises_if_strict_or_forced(machine):
    for change in ({"strict": True}, {"route": "mma"}):
        with anyattn.settings(**change), pytest.raises(RuntimeError, match="cannot be captured"):
            machine.captured(machine.check)
    assert not machine.runs


@emulated_only
def test_a_wrong_kernel_first_met_in_a_graph_is_still_caught(machine):
    machine.restart(fault=WRONG)
    with one_warning("cannot be captured"):
        machine.captured(machine.check)
    with one_warning("failed its self-check"):
        assert [machine.check(), machine.check(), machine.captured(machine.check)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("broken", "why", "error"),
    [
        ({"nvrtc": None}, "NVRTC was not found", ValueError),
        ({"capability": "12.0", "nvrtc": (12, 6)}, "NVRTC 12.6 cannot compile", ValueError),
        ({"fault": UNBUILDABLE}, "planted", KernelError),
    ],
    ids=["no NVRTC", "old NVRTC", "compile error"],
)
def test_a_kernel_that_cannot_be_built_warns_once(machine, broken, why, error):
    machine.restart(**broken)
    with one_warning(why):
        assert [machine.check(queries) for queries in (150, 150, 99)] == [0, 0, 0]
    with anyattn.settings(strict=True), pytest.raises(RuntimeError, match=f"(?s)strict is set.*{why}"):
        machine.check()
    with anyattn.settings(route="mma"), pytest.raises(error, match=why):
        machine.check()


@emulated_only
def test_torch_is_silent_where_it_is_faster_or_all_there_is(machine):
    anyattn.settings(strict=True)
    target = machine.caller()
    machine.restart(nvrtc=None)
    target.check(*target.inputs(), return_lse=False)
    machine.restart(rocm=True, nvrtc=None)
    assert machine.check() == 0


def test_a_lossy_call_with_gradients_runs_exact_and_warns_once(machine):
    target = machine.caller("exact-f32")

    def attend(queries, precision="fp8"):
        inputs = [x.requires_grad_() for x in target.inputs(queries)]
        output = anyattn.attention(*inputs, precision=precision)
        assert output.requires_grad
        target.judge(output.detach(), *(x.detach() for x in inputs))

    attend(150, "exact")
    with one_warning('precision="fp8" has no gradients'):
        for queries in (150, 150, 99):
            attend(queries)
    with anyattn.settings(strict=True), pytest.raises(RuntimeError, match=r"strict is set.*no gradients"):
        attend(150)
    assert not machine.runs


def test_the_card_that_holds_the_tensors_is_the_one_that_is_asked(monkeypatch):
    cards = [descriptions.card("7.5"), descriptions.card("9.0")]
    both = [SimpleNamespace(card=card, prepare=mock.Mock(), is_capturing=lambda: False) for card in cards]
    monkeypatch.setattr(devices, "_devices", dict(enumerate(both)))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    described = descriptions.call(device="cuda:1", return_lse=True)
    attention.Attention("exact").runner_for(described, Settings(strict=True))
    assert [device.prepare.call_count for device in both] == [0, 1]
    (launch,) = both[1].prepare.call_args.args[0]
    assert launch.program.name == "forward_wgmma"


def qat(*tensors):
    return anyattn.qat_attention(*tensors)


def tiled(*tensors):
    return TileGrid((2, 5, 15)).tile(tensors[0])


@pytest.mark.slow
@emulated_only
@pytest.mark.parametrize(
    "call", [functools.partial(anyattn.attention, softcap=9.0), qat, tiled], ids=["attention", "qat", "step"]
)
@pytest.mark.parametrize("where", ["load", "self-check"])
def test_a_lack_of_memory_is_tried_again(machine, call, where):
    tensors = machine.caller().inputs(batch=1, heads=1)
    if where == "load":
        short = mock.patch.object(machine, "prepare", side_effect=OutOfMemory("no memory"))
    else:
        short = mock.patch.object(machine.inner, "prepare", return_value=mock.Mock(side_effect=torch.OutOfMemoryError))
    with one_warning("until there is memory"), short:
        meanwhile = [call(*tensors) for _ in range(2)]
    before = len(machine.runs)
    for _ in range(2):
        later = call(*tensors)
    assert len(machine.runs) > before
    torch.testing.assert_close(later, meanwhile[0], rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("route", "tokens", "warns"), [("auto", 300, True), ("auto", 200, False), ("torch", 300, False)]
)
def test_a_large_call_that_lands_in_the_chunks_warns_once(machine, monkeypatch, route, tokens, warns):
    monkeypatch.setattr(attention, "_MOST_SCORES_IN_SILENCE", 256**2)
    anyattn.settings(route=route)
    with one_warning("runs in chunks, many times slower") if warns else contextlib.nullcontext():
        for count in (tokens, tokens, tokens + 1):
            tensors = machine.caller().inputs(count, count, batch=1, heads=1)
            anyattn.attention(*(x.float() for x in tensors), dropout_p=0.1, softcap=9.0)
    assert not machine.runs
