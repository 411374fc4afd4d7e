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
    """A place in memory that is known only when the launch runs: `offset` bytes from the start of a tensor."""

    slot: int
    """The tensor's index among those that a run is given."""
    offset: int = 0

    def plus(self, offset: int) -> Address:
        return Address(self.slot, self.offset + offset)


class TensorMap(NamedTuple):
    """A tiled, five-dimensional map for TMA, innermost dimension first."""

    address: Address
    """Where coordinates (0, 0, 0, 0, 0) lie. That may be before the tensor, if no copy reads there."""
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for all dimensions but the first, whose items are adjacent."""
    box: tuple[int, ...]
    """One copy's extent. Its first dimension spans 32, 64 or 128 bytes, which is also the swizzle's width."""


@dataclass(frozen=True)
class Launch:
    program: Program
    grid: int
    """The number of CTAs."""
    parameters: ctypes.Structure
    """The kernel's one argument, with its addresses and maps left out."""
    addresses: tuple[tuple[int, Address], ...]
    """Each pointer in `parameters`, after its byte offset there."""
    maps: tuple[tuple[int, TensorMap], ...]
    """Each 128-byte tensor map in `parameters`, after its byte offset there."""


Launcher = Callable[[Sequence["torch.Tensor | None"]], None]


class Device(Protocol):
    """Something that runs kernels."""

    card: Card

    @property
    def driver_version(self) -> int:
        """0 if the driver does not answer."""

    def prepare(self, launches: Sequence[Launch]) -> Launcher:
        """Compile and load, or raise `KernelError`. The result runs the launches in order on the current stream."""

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured in a graph."""
