"""NVRTC through ctypes. The library is loaded at the first compile, which a warm disk cache never reaches."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from anyattn._jit import discovery
from anyattn._jit.discovery import Nvrtc
from anyattn._jit.program import KernelError, OutOfMemory

_ARGUMENTS: dict[str, list[type]] = {
    "nvrtcGetErrorString": [c_int],
    "nvrtcCreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, POINTER(c_char_p), POINTER(c_char_p)],
    "nvrtcCompileProgram": [c_void_p, c_int, POINTER(c_char_p)],
    "nvrtcGetProgramLogSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetProgramLog": [c_void_p, c_char_p],
    "nvrtcGetCUBINSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetCUBIN": [c_void_p, c_char_p],
    "nvrtcDestroyProgram": [POINTER(c_void_p)],
}
_OUT_OF_MEMORY, _INVALID_OPTION, _COMPILATION = 1, 5, 6


class Rejected(KernelError):
    """The source or the flags have an error, so a retry would fail too."""


def find_all() -> list[Nvrtc]:
    """Every installed NVRTC, the preferred one first."""
    return list(_search())


@functools.cache
def find() -> Nvrtc | None:
    """The NVRTC that compiles the kernels, or None if none is installed."""
    return next(_search(), None)


def remedy() -> str:
    """How to install NVRTC, for error messages."""
    package = "nvidia-cuda-nvrtc-cu12" if _torch_major() in (11, 12) else "nvidia-cuda-nvrtc"
    return f"install a CUDA build of torch, or run `pip install {package}`"


def compile_source(
    nvrtc: Nvrtc, name: str, source: bytes, headers: Mapping[str, bytes], flags: Sequence[str]
) -> tuple[bytes, str]:
    """The cubin and the log. Threads may compile at once, since ctypes drops the GIL."""
    library = _load(nvrtc)
    program = c_void_p()

    def check(status: int, log: str = "") -> None:
        if status:
            error = library.nvrtcGetErrorString(status).decode()
            version = "{}.{}".format(*nvrtc.version)
            raise _kind_of_failure(status, log)(f"NVRTC {version} could not compile {name} ({error}):\n{log}")

    def result(kind: str) -> bytes:
        size = c_size_t()
        check(getattr(library, f"nvrtcGet{kind}Size")(program, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(library, f"nvrtcGet{kind}")(program, buffer))
        return buffer.raw

    texts, names = _strings(list(headers.values())), _strings([path.encode() for path in headers])
    check(library.nvrtcCreateProgram(byref(program), source, name.encode(), len(headers), texts, names))
    try:
        status = library.nvrtcCompileProgram(program, len(flags), _strings([flag.encode() for flag in flags]))
        log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
        check(status, log)
        return result("CUBIN"), log
    finally:
        library.nvrtcDestroyProgram(byref(program))


def _kind_of_failure(status: int, log: str) -> type[KernelError]:
    # Running out of memory usually gives NVRTC_ERROR_COMPILATION, as a syntax error does, but ptxas logs no cause.
    unexplained = status == _COMPILATION and not re.search(r"(error|fatal)[^:\n]*:(?! Ptx assembly aborted)", log)
    if status == _OUT_OF_MEMORY or unexplained or re.search("out of memory|Memory allocation failure", log):
        return OutOfMemory
    return Rejected if status in (_INVALID_OPTION, _COMPILATION) else KernelError


def _torch_major() -> int | None:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def _search() -> Iterator[Nvrtc]:
    return discovery.search(discovery.this_machine(Path(torch.__file__).parent), _torch_major())


def _strings(items: Sequence[bytes]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(items))(*items)


@functools.cache
def _load(nvrtc: Nvrtc) -> ctypes.CDLL:
    try:
        # Load nvrtc-builtins first: NVRTC opens it by file name alone, and 13.0 does not look in its own folder.
        ctypes.CDLL(str(nvrtc.builtins))
        library = ctypes.CDLL(str(nvrtc.library))
        for name, arguments in _ARGUMENTS.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise KernelError(f"NVRTC at {nvrtc.library} could not be loaded: {error}") from error
    library.nvrtcGetErrorString.restype = c_char_p
    return library
