"""The time and the memory that calls take."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Work = Callable[[], object]
Name = TypeVar("Name")

_TURN_MS = 10.0
_MOST_REPEATS = 200


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def compile_in_parallel(first_calls: Iterable[Work]) -> None:
    """Make each call once, on threads: the compiler runs without the GIL.

    Exceptions are dropped. The caller meets them again at its own call, where it can say which case they belong to.
    """

    def call_and_drop_result(call: Work) -> None:
        call()

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        for future in [pool.submit(call_and_drop_result, call) for call in first_calls]:
            future.exception()
    finally:
        pool.shutdown(cancel_futures=True)


def interleaved_ms(
    calls: Mapping[Name, Work], device: torch.device, rounds: int, turn_ms: float | None = None
) -> dict[Name, float]:
    """The median time of each call, which must be warm. The calls alternate, so that GPU throttling hits all alike."""
    repeats = {name: _repeats_in_a_turn(call, device, turn_ms or _TURN_MS) for name, call in calls.items()}
    times: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if repeats[name] > 1:
                call()  # As in a model, the GPU is still busy when the first timed call is queued.
            times[name].append(_elapsed_ms(call, repeats[name], device) / repeats[name])
    return {name: statistics.median(values) for name, values in times.items()}


def interleaved_host_us(calls: Mapping[str, Work], device: torch.device, rounds: int) -> dict[str, float]:
    """The median host time of each call. The calls must be small, or a full launch queue would block the host."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    repeats = 100
    for _ in range(rounds):
        for name, call in calls.items():
            synchronize(device)
            times[name].append(1000 * _host_ms(call, repeats) / repeats)
    return {name: statistics.median(values) for name, values in times.items()}


def peak_bytes(call: Work, device: torch.device) -> int | None:
    """A call's peak memory, with its output and without its inputs. torch tracks this only on a GPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def _repeats_in_a_turn(call: Work, device: torch.device, turn_ms: float) -> int:
    once = _elapsed_ms(call, 1, device)
    return max(1, round(turn_ms / max(once, turn_ms / _MOST_REPEATS)))


def _elapsed_ms(call: Work, repeats: int, device: torch.device) -> float:
    if device.type != "cuda":
        return _host_ms(call, repeats)
    stream = torch.cuda.current_stream(device)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream)
    for _ in range(repeats):
        call()
    stop.record(stream)
    stop.synchronize()
    return float(start.elapsed_time(stop))


def _host_ms(call: Work, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1000 * (time.perf_counter() - start)
