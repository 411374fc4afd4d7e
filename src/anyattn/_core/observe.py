"""Where an audit sees calls. Runners are keyed on `watcher`, so one made outside an audit pays nothing for it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.choice import Choice

Watcher = Callable[[Runner, Call, Choice, Tensors], Result]
"""Runs the runner on the tensors, and takes note."""

watcher: Watcher | None = None
"""Set while any audit is on. Read it as an attribute of this module."""


class ReportingRunner:
    """A runner that can also say what it decided on the device. Only an audit pays for working that out."""

    Figures = Callable[[], dict[str, Tensor]]

    def __init__(self, run: Callable[[Tensors], tuple[Result, Figures]]) -> None:
        self.with_figures = run

    def __call__(self, tensors: Tensors) -> Result:
        return self.with_figures(tensors)[0]


def watched(runner: Runner, call: Call, choice: Choice) -> Runner:
    """`choice` is what the runner really does, after any fall-back. Dropout's `seed` passes through."""
    watch = watcher
    if watch is None:
        return runner

    def run(tensors: Tensors, **seed: Tensor | None) -> Result:
        return watch(functools.partial(runner, **seed) if seed else runner, call, choice, tensors)

    return run
