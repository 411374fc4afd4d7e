"""What every use of the kernels comes to: a list of launches, and the memory that they need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anyattn._jit.launch import Device, Launch
from anyattn._jit.program import Program
from anyattn._spec.call import Layout

LoadedPlan = Callable[..., Any]
"""From a tuple of a plan's inputs to a tuple of its outputs. A second argument gives those other shapes and strides."""


@dataclass(frozen=True)
class Plan:
    """An `Address` in a launch counts through the inputs, then the outputs, and then the scratch memory."""

    launches: tuple[Launch, ...]
    outputs: tuple[Layout | None, ...]
    """None for an output that the call does not ask for."""
    scratch_bytes: int = 0

    def load(self, device: Device, where: torch.device) -> LoadedPlan:
        """Compiles what is new, or raises `KernelError`."""
        launch, scratch_bytes = device.prepare(self.launches), self.scratch_bytes
        layouts = [layout and layout[:3] for layout in self.outputs]
        empty, empty_strided, uint8 = torch.empty, torch.empty_strided, torch.uint8

        def run(inputs: tuple[Any, ...], layouts: Sequence[Any] = layouts) -> tuple[Any, ...]:
            outputs: tuple[Any, ...] = ()
            for each in layouts:  # Every warm call comes here, and a comprehension would cost it a frame.
                outputs += (each and empty_strided(each[0], each[1], dtype=each[2], device=where),)
            launch(inputs + outputs + (empty(scratch_bytes, dtype=uint8, device=where) if scratch_bytes else None,))
            return outputs

        return run


def programs_of(plans: Iterable[Plan]) -> tuple[Program, ...]:
    return tuple(dict.fromkeys(launch.program for plan in plans for launch in plan.launches))
