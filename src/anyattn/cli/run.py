"""`anyattn run`: start Python on a program, in an environment that makes it and its children use anyattn."""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import anyattn
from anyattn._spec import settings
from anyattn.cli import startup
from anyattn.cli.arguments import UsageError

# One expression, so that it binds no name in `__main__`, which becomes the program's namespace.
_BOOTSTRAP = "__import__('anyattn.cli.bootstrap').cli.bootstrap.main()"
_STARTED, _IMPORTABLE = 40, 41
# Its exit status says whether our sitecustomize ran. It drops the working folder from sys.path, since `-c` has that
# entry and a script or a sitecustomize does not.
_PROBE = f"""
import os, sys
sys.path[:] = filter(None, sys.path)
from anyattn.cli import startup
os._exit({_STARTED} if startup.started else {_IMPORTABLE})
"""
_NO_SITECUSTOMIZE = (
    "anyattn: this Python does not take its sitecustomize from PYTHONPATH, so of the program's children only those of "
    "`multiprocessing` are patched. Start others, such as torchrun's workers, with `anyattn run` too"
)


def run(arguments: argparse.Namespace) -> int:
    program = _program(arguments)
    precision = arguments.precision or settings.current.precision
    tolerance = arguments.tolerance
    if tolerance is None:
        tolerance = 0.0 if arguments.precision == "exact" else settings.current.tolerance
    stand_ins = list(dict.fromkeys(arguments.stand_in))
    # An empty entry of PYTHONPATH means the working folder, but an empty PYTHONPATH has no entries.
    given = os.environ.get("PYTHONPATH")
    paths = [path for path in given.split(os.pathsep) if path != startup.SITE] if given else []
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([startup.SITE, *paths]),
        "ANYATTN_PRECISION": precision,
        "ANYATTN_TOLERANCE": str(tolerance),
        startup.STAND_INS: " ".join(stand_ins),
        startup.TAU: "" if arguments.tau is None else str(arguments.tau),
        startup.AUDIT: startup.UNCLAIMED if arguments.audit else "",
    }
    # An embedded Python ignores PYTHONPATH, and a `.pth` file can put another sitecustomize first. So probe for it.
    probe = subprocess.run([sys.executable, "-c", _PROBE], env=environment, input=b"", capture_output=True, check=False)
    if probe.returncode not in (_STARTED, _IMPORTABLE):
        why = (probe.stderr.decode(errors="replace").strip() or f"exit status {probe.returncode}").splitlines()[-1]
        remedy = f"Install it with `{sys.executable} -m pip install`"
        print(f"anyattn run: error: a new Python process cannot import anyattn ({why}). {remedy}", file=sys.stderr)
        return 1

    in_force = ["torch patched", f"precision {precision}"]
    in_force += [f"tolerance {tolerance}"] if tolerance else []
    if arguments.tau is not None:
        in_force += [f"tau {arguments.tau}" + (" where the tolerance is off" if tolerance else "")]
    in_force += [f"route {settings.current.route}"] if settings.current.route else []
    in_force += [f"standing in for {' and '.join(stand_ins)}"] if stand_ins else []
    in_force += ["audit on"] if arguments.audit else []
    print(f"anyattn {anyattn.__version__}: {', '.join(in_force)}", file=sys.stderr, flush=True)
    if probe.returncode == _IMPORTABLE:
        print(_NO_SITECUSTOMIZE, file=sys.stderr, flush=True)
        # An embedded Python is started with -s and ignores PYTHONNOUSERSITE, so the flag is passed on.
        program = [*(["-s"] if sys.flags.no_user_site else []), "-c", _BOOTSTRAP, *program]
    return _exec([sys.executable, *program], environment)


def _exec(command: list[str], environment: dict[str, str]) -> int:
    if sys.platform != "win32":
        # The program takes this process over, so its signals and its exit status need no passing on.
        os.execve(sys.executable, command, environment)
    # Windows has no true exec. Its console sends Ctrl+C and Ctrl+Break to the child too, so they are ignored here.
    for name in ("SIGINT", "SIGBREAK"):
        signal.signal(getattr(signal, name), lambda *_: None)
    # On Windows `sys.exit` takes a signed 32-bit number, and would turn a crash's 0xC0000005 into -1.
    return ctypes.c_int32(subprocess.call(command, env=environment)).value


def _program(arguments: argparse.Namespace) -> list[str]:
    rest: list[str] = arguments.script
    if arguments.module:
        # argparse ends the module's arguments at a `--`.
        return ["-m", *arguments.module, *rest]
    script = rest[1:] if rest[:1] == ["--"] else rest
    if arguments.module is not None or not script:
        raise UsageError("name a script, or a module after -m")
    _refuse_a_command(script[0])
    return ["--", *script]


def _refuse_a_command(name: str) -> None:
    """Explains `anyattn run python ...` or `anyattn run torchrun ...`. Python would only fail to open the file."""
    path = Path(name)
    if _is_a_program(path):
        return
    if re.fullmatch(r"(py|python|pypy)[\d.]*[tw]?(\.exe)?", path.name, re.IGNORECASE):
        raise UsageError(
            f"`anyattn run` takes the place of `python`, so leave out {name!r}. "
            f"To choose the Python, use `{name} -m anyattn run`"
        )
    if shutil.which(name) and not name.lower().endswith((".py", ".pyw", ".pyc", ".pyz")):
        module = "torch.distributed.run" if path.stem == "torchrun" else "MODULE"
        raise UsageError(f"{name!r} is a command, not a Python script. For one written in Python, use `-m {module}`")


def _is_a_program(path: Path) -> bool:
    """Whether Python might run this path. That includes a console script's `.exe`, which ends in a ZIP archive."""
    try:
        if not path.is_file():
            # A pipe must not be read here.
            return any(path.glob("__main__.py*")) if path.is_dir() else path.exists()
        with path.open("rb") as file:
            head = file.read(64)
    except OSError:
        return True  # Python says what is wrong
    return b"\0" not in head or head.startswith(MAGIC_NUMBER) or zipfile.is_zipfile(path)
