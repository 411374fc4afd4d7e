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
    """The record of one `with` block. It may be read during the block or after it. Reading waits for the GPU."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def __enter__(self) -> Audit:
        recorder.start(self._ledger)
        return self

    def __exit__(self, *exception: object) -> None:
        recorder.stop(self._ledger)

    @property
    def calls(self) -> list[Calls]:
        """An entry for each caller, shape and route, in the order of their first calls."""
        return self._report().calls

    def to_json(self) -> str:
        """`calls`, `first_not_finite` and `score_matrices`. A figure that is missing or not finite is null."""
        return json.dumps(dataclasses.asdict(self._report(), dict_factory=without_nan), indent=2, allow_nan=False)

    def __str__(self) -> str:
        return table.render(self._report(), self._ledger.measures_error)

    def _report(self) -> Report:
        with recorder.lock:
            recorder.settle(wait=True)
            return self._ledger.report()


def without_nan(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}


def audit(*, measure_error: bool = False) -> Audit:
    """Record every thread's attention calls during a `with` block, and the score matrices built outside anyattn.

    The block gives an object with `.calls` and `.to_json()`, which prints as a table. Results are unchanged.

    Args:
        measure_error: Also compare a sample of each call's rows with exact attention.

    Raises:
        TypeError: `measure_error` is not a bool.

    Example:
        >>> import torch, anyattn
        >>> query = torch.randn(1, 4, 128, 64)
        >>> with anyattn.audit() as audit:
        ...     output = anyattn.attention(query, query, query, is_causal=True)
        >>> [(entry.count, entry.route, entry.features) for entry in audit.calls]
        [(1, 'torch', ('causal',))]
    """
    return Audit(Ledger(check_flag("measure_error", measure_error)))
