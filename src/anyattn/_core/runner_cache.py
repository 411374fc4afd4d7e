"""The runners of earlier calls, by a key that is cheap to build. A warm call does little but build it."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import torch

from anyattn._compat import (
    PLAIN_TENSORS,
    are_transforms_active,
    dual,
    is_any_autocast_enabled,
    is_cudnn_enabled,
    is_efficient_enabled,
    is_flash_enabled,
    is_forward_grad_enabled,
)
from anyattn._core import head_shard, observe
from anyattn._spec.settings import Settings

CAPACITY = 1024

_runners: dict[Hashable, Any] = {}
_tables: list[dict[Hashable, Any]] = [_runners]
_writing = threading.Lock()
_is_grad_enabled, _is_inference_mode_enabled = torch.is_grad_enabled, torch.is_inference_mode_enabled

find = _runners.get
"""Raises TypeError for a key that holds an unhashable argument."""


def state(first: torch.Tensor | None, settings: Settings) -> tuple[Any, ...] | None:
    """What a runner depends on besides the arguments, or None if no runner may serve. `first` tells the device."""
    if dual._current_level >= 0 or are_transforms_active():  # `is_transformed`, less the cost of a call
        return None
    autocast = None
    if is_any_autocast_enabled():
        kind = "cuda" if first is not None and first.is_cuda else "cpu"
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return (
        observe.watcher, is_flash_enabled(), is_cudnn_enabled(), is_efficient_enabled(),
        settings.precision, settings.route, settings.strict, settings.tolerance,
        _is_grad_enabled(), autocast, head_shard.thread.shard,
        is_forward_grad_enabled() or _is_inference_mode_enabled(),  # `is_inside_autograd_function`, likewise
    )  # fmt: skip


def key_of(tensors: tuple[Any, ...], scalars: tuple[Any, ...], settings: Settings) -> Hashable:
    """All that a call's checks and runner depend on, or None for tensors that no runner may serve.

    The runner must be made from these same `settings`, since another thread may change the current ones meanwhile.
    """
    # The types tell True from 1 and 1.0, which compare equal and are not equally valid.
    key = [*scalars, *map(type, scalars)]
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
            elif type(tensor) in PLAIN_TENSORS:
                address = tensor.data_ptr()
                if tensor.is_neg() or (not address and tensor.numel()):  # `is_lazy`, less the cost of a call
                    return None
                key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15, tensor.requires_grad)
            else:
                return None
    except RuntimeError:  # Nested and sparse tensors lack a shape, strides or an address.
        return None
    now = state(tensors[0], settings)
    return now and (now, *key)


def keep(key: Any, runner: object, device: torch.device) -> None:
    # The key knows the autocast state of these two kinds of device only.
    if key is None or device.type not in ("cuda", "cpu"):
        return
    # Another thread may have started an audit, or switched one of torch's kernels, while the runner was made.
    if key[0][:4] == (observe.watcher, is_flash_enabled(), is_cudnn_enabled(), is_efficient_enabled()):
        put(_runners, key, runner)


def new_table() -> dict[Hashable, Any]:
    """For what leads to runners, and so must be cleared with them."""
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
