"""Builds the runtime and the kernels with g++, and keeps them on disk under the hash of what went in."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from anyattn._jit.program import KernelError, Program

Edit = Callable[[str, str], str]
"""Maps a source's path, as it is included ("attention/softmax.cuh"), and its text to the text to build."""

HERE = Path(__file__).parent
_INCLUDE = re.compile(r"^\s*#\s*include\s*<([^>]+)>", re.MULTILINE)
_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-march=native", "-fvisibility=hidden", "-fno-plt", "-I."),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv", "-fno-exceptions"),
    # These defences of some distributions take a switch of stacks for an attack.
    *("-fcf-protection=none", "-U_FORTIFY_SOURCE", "-fno-stack-protector"),
)
_RUNTIME_FLAGS = (*_FLAGS, "-O3", "-fno-semantic-interposition", "-Wno-psabi", "-pthread")
_KERNEL_FLAGS = (
    *_FLAGS,
    *("-O1", "-g1", "-nostdinc", "-nostdlib", "-D__forceinline__=inline", "-Werror=return-type", "-fmax-errors=5"),
    *("-fsanitize=bounds", "-fsanitize-undefined-trap-on-error"),
)


def as_turing(path: str, text: str) -> str:
    """The `Edit` that gives a kernel Turing's instructions, here or on a later GPU."""
    return f"#define AS_TURING\n{text}" if path == "ptx/ptx.cuh" else text


class _Header(ctypes.Structure):
    """`emulator::Kernel`."""

    _fields_ = (
        ("run", ctypes.c_void_p),
        ("max_threads", ctypes.c_int),
        ("ctas_per_sm", ctypes.c_int),
        ("parameter_bytes", ctypes.c_int),
        ("parameter_alignment", ctypes.c_int),
    )


class Kernel:
    """A program, built and loaded."""

    def __init__(self, program: Program, edit: Edit | None = None) -> None:
        runtime()
        self._symbol = f"{program.name}_kernel"
        self._library = _build(_sources_of(program, edit), program.path, _KERNEL_FLAGS)
        try:
            self.header = _Header.in_dll(_load(self._library), self._symbol)
        except (OSError, ValueError) as error:
            raise KernelError(f"{program.name} does not load: {error}") from None

    def with_source_lines(self, message: str) -> str:
        """Replace the code addresses in a message of the runtime."""
        return re.sub(r" @(0x[0-9a-f]+)", lambda match: self._source_lines(int(match[1], 16)), message)

    def _source_lines(self, return_address: int) -> str:
        if not (shutil.which("addr2line") and shutil.which("nm")):
            return ""
        symbols = _output("nm", "-D", "--defined-only", self._library).splitlines()
        header_offset = next(int(line.split()[0], 16) for line in symbols if line.endswith(f" {self._symbol}"))
        call_offset = return_address - 1 - (ctypes.addressof(self.header) - header_offset)
        places = re.findall(
            r"/build-\w+/(?:\./)?(\S+:\d+)", _output("addr2line", "-ie", self._library, hex(call_offset))
        )
        places = [place for place in places if not place.startswith(("ptx/", "types.cuh"))]
        return f" ({', from '.join(places)})" if places else ""


@functools.cache
def runtime() -> ctypes.CDLL:
    sources = {f"runtime/{path.name}": path.read_text() for path in sorted((HERE / "runtime").iterdir())}
    # As one unit, so that the scheduler is inlined in the instructions.
    sources["all.cpp"] = "".join(f"#include <{path}>\n" for path in sources if path.endswith(".cpp"))
    # Kernels find its symbols by name. PyDLL keeps the interpreter's lock, which guards the runtime's one block.
    library = ctypes.PyDLL(str(_build(sources, "all.cpp", _RUNTIME_FLAGS)), mode=ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_char_p
    return library


def cache_folder() -> Path:
    default = Path(tempfile.gettempdir()) / f"anyattn-emulator-{os.getuid()}"
    return Path(os.environ.get("ANYATTN_EMULATOR_CACHE", default))


def _sources_of(program: Program, edit: Edit | None) -> dict[str, str]:
    """The kernel's file and all that it includes, with this folder's files in place of the program's own."""
    sources: dict[str, str] = {}
    wanted = [program.path]
    while wanted:
        path = wanted.pop()
        # A file of `ptx/` with no assembly needs no twin.
        file = (HERE if (HERE / path).is_file() else program.root) / path
        # A missing file is left to the compiler, which knows whether an #if skips it.
        if path in sources or not (path == "config.cuh" or file.is_file()):
            continue
        text = program.config if path == "config.cuh" else file.read_text(encoding="utf-8")
        sources[path] = edit(path, text) if edit else text
        wanted += _INCLUDE.findall(sources[path])
    return sources


def _build(sources: dict[str, str], main: str, flags: Sequence[str]) -> Path:
    digest = hashlib.sha256(repr((sorted(sources.items()), flags, _compiler_identity())).encode()).hexdigest()
    library = cache_folder() / f"{Path(main).stem}-{digest[:24]}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    # The lock only saves work. It is the rename that keeps half a file from another process.
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _compile(sources, main, flags, library)
    return library


def _compile(sources: dict[str, str], main: str, flags: Sequence[str], library: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder:
        for path, text in sources.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(text, encoding="utf-8")
        command = ["g++", *flags, "-x", "c++", main, "-o", "built.so"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if result.returncode:
            raise KernelError(f"g++ could not build {main}:\n{result.stderr}")
        Path(folder, "built.so").replace(library)


@functools.cache
def _load(library: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(library))


@functools.cache
def _compiler_identity() -> str:
    """The predefined macros name the compiler's version and this processor's extensions."""
    return "\n".join(sorted(_output("g++", "-march=native", "-dM", "-E", "-x", "c++", os.devnull).splitlines()))


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
