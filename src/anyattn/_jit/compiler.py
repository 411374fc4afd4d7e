"""Compiles programs to cubins, in parallel and through the disk cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from anyattn._jit import cache, dump
from anyattn._jit.discovery import Nvrtc
from anyattn._jit.nvrtc import Rejected, compile_source, find, remedy
from anyattn._jit.program import KernelError, Program
from anyattn._jit.sources import sources_of

_building: dict[str, threading.Lock] = {}
_rejections: dict[str, str] = {}
"""NVRTC's message for each kernel that it rejected. Not on disk: a transient error may be mistaken for a rejection."""


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    """NVRTC's warnings, and the report of `ptxas -v`."""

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
        """Whether ptxas serialized the `wgmma` instructions or ignored `setmaxnreg`. Either makes a kernel slow."""
        return re.search(r"wgmma.* serialized|setmaxnreg.* ignored", self.log) is not None

    def _largest(self, pattern: str) -> int:
        counts = re.findall(pattern, self.log)
        if not counts:
            raise ValueError(f"the assembler's report has nothing like {pattern!r}:\n{self.log}")
        return max(map(int, counts))


def compile_program(program: Program, target: str, nvrtc: Nvrtc | None = None) -> Compiled:
    """Compiles without the cache, by default with the preferred NVRTC. Raises `KernelError`."""
    nvrtc = nvrtc or _default_nvrtc()
    source, headers = sources_of(program)
    return Compiled(*compile_source(nvrtc, f"{program.name}.cu", source, headers, _flags(target, nvrtc)))


def fingerprint(program: Program, target: str, nvrtc: Nvrtc | None = None) -> str:
    """A digest of everything that the cubin depends on. It does not load NVRTC."""
    nvrtc = nvrtc or _default_nvrtc()
    inputs = (program.name, sources_of(program), _flags(target, nvrtc), nvrtc.version, _library_bytes(nvrtc))
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def cubins(programs: Sequence[Program], target: str) -> list[bytes]:
    """Each program's cubin, from the disk cache. Those that are not cached are compiled in parallel."""
    keys = {program: _cubin_key(program, target) for program in programs}
    found = {program: cubin for program, key in keys.items() if (cubin := cache.read(key)) is not None}
    logs: dict[Program, str] = {}

    def build(program: Program) -> None:
        key = keys[program]
        # A lock for each kernel: threads that want the same one compile it once, and others do not wait.
        with _building.setdefault(key, threading.Lock()):
            if not (cubin := cache.read(key)):
                compiled = _compile_and_cache(program, target, key)
                cubin, logs[program] = compiled.cubin, compiled.log
            found[program] = cubin

    _in_parallel(build, [program for program in keys if program not in found])
    if dump_folder := dump.folder():
        _dump(dump_folder, found, logs, target)
    return [found[program] for program in programs]


def spill_bytes(program: Program, target: str) -> int:
    """The register spills that ptxas reports. The cubin is cached too, so loading it does not compile again."""
    key = _cubin_key(program, target)
    if (stored := cache.read(f"spills of {key}")) is not None:
        return int(stored)
    spilled = _compile_and_cache(program, target, key).spill_bytes
    cache.write(f"spills of {key}", str(spilled).encode())
    return spilled


def _compile_and_cache(program: Program, target: str, key: str) -> Compiled:
    if key in _rejections:
        raise Rejected(_rejections[key])
    try:
        compiled = compile_program(program, target)
    except KernelError as error:
        if isinstance(error, Rejected):
            _rejections[key] = str(error)
        if dump_folder := dump.folder():
            dump.write_failed(dump_folder, _inputs(program, target), str(error))
        raise
    cache.write(key, compiled.cubin)
    return compiled


def _dump(folder: str, cubins: Mapping[Program, bytes], logs: Mapping[Program, str], target: str) -> None:
    """`logs` covers the kernels that were just compiled. The cache keeps no logs, so the others are compiled again."""

    def write(program: Program) -> None:
        def get_log() -> str:
            return logs[program] if program in logs else compile_program(program, target).log

        dump.write(folder, _inputs(program, target), cubins[program], get_log)

    _in_parallel(write, list(cubins))


def _inputs(program: Program, target: str) -> dump.Inputs:
    return dump.Inputs(program, target, fingerprint(program, target), _flags(target, _default_nvrtc()))


def _in_parallel(build: Callable[[Program], None], programs: Sequence[Program]) -> None:
    """Calls `build` on each program, with up to one thread for each core, then raises the first program's error.

    It does not use `concurrent.futures`, which can neither take work nor be imported once the main thread has exited.
    A server's threads may well run on after that.
    """
    waiting = deque(programs)
    errors: dict[Program, Exception] = {}

    def work() -> None:
        while True:
            try:
                program = waiting.popleft()
            except IndexError:
                return
            try:
                build(program)
            except Exception as error:
                errors[program] = error

    # Before Python 3.12, starting a thread in a finalizer at exit hangs.
    count = 1 if sys.is_finalizing() else min(len(programs), os.cpu_count() or 1)
    threads = []
    try:
        with contextlib.suppress(RuntimeError):  # Python 3.12 at shutdown, or the system's limit on threads
            for _ in range(count - 1):
                thread = threading.Thread(target=work, name="anyattn compiler")
                thread.start()
                threads.append(thread)
        work()
    finally:
        waiting.clear()  # after Ctrl+C, start no more
        for thread in threads:
            thread.join()
    for program in programs:
        if program in errors:
            raise errors[program]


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
        flags.append("--no-cache")  # NVRTC's own cache would duplicate ours, and a hit has no ptxas report
    if os.environ.get("_ANYATTN_BOUNDED_WAITS") == "1":
        flags.append("-DBOUNDED_WAITS")
    return flags


@functools.cache
def _library_bytes(nvrtc: Nvrtc) -> int:
    """The library's file size tells apart patch releases, which have the same version and file names."""
    try:
        return nvrtc.library.stat().st_size
    except OSError as error:
        raise KernelError(f"NVRTC at {nvrtc.library} could not be read: {error}") from error
