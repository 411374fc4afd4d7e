"""Where a test runs: a place (a route on a real, posed or emulated card), a precision and a dtype.

A target's name, such as `emu8.6-mma-fp8-bf16`, ends up in the test's id, so `-k` selects by any part of it.
Each kernel variant costs a compile, so the lists at the end are covering sets and not products.
"""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

import anyattn
from support import software_blackwell
from support.caller import Caller
from support.edited_sources import EditedDevice

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
HOPPER = (9, 0)


@dataclasses.dataclass(frozen=True)
class Place:
    name: str
    route: str | None
    """None leaves the choice to anyattn."""
    on_gpu: bool = False
    card: str | None = None
    """The card to emulate, or on a GPU to pose as."""
    nvrtc: tuple[int, int] | None = None

    @property
    def runs_kernels(self):
        return self.route in ("wgmma", "mma")

    def targets(self, *arithmetics):
        """A target for each `precision-dtype`."""
        pairs = (arithmetic.split("-") for arithmetic in arithmetics)
        return [
            Target(f"{self.name}-{precision}-{dtype}", self, precision, DTYPES[dtype]) for precision, dtype in pairs
        ]

    @contextlib.contextmanager
    def entered(self):
        """Gives the programs that run here, in a list that grows."""
        if self.on_gpu and (self.route == "wgmma" or self.card) and torch.cuda.get_device_capability() != HOPPER:
            pytest.skip("needs a Hopper card")
        if not self.runs_kernels:
            yield []
            return
        # The self-check has tests of its own, and would add 0.3 s to each kernel's first use.
        with (
            mock.patch("anyattn._core.self_check.needed", return_value=False),
            self._posing() if self.on_gpu else self._emulating() as programs,
        ):
            yield programs

    @contextlib.contextmanager
    def _emulating(self):
        from emulator import CARDS, emulate

        card = CARDS[self.card]
        with emulate(dataclasses.replace(card, nvrtc=self.nvrtc or card.nvrtc)) as device:
            yield device.launched

    @contextlib.contextmanager
    def _posing(self):
        from anyattn._core import runner_cache
        from anyattn._jit import devices

        real = devices.device_for(torch.device("cuda", torch.cuda.current_device()))
        posed = PosedDevice(real, tuple(map(int, self.card.split("."))) if self.card else real.card.capability)
        runner_cache.clear()
        try:
            with mock.patch.object(devices, "device_for", return_value=posed):
                yield posed.prepared
        finally:
            runner_cache.clear()


class PosedDevice:
    """A real card that claims a capability, and so gets that card's tiles and arithmetic, compiled for itself.

    As 7.5 it also gets Turing's instructions.
    """

    def __init__(self, real, capability):
        from emulator import as_turing

        edit = {7: as_turing, 12: software_blackwell.edit}.get(capability[0])
        self.real = EditedDevice(real, edit) if edit and capability[0] != real.card.capability[0] else real
        self.card = dataclasses.replace(real.card, capability=capability)
        self.prepared = []

    def prepare(self, launches):
        self.prepared.extend(launch.program for launch in launches)
        return self.real.prepare(launches)

    def __getattr__(self, name):
        return getattr(self.real, name)


@contextlib.contextmanager
def chosen_at_any_size():
    """The automatic route, to which a call of 512 tokens is work enough for quantizing."""
    with mock.patch("anyattn._core.choice._LEAST_WORK", 0), anyattn.settings(route="auto"):
        yield


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    place: Place
    precision: str
    dtype: torch.dtype

    @contextlib.contextmanager
    def opened(self):
        # Forced and strict, so that a fall-back cannot pass for a kernel.
        with self.place.entered() as programs, anyattn.settings(route=self.place.route, strict=True):
            yield Caller(self.name, self.place, self.precision, self.dtype, programs)


def on(targets, *, where=lambda target: True):
    """Runs a test on each of these targets. It gets a `Caller` as its `target` argument."""
    chosen = [
        pytest.param(target, id=target.name, marks=[pytest.mark.gpu] if target.place.on_gpu else [])
        for target in targets
        if where(target)
    ]
    return pytest.mark.parametrize("target", chosen, indirect=True)


