"""Starts the program of `anyattn run` on a Python that does not run our sitecustomize, such as an embedded one."""

from __future__ import annotations

import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from anyattn.cli import startup


def main() -> None:
    """Called by `python -c`, with `-m module` or `-- script` and the program's arguments."""
    sys.path[:] = [path for path in sys.path if path != startup.SITE]
    _start()
    kind, name, *arguments = sys.argv[1:]
    # `-c` puts "" first on sys.path unless Python is isolated, and then a script or module would get no entry either.
    has_cwd_entry = sys.path[0] == ""
    if has_cwd_entry:
        del sys.path[0]

    # This is what `python -m` calls. runpy's public functions restore `__main__` when the program's main thread ends,
    # while its other threads may still need it.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if kind == "-m":
        sys.argv[:] = ["-m", *arguments]
        if has_cwd_entry:
            sys.path.insert(0, str(Path.cwd()))
        run_as_main(name)
        return
    sys.argv[:] = [name, *arguments]
    path = Path(name).absolute()
    if pkgutil.get_importer(str(path)) is not None:  # a folder or a ZIP file
        sys.path.insert(0, str(path))
        run_as_main("__main__", alter_argv=False)
        return
    if has_cwd_entry:
        sys.path.insert(0, str(path.resolve().parent))
    _run_file(str(path))


def _run_file(path: str) -> None:
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    try:
        content = loader.get_data(path)
    except OSError as error:
        print(f"{sys.executable}: can't open file {path!r}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
    code = loader.get_code("__main__") if path.endswith(".pyc") else compile(content, path, "exec", dont_inherit=True)
    assert code is not None
    names = vars(sys.modules["__main__"])
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, names)


def _start() -> None:
    startup.start()
    # A spawned child unpickles this data before it imports the program, so `_Start` enables the stand-ins in time.
    prepare = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**prepare(name), "anyattn": _Start()}

    spawn.get_preparation_data = get_preparation_data


class _Start:
    def __reduce__(self) -> tuple[Any, ...]:
        return _start, ()
