"""The `.pth` file that makes stand-ins last in an environment. Users keep it across releases, so its form is fixed."""

from __future__ import annotations

import os
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

import _anyattn_site
from _anyattn_site.projects import PROJECTS

# The file is ASCII, since Python decodes it in the locale's encoding and cannot start if that fails.
_HEADER = "# Stand-ins of anyattn. Change them with `anyattn stand-in`, or delete this file.\n"
_ADD_FOLDER = "import os, sys; sys.path.append(os.path.abspath(os.path.join(sys.prefix, {!a})))\n"
# Only a line that starts with `import` is run. The `except` makes it do nothing once anyattn is uninstalled.
_ENABLE = (
    'import sys; exec("try: import _anyattn_site\\nexcept ImportError: pass\\n'
    "else: _anyattn_site.enable('{}', force={})\")\n"
)
_ENABLED = re.compile(r"^import .*\.enable\('(\w+)', force=(True|False)\)", re.ASCII | re.MULTILINE)
_HOME = Path(_anyattn_site.__file__).parents[1]


class NotRunError(Exception):
    """A new Python process does not run the file."""


def path() -> Path:
    in_user_site = site.ENABLE_USER_SITE and Path(site.getusersitepackages()) == _HOME
    # The name sorts after the `__editable__` files, which Python must read first.
    return (_HOME if in_user_site else Path(sysconfig.get_path("purelib"))) / "anyattn-stand-ins.pth"


def read() -> dict[str, bool]:
    """Each stand-in's name, and whether it is forced."""
    text = path().read_text(encoding="ascii", errors="replace") if path().exists() else ""
    return {name: force == "True" for name, force in _ENABLED.findall(text)}


def write(forced: Mapping[str, bool]) -> None:
    if not forced:
        path().unlink(missing_ok=True)
        return
    before = path().read_bytes() if path().exists() else None
    lines = "".join(_ENABLE.format(name, force) for name, force in sorted(forced.items()))
    # A clone that is not installed, such as ComfyUI's node, must be put on the path. A relative one survives a move.
    folder = os.path.relpath(_HOME, sys.prefix) if _HOME.anchor == Path(sys.prefix).anchor else str(_HOME)
    for start in ("", _ADD_FOLDER.format(folder)):
        _replace((_HEADER + start + lines).encode("ascii"))
        if _is_run():
            return
    if before is None:
        path().unlink()
    else:
        _replace(before)
    raise NotRunError(
        f"{sys.executable} does not run the .pth files in {path().parent}. An embedded Python does if its ._pth file "
        "has the line `import site`"
    )


def describe() -> list[dict[str, object]]:
    def state(name: str, force: bool) -> str:
        if name not in PROJECTS:
            return "unknown to this release of anyattn"
        if not _anyattn_site.has_original(name, sys.meta_path):
            return "on"
        return "on, in place of the installed original" if force else "off, since an original is installed"

    return [{"name": name, "force": force, "state": state(name, force)} for name, force in read().items()]


def _replace(content: bytes) -> None:
    """A process that starts meanwhile reads the old file or the new one."""
    draft = path().with_suffix(f".{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(path())


def _is_run() -> bool:
    # -E, since isolated workers get no PYTHONPATH.
    flags = ["-E", *(["-s"] if sys.flags.no_user_site else [])]
    command = [sys.executable, *flags, "-c", "import sys; sys.modules['_anyattn_site']"]
    return subprocess.run(command, input=b"", capture_output=True, check=False).returncode == 0
