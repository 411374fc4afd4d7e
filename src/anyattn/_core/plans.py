"""The plans of earlier calls, by a key that is cheap to build. A warm call does little but build it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.autograd import forward_ad

from anyattn._core import observe, share
from anyattn._spec import settings

Plan = Callable[[Any], Any]
"""Takes the tensors that its key was made from."""

CAPACITY = 1024
PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))

_plans: dict[Hashable, Plan] = {}
_tables: list[dict[Hashable, Any]] = [_plans]
_writing = threading.Lock()
_is_grad_enabled = torch.is_grad_enabled
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_are_transforms_active = torch._C._are_functorch_transforms_active

find = _plans.get
"""Raises TypeError for a key that holds an unhashable argument."""


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Only torch's own operators follow those."""
    return forward_ad._current_level >= 0 or _are_transforms_active()


def state(first: torch.Tensor | None) -> tuple[Any, ...] | None:
    """All but its arguments that a call's plan depends on, or None if no plan may serve. `first` tells its device."""
    if forward_ad._current_level >= 0 or _are_transforms_active():  # `is_transformed`, less the cost of a call
        return None
    current, autocast = settings.current, None
    if _is_any_autocast_enabled():
        kind = "cuda" if first is not None and first.is_cuda else "cpu"
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    watcher = observe.watcher
    return current.precision, current.route, current.strict, _is_grad_enabled(), autocast, watcher, share.thread.share


def key_of(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Hashable:
    """All that a call's checks and plan depend on, or None for tensors that no plan may serve."""
    # The types tell True from 1 and 1.0, which compare equal and are not equally valid.
    key = [*scalars, *map(type, scalars)]
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
            elif type(tensor) in PLAIN_TENSORS:
                key += (
                    tensor.shape,
                    tensor.stride(),
                    tensor.dtype,
                    tensor.device,
                    tensor.data_ptr() & 15,
                    tensor.requires_grad,
                )
            else:
                return None
    except RuntimeError:  # Nested and sparse tensors lack a shape, strides or an address.
        return None
    now = state(tensors[0])
    return now and (now, *key)


def keep(key: Hashable, plan: Plan, device: torch.device) -> None:
    # The key knows the autocast state of these two kinds of device only.
    if key is not None and device.type in ("cuda", "cpu"):
        put(_plans, key, plan)


def new_table() -> dict[Hashable, Any]:
    """For what leads to plans, and so must be cleared with them."""
    _tables.append({})
    return _tables[-1]


def put(table: dict[Hashable, Any], key: Hashable, entry: object) -> None:
    with _writing:
        if len(table) >= CAPACITY:
            # The oldest goes, since keeping track of use would cost every warm call.
            del table[next(iter(table))]
        table[key] = entry


def clear() -> None:
    with _writing:
        for table in _tables:
            table.clear()
