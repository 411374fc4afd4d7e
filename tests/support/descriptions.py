"""Descriptions of calls and of cards, for tests that choose or plan and run nothing."""

import torch

from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout


def card(capability, *, nvrtc=(13, 0), rocm=False):
    return Card(f"card {capability}", tuple(map(int, capability.split("."))), 100, nvrtc, rocm)


def hollow(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call_on(query, key, value, mask=None, *, device="cuda", **fields):
    layouts = map(Layout.of, (query, key, value))
    return Call(torch.device(device), *layouts, scale=0.1, mask=None if mask is None else Layout.of(mask), **fields)


def call(queries=32768, keys=None, *, batch=2, heads=16, key_heads=None, size=128, dtype=torch.bfloat16, **fields):
    """By default so large a call that no threshold of speed is near."""
    key = hollow(batch, key_heads or heads, keys or queries, size, dtype=dtype)
    return call_on(hollow(batch, heads, queries, size, dtype=dtype), key, key, **fields)
