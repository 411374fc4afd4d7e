"""The two figures of docs/tolerance.md. They need matplotlib."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch.nn import functional

from anyattn._core.args.scalars import Options
from anyattn._core.describe import for_plain_operations
from anyattn._jit import devices
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.formats import formats_for
from anyattn._routes.cuda.steps.quantize import input_fields
from anyattn._routes.cuda.tolerance.methods import TILE
from anyattn._routes.cuda.tolerance.ranking import TileRanking
from anyattn._spec.call import Tensors
from anyattn.cli.inputs import Inputs
from anyattn.cli.plot import _COLOURS, _GRID, _INK, _MUTED, _TIMES

MASS_HELD = 0.9


def kernel_order(head: Inputs) -> torch.Tensor:
    """The order that the kernels give to the tokens of one head. No call returns it, so it is read from the scratch."""
    tensors, where = Tensors(*head), head[0].device
    call, device = for_plain_operations(tensors, Options(None)), devices.device_for(where)
    b = PlanBuilder.start(call, device.card)
    formats = formats_for(call, device.card, device.card.arch.routes[0], "exact")
    start = TileRanking(b, input_fields(b, b.qkv(), formats, kv_repeat=1), ()).key_order.data.offset
    plan = b.finish()
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=where)
    device.prepare(plan.launches)((*tensors, scratch))
    return scratch[start : start + 4 * call.keys].view(torch.int32).long()


def tile_mass(head: Inputs, order: torch.Tensor | slice) -> torch.Tensor:
    """The share of each query tile's attention that each KV tile gets."""
    query, key = (tensor[0, 0, order].float() for tensor in head[:2])
    rows = ((tile @ key.T * key.shape[1] ** -0.5).softmax(1).mean(0) for tile in query.split(TILE))
    return torch.stack([functional.pad(row, (0, -len(row) % TILE)).view(-1, TILE).sum(1) for row in rows])


def share_needed(mass: torch.Tensor) -> float:
    """The least share of the pairs of tiles that has `MASS_HELD` of the attention."""
    held = mass.flatten().sort(descending=True).values.cumsum(0) / mass.sum()
    return float((held < MASS_HELD).sum() + 1) / mass.numel()


def draw_regrouping(before: torch.Tensor, after: torch.Tensor, subtitle: str, path: Path) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from PIL import Image

    figure = Figure(figsize=(8, 4.5))
    figure.text(0.02, 0.935, "One head's attention, by pair of tiles", size=14, weight="bold", color=_INK)
    figure.text(0.02, 0.885, subtitle, size=9.5, color=_MUTED)
    scale = LogNorm(0.2 / len(before), 20 / len(before), clip=True)
    for left, name, mass in ((0.05, "Raster order", before), (0.475, "Regrouped", after)):
        axes = figure.add_axes((left, 0.07, 0.385, 0.685))
        image = axes.imshow(mass.cpu(), cmap="Blues", norm=scale, interpolation="nearest")
        needed = f"{share_needed(mass):.0%} of the pairs hold {MASS_HELD:.0%} of the attention"
        axes.set_title(f"{name}\n{needed}", size=9.5, color=_INK, loc="left")
        axes.set_xlabel(f"tiles of {TILE} keys", size=9, color=_MUTED)
        axes.set_ylabel(f"tiles of {TILE} queries", size=9, color=_MUTED)
        axes.set(xticks=[], yticks=[])
        for spine in axes.spines.values():
            spine.set(color=_MUTED, linewidth=0.6)
    bar = figure.colorbar(image, figure.add_axes((0.88, 0.07, 0.015, 0.685)), format=lambda x, _: f"{100 * x:g}%")
    bar.set_label("share of a query tile's attention", size=9, color=_MUTED)
    bar.ax.tick_params(which="both", colors=_MUTED, labelsize=8)
    bar.outline.set_visible(False)
    figure.savefig(path, dpi=150, facecolor="white")
    if path.suffix.lower() == ".png":  # A palette keeps the file small.
        Image.open(path).convert("RGB").quantize(64).save(path, optimize=True)


def draw_speed(speedups: Mapping[str, Mapping[float, float]], title: str, subtitle: str, path: Path) -> None:
    """`speedups` has torch's time over ours for each precision and tolerance. The dense call is at 0."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6))
    figure.text(0.02, 0.93, title, size=14, weight="bold", color=_INK)
    figure.text(0.02, 0.88, subtitle, size=9.5, color=_MUTED)
    axes = figure.add_axes((0.085, 0.12, 0.68, 0.71), xscale="log")
    axes.axhline(1, color=_INK, linewidth=1.4, label="torch")
    for precision, line in speedups.items():
        tolerances, colour = sorted(filter(None, line)), _COLOURS[precision]
        heights = [line[tolerance] for tolerance in tolerances]
        axes.plot(tolerances, heights, "o-", color=colour, linewidth=2.3, label=f"{precision}, tolerance")
        axes.axhline(line[0], color=colour, linewidth=1.2, linestyle="--", label=f"{precision}, dense")
        axes.set_xticks(tolerances, [f"{tolerance:g}" for tolerance in tolerances])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(lambda x, _: f"{x:g}{_TIMES}")
    axes.set_xlabel("tolerance", color=_MUTED)
    axes.set_ylabel("speed over torch's", color=_MUTED)
    axes.tick_params(colors=_MUTED, length=0, pad=5, labelsize=9)
    axes.grid(axis="y", color=_GRID, linewidth=0.8)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9.5, reverse=True)
    for side, spine in axes.spines.items():
        spine.set(visible=side == "bottom", color=_MUTED)
    figure.savefig(path, dpi=150, facecolor="white")
