"""Learns from a cold call what later calls with the same key need to do, and no more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from anyattn._core.args import normalize
from anyattn._core.args.tensors import BroadcastShape
from anyattn._routes.cuda.packed_autograd import PackedRunner
from anyattn._routes.fallback.sdpa import FusedRunner
from anyattn._spec.call import Result, Runner, Tensors

Replay = Callable[[tuple[Any, ...]], Any]
"""From the caller's tensors, in the order of `Tensors`, to the public call's result. The tuple may stop short."""

_new_tuple = tuple.__new__  # Half the cost of a NamedTuple's own constructor.
_ABSENT = [(None,) * (len(Tensors._fields) - given) for given in range(len(Tensors._fields) + 1)]
"""By the length of a tuple that stops short, what completes it."""


def shortest_way(
    runner: Runner, broadcast: BroadcastShape, given: Tensors, tensors: Tensors, result: Result, restored: Any
) -> Replay:
    """The cold call turned `given` into `tensors`, and the runner's `result` into `restored`."""
    conversions = [
        (slot, _as_one_view(before, after) or _converter(slot, broadcast))
        for slot, (before, after) in enumerate(zip(given, tensors, strict=True))
        if before is not None and after is not None and after is not before
    ]
    if isinstance(runner, PackedRunner) and _are_views(tensors[:3], given[:3]):
        return _packed_way(runner, [each for each in conversions if each[0] >= 3])
    returns_lse = result[1] is not None
    if not conversions and broadcast.rank == 4:
        if isinstance(runner, FusedRunner) and runner.direct:
            return runner.direct
        if returns_lse:
            return lambda given: runner(_new_tuple(Tensors, given + _ABSENT[len(given)]))
        return lambda given: runner(_new_tuple(Tensors, given + _ABSENT[len(given)]))[0]
    restore = None if returns_lse else _as_one_view(result[0], restored)

    def convert_and_run(given: tuple[Any, ...]) -> Any:
        tensors: list[Any] = [*given, *_ABSENT[len(given)]]
        for slot, convert in conversions:
            tensors[slot] = convert(tensors[slot])
        result = runner(_new_tuple(Tensors, tensors))
        return restore(result[0]) if restore else normalize.restore(result, given[0], broadcast)

    return convert_and_run


def _are_views(converted: tuple[Any, ...], given: tuple[Any, ...]) -> bool:
    """Whether no tensor was cast, copied or expanded."""
    return all((x.data_ptr(), x.numel()) == (y.data_ptr(), y.numel()) for x, y in zip(converted, given, strict=True))


def _packed_way(runner: PackedRunner, conversions: list[tuple[int, Callable[[Tensor], Tensor]]]) -> Replay:
    def run(given: tuple[Any, ...]) -> Tensor:
        tensors: list[Any] = [*given, *_ABSENT[len(given)]]
        for slot, convert in conversions:
            tensors[slot] = convert(tensors[slot])
        return runner.on_packed(tensors)

    return run


def _converter(slot: int, broadcast: BroadcastShape) -> Callable[[Tensor], Tensor]:
    convert = normalize.CONVERSIONS[slot]
    return lambda tensor: convert(tensor, broadcast)


def _as_one_view(before: Tensor, after: Tensor) -> Callable[[Tensor], Tensor] | None:
    """One `as_strided` for a chain of views, since each costs a microsecond. Its gradient would be slow."""
    if after is before:
        return lambda tensor: tensor
    if before.requires_grad or before.numel() == 0 or after.data_ptr() != before.data_ptr():
        return None
    shape, strides = tuple(after.shape), after.stride()
    return lambda tensor: tensor.as_strided(shape, strides)
