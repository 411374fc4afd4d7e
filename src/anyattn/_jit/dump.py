"""`ANYATTN_JIT_DUMP=dir`: a folder for each kernel, with the compiler's inputs and outputs.

`docs/commands.md` lists the files. A folder's name ends in the kernel's fingerprint, so a file that is already there is
up to date and is not written again. Threads and processes may dump at once.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from anyattn._jit.cache import write_atomically
from anyattn._jit.program import Program
from anyattn._jit.sources import sources_of

_FINGERPRINT_DIGITS = 12  # Few, because Windows limits a path's length.
# Not `ptxas.log`, which is never replaced: a compile that ran out of memory may succeed later.
_ERROR_LOG = "error.log"

_warned: set[str] = set()
_warned_lock = threading.Lock()


class Inputs(NamedTuple):
    """What NVRTC is given for one kernel."""

    program: Program
    target: str
    fingerprint: str
    flags: Sequence[str]


def folder() -> str | None:
    """The folder as the user gave it, or None if no dump is wanted."""
    return os.environ.get("ANYATTN_JIT_DUMP") or None


def write(root: str, inputs: Inputs, cubin: bytes, get_log: Callable[[], str]) -> None:
    """Dumps a kernel that compiled. `get_log` may compile it again, so it is called only if the log is missing."""
    with _warn_on_failure(root, inputs.program):
        kernel_folder = _write_inputs(root, inputs)
        _create(kernel_folder / f"{inputs.program.name}.cubin", cubin)
        (kernel_folder / _ERROR_LOG).unlink(missing_ok=True)
        # Last, so that an unwritable folder costs no compile.
        if not (log := kernel_folder / "ptxas.log").is_file():
            _create(log, get_log().encode())


def write_failed(root: str, inputs: Inputs, message: str) -> None:
    """Dumps a kernel that did not compile, with the compiler's message."""
    with _warn_on_failure(root, inputs.program):
        write_atomically(_write_inputs(root, inputs) / _ERROR_LOG, message.encode(errors="replace"))


@contextlib.contextmanager
def _warn_on_failure(root: str, program: Program) -> Iterator[None]:
    """A dump must not break the call, so a failure only warns, once for each `root`."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # The second is a `KernelError`, or `~` where there is no home folder.
        with _warned_lock:
            is_first = root not in _warned
            _warned.add(root)
        if is_first:
            message = f"anyattn: ANYATTN_JIT_DUMP is set, but {program.name} was not written to {root}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _write_inputs(root: str, inputs: Inputs) -> Path:
    """Writes the source, the headers and the flags, and returns the kernel's folder."""
    program, sources = inputs.program, sources_of(inputs.program)
    name = f"{program.name}-{inputs.target}-{inputs.fingerprint[:_FINGERPRINT_DIGITS]}"
    kernel_folder = Path(root).expanduser() / name
    flags = "".join(f"{flag}\n" for flag in inputs.flags).encode()
    for path, content in {program.path: sources.main, **sources.headers, "flags.txt": flags}.items():
        _create(kernel_folder / path, content)
    return kernel_folder


def _create(path: Path, content: bytes) -> None:
    if path.is_file():
        return
    try:
        write_atomically(path, content)
    except OSError:
        # Another process may have been first, and Windows refuses to replace a file that is in use.
        if not path.is_file():
            raise
