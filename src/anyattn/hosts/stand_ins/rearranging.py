"""einops' `rearrange`, which programs import through `flash_attn.bert_padding`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

_AXIS = r"\.\.\.|\w+"
_SIDE = re.compile(r"(?:[\w\s]|\.\.\.|\((?:[\w\s]|\.\.\.)*\))*")

Groups = list[list[str]]
"""For each dimension of a tensor, the axes that it is made of."""


def rearrange(tensor: Tensor | Sequence[Tensor], pattern: str, **axes_lengths: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        tensor = torch.stack(list(tensor))
    fault = f"the pattern {pattern!r} does not fit a tensor of shape {tuple(tensor.shape)}"
    before, after = _parse(pattern, tensor.dim())
    if len(before) != tensor.dim():
        raise ValueError(f"{fault}; it must have a name or a bracket for each dimension")
    axes = [axis for group in before for axis in group]
    if unused := [axis for axis in axes_lengths if axis not in axes]:
        raise ValueError(f"{unused[0]} has a length, but is no axis of the pattern {pattern!r}")

    lengths = dict(axes_lengths)
    for group, size in zip(before, tensor.shape, strict=True):
        unknown = [axis for axis in group if axis not in lengths]
        if len(unknown) > 1:
            raise ValueError(f"{fault}; give the lengths of all but one of {', '.join(unknown)}")
        known = math.prod([lengths[axis] for axis in group if axis in lengths])
        if unknown:
            lengths[unknown[0]] = size // known
        if math.prod([lengths[axis] for axis in group]) != size:
            raise ValueError(f"{fault}; ({' '.join(group)}) cannot have {size} elements with {axes_lengths}")

    order = [axes.index(axis) for group in after for axis in group]
    shape = [math.prod([lengths[axis] for axis in group]) for group in after]
    return tensor.reshape([lengths[axis] for axis in axes]).permute(order).reshape(shape)


def _parse(pattern: str, rank: int) -> tuple[Groups, Groups]:
    sides = pattern.split("->")
    if len(sides) != 2 or not all(_SIDE.fullmatch(side) for side in sides):
        raise ValueError(f"the pattern is {pattern!r}; it must be like 'b s ... -> (b s) ...'")
    left, right = ([axis for axis in re.findall(_AXIS, side) if axis != "1"] for side in sides)
    if sorted(left) != sorted(set(right)) or len(left) != len(right) or any(axis.isdigit() for axis in left):
        raise ValueError(f"the pattern is {pattern!r}; it must have each axis once on each side, and no number but 1")
    # The ellipsis stands for the dimensions that the left side does not name.
    named = len(_groups(sides[0].replace("...", " ")))
    hidden = " ".join([str(number + 2) for number in range(rank - named)])  # No name is a number.
    before, after = (_groups(side.replace("...", f" {hidden} ")) for side in sides)
    return before, after


def _groups(side: str) -> Groups:
    return [[axis for axis in re.findall(_AXIS, group) if axis != "1"] for group in re.findall(r"\(.*?\)|\w+", side)]
