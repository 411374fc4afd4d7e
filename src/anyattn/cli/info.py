"""`anyattn info`: what is installed, and what it can do. Nothing is compiled or launched."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from anyattn._jit import cache, nvrtc
from anyattn._spec.archs import dotted
from anyattn._spec.precisions import PRECISIONS
from anyattn.cli import coverage, display, lasting, machine

Facts = dict[str, Any]


def run(arguments: Namespace) -> int:
    device = machine.select_device(arguments.device)
    card = machine.card_of(device)
    cells = coverage.features_by_precision(device, card)
    facts: Facts = machine.report_header(device) | {
        "cards": [_card(gpu) for gpu in machine.gpus()],
        "nvrtc": _compiler(),
        "cache": _cache(),
        "tuning": machine.tuning(card),
        "stand_ins": lasting.describe(),
        "environment": {name: value for name, value in sorted(os.environ.items()) if name.startswith("ANYATTN_")},
        "no_kernels": machine.why_no_kernels(card),
    }
    if arguments.json:
        features = {name: {precision: asdict(cell) for precision, cell in row.items()} for name, row in cells.items()}
        display.print_json(facts | {"features": features})
    else:
        _print_facts(facts)
        _print_features(facts["device_name"], cells)
    return 0


def _card(device: torch.device) -> Facts:
    card = machine.card_of(device)
    assert card is not None
    return {
        "device": str(device),
        "name": card.name,
        "capability": dotted(card.capability),
        "multiprocessors": card.multiprocessors,
        "driver_cuda": machine.driver_cuda(device),
        "target": card.target,
        "no_kernels": machine.why_no_kernels(card),
    }


def _compiler() -> Facts | None:
    found = nvrtc.find()
    if found is None:
        return None
    return {"version": dotted(found.version), "library": str(found.library), "origin": found.origin}


def _cache() -> Facts:
    folder = cache.folder()
    try:
        sizes = [entry.stat().st_size for entry in folder.iterdir() if entry.is_file()] if folder else []
    except OSError:
        sizes = []
    return {
        "folder": folder and str(folder),
        "writable": folder is not None and _can_be_written(folder.absolute()),
        "entries": len(sizes),
        "bytes": sum(sizes),
    }


def _can_be_written(folder: Path) -> bool:
    try:
        nearest = next((path for path in (folder, *folder.parents) if path.exists()), folder)
        return nearest.is_dir() and os.access(nearest, os.W_OK)
    except OSError:
        return False


def _print_facts(facts: Facts) -> None:
    versions, compiler, stored = facts["versions"], facts["nvrtc"], facts["cache"]
    build = f"CUDA {versions['cuda']}" if versions["cuda"] else "no CUDA in this build"
    lines = [
        ("anyattn", versions["anyattn"]),
        ("torch", f"{versions['torch']} ({'ROCm ' + versions['rocm'] if versions['rocm'] else build})"),
        ("Python", f"{versions['python']} on {versions['system']}"),
        *([(card["device"], _describe_card(card)) for card in facts["cards"]] or [("GPU", "none that torch can use")]),
    ]
    if compiler:
        lines.append(("NVRTC", "{version} at {library} ({origin})".format(**compiler)))
    else:
        lines.append(("NVRTC", f"not found: {nvrtc.remedy()}"))
    if stored["writable"]:
        lines.append(("cache", f"{stored['folder']} ({stored['entries']} entries, {stored['bytes'] / 2**20:.1f} MiB)"))
    else:
        folder = stored["folder"] or "a home folder"
        lines.append(("cache", f"in memory, as {folder} cannot be written: set ANYATTN_CACHE_DIR to keep kernels"))
    lines.append(("tuning", facts["tuning"]))
    lines += [("stand-in", "{name}: {state}".format(**each)) for each in facts["stand_ins"]]
    lines += [("setting", f"{name}={value}") for name, value in facts["environment"].items()]
    for label, text in lines:
        print(f"{label:<9}{text}")


def _describe_card(card: Facts) -> str:
    driver = f", driver for CUDA {card['driver_cuda']}" if card["driver_cuda"] else ""
    kernels = f"no kernels: {card['no_kernels']}" if card["no_kernels"] else f"kernels for {card['target']}"
    return f"{card['name']}, capability {card['capability']}, {card['multiprocessors']} SMs{driver}; {kernels}"


def _print_features(device_name: str, cells: Mapping[str, Mapping[str, coverage.Cell]]) -> None:
    gaps = list(dict.fromkeys(cell.gap for row in cells.values() for cell in row.values() if cell.gap))

    def text(asked: str, cell: coverage.Cell) -> str:
        if cell.gap is None:
            return cell.route
        stand_in = "" if cell.route == "torch" or cell.precision == asked else f" {cell.precision}"
        return f"{cell.route}{stand_in} [{gaps.index(cell.gap) + 1}]"

    rows = [[name, *(text(asked, cell) for asked, cell in row.items())] for name, row in cells.items()]
    title = f"Automatic routes on {device_name}, for {coverage.TYPICAL} but for the row's change"
    display.print_table(title, ["", *PRECISIONS], rows, text=range(len(PRECISIONS) + 1))
    print("\nThe torch route has every feature, and always runs exact.")
    for number, gap in enumerate(gaps, 1):
        print(f"[{number}] {gap.reason}" + (f"\n    Remedy: {gap.remedy}" if gap.remedy else ""))
