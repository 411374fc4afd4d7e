"""`anyattn run`: start Python on a program, in an environment that makes it and its children use anyattn."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

import anyattn
from anyattn._spec import settings
from anyattn.cli import startup
from anyattn.cli.arguments import UsageError

_SITE = str(Path(__file__).with_name("site"))


def run(arguments: argparse.Namespace) -> int:
    command = [sys.executable, *_program(arguments)]
    precision = arguments.precision or settings.current.precision
    stand_ins = list(dict.fromkeys(arguments.stand_in))
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([_SITE, *paths]),
        "ANYATTN_PRECISION": precision,
        startup.STAND_INS: " ".join(stand_ins),
        startup.TAU: "" if arguments.tau is None else str(arguments.tau),
        startup.AUDIT: str(os.getpid()) if arguments.audit else "",
    }
    in_force = ["torch patched", f"precision {precision}"]
    in_force += [] if arguments.tau is None else [f"tau {arguments.tau}"]
    in_force += [f"route {settings.current.route}"] if settings.current.route else []
    in_force += [f"standing in for {' and '.join(stand_ins)}"] if stand_ins else []
    in_force += ["audit on"] if arguments.audit else []
    print(f"anyattn {anyattn.__version__}: {', '.join(in_force)}", file=sys.stderr, flush=True)

    if sys.platform != "win32":
        # The program takes this process over, so its signals and its exit status need no passing on.
        os.execve(sys.executable, command, environment)
    # Windows has no such call. Its console sends Ctrl+C and Ctrl+Break to the program as well, which decides.
    for name in ("SIGINT", "SIGBREAK"):
        signal.signal(getattr(signal, name), lambda *_: None)
    return subprocess.call(command, env=environment)


def _program(arguments: argparse.Namespace) -> list[str]:
    rest: list[str] = arguments.script
    if arguments.module:
        # argparse ends the module's arguments at a `--`.
        return ["-m", *arguments.module, *rest]
    script = rest[1:] if rest[:1] == ["--"] else rest
    if arguments.module is not None or not script:
        raise UsageError("name a script, or a module after -m")
    return ["--", *script]
