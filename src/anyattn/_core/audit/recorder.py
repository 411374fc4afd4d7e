"""Watches the process while any audit is on, and hands what it sees to each of them."""

# ruff: noqa: PLW0603

from __future__ import annotations

import threading
from collections import deque

from anyattn._core import observe
from anyattn._core.audit import matrices
from anyattn._core.audit.callers import caller
from anyattn._core.audit.ledger import Calls, Ledger, ScoreMatrices
from anyattn._core.audit.measure import Measurement, is_capturing
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.choice import Choice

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


def _watch(runner: Runner, call: Call, choice: Choice, tensors: Tensors) -> Result:
    ledgers = _ledgers
    measurement = Measurement(any(ledger.measures_error for ledger in ledgers))
    result = measurement.run(runner, call, tensors)
    with lock:
        _unread.append((Calls.like(caller(), call, choice), measurement, ledgers))
        settle(wait=False)
    return result


def _note_matrix(kind: ScoreMatrices) -> None:
    with lock:
        for ledger in _ledgers:
            ledger.add_matrix(kind)
