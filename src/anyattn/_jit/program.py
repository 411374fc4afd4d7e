"""`Program`, the unit of compilation: one kernel in one configuration. Also the errors of compiling and loading."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Program:
    root: Path
    """The include root: sources name their headers by paths from here, in angle brackets."""
    name: str
    """The `__global__` function's name. Its file is `<name>.cu`."""
    config: str
    """The text that the sources include as `<config.cuh>`."""
    threads: int
    """Threads in each CTA."""
    shared_bytes: int
    """Dynamic shared memory for each CTA."""
    folder: str = ""
    """The folder of its file, relative to `root`."""

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}.cu".lstrip("/")


class KernelError(RuntimeError):
    """A kernel could not be compiled or loaded. Nothing was launched, so another route may take the call."""


class OutOfMemory(KernelError):
    """There was no memory to compile or load a kernel. A retry may succeed, so this failure is never cached."""
