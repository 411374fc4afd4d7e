"""An audit as text. It is plain ASCII, because it goes to logs and to hosts that need not have rich."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from anyattn._core.audit.ledger import Calls, NotFinite, Report, ScoreMatrices

_MOST_ROWS = 30


def render(report: Report, with_error: bool) -> str:
    parts = [_calls(report.calls, with_error) if report.calls else "No call reached anyattn."]
    if report.first_not_finite is not None:
        parts.append(_not_finite(report.first_not_finite))
    if report.score_matrices:
        parts.append(_matrices(report.score_matrices))
    return "\n\n".join(parts)


def _calls(calls: list[Calls], with_error: bool) -> str:
    slowest = sorted(calls, key=lambda entry: -(entry.seconds or 0))
    with_tiles = any(entry.tiles_kept is not None for entry in calls)
    with_tolerance = any(entry.heads for entry in calls)
    reasons = list(dict.fromkeys(entry.reason for entry in slowest))
    rows = [
        [
            _short(entry.caller),
            _shape(entry.query),
            _shape(entry.key),
            " ".join((entry.dtype, *entry.features)),
            f"{entry.route} {entry.precision} [{reasons.index(entry.reason) + 1}]",
            str(entry.count),
            "-" if entry.seconds is None else f"{1000 * entry.seconds:.2f}",
            *(["-" if entry.error is None else f"{100 * entry.error:.2g}%"] if with_error else []),
            *(["-" if entry.tiles_kept is None else f"{100 * entry.tiles_kept:.3g}%"] if with_tiles else []),
            *(_within_tolerance(entry) if with_tolerance else []),
        ]
        for entry in slowest
    ]
    head = ["caller", "query", "key", "inputs", "ran as", "calls", "ms", *(["error"] if with_error else [])]
    head += ["tiles kept"] if with_tiles else []
    head += ["estimated error", "worst row", "heads"] if with_tolerance else []
    notes = [f"[{number}] {reason}" for number, reason in enumerate(reasons, 1)]
    return "\n".join([*columns(head, rows, texts=5), *notes])


def _within_tolerance(entry: Calls) -> list[str]:
    shares = ["-" if share is None else f"{100 * share:.3g}%" for share in (entry.estimated_error, entry.worst_row)]
    return [*shares, ", ".join(f"{count} {name}" for name, count in (entry.heads or {}).items() if count) or "-"]


def _not_finite(first: NotFinite) -> str:
    inputs = f"Inputs not finite: {', '.join(first.inputs_not_finite)}."
    return (
        f"The first output that was not finite came from call {first.number}: {_short(first.caller)}, "
        f"query {_shape(first.query)}, {first.route} {first.precision}. "
        f"{inputs if first.inputs_not_finite else 'Its inputs were finite.'}"
    )


def _matrices(matrices: list[ScoreMatrices]) -> str:
    rows = [
        [_short(entry.caller), entry.cause, _shape(entry.shape), str(entry.count), f"{entry.bytes / 2**20:.2f}"]
        for entry in sorted(matrices, key=lambda entry: -entry.bytes)
    ]
    head = ["caller", "cause", "shape", "calls", "MiB each"]
    return "\n".join(["Score matrices built outside anyattn:", *columns(head, rows, texts=3)])


def columns(head: list[str], rows: list[list[str]], texts: int, most_rows: int = _MOST_ROWS) -> list[str]:
    """The first `texts` columns are set to the left, and the others, of numbers, to the right."""
    shown = rows[:most_rows]
    widths = [max(map(len, column)) for column in zip(head, *shown, strict=True)]
    lines = [
        "  ".join(cell.ljust(widths[at]) if at < texts else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in (head, ["-" * width for width in widths], *shown)
    ]
    return lines if shown == rows else [*lines, f"and {len(rows) - len(shown)} smaller rows, which to_json() has"]


def _short(caller: str) -> str:
    return PurePath(caller).name


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
