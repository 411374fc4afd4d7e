"""Launches that are described once, and then run on any tensors of the same layouts."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from anyattn._jit.program import Program
from anyattn._spec.archs import Card


class Address(NamedTuple):
    """A device pointer that is known only at launch time: `offset` bytes from the start of a tensor."""

    slot: int
    """The tensor's index in the list that the `Launcher` is called with."""
    offset: int = 0

    def plus(self, offset: int) -> Address:
        return Address(self.slot, self.offset + offset)


class TensorMap(NamedTuple):
    """The description of a TMA descriptor (`CUtensorMap`): tiled and five-dimensional, innermost dimension first."""

    address: Address
    """The address of coordinates (0, 0, 0, 0, 0). It may lie before the tensor, if no copy reads there."""
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for all dimensions but the first, which is contiguous."""
    box: tuple[int, ...]
    """The tile that one TMA copy moves. Its first dimension spans 32, 64 or 128 bytes: the swizzle width."""


@dataclass(frozen=True)
class Launch:
    program: Program
    grid: int
    """The number of CTAs."""
    parameters: ctypes.Structure
    """The kernel's one argument, with its pointers and TMA descriptors still zero."""
    addresses: tuple[tuple[int, Address], ...]
    """(byte offset in `parameters`, address) for each pointer."""
    maps: tuple[tuple[int, TensorMap], ...]
    """(byte offset in `parameters`, tensor map) for each 128-byte TMA descriptor."""


Launcher = Callable[[Sequence["torch.Tensor | None"]], None]


class Device(Protocol):
    """Runs kernels: a GPU, or the emulator in the tests."""

    card: Card

    @property
    def driver_version(self) -> int:
        """As `cuDriverGetVersion` gives it, or 0 if that fails."""

    def prepare(self, launches: Sequence[Launch]) -> Launcher:
        """Compile and load, or raise `KernelError`. The result runs the launches in order on the current stream."""

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured in a CUDA graph."""
