"""The picture of `anyattn bench --plot`: speed against length, drawn from the same report as its JSON."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from anyattn.cli.arguments import UsageError
from anyattn.cli.shapes import Shape

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, which stay apart for colour-blind readers. Rivals are grey, and differ in their dashes.
_COLOURS = {"exact": "#0072B2", "fp16": "#56B4E9", "int8": "#009E73", "fp8": "#D55E00", "fp4": "#CC79A7"}
_INK, _MUTED, _GRID = "#1F2328", "#656D76", "#E4E7EB"
_RIVAL_STYLES = (("--", "s"), (":", "^"), ("-.", "v"), ((0, (6, 2)), "D"), ((0, (1, 3)), "P"), ((0, (3, 1)), "X"))
_TIMES = "\N{MULTIPLICATION SIGN}"
_LABEL_GAP = 0.058  # of the axes' height


class _Point(NamedTuple):
    tokens: int
    tflops: float
    speedup: float | None
    as_asked: bool


def check(path: Path, shapes: Sequence[Shape]) -> None:
    """Raises `UsageError` for what would otherwise fail after the timing."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot {path}: the name must end in one of {', '.join(_SUFFIXES)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"--plot {path}: no file can be written there")
    kinds = {(shape.head_dim, shape.dtype, shape.causal, shape.tile, shape.structured) for shape in shapes}
    if len(shapes) < 2 or len({shape.queries for shape in shapes}) < len(shapes) or len(kinds) > 1:
        raise UsageError("--plot needs no shapes, or several that differ in tokens, and else only in batch and heads")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise UsageError(f'--plot needs matplotlib ({error}): pip install "anyattn[plot]"') from None


def save(report: Mapping[str, Any], path: Path) -> None:
    draw(report).savefig(path, dpi=200, facecolor="white")


def draw(report: Mapping[str, Any]) -> Figure:
    # Not through pyplot, which would want a display.
    from matplotlib.figure import Figure

    shapes = [Shape.from_json(benchmark["shape"]) for benchmark in report["benchmarks"]]
    lines = _lines(report["benchmarks"])
    figure = Figure(figsize=(8, 4.6))
    axes = figure.add_axes((0.085, 0.17, 0.665, 0.66))
    top = 1.08 * max((point.tflops for points in lines.values() for point in points), default=1)
    _draw_frame(axes, sorted(shape.queries for shape in shapes), top)
    _draw_lines(axes, lines, top)

    versions = report["versions"]
    figure.text(0.02, 0.93, f"Attention on {report['device_name']}", size=14, weight="bold", color=_INK)
    figure.text(0.02, 0.88, f"{_in_common(shapes)}. Whole calls, quantization included.", size=9.5, color=_MUTED)
    notes = [f"anyattn {versions['anyattn']}, torch {versions['torch']}", f"{_TIMES}: speed over torch's"]
    if not all(point.as_asked for points in lines.values() for point in points):
        notes.append("hollow: anyattn chose torch's kernel or a finer precision")
    figure.text(0.02, 0.025, "  \N{MIDDLE DOT}  ".join(notes), size=8, color=_MUTED)
    return figure


def _in_common(shapes: Sequence[Shape]) -> str:
    shape = shapes[0]
    parts = [f"Head size {shape.head_dim}", shape.dtype]
    if len({each.keys for each in shapes}) == 1:
        parts.append(f"{shape.keys} keys")
    if any(each.grouped for each in shapes):
        parts.append("grouped heads")
    if shape.causal:
        parts.append("causal")
    if shape.tile is not None:
        parts.append(f"a fifth of the tiles of {shape.tile}")
    if len(rows := {each.batch * each.heads * each.queries for each in shapes}) == 1:
        parts.append(f"batch {_TIMES} heads {_TIMES} tokens = {rows.pop():,}")
    return ", ".join(parts)


def _lines(benchmarks: Sequence[Mapping[str, Any]]) -> dict[tuple[str, str | None], list[_Point]]:
    """The points of each line, keyed by library and requested precision."""
    lines: dict[tuple[str, str | None], list[_Point]] = {}
    for benchmark in sorted(benchmarks, key=lambda benchmark: benchmark["shape"]["queries"]):
        for result in benchmark["results"]:
            if result["tflops"] is not None:
                asked = result["precision_asked"]
                as_asked = result["route"] != "torch" and result["precision"] == asked
                point = _Point(benchmark["shape"]["queries"], result["tflops"], result["speedup"], as_asked)
                lines.setdefault((result["library"], asked), []).append(point)
    return lines


def _draw_frame(axes: Axes, lengths: Sequence[int], top: float) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{tokens:,}" for tokens in lengths])
    axes.minorticks_off()
    axes.set(xlim=(lengths[0] / 1.15, lengths[-1] * 1.08), ylim=(0, top))
    axes.set_xlabel("tokens", color=_MUTED)
    axes.set_ylabel("TFLOPS", color=_MUTED)
    axes.tick_params(colors=_MUTED, length=0, pad=5, labelsize=9)
    axes.grid(axis="y", color=_GRID, linewidth=0.8)
    axes.set_axisbelow(True)
    for side, spine in axes.spines.items():
        spine.set(visible=side == "bottom", color=_MUTED)


def _draw_lines(axes: Axes, lines: Mapping[tuple[str, str | None], Sequence[_Point]], top: float) -> None:
    rival_styles = itertools.cycle(_RIVAL_STYLES)
    heights = _spread([points[-1].tflops / top for points in lines.values()])
    for ((library, precision), points), height in zip(lines.items(), heights, strict=True):
        colour = _COLOURS[precision] if precision else _INK if library == "torch" else _MUTED
        dashes, marker = next(rival_styles) if colour == _MUTED else ("-", "o")
        name = f"{library} {precision}" if precision else library
        tokens, speeds = [point.tokens for point in points], [point.tflops for point in points]
        width, dot, layer = (2.3, 34, 4) if precision else (1.4, 14, 2)
        axes.plot(tokens, speeds, label=name, color=colour, linestyle=dashes, linewidth=width, zorder=layer)
        faces = [colour if point.as_asked else "white" for point in points]
        axes.scatter(tokens, speeds, dot, faces, marker=marker, edgecolors=colour, linewidths=1.4, zorder=layer + 1)

        last = points[-1]
        axes.annotate(
            name if library == "torch" or not last.speedup else f"{name}  {last.speedup:.2f}{_TIMES}",
            (last.tokens, last.tflops),
            (1.03, height),
            textcoords="axes fraction",
            color=colour,
            size=10,
            weight="bold" if precision else "normal",
            verticalalignment="center",
            arrowprops={"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkB": 5, "relpos": (0, 0.5)},
        )


def _spread(heights: Sequence[float]) -> list[float]:
    """Moves overlapping labels apart and keeps their order: first down from the highest, then up from the axis."""
    order, placed = sorted(range(len(heights)), key=heights.__getitem__), list(heights)
    for upper, lower in itertools.pairwise(reversed(order)):
        placed[lower] = min(placed[lower], placed[upper] - _LABEL_GAP)
    for rank, index in enumerate(order):
        placed[index] = max(placed[index], rank * _LABEL_GAP)
    return placed
