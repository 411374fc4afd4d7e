"""Runs the unchanged kernel sources on CPU tensors, as any card would.

`ptx/` replaces the kernels' folder of that name, `runtime/` gives its instructions their meaning, and g++ builds both.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from anyattn._spec.archs import Card

from .build import Edit, as_turing
from .device import EmulatedDevice
from .errors import EmulationError

__all__ = ["CARDS", "EmulatedDevice", "EmulationError", "as_turing", "emulate"]

# So few multiprocessors make a persistent grid loop even in a small test.
CARDS = {
    f"{major}.{minor}": Card(f"emulated {major}.{minor}", (major, minor), multiprocessors=3, nvrtc=(13, 0))
    for major, minor in ((7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0), (12, 1))
}


@contextmanager
def emulate(card: Card | str, *, edit: Edit | None = None) -> Iterator[EmulatedDevice]:
    """Make anyattn take the CPU for `card`. `edit(path, text)` may change each source, to plant a fault."""
    from anyattn._core import runner_cache
    from anyattn._jit import devices

    emulated = EmulatedDevice(CARDS[card] if isinstance(card, str) else card, edit=edit)
    real_device_for = devices.device_for

    def device_for(device: torch.device):
        return emulated if device.type == "cpu" else real_device_for(device)

    runner_cache.clear()
    try:
        with mock.patch.object(devices, "device_for", device_for):
            yield emulated
    finally:
        runner_cache.clear()
