"""Carries the stand-ins into the processes that `multiprocessing` spawns, as FastVideo does with its workers."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from typing import Any

from anyattn.hosts import stand_ins


def pass_to_children() -> None:
    # Each new process object copies this dict, and its child unpickles the copy before it imports its target.
    getattr(multiprocessing.current_process(), "_config", {})["anyattn"] = _Inheritance()


class _Inheritance:
    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (stand_ins.enabled(),)


def _inherit(names: Sequence[str]) -> _Inheritance:
    stand_ins.stand_in(*names)
    return _Inheritance()
