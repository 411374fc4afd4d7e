"""Runs `anyattn bench`, `verify` or `tune` from a node, in a new process, so that a faulty kernel spares ComfyUI."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

import torch

from anyattn._core.tuned import store
from anyattn.hosts.comfyui import host

NAMES = ("bench", "verify", "tune")

_POLL_SECONDS = 0.2


def device() -> str:
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"


def run(script: Path, name: str) -> str:
    """Gives the command and all that it printed. `script` starts the commands from a clone that is not installed."""
    # The portable build starts its Python with -s, and the child must see the same packages.
    command = [sys.executable, *["-s"] * sys.flags.no_user_site, "-X", "utf8", "-u", str(script), name]
    command += ["--device", device()]
    lines = [subprocess.list2cmdline(command), ""]
    host.free_the_gpu()
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        encoding="utf-8",
        errors="replace",
    ) as process:
        reader = threading.Thread(target=_collect, args=(process.stdout, lines), daemon=True)
        reader.start()
        try:
            while reader.is_alive():
                host.raise_if_cancelled()
                reader.join(_POLL_SECONDS)
        except BaseException:
            process.kill()
            reader.join()
            raise
        finally:
            if name == "tune":
                store.forget()
    if process.returncode:
        lines += ["", f"anyattn {name} failed, with exit status {process.returncode}."]
    return "\n".join(lines)


def _collect(output: Iterable[str], lines: list[str]) -> None:
    for line in output:
        lines.append(line.rstrip())
        logging.info("%s", lines[-1])
