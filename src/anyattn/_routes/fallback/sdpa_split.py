"""Splits a call in two along its batch or its heads, when it is too large for torch's fused GPU kernels."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch

from anyattn._spec.call import Call, Layout, Result, Runner, Tensors

_MAX_GRID_YZ = 65535  # CUDA's limit on a grid's y and z, which hold the heads and the batch
_MAX_GRADIENT_BYTES = 2**32 - 1


class Halves(NamedTuple):
    whole: Call
    axis: int
    calls: tuple[Call, Call]

    def run(self, runners: list[Runner], tensors: Tensors) -> Result:
        parts = [self._split(name, tensor) for name, tensor in zip(_SPLIT_TENSORS, tensors, strict=False)]
        outputs = [runner(Tensors(*own))[0] for runner, *own in zip(runners, *parts, strict=True)]
        shape, strides, _, _ = self.whole.output
        output = torch.cat(outputs, self.axis)
        return output if output.stride() == strides else output.new_empty_strided(shape, strides).copy_(output), None

    def _split(self, name: str, tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if tensor is None or tensor.shape[self.axis] == 1:
            return tensor, tensor
        return tuple(tensor.split([getattr(call, name).shape[self.axis] for call in self.calls], self.axis))


_SPLIT_TENSORS = ("query", "key", "value", "mask")


def is_too_large(call: Call) -> bool:
    """Whether it exceeds the grid limit, or trains with a dO over 4 GiB, for which gradients are reported wrong."""
    gradient_bytes = math.prod(call.output.shape) * call.dtype.itemsize if call.as_in_training else 0
    too_large = max(call.batch, call.heads) > _MAX_GRID_YZ or gradient_bytes > _MAX_GRADIENT_BYTES
    return too_large and call.device.type != "cpu"


def split(call: Call) -> Halves | None:
    """None if it has one batch entry and one group of heads, so that it cannot be split."""
    axis = 0 if call.batch > 1 and call.heads <= _MAX_GRID_YZ else 1
    layouts = {name: layout for name in _SPLIT_TENSORS if (layout := getattr(call, name)) and layout.shape[axis] > 1}
    groups = math.gcd(*(layout.shape[axis] for layout in layouts.values()))
    if groups < 2:
        return None

    def part(start: int, stop: int) -> Call:
        parts = {name: _part(layout, axis, start, stop, groups) for name, layout in layouts.items()}
        return dataclasses.replace(call, **parts)  # type: ignore[arg-type]

    return Halves(call, axis, (part(0, groups // 2), part(groups // 2, groups)))


def _part(layout: Layout, axis: int, start: int, stop: int, groups: int) -> Layout:
    per_group = layout.shape[axis] // groups
    shape = (*layout.shape[:axis], (stop - start) * per_group, *layout.shape[axis + 1 :])
    offset = start * per_group * layout.strides[axis] * layout.dtype.itemsize
    return layout._replace(shape=shape, aligned=layout.aligned and offset % 16 == 0)