def kernels(target):
    return target.place.runs_kernels


def gpu(target):
    return target.place.on_gpu


def gpu_kernels(target):
    return gpu(target) and kernels(target)


def eight_bit(target):
    return kernels(target) and target.precision in ("int8", "fp8")


def cheap_shapes(target):
    """cuDNN takes a large part of a second to plan each new shape, so sweeps leave it out."""
    return kernels(target) or not gpu(target)


def cheap_work(target):
    """Large cases run in fp4 on a GPU alone: it has no kernel for decoding, and each result needs two references."""
    return gpu(target) or target.precision != "fp4"


def cheap_shapes_and_work(target):
    return cheap_shapes(target) and cheap_work(target)


def wide_range(target):
    return target.dtype != torch.float16


CPU_TORCH = Place("cpu-torch", "torch")
EMULATED_75 = Place("emu7.5-mma", "mma", card="7.5")
EMULATED_80 = Place("emu8.0-mma", "mma", card="8.0")
EMULATED_86 = Place("emu8.6-mma", "mma", card="8.6")
EMULATED_89 = Place("emu8.9-mma", "mma", card="8.9")
EMULATED_89_OLD_NVRTC = Place("emu8.9nvrtc12.6-mma", "mma", card="8.9", nvrtc=(12, 6))
EMULATED_90 = Place("emu9.0-wgmma", "wgmma", card="9.0")
EMULATED_90_MMA = Place("emu9.0-mma", "mma", card="9.0")
EMULATED_120 = Place("emu12.0-mma", "mma", card="12.0")
EMULATED_121 = Place("emu12.1-mma", "mma", card="12.1")
EMULATED_121_OLD_NVRTC = Place("emu12.1nvrtc12.8-mma", "mma", card="12.1", nvrtc=(12, 8))
GPU_TORCH = Place("cuda-torch", "torch", on_gpu=True)
GPU_AUTOMATIC = Place("cuda-auto", None, on_gpu=True)
GPU_WGMMA = Place("cuda-wgmma", "wgmma", on_gpu=True)
GPU_MMA = Place("cuda-mma", "mma", on_gpu=True)
POSED_75 = Place("posed7.5-mma", "mma", on_gpu=True, card="7.5")
POSED_80 = Place("posed8.0-mma", "mma", on_gpu=True, card="8.0")
POSED_86 = Place("posed8.6-mma", "mma", on_gpu=True, card="8.6")
POSED_89 = Place("posed8.9-mma", "mma", on_gpu=True, card="8.9")
POSED_120 = Place("posed12.0-mma", "mma", on_gpu=True, card="12.0")

_MAIN = ("exact-bf16", "exact-f32", "int8-f16", "fp8-bf16")
_OTHER = ("exact-f16", "fp16-f32", "int8-bf16", "int8-f32", "fp8-f16", "fp8-f32")

FEW = [
    *CPU_TORCH.targets("exact-bf16", "exact-f32"),
    *EMULATED_90.targets(*_MAIN),
    *EMULATED_75.targets("exact-bf16"),
    *EMULATED_86.targets("exact-bf16", "int8-bf16"),
    *EMULATED_89.targets("fp8-bf16"),
    *EMULATED_120.targets("exact-f32", "int8-f16", "fp4-bf16"),
    *GPU_TORCH.targets("exact-bf16"),
    *GPU_WGMMA.targets(*_MAIN),
    *GPU_MMA.targets("exact-bf16", "exact-f32", "int8-bf16"),
    *POSED_75.targets("exact-f16", "exact-bf16", "int8-bf16"),
    *POSED_86.targets("int8-f16"),
    *POSED_89.targets("fp8-bf16"),
    *POSED_120.targets("fp4-bf16"),
]
"""Each arithmetic of each family once. For tests that need a kernel variant of their own."""

