"""What the commands print. Results go to stdout and progress to stderr."""

from __future__ import annotations

import json
import math
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

_WIDTH_IN_A_FILE = 200


def print_json(report: object) -> None:
    print(json.dumps(_finite(report), indent=2, allow_nan=False))


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], text: Collection[int] = (0,)
) -> None:
    """Columns whose indices are in `text` are left-aligned. The others hold numbers, and are right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    # ASCII, because Windows redirects output in a code page that has no box characters.
    rule_under_head = box.Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
    table = Table(box=rule_under_head, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, column in enumerate(columns):
        table.add_column(column, justify="left" if index in text else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(f"\n{title}", style="bold", soft_wrap=True)
    console.print(table)


@contextmanager
def progress(steps: int, lines_in_a_file: bool = False) -> Iterator[Callable[[str], None]]:
    """A progress bar on a terminal. Yields a function to call with each step's name as that step starts."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        yield (lambda name: print(name, file=sys.stderr, flush=True)) if lines_in_a_file else lambda _name: None
        return
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Redrawing from a thread would take the GIL from the calls that are being timed.
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("", total=steps, completed=-1)
        yield lambda name: bar.update(task, advance=1, description=name, refresh=True)


def one_line(error: BaseException) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder=" ...")


def heads(counts: Mapping[str, int]) -> str:
    """The precisions in which the heads of a call ran, with their numbers if they differ."""
    used = {precision: count for precision, count in counts.items() if count}
    return ", ".join(f"{count} {precision}" if len(used) > 1 else precision for precision, count in used.items())


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.3g}%"
