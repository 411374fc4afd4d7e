"""What each Python process under `anyattn run` does before its program starts."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

import anyattn

SITE = str(Path(__file__).with_name("site"))
"""The folder of our sitecustomize."""
STAND_INS = "_ANYATTN_RUN_STAND_INS"
TAU = "_ANYATTN_RUN_TAU"
AUDIT = "_ANYATTN_RUN_AUDIT"
"""This variable is empty without --audit. With it, it is `UNCLAIMED` until the first process puts its id there."""
UNCLAIMED = "unclaimed"

started = False


def start() -> None:
    global started  # noqa: PLW0603
    if started:
        return
    if os.environ.get(AUDIT) == UNCLAIMED:
        os.environ[AUDIT] = str(os.getpid())
    anyattn.stand_in(*os.environ.get(STAND_INS, "").split())
    if "torch" in sys.modules:
        _switch_on()
    else:
        sys.meta_path.insert(0, _AfterTorch())
    started = True


class _AfterTorch:
    """An import hook that patches torch after the program imports it, since the program may set its environment first.

    If an anyattn module is what imports torch, the patch waits until that module has loaded, as it may need it.
    """

    def __init__(self) -> None:
        self._unfinished = 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" and not name.startswith("anyattn."):
            return None
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in behind if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: SourceFileLoader) -> None:
        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            self._unfinished += 1
            try:
                loader.exec_module(module)
            finally:
                self._unfinished -= 1
            if not self._unfinished and "torch" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                _switch_on()

        vars(loader)["exec_module"] = exec_module


def _switch_on() -> None:
    tau = os.environ.get(TAU)
    anyattn.patch(tau=float(tau) if tau else None)
    if not os.environ.get(AUDIT):
        return
    audit, owner = anyattn.audit().__enter__(), os.getpid()

    @atexit.register
    def report() -> None:
        audit.__exit__()
        # A forked child holds its parent's record, and a worker that did no attention has nothing to say.
        if os.getpid() == owner and (audit.calls or os.environ.get(AUDIT) == str(owner)):
            print(f"\nanyattn: audit of process {owner}\n{audit}", file=sys.stderr)
