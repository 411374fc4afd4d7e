"""`CudaDevice`: compiles, loads and launches kernels on one GPU."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from ctypes import c_void_p

import torch

from anyattn._jit import compiler, driver, nvrtc
from anyattn._jit.launch import Device, Launch, Launcher
from anyattn._jit.launcher import make_launcher
from anyattn._jit.program import KernelError, OutOfMemory, Program
from anyattn._spec.archs import ARCHS, Card, dotted

_FIRST_TO_CAPTURE_DEPENDENTS = 12030  # An older driver cannot put a dependent launch into a CUDA graph.


class CudaDevice:
    """Implements `launch.Device` with the CUDA driver."""

    def __init__(self, index: int, card: Card) -> None:
        self.card = card
        self._index = index
        self._functions: dict[Program, c_void_p] = {}
        self._loading = threading.Lock()

    @property
    def driver_version(self) -> int:
        try:
            return self._driver_version if self.card.supported else 0
        except driver.DriverError:
            return 0  # Not cached, since the error may be transient. `prepare` reports it.

    def prepare(self, launches: Sequence[Launch]) -> Launcher:
        target = self._target()
        launches = [launch for launch in launches if launch.grid]
        try:
            with driver.load().inside(self._context):
                self._load([launch.program for launch in launches], target)
                dependent = "dependent_launch" in self.card.has and self._driver_version >= _FIRST_TO_CAPTURE_DEPENDENTS
                return make_launcher(driver.load(), self._index, self._context, launches, self._functions, dependent)
        except driver.DriverOutOfMemory as error:
            raise OutOfMemory(str(error)) from error
        except driver.DriverError as error:
            raise KernelError(str(error)) from error

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._index):
            return torch.cuda.is_current_stream_capturing()

    @functools.cached_property
    def _driver_version(self) -> int:
        return driver.load().version()

    @functools.cached_property
    def _context(self) -> c_void_p:
        return driver.load().primary_context(self._index)

    def _target(self) -> str:
        card = self.card
        if card.target is not None:
            return card.target
        if not card.supported:
            first = dotted(min(ARCHS))
            raise KernelError(
                f"the kernels need NVIDIA's tensor cores of compute capability {first} or later, not {card.name}"
            )
        if card.nvrtc is None:
            raise KernelError(f"NVRTC was not found: {nvrtc.remedy()}")
        raise KernelError("NVRTC {}.{} cannot compile for {}: install a newer torch".format(*card.nvrtc, card.name))

    def _load(self, programs: Sequence[Program], target: str) -> None:
        missing = [program for program in programs if program not in self._functions]
        # Compiled outside the lock, so that threads compile in parallel.
        for program, cubin in zip(missing, compiler.cubins(missing, target), strict=True):
            with self._loading:
                if program not in self._functions:
                    self._functions[program] = driver.load().load_function(cubin, program.name, program.shared_bytes)


_devices: dict[int, Device] = {}


def device_for(device: torch.device) -> Device | None:
    """None for anything but a CUDA device. A ROCm or unsupported GPU gets one too, whose `card` says so."""
    if device.type != "cuda":
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    return _devices.get(index) or _devices.setdefault(index, CudaDevice(index, _card(index)))


def _card(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    rocm = torch.version.hip is not None
    found = None if rocm else nvrtc.find()
    capability = (properties.major, properties.minor)
    return Card(properties.name, capability, properties.multi_processor_count, found.version if found else None, rocm)
