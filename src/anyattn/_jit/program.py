"""What is compiled: one kernel of one source file, in one configuration."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Program:
    root: Path
    """The folder of the sources. They include each other by paths from here, in angle brackets."""
    name: str
    """The kernel's name, and with `.cu` that of its file."""
    config: str
    """The text that the sources include as `<config.cuh>`."""
    threads: int
    shared_bytes: int
    folder: str = ""
    """Where its file lies within `root`."""

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}.cu".lstrip("/")


class KernelError(RuntimeError):
    """A kernel could not be compiled or loaded. Nothing was launched, so another route may take the call."""


class OutOfMemory(KernelError):
    """There was no memory to compile or load a kernel. It may work later, so nothing may remember this failure."""
