"""Faults planted in the real kernels must fail the ordinary check, or its passing would prove little."""

import pytest
import torch

import anyattn
from emulator import EmulationError, emulate
from support.caller import Caller
from support.planting import Fault
from support.targets import EMULATED_75, EMULATED_86, EMULATED_90

BARRIERS = {
    "mma: the CTA does not synchronize after its loads": (
        EMULATED_86,
        Fault("common/shared_tile.cuh", "ptx::cp_async_wait<0>();\n  ptx::sync_block();", "ptx::cp_async_wait<0>();"),
    ),
    "mma: cp.async is not awaited": (EMULATED_86, Fault("common/shared_tile.cuh", "ptx::cp_async_wait<0>();", "")),
    "mma: a staged V is not stored": (EMULATED_75, Fault("forward_mma.cu", "next_v.store(v_tile(source, 0));", "")),
    "mma: Q is taken into registers too early": (
        EMULATED_75,
        Fault("forward_mma.cu", "cp_async_wait_and_sync(), q.fill(", "q.fill("),
    ),
    "wgmma: K is not awaited": (
        EMULATED_90,
        Fault("forward_wgmma.cu", "smem.k_pipeline.consumer_wait(step_index);\n    auto info", "auto info"),
    ),
    "wgmma: QK is not awaited": (EMULATED_90, Fault("forward_wgmma.cu", "ptx::wgmma_wait<WITH_PV>();", "")),
    "wgmma: a stage is refilled while it is read": (
        EMULATED_90,
        Fault("wgmma/pipeline.cuh", "ptx::mbarrier_wait(empty(i), ~(i / DEPTH) & 1);", ""),
    ),
}
FRAGMENTS = {
    "mma: K's registers": (EMULATED_86, Fault("mma/gemm.cuh", "a[m], b + 2,", "a[m], b,")),
    "wgmma: P's k-step": (
        EMULATED_90,
        Fault("forward_wgmma.cu", "words[p_split][k_step]", "words[p_split][k_step ^ 1]"),
    ),
}


def check(place, fault=None):
    with emulate(place.card, edit=fault) as device, anyattn.settings(route=place.route, strict=True):
        target = Caller(place.name, place, "exact", torch.bfloat16, device.launched)
        target.check(*target.inputs(150, 700))


@pytest.fixture(autouse=True)
def _no_self_check(monkeypatch):
    monkeypatch.setattr("anyattn._core.self_check.needed", lambda *card: False)


@pytest.mark.parametrize("place", [EMULATED_75, EMULATED_86, EMULATED_90], ids=lambda place: place.name)
def test_the_check_passes_with_no_fault(place):
    check(place)


@pytest.mark.slow
@pytest.mark.parametrize("name", BARRIERS)
def test_a_missing_barrier_fails(name):
    place, fault = BARRIERS[name]
    with pytest.raises((EmulationError, AssertionError)):
        check(place, fault)
    assert fault.planted


@pytest.mark.parametrize("name", FRAGMENTS)
def test_a_wrong_fragment_index_fails(name):
    place, fault = FRAGMENTS[name]
    with pytest.raises(AssertionError, match="relative error"):
        check(place, fault)
    assert fault.planted
