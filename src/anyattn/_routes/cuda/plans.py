"""A whole call's launches, and the runner that gives them their memory."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from anyattn._jit.launch import Device, Launch
from anyattn._jit.program import Program
from anyattn._routes.cuda.arrays import Scratch
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.formats import ceil_div
from anyattn._routes.cuda.forward import ForwardPass
from anyattn._routes.cuda.geometry import Extent, Slice, slices
from anyattn._routes.cuda.passes import index_sequences
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Result, Runner, Tensors

# torch's allocator rounds up, and the promise is 512 MiB.
SCRATCH_LIMIT = 508 * 2**20


@dataclass(frozen=True)
class Plan:
    call: Call
    variant: Variant
    launches: tuple[Launch, ...]
    scratch_bytes: int

    @property
    def programs(self) -> tuple[Program, ...]:
        return tuple(dict.fromkeys(launch.program for launch in self.launches))

    def runner(self, device: Device) -> Runner:
        """Compiles what is new, or raises `KernelError`."""
        launch, call, scratch_bytes = device.prepare(self.launches), self.call, self.scratch_bytes
        shape, strides, dtype, _ = call.output
        where, return_lse = call.device, call.return_lse

        def run(tensors: Tensors) -> Result:
            output = torch.empty_strided(shape, strides, dtype=dtype, device=where)
            lse = torch.empty(shape[:3], dtype=torch.float32, device=where) if return_lse else None
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=where) if scratch_bytes else None
            launch((*tensors, output, lse, scratch))
            return output, lse

        return run


def plan(call: Call, card: Card, variant: Variant) -> Plan:
    common, launches, spans = Scratch(), [], None
    if call.sequences is not None:
        launch, spans = index_sequences(call, call.sequences, common)
        launches.append(launch)

    def steps(part: Slice) -> tuple[list[Launch], int]:
        # Slices run in order on one stream, so each reuses the last one's memory.
        scratch = Scratch(common.used)
        return ForwardPass(call, card, variant, part, spans, scratch).launches, scratch.used

    sliced, scratch_bytes = in_slices(call, steps)
    return Plan(call, variant, (*launches, *sliced), scratch_bytes)


def in_slices(
    call: Call, steps: Callable[[Slice], tuple[list[Launch], int]], cut_groups: bool = True
) -> tuple[list[Launch], int]:
    """The launches and scratch bytes of `steps`, on as many heads at a time as keep within the limit."""
    step = whole = Extent.of(call)
    # One stride must lead from each group's keys and values to the next group's.
    if {call.key_heads, call.value.shape[1]} - {1, whole.key_heads}:
        step = whole._replace(key_heads=1)
    parts = [steps(part) for part in slices(whole, step)]
    if parts[0][1] > SCRATCH_LIMIT:
        step = _largest_step(step, lambda extent: steps(Slice(0, 0, extent))[1] > SCRATCH_LIMIT)
        parts = [steps(part) for part in slices(whole, step if cut_groups else step._replace(group=whole.group))]
    return [launch for launches, _ in parts for launch in launches], max(used for _, used in parts)


def _largest_step(whole: Extent, is_too_large: Callable[[Extent], bool]) -> Extent:
    """Cuts the outermost dimension that is enough, into as few equal pieces as fit. One head is never cut."""
    for axis, count in enumerate(whole):
        extents = [Extent._make((*[1] * axis, length, *whole[axis + 1 :])) for length in range(1, count + 1)]
        if fitting := bisect.bisect(extents, False, key=is_too_large):
            return extents[ceil_div(count, ceil_div(count, fitting)) - 1]
    return Extent(1, 1, 1)
