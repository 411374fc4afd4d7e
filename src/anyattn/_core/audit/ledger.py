"""An audit's totals, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anyattn._spec.call import Call
from anyattn._spec.choice import Choice

# The features that a report shows, in its order.
_BEFORE_MODS = ("mask", "causal", "window", "packed", "paged", "blocks", "key_lengths")
_AFTER_MODS = ("sinks", "dropout", "gradients")


@dataclass(frozen=True)
class Calls:
    """The calls that share a caller, a shape and a route."""

    caller: str
    query: tuple[int, ...]
    """(batch, heads, tokens, size), like `key`. Packed sequences are a batch of one."""
    key: tuple[int, ...]
    dtype: str
    device: str
    features: tuple[str, ...]
    route: str
    precision: str
    reason: str
    count: int = 0
    seconds: float | None = None
    """Their total, on the device."""
    error: float | None = None
    """The largest relative L2 error of a call's sampled rows."""
    tiles_kept: float | None = None
    """With blocks or a tolerance that skips, the mean share of the tiles that were computed."""
    estimated_error: float | None = None
    """With a tolerance, the largest error that a call estimated for any head."""
    worst_row: float | None = None
    """The same for any sampled row, relative to its head's root mean square row."""
    heads: dict[str, int] | None = None
    """With a tolerance, how many heads of all the calls and their batch entries ran in each precision."""

    @classmethod
    def like(cls, caller: str, call: Call, choice: Choice) -> Calls:
        where = (str(call.dtype).removeprefix("torch."), str(call.device))
        how = (choice.route, choice.precision, choice.reason)
        return cls(caller, call.query.shape, call.key.shape, *where, _features(call), *how)


@dataclass(frozen=True)
class NotFinite:
    number: int
    """Among the audit's calls, from 1."""
    caller: str
    query: tuple[int, ...]
    route: str
    precision: str
    inputs_not_finite: tuple[str, ...]


@dataclass(frozen=True)
class ScoreMatrices:
    caller: str
    cause: str
    shape: tuple[int, ...]
    bytes: int
    """Of one such matrix."""
    count: int = 0


@dataclass(frozen=True)
class Report:
    calls: list[Calls]
    first_not_finite: NotFinite | None
    score_matrices: list[ScoreMatrices]


class Findings(NamedTuple):
    """What was measured of one call."""

    seconds: float | None = None
    not_finite: tuple[str, ...] = ()
    error: float | None = None
    tiles_kept: float | None = None
    estimated_error: float | None = None
    worst_row: float | None = None
    heads: dict[str, int] | None = None


class Ledger:
    def __init__(self, measures_error: bool) -> None:
        self.measures_error = measures_error
        self._calls: dict[Calls, Calls] = {}
        self._kept: dict[Calls, tuple[int, float]] = {}
        """How many calls had their tiles counted, and the sum of their shares."""
        self._matrices: dict[ScoreMatrices, int] = {}
        self._first_not_finite: NotFinite | None = None
        self._count = 0

    def expect_call(self) -> None:
        """A call has just been made. `add_call` follows, in the same order, once the GPU has run it."""

    def add_call(self, kind: Calls, found: Findings) -> None:
        self._count += 1
        total = self._calls.get(kind, kind)
        seconds = total.seconds if found.seconds is None else (total.seconds or 0) + found.seconds
        error = _worst(total.error, found.error) if self.measures_error else None
        if found.tiles_kept is not None:
            calls, shares = self._kept.get(kind, (0, 0.0))
            self._kept[kind] = calls + 1, shares + found.tiles_kept
            total = replace(total, tiles_kept=(shares + found.tiles_kept) / (calls + 1))
        if found.heads:
            total = replace(
                total,
                estimated_error=_worst(total.estimated_error, found.estimated_error),
                worst_row=_worst(total.worst_row, found.worst_row),
                heads={name: count + (total.heads or {}).get(name, 0) for name, count in found.heads.items()},
            )
        self._calls[kind] = replace(total, count=total.count + 1, seconds=seconds, error=error)
        if self._first_not_finite is None and "output" in found.not_finite:
            inputs = tuple(name for name in found.not_finite if name != "output")
            self._first_not_finite = NotFinite(self._count, kind.caller, kind.query, kind.route, kind.precision, inputs)

    def add_matrix(self, kind: ScoreMatrices) -> None:
        self._matrices[kind] = self._matrices.get(kind, 0) + 1

    def report(self) -> Report:
        matrices = [replace(kind, count=count) for kind, count in self._matrices.items()]
        return Report(list(self._calls.values()), self._first_not_finite, matrices)


def _worst(one: float | None, other: float | None) -> float | None:
    known = [error for error in (one, other) if error is not None]
    return math.nan if any(map(math.isnan, known)) else max(known, default=None)


def _features(call: Call) -> tuple[str, ...]:
    names = (*_BEFORE_MODS, *(mod.name for mod in call.mods), *_AFTER_MODS)
    return (*(name for name in names if name in call.features), *[f"qat {call.recipe}"] * (call.recipe is not None))
