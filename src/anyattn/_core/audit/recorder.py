"""Watches the process while any audit is on, and hands what it sees to each of them."""

# ruff: noqa: PLW0603

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from anyattn._core import describe, observe
from anyattn._core.args.scalars import Options
from anyattn._core.audit import matrices
from anyattn._core.audit.callers import caller
from anyattn._core.audit.ledger import Calls, Ledger, ScoreMatrices
from anyattn._core.audit.measure import Measurement, Part, is_capturing
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.choice import Choice


class _Thread(threading.local):
    parts: list[Part] | None = None


_thread = _Thread()
lock = threading.RLock()
_ledgers: tuple[Ledger, ...] = ()
_unread: deque[tuple[Calls, Measurement, tuple[Ledger, ...]]] = deque()
_listener = matrices.Listener()


def start(ledger: Ledger) -> None:
    global _ledgers
    with lock:
        if ledger in _ledgers:
            raise RuntimeError("this audit is already on; for a nested one, call anyattn.audit() again")
        if not _ledgers:
            _listener.start(_note_matrix)
            observe.watcher = _watch
        _ledgers = (*_ledgers, ledger)


def stop(ledger: Ledger) -> None:
    global _ledgers
    with lock:
        _ledgers = tuple(other for other in _ledgers if other is not ledger)
        if not _ledgers:
            observe.watcher = None
            _listener.stop()


def settle(wait: bool) -> None:
    """Enter the calls that have ended, in their order. The caller holds `lock`."""
    # Asking about an event would break a capture.
    while _unread and not is_capturing() and (wait or _unread[0][1].is_ready()):
        kind, measurement, ledgers = _unread.popleft()
        found = measurement.findings()
        for ledger in ledgers:
            ledger.add_call(kind, found)


def watch_approximation(feature: str, run: Callable[[], Tensor], tensors: Tensors, scale: float | None) -> Tensor:
    """Enters several calls as the one dense call that they stand for. The last one's route and blocks are shown."""
    ledgers, parts = _ledgers, list[Part]()
    dense = describe.for_plain_operations(tensors, Options(scale))
    measurement = Measurement(any(ledger.measures_error for ledger in ledgers))
    _thread.parts = parts
    try:
        output, _ = measurement.run(lambda _: (run(), None), dense, tensors, parts)
    finally:
        _thread.parts = None
    if parts:  # Another thread may have ended the audit meanwhile.
        kind = Calls.like(caller(), parts[-1].call, parts[-1].choice)
        _enter(replace(kind, features=(*kind.features, feature)), measurement, ledgers)
    return output


def _watch(runner: Runner, call: Call, choice: Choice, tensors: Tensors) -> Result:
    if _thread.parts is not None:
        _thread.parts.append(Part(call, choice, tensors.block_counts))
        return runner(tensors)
    ledgers = _ledgers
    measurement = Measurement(any(ledger.measures_error for ledger in ledgers))
    result = measurement.run(runner, call, tensors)
    _enter(Calls.like(caller(), call, choice), measurement, ledgers)
    return result


def _enter(kind: Calls, measurement: Measurement, ledgers: tuple[Ledger, ...]) -> None:
    with lock:
        for ledger in ledgers:
            ledger.expect_call()
        _unread.append((kind, measurement, ledgers))
        settle(wait=False)


def _note_matrix(kind: ScoreMatrices) -> None:
    with lock:
        for ledger in _ledgers:
            ledger.add_matrix(kind)