MAIN = [
    *FEW,
    *EMULATED_75.targets("exact-f16", "int8-bf16"),
    *EMULATED_86.targets("exact-f32", "int8-f16"),
    *EMULATED_89.targets("exact-bf16", "int8-f16"),
    *EMULATED_120.targets("exact-bf16", "fp8-bf16"),
    *GPU_TORCH.targets("exact-f32"),
    *GPU_AUTOMATIC.targets("exact-f32", "fp8-bf16"),
    *GPU_MMA.targets("int8-f16"),
    *POSED_75.targets("exact-f32"),
    *POSED_80.targets("int8-bf16"),
    *POSED_86.targets("exact-bf16", "exact-f32"),
    *POSED_120.targets("fp8-bf16"),
]
"""Each card's main arithmetics. For tests that differ only in run-time values."""

EVERY = [
    *MAIN,
    *CPU_TORCH.targets("exact-f16"),
    *EMULATED_90.targets(*_OTHER),
    *EMULATED_75.targets("exact-f32", "fp16-f32"),
    *EMULATED_86.targets("exact-f16", "fp8-f32"),
    *EMULATED_89.targets("exact-f32", "fp16-f32", "fp8-f16"),
    *EMULATED_89_OLD_NVRTC.targets("fp8-bf16"),
    *EMULATED_120.targets("int8-f32", "fp8-f32"),
    *EMULATED_80.targets("exact-bf16", "int8-bf16", "fp8-f16"),
    *EMULATED_90_MMA.targets("int8-bf16", "fp8-bf16"),
    *EMULATED_121.targets("fp8-bf16", "fp4-f16"),
    *EMULATED_121_OLD_NVRTC.targets("fp8-bf16"),
    *GPU_TORCH.targets("exact-f16"),
    *GPU_AUTOMATIC.targets("exact-bf16", "fp16-f32", "int8-f16"),
    *GPU_WGMMA.targets(*_OTHER),
    *GPU_MMA.targets("exact-f16", "fp16-f32", "fp8-f32"),
    *POSED_75.targets("fp16-f32", "fp8-f16"),
    *POSED_80.targets("exact-bf16"),
    *POSED_89.targets("int8-f32"),
    *POSED_120.targets("exact-f16", "int8-bf16"),
]
"""Each precision with each dtype, and the rarer cards. For tests of the number formats."""

EIGHT_BIT = [
    *filter(eight_bit, MAIN),
    *EMULATED_90.targets("int8-bf16"),
    *GPU_WGMMA.targets("int8-bf16", "int8-f32"),
    *(target for place in (EMULATED_86, GPU_MMA, POSED_86) for target in place.targets("fp8-bf16")),
]
"""`int8` and `fp8` in each card's arithmetic, and `fp8` where it runs as `int8`."""

WITH_TOLERANCE = [
    *EMULATED_90.targets("fp8-bf16", "fp16-f32"),
    *EMULATED_75.targets("int8-bf16"),
    *EMULATED_89.targets("fp8-f16"),
    *EMULATED_120.targets("fp4-bf16"),
    *GPU_WGMMA.targets("exact-f16", "fp8-bf16", "fp8-f32"),
    *GPU_MMA.targets("int8-bf16"),
    *POSED_75.targets("int8-bf16", "exact-f16"),
    *POSED_89.targets("fp8-f16"),
    *POSED_120.targets("fp4-bf16"),
]
"""Few, since such a call also compiles and may run each finer precision."""
LOSSY_WITH_TOLERANCE = [target for target in WITH_TOLERANCE if target.precision != "exact"]

QUICK = [
    *CPU_TORCH.targets("exact-bf16", "exact-f16", "exact-f32", "fp4-bf16", "fp4-f32"),
    *(target for place in (EMULATED_90, EMULATED_86, GPU_WGMMA, GPU_MMA) for target in place.targets("exact-bf16")),
]
"""What plain `pytest` runs: the `torch` route, and one arithmetic of each family. Every other counts as slow."""
