"""An audit that keeps each call by itself, beside the totals."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from anyattn._core.audit import Audit
from anyattn._core.audit.ledger import Calls, Findings, Ledger, ScoreMatrices


class Event(NamedTuple):
    kind: Calls
    found: Findings
    place: Any


class _EventLedger(Ledger):
    def __init__(self, measures_error: bool, place: Callable[[], object]) -> None:
        super().__init__(measures_error)
        self.events: list[Event] = []
        self._place = place
        self._places: deque[object] = deque()

    def expect_call(self) -> None:
        self._places.append(self._place())

    def add_call(self, kind: Calls, found: Findings) -> None:
        super().add_call(kind, found)
        self.events.append(Event(kind, found, self._places.popleft()))


class Timeline(Audit):
    """`place` is asked once for each call, as that is made. It may say which step or layer is running."""

    def __init__(self, measure_error: bool = False, place: Callable[[], object] = lambda: None) -> None:
        self._events = _EventLedger(measure_error, place)
        super().__init__(self._events)

    @property
    def events(self) -> list[Event]:
        self._report()
        return list(self._events.events)

    @property
    def score_matrices(self) -> list[ScoreMatrices]:
        return self._report().score_matrices
