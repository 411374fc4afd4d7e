"""`audit`: which calls ran where."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from anyattn._core.args.scalars import check_flag
from anyattn._core.audit import recorder, table
from anyattn._core.audit.ledger import Calls, Ledger, Report


class Audit:
    """What a `with` block saw. It may be read during the block or after it, and reading waits for the GPU."""

    def __init__(self, measure_error: bool) -> None:
        self._ledger = Ledger(measure_error)

    def __enter__(self) -> Audit:
        recorder.start(self._ledger)
        return self

    def __exit__(self, *exception: object) -> None:
        recorder.stop(self._ledger)

    @property
    def calls(self) -> list[Calls]:
        """An entry for each caller, shape and route, in the order of their first calls."""
        return self._settled().calls

    def to_json(self) -> str:
        """`calls`, `first_not_finite` and `score_matrices`. A figure that is missing or not finite is null."""
        return json.dumps(dataclasses.asdict(self._settled(), dict_factory=_without_nan), indent=2, allow_nan=False)

    def __str__(self) -> str:
        return table.render(self._settled(), self._ledger.measures_error)

    def _settled(self) -> Report:
        with recorder.lock:
            recorder.settle(wait=True)
            return self._ledger.report()


def _without_nan(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}


def audit(*, measure_error: bool = False) -> Audit:
    """Record, for the length of a `with` block, the calls of all threads and the score matrices built elsewhere.

    The block gives an object with `.calls` and `.to_json()`, which prints as a table. Results are unchanged.

    Args:
        measure_error: Also compare a sample of each call's rows with exact attention.
    """
    return Audit(check_flag("measure_error", measure_error))
