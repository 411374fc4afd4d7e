"""The process's state that a comparison sets for each run, and gives back at its end."""

from __future__ import annotations

import operator
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from anyattn._spec.settings import settings
from anyattn.hosts import _sdpa
from anyattn.hosts._compare.options import Option
from anyattn.hosts._patch import patch


def check_seed(seed: Any) -> int:
    remedy = "it must be a whole number from 0 to below 2**64"
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed is {seed!r}; {remedy}")
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed is {seed}; {remedy}")
    return operator.index(seed)


def set_seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


@contextmanager
def generators_restored() -> Iterator[None]:
    with ExitStack() as restoring:
        restoring.callback(torch.set_rng_state, torch.get_rng_state())
        restoring.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            restoring.callback(numpy.random.set_state, numpy.random.get_state())
        if torch.accelerator.is_available():
            accelerator = torch.get_device_module()
            for index in range(accelerator.device_count()):
                restoring.callback(accelerator.set_rng_state, accelerator.get_rng_state(index), index)
        yield


@contextmanager
def on_torch(*, patched: bool) -> Iterator[None]:
    """Only a patch lets an audit see torch's calls, or overrules the `tau` of an enclosing one."""
    with ExitStack() as undoing:
        if patched or _sdpa.state.patched:
            undoing.enter_context(under(Option()))
        undoing.enter_context(settings(route="torch", precision="exact"))
        yield


@contextmanager
def under(option: Option) -> Iterator[None]:
    with patch(precision=option.precision, tolerance=option.tolerance, tau=option.tau):
        yield


@contextmanager
def room_to_recompile() -> Iterator[None]:
    """Each option adds graphs to a compiled model, and past torch's limit that model runs uncompiled.

    The graphs outlast the comparison, so the limit stays higher by their number.
    """
    config: Any = sys.modules.get("torch._dynamo.config")
    if not hasattr(config, "recompile_limit"):
        yield
        return
    limit, graphs = config.recompile_limit, _graphs_compiled()
    config.recompile_limit = 2 * limit
    try:
        yield
    finally:
        config.recompile_limit = limit + max(_graphs_compiled() - graphs, 0)


def _graphs_compiled() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))
