"""Ways to see what a call does: what it asks of the routes, which operators it runs and how much memory it takes."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._core import runner_cache
from anyattn._core.ops import attention
from anyattn._routes import fallback

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextlib.contextmanager
def routes():
    """Sends every call to the torch route. Gives `.planned` and `.ran`, lists of what the routes were asked."""
    seen = SimpleNamespace(planned=[], ran=[])

    def runner_for(op, call, settings):
        request = SimpleNamespace(call=call, precision=op.precision, settings=settings)
        seen.planned.append(request)
        runner = fallback.plan(call)

        def run(tensors):
            seen.ran.append(SimpleNamespace(**vars(request), tensors=tensors))
            return runner(tensors)

        return run

    runner_cache.clear()
    try:
        with mock.patch.object(attention.Attention, "runner_for", runner_for):
            yield seen
    finally:
        runner_cache.clear()


def _events(function, **options):
    with torch.autograd.profiler.profile(use_kineto=True, **options) as profile:
        function()
    return sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())


def operators(function):
    return [event.name() for event in _events(function)]


def peak_bytes(function, device):
    if device == "cuda":
        gc.collect()  # Older garbage, freed meanwhile, would hide as much of the peak.
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        # Autograd's own thread can free a backward's tensors after it returns, which would hide some of the next peak.
        with torch.autograd.set_multithreading_enabled(False):
            function()
        return torch.cuda.max_memory_allocated() - before
    changes = [event.nbytes() for event in _events(function, profile_memory=True) if event.name() == "[memory]"]
    return max(itertools.accumulate(changes))


def fresh_python(code, **variables):
    """Runs the code in a new process that has these of anyattn's variables and no others."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ANYATTN_")}
    environment |= {"PYTHONPATH": str(Path(anyattn.__file__).parents[1]), **variables}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
