"""`compare`: what each option of `patch` gains and loses in a user's own program."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from anyattn._core.audit import without_nan
from anyattn.hosts._compare import pictures, plot, table, trials
from anyattn.hosts._compare.options import check_options
from anyattn.hosts._compare.row import Row
from anyattn.hosts._compare.state import check_seed


class Comparison:
    """The outcome of `compare`. It prints as a table."""

    def __init__(self, rows: list[Row], album: pictures.Album) -> None:
        self.rows = rows
        """torch's row, and then one for each option, in their order."""
        self._album = album

    def to_json(self) -> str:
        """An object with the key `rows`. A figure that is missing or not finite is null."""
        rows = [dataclasses.asdict(row, dict_factory=without_nan) for row in self.rows]
        for row in rows:
            row["options"] = without_nan(list(row["options"].items()))
        return json.dumps({"rows": rows}, indent=2, allow_nan=False)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw speed against error, over any pictures, to a .png, .svg or .pdf file. It needs matplotlib."""
        plot.save(self.rows, self._album.pages, path)

    def __str__(self) -> str:
        return table.render(self.rows)

    __repr__ = __str__  # A notebook shows this.


def compare(
    run: Callable[[], object], options: Iterable[Mapping[str, Any]] | None = None, *, seed: int = 0
) -> Comparison:
    """Call `run()` with its attention on torch, and then under each option, and compare the times and the results.

    Each call starts from the same seed, and each timed call follows a warm-up. Progress goes to stderr. An option that
    raises gets a row that says so. The result has `.rows`, `.to_json()` and `.plot(path)`, and prints as a table.

    Args:
        run: Takes no arguments, and returns tensors, arrays or PIL images, alone or in lists, tuples, dicts or the
            output objects of diffusers and transformers. It is called at least twice for each option.
        options: A dict of `patch`'s keywords for each row. A keyword that is left out is off, whatever the settings
            say. None takes this GPU's precisions and two tolerances.
        seed: For the global generators of torch, NumPy and `random`, which are restored afterwards.

    Raises:
        TypeError: An argument has the wrong type, an option has an unknown keyword, or `run` returns no numbers.
        ValueError: An option has a value that `patch` refuses, or `seed` is not from 0 to below 2**64.

    Example:
        >>> import torch, anyattn
        >>> layer = torch.nn.TransformerEncoderLayer(128, 2).eval()
        >>> with torch.no_grad():
        ...     comparison = anyattn.compare(lambda: layer(torch.randn(32, 1, 128)), [{"precision": "fp8"}])
        >>> [(row.name, row.error < 1e-5, row.as_asked) for row in comparison.rows]  # A CPU has no fp8 kernel.
        [('torch', True, None), ('fp8', True, 0.0)]
    """
    if not callable(run):
        raise TypeError(f"run is a {type(run).__name__}; it must be a function, such as lambda: pipe(prompt)")
    rows, album = [], pictures.Album()
    for row, result in trials.each(run, check_options(options), check_seed(seed), _show_progress):
        rows.append(row)
        album.add(result)
    return Comparison(rows, album)


def _show_progress(text: str) -> None:
    # Whole lines, since a bar would fight with the one that a pipeline draws.
    print(f"anyattn.compare: {text}", file=sys.stderr, flush=True)
