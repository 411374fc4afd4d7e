"""A comparison as text. It is plain ASCII, like an audit's."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence

from anyattn._core.audit.table import columns
from anyattn.hosts._compare.row import Row

_HEAD = ["option", "seconds", "speed-up", "attention", "peak GiB", "error", "PSNR dB", "as asked"]


def render(rows: Sequence[Row]) -> str:
    with_tiles = any(row.tiles_kept is not None for row in rows)
    notes = list(dict.fromkeys(note for row in rows for note in _notes(row)))
    cells = [
        [
            row.name + "".join(f" [{notes.index(note) + 1}]" for note in _notes(row)),
            "failed" if row.seconds is None else f"{row.seconds:.4g}",
            "-" if row.speedup is None else f"{row.speedup:.2f}x",
            percent(row.attention_share),
            "-" if row.peak_bytes is None else f"{row.peak_bytes / 2**30:.2f}",
            percent(row.error),
            "-" if row.psnr is None or math.isnan(row.psnr) else f"{row.psnr:.1f}",
            percent(row.as_asked),
            *[percent(row.tiles_kept)] * with_tiles,
        ]
        for row in rows
    ]
    lines = columns([*_HEAD, *["tiles kept"] * with_tiles], cells, texts=1, most_rows=len(cells))
    for number, note in enumerate(notes, 1):
        lines += textwrap.wrap(f"[{number}] {note}", len(lines[0]), subsequent_indent="    ")
    return "\n".join(lines)


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return "NaN" if math.isnan(share) else f"{100 * share:.3g}%"


def _notes(row: Row) -> tuple[str, ...]:
    return row.notes if row.failure is None else (row.failure,)
