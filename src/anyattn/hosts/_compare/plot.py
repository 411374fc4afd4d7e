"""A comparison as a picture: speed against error, over each option's pictures and their differences from torch's."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from anyattn.hosts._compare.row import Row
from anyattn.hosts._compare.table import percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_SUFFIXES = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, as in the plot of `anyattn bench`.
_COLOURS = {"exact": "#0072B2", "fp16": "#56B4E9", "int8": "#009E73", "fp8": "#D55E00", "fp4": "#CC79A7"}
_INK, _MUTED, _GRID = "#1F2328", "#656D76", "#E4E7EB"
_MARKERS = "osD^vPX"
_TIMES = "\N{MULTIPLICATION SIGN}"
_MOSTLY = 0.5
_CHART_INCHES, _LEAST_WIDTH, _PICTURE_INCHES = 4.0, 10.0, 2.0


def save(rows: Sequence[Row], pages: Sequence[Tensor | None], path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"path is {os.fspath(path)!r}; it must end in one of {', '.join(_SUFFIXES)}")
    draw(rows, pages).savefig(path, dpi=150, facecolor="white")


def draw(rows: Sequence[Row], pages: Sequence[Tensor | None]) -> Figure:
    try:
        # Not through pyplot, which would want a display.
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(f'a plot needs matplotlib ({error}): pip install "anyattn[plot]"') from None

    first = pages[0]
    chart_inches = max(_CHART_INCHES, 0.3 * len(rows) + 1)
    if first is None:
        figure = Figure(figsize=(_LEAST_WIDTH, chart_inches), layout="constrained")
        _draw_chart(figure.add_subplot(), rows)
        return figure
    shown = [(row, page) for row, page in zip(rows, pages, strict=True) if page is not None]
    shown = [(row, page) for row, page in shown if page.shape == first.shape]
    width = max(_LEAST_WIDTH, _PICTURE_INCHES * len(shown))
    count, height_pixels, width_pixels, _ = first.shape
    each_inches = min(width / len(shown) * height_pixels / width_pixels, 1.5 * _PICTURE_INCHES)
    pictures_inches = (count + 1) * each_inches + 0.6
    figure = Figure(figsize=(width, chart_inches + pictures_inches), layout="constrained")
    halves = figure.add_gridspec(2, height_ratios=(chart_inches, pictures_inches))
    above, below = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    _draw_chart(above.add_subplot(), rows)
    _draw_pictures(below, shown)
    return figure


def _fell_back(row: Row) -> bool:
    return row.as_asked is not None and row.as_asked < _MOSTLY


def _draw_chart(axes: Axes, rows: Sequence[Row]) -> None:
    errors, speedups, colours = [], [], []
    for row in rows:
        colours.append(colour := _COLOURS.get(row.options.get("precision", ""), _INK))
        if row.speedup is None or row.error is None or not math.isfinite(row.error):
            axes.plot([], [], " ", label=f"{row.name}: {'failed' if row.failure else 'its error is unknown'}")
            continue
        errors.append(100 * row.error)
        speedups.append(row.speedup)
        axes.plot(
            errors[-1],
            row.speedup,
            _MARKERS[(colours.count(colour) - 1) % len(_MARKERS)],
            color=colour,
            markerfacecolor="none" if _fell_back(row) else colour,
            markersize=9,
            markeredgewidth=1.6,
            clip_on=False,
            label=f"{row.name}: {row.speedup:.2f}{_TIMES}, {percent(row.error)} error"
            + ("" if row.as_asked is None else f", {percent(row.as_asked)} as asked"),
        )
    if (floor := rows[0].error) and math.isfinite(floor):
        axes.axvspan(0, 100 * floor, color=_GRID, zorder=0, label="two runs on torch differ by this much")
    axes.axhline(1, color=_MUTED, linewidth=0.8, linestyle="--", zorder=1)
    # A floor under the scale, so that a last-bit difference does not look like a large one.
    widest = max([*errors, 0.1])
    axes.set(xlim=(-0.03 * widest, 1.08 * widest), ylim=(0, 1.15 * max([*speedups, 1])))
    axes.set_title("Speed against error", loc="left", weight="bold", color=_INK)
    axes.set_xlabel("relative error of the result, %", color=_MUTED)
    axes.set_ylabel("speed-up over torch", color=_MUTED)
    axes.tick_params(colors=_MUTED, length=0, labelsize=9)
    axes.grid(color=_GRID, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    title = "hollow: most attention did not run as asked"
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, title=title, title_fontsize=8)


def _draw_pictures(figure: SubFigure, shown: Sequence[tuple[Row, Tensor]]) -> None:
    reference = shown[0][1]
    grid = figure.subplots(len(reference) + 1, len(shown), squeeze=False)
    # One scale for all, so that the options can be told apart.
    differences = [(page[-1].int() - reference[-1].int()).abs().amax(-1) for _, page in shown]
    largest = max(1, *(int(difference.max()) for difference in differences))
    for column, (row, page), difference in zip(grid.T, shown, differences, strict=True):
        psnr = "" if row.psnr is None else "identical" if row.psnr == math.inf else f"{row.psnr:.1f} dB"
        # A fall-back gives torch's own picture, which must not pass for the option's.
        psnr += f", {percent(row.as_asked)} as asked" * _fell_back(row)
        column[0].set_title(f"{row.name}\n{psnr if row.options else 'reference'}", size=9, color=_INK)
        for axes, picture in zip(column, page, strict=False):
            axes.imshow(picture.numpy())
        column[-1].imshow(difference.numpy(), cmap="magma", vmin=0, vmax=largest)
        for axes in column:
            axes.set(xticks=[], yticks=[], frame_on=False)
    grid[-1, 0].set_ylabel(f"difference\nbrightest: {largest} of 255", size=8, color=_MUTED)
