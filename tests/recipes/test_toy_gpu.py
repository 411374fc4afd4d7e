"""The recipe for a GPU in `docs/architecture.md`: one row of `ARCHS`, and nothing else."""

import pytest
import torch

import anyattn
from anyattn._spec.archs import ARCHS, Arch, Card
from emulator import emulate
from support import gradients
from support.caller import Caller
from support.targets import EMULATED_86

# Ampere's instructions, a fast f16 accumulator, and less shared memory than any real GPU has.
TOY = Arch((8, 8), first_nvrtc=(13, 0), smem_kib=48, has=frozenset({"fast_f16_accum"}))


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setitem(ARCHS, TOY.capability, TOY)
    with emulate(Card("toy", TOY.capability, 3, (13, 0))) as device, anyattn.settings(route="mma", strict=True):
        yield device


def caller(precision, device):
    return Caller("toy", EMULATED_86, precision, torch.bfloat16, device.launched)


def main_loops(device):
    return [program for program in device.launched if program.name.endswith("_mma")]


def test_its_tiles_fit_its_shared_memory(device):
    target = caller("exact", device)
    target.check(*target.inputs(size=128), is_causal=True)
    assert device.card.target == "sm_88"
    assert main_loops(device)
    assert all(program.shared_bytes <= 48 * 1024 for program in main_loops(device))


def test_its_flags_choose_its_arithmetic(device):
    target = caller("int8", device)
    target.check(*target.inputs())
    assert "using AccPV = f16;" in main_loops(device)[-1].config


def test_it_trains(device):
    target = caller("exact", device)
    inputs = target.inputs()
    case = inputs, {"is_causal": True}, gradients.upstream_for(target, inputs)
    gradients.judge(gradients.through(anyattn.attention, *case), *case)
    assert main_loops(device)[-1].name == "backward_mma"


def test_a_refusal_names_it(device):
    target = caller("fp4", device)
    with pytest.raises(ValueError, match=r"fp4 needs compute capability 12\.0 or 12\.1, and toy has 8\.8"):
        target.attention(*target.inputs())
