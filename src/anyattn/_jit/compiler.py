"""From a program to its cubin."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from anyattn._jit import cache
from anyattn._jit.discovery import Nvrtc
from anyattn._jit.nvrtc import compile_source, find, remedy
from anyattn._jit.program import KernelError, Program

_building: dict[str, threading.Lock] = {}


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    """The compiler's warnings, and the assembler's report."""

    @property
    def registers(self) -> int:
        return self._largest(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._largest(r"(\d+) bytes spill (?:stores|loads)")

    @property
    def stack_bytes(self) -> int:
        return self._largest(r"(\d+) bytes stack frame")

    @property
    def serialized(self) -> bool:
        """Whether the assembler gave up on overlapping `wgmma`, or ignored `setmaxnreg`."""
        return re.search(r"wgmma.* serialized|setmaxnreg.* ignored", self.log) is not None

    def _largest(self, pattern: str) -> int:
        figures = re.findall(pattern, self.log)
        if not figures:
            raise ValueError(f"the assembler's report has nothing like {pattern!r}:\n{self.log}")
        return max(map(int, figures))


def compile_program(program: Program, target: str, nvrtc: Nvrtc | None = None) -> Compiled:
    """Compiles afresh, by default with the best NVRTC at hand, or raises `KernelError`."""
    nvrtc = nvrtc or _default_nvrtc()
    source, headers = _sources(program)
    return Compiled(*compile_source(nvrtc, f"{program.name}.cu", source, headers, _flags(target, nvrtc)))


def fingerprint(program: Program, target: str, nvrtc: Nvrtc | None = None) -> str:
    """A digest of everything that the cubin depends on. It does not load NVRTC."""
    nvrtc = nvrtc or _default_nvrtc()
    inputs = (program.name, _sources(program), _flags(target, nvrtc), nvrtc.version, _library_bytes(nvrtc))
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def cubins(programs: Sequence[Program], target: str) -> list[bytes]:
    """Each program's cubin from the disk cache, after compiling those that it lacks side by side."""
    keys = {program: _cubin_key(program, target) for program in programs}
    found = {program: cubin for program, key in keys.items() if (cubin := cache.read(key)) is not None}

    def build(program: Program) -> bytes:
        key = keys[program]
        # A lock for each kernel: threads that want the same one compile it once, and others do not wait.
        with _building.setdefault(key, threading.Lock()):
            cubin = cache.read(key)
            if cubin is None:
                cubin = compile_program(program, target).cubin
                cache.write(key, cubin)
        return cubin

    missing = [program for program in keys if program not in found]
    if len(missing) > 1:
        with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
            found.update(zip(missing, pool.map(build, missing), strict=True))
    else:
        found.update({program: build(program) for program in missing})
    return [found[program] for program in programs]


def spill_bytes(program: Program, target: str) -> int:
    """It caches the cubin too, so that loading the program does not compile it again."""
    key = _cubin_key(program, target)
    if (stored := cache.read(f"spills of {key}")) is not None:
        return int(stored)
    compiled = compile_program(program, target)
    cache.write(key, compiled.cubin)
    cache.write(f"spills of {key}", str(compiled.spill_bytes).encode())
    return compiled.spill_bytes


def _cubin_key(program: Program, target: str) -> str:
    return f"cubin {fingerprint(program, target)}"


def _default_nvrtc() -> Nvrtc:
    nvrtc = find()
    if nvrtc is None:
        raise KernelError(f"NVRTC was not found: {remedy()}")
    return nvrtc


def _flags(target: str, nvrtc: Nvrtc) -> list[str]:
    flags = [f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    if nvrtc.version >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache would repeat ours, and skip the assembler with its report
    if os.environ.get("_ANYATTN_BOUNDED_WAITS") == "1":
        flags.append("-DBOUNDED_WAITS")
    return flags


def _sources(program: Program) -> tuple[bytes, dict[str, bytes]]:
    """The kernel's file and the headers. NVRTC gets them from memory, so it never meets a path that it cannot spell."""
    try:
        files = _files(program.root)
    except OSError as error:
        raise KernelError(f"the kernels' sources could not be read: {error}") from error
    if f"{program.name}.cu" not in files:
        raise KernelError(f"there is no {program.name}.cu in {program.root}")
    headers = {name: text for name, text in files.items() if name.endswith(".cuh")}
    return files[f"{program.name}.cu"], headers | {"config.cuh": program.config.encode()}


@functools.cache
def _files(root: Path) -> dict[str, bytes]:
    """Read once, so that an upgrade under a running process does not pair new kernels with old launches."""
    paths = sorted(path for path in root.rglob("*") if path.suffix in (".cu", ".cuh"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


@functools.cache
def _library_bytes(nvrtc: Nvrtc) -> int:
    """Tells patch releases apart, which share a version and their files' names."""
    try:
        return nvrtc.library.stat().st_size
    except OSError as error:
        raise KernelError(f"NVRTC at {nvrtc.library} could not be read: {error}") from error
