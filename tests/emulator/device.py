"""The `Device` that runs kernels on CPU tensors."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

import torch

from anyattn._jit.launch import Launch, Launcher
from anyattn._jit.program import KernelError, Program
from anyattn._spec.archs import Card

from . import tensor_maps
from .build import Edit, Kernel, as_turing, runtime
from .errors import EmulationError

_MAX_PARAMETER_BYTES = 4096
Span = tuple[int, int]


class _Grid(ctypes.Structure):
    """`emulator::Launch`."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("parameters", ctypes.c_void_p),
        ("spans", ctypes.c_char_p),
        ("target", ctypes.c_char_p),
        ("span_count", ctypes.c_int),
        ("blocks", ctypes.c_int),
        ("threads", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("architecture", ctypes.c_int),
        ("has_own_instructions", ctypes.c_int),
        ("seed", ctypes.c_int),
        ("seconds", ctypes.c_int),
    )


class EmulatedDevice:
    """Runs kernels as `card` would. A launch fails once it has used `seconds` of processor time."""

    driver_version = 0

    def __init__(self, card: Card, *, edit: Edit | None = None, seconds: int = 120) -> None:
        self.card = card
        self.launched: list[Program] = []
        """One entry for each launch, in order. Its length also chooses the next launch's order of warps."""
        self._edit = edit
        self._seconds = seconds
        self._kernels: dict[Program, Kernel] = {}

    def prepare(self, launches: Sequence[Launch]) -> Launcher:
        loaded = [(launch, self._load(launch.program)) for launch in launches if launch.grid]
        for launch, kernel in loaded:
            _check_launch(launch, kernel)

        def run(tensors: Sequence[torch.Tensor | None]) -> None:
            spans = [_span_of(tensor) for tensor in tensors]
            for launch, kernel in loaded:
                self._run(launch, kernel, spans)

        return run

    def is_capturing(self) -> bool:
        return False

    def _load(self, program: Program) -> Kernel:
        if self.card.target is None:
            raise KernelError(f"nothing can be compiled for {self.card}")
        if program.shared_bytes > self.card.shared_bytes:
            raise KernelError(
                f"{program.name} wants {program.shared_bytes} bytes of shared memory, "
                f"and {self.card.name} has {self.card.shared_bytes}"
            )
        if program not in self._kernels:
            self._kernels[program] = Kernel(program, self._edited)
        return self._kernels[program]

    def _edited(self, path: str, text: str) -> str:
        text = self._edit(path, text) if self._edit else text
        return as_turing(path, text) if self.card.target == "sm_75" else text

    def _run(self, launch: Launch, kernel: Kernel, spans: Sequence[Span]) -> None:
        program, target = launch.program, self.card.target
        parameters = torch.zeros(_MAX_PARAMETER_BYTES, dtype=torch.uint8, device="cpu")  # aligned to 64 bytes
        ctypes.memmove(parameters.data_ptr(), _fill_in(launch, spans), ctypes.sizeof(launch.parameters))
        grid = _Grid(
            kernel=ctypes.addressof(kernel.header),
            parameters=parameters.data_ptr(),
            spans=b"".join(struct.pack("=QQ", *span) for span in spans),
            target=target.encode(),
            span_count=len(spans),
            blocks=launch.grid,
            threads=program.threads,
            shared_bytes=program.shared_bytes,
            architecture=int(target.removeprefix("sm_").removesuffix("a")),
            has_own_instructions=target.endswith("a"),
            seed=len(self.launched),
            seconds=self._seconds,
        )
        self.launched.append(program)
        if failure := runtime().run_grid(ctypes.byref(grid)):
            raise EmulationError(f"{program.name} on {target}, {kernel.with_source_lines(failure.decode())}")


def _check_launch(launch: Launch, kernel: Kernel) -> None:
    program, header = launch.program, kernel.header
    if not 1 <= launch.grid < 2**31:
        raise EmulationError(f"{program.name} is launched with {launch.grid} blocks")
    if not 1 <= program.threads <= min(header.max_threads, 1024):
        raise EmulationError(f"{program.name} is launched with {program.threads} threads, for {header.max_threads}")
    # ctypes cannot align a structure as a tensor map does, so it may lack the padding at the end.
    given, wanted = ctypes.sizeof(launch.parameters), header.parameter_bytes
    if not wanted - header.parameter_alignment < given <= wanted <= _MAX_PARAMETER_BYTES:
        raise EmulationError(f"{program.name} takes {wanted} bytes of parameters, and is given {given}")


def _span_of(tensor: torch.Tensor | None) -> Span:
    """From a tensor's first byte to past its last, with any gaps between its rows."""
    if tensor is None:
        return 0, 0
    if tensor.device.type != "cpu":
        raise EmulationError(f"the emulator is given a tensor on {tensor.device}")
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + ((last + 1) * tensor.element_size() if tensor.numel() else 0)


def _fill_in(launch: Launch, spans: Sequence[Span]) -> bytes:
    parameters = bytearray(launch.parameters)
    for at, (slot, offset) in launch.addresses:
        base = spans[slot][0]
        struct.pack_into("=Q", parameters, at, base and base + offset)  # null stays null, as in the real launcher
    for at, tensor_map in launch.maps:
        slot, offset = tensor_map.address
        struct.pack_into("128s", parameters, at, tensor_maps.encode(tensor_map, spans[slot][0] + offset))
    return bytes(parameters)
