"""The files that one kernel is compiled from: its source, and the headers that it includes."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

from anyattn._jit.program import KernelError, Program

_CONFIG = "config.cuh"
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\r\n]+)[>"]', re.MULTILINE)


class Sources(NamedTuple):
    """NVRTC gets these from memory, so a path that it cannot encode never reaches it."""

    main: bytes
    headers: dict[str, bytes]
    """By include path: `config.cuh`, and all that it and `main` include, directly or not."""


def sources_of(program: Program) -> Sources:
    """Follows every `#include`, whatever `#if` is around it.

    NVRTC and the cache key get the same headers. So one that this search missed would fail to compile, and could not
    leave a stale cubin.
    """
    try:
        files = _read_tree(program.root)
    except OSError as error:
        raise KernelError(f"the kernels' sources could not be read: {error}") from error
    if program.path not in files:
        raise KernelError(f"there is no {program.path} in {program.root}")
    main, headers = files[program.path], {_CONFIG: program.config.encode()}
    pending = [*_includes(main), *_includes(headers[_CONFIG])]
    while pending:
        name = pending.pop()
        # NVRTC reports a header that does not exist, with the line that asks for it.
        if name in files and name not in headers:
            headers[name] = files[name]
            pending += _includes(files[name])
    return Sources(main, headers)


@functools.cache
def _includes(text: bytes) -> tuple[str, ...]:
    return tuple(name.decode(errors="replace") for name in _INCLUDE.findall(text))


@functools.cache
def _read_tree(root: Path) -> dict[str, bytes]:
    """All at once and only once, so that an upgrade under a running process cannot pair new kernels with old plans."""
    paths = sorted(path for path in root.rglob("*") if path.suffix in (".cu", ".cuh"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
