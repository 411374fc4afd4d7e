"""Tensors whose offsets need more than 32 bits."""

import math

import torch


def far_apart(storage, tensor, axis, start):
    """A copy of `tensor` in `storage`, with its last slice along `axis` 4 GiB or more from its first."""
    others = [length for index, length in enumerate(tensor.shape) if index != axis]
    strides = list(torch.empty(others, device="meta").stride())
    strides.insert(axis, math.ceil(2**32 / tensor.element_size() / (tensor.shape[axis] - 1) / 16) * 16)
    return storage.view(tensor.dtype).as_strided(tensor.shape, strides, start).copy_(tensor)


def four_gib(target):
    """On the CPU this is cheap too: pages that are never touched take no memory."""
    return torch.empty(2**32 + 2**24, dtype=torch.uint8, device=target.device)
