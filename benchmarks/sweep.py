"""Times the automatic route against torch over lengths, head dims and kinds of call.

    python benchmarks/sweep.py
    python benchmarks/sweep.py causal x64          the shapes whose names contain any of these words
    python benchmarks/sweep.py --forced FILE       also the card's own kernels in each precision, with all times as JSON

Each figure is torch's time over ours, for whole calls. The exit status is 1 if an automatic one is below 0.95 and more
than 10 us behind, or if a call raises. Without a GPU the shapes run small, which tests this script and judges nothing.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn.cli import display, inputs, machine, timing
from anyattn.cli.shapes import Shape, to_json

LEAST_SPEEDUP, SLACK_MS = 0.95, 0.010
# A few rounds are noisier than the margin, so a row that seems slow is timed again with this many times the rounds.
_RETRY_FACTOR = 5


def self_attention(head_dim: int, lengths: Sequence[int], dtype: str = "bf16", causal: bool = False) -> Iterator[Shape]:
    """Heads enough to fill a large GPU, and no more."""
    for tokens in lengths:
        heads = max(2, min(48, 196608 // tokens))
        yield Shape.of(1, heads // 2 if dtype == "fp32" else heads, tokens, head_dim, dtype, causal=causal)


SHAPES = [
    *self_attention(128, (128, 512, 1024, 2048, 4096, 8192, 32768, 131072)),
    *self_attention(128, (512, 2048, 4096, 8192, 32768), causal=True),
    *self_attention(64, (128, 1024, 4096, 16384, 131072)),
    *self_attention(64, (1024, 4096, 16384), causal=True),
    *(shape for head_dim in (40, 80, 96, 160, 256) for shape in self_attention(head_dim, (1024, 4096, 16384))),
    *(shape for head_dim in (40, 80, 96, 160, 256) for shape in self_attention(head_dim, (8192,), causal=True)),
    *(shape for head_dim in (32, 192) for shape in self_attention(head_dim, (4096,))),
    *(shape for head_dim in (32, 64, 128) for shape in self_attention(head_dim, (1024, 4096), "fp16")),
    # Too few tiles to fill the SMs evenly.
    *(Shape.of(1, heads, tokens, 128) for heads, tokens in ((8, 2048), (8, 4096), (24, 4608), (2, 16384))),
    # Cross-attention to a text.
    *(Shape.of(2, 8, queries, head_dim, keys=77) for queries, head_dim in ((4096, 40), (4096, 64), (256, 160))),
    *(Shape.of(1, 12, queries, head_dim, keys=512) for queries, head_dim in ((16384, 64), (4096, 128), (131072, 128))),
    *(Shape.of(1, 12, 16384, head_dim, "fp16", keys=512) for head_dim in (64, 128)),
    # Decoding.
    *(Shape.of(1, 32, 1, 128, keys=keys, key_heads=8) for keys in (128, 4096, 131072)),
    Shape.of(32, 32, 1, 128, keys=4096, key_heads=8),
    Shape.of(1, 32, 1, 128, keys=32768),
    Shape.of(4, 64, 1, 64, keys=32768, key_heads=8),
    Shape.of(4, 8, 1, 256, keys=8192, key_heads=4),
    *self_attention(64, (128, 512, 4096), "fp32"),
    *self_attention(128, (256, 1024, 4096), "fp32"),
    *self_attention(128, (2048,), "fp32", causal=True),
    *self_attention(256, (2048,), "fp32"),
    Shape.of(2, 8, 4096, 64, "fp32", keys=77),
    Shape.of(1, 32, 1, 128, "fp32", keys=32768),
]


class Contender:
    """One of anyattn's calls, with the route that it runs under."""

    def __init__(self, tensors: inputs.Inputs, shape: Shape, precision: str, route: str) -> None:
        self.route, self.precision = route, precision
        self.name = f"{route} {precision}"
        keywords = {"precision": precision, "is_causal": shape.causal, "enable_gqa": shape.grouped}
        self.attend = partial(anyattn.attention, *tensors, **keywords)
        # Created once, so that the microseconds that creating it takes stay out of the timed calls.
        self._settings = anyattn.settings(route=route, strict=True)
        with self._settings:
            self.choice = anyattn.explain(*tensors, **keywords)

    def __call__(self) -> object:
        with self._settings:
            return self.attend()


class Row:
    def __init__(self, shape: Shape, routes: Sequence[str], device: torch.device) -> None:
        self.shape, self._device = shape, device
        fitted = shape if device.type == "cuda" else shape.shrunk()
        tensors = inputs.gaussians(fitted, device)
        precisions = ("exact", "fp16", "int8", "fp8") if shape.dtype == "fp32" else ("exact", "int8", "fp8")
        self.rival = partial(scaled_dot_product_attention, *tensors, is_causal=shape.causal, enable_gqa=shape.grouped)
        self.contenders = [Contender(tensors, fitted, precision, route) for route in routes for precision in precisions]
        self.times: dict[str, float] = {}

    def measure(self, rounds: int) -> None:
        calls: dict[str, timing.Work] = {"torch": self.rival}
        calls |= {each.name: each.attend if each.route == "auto" else each for each in self.contenders}
        for call in calls.values():
            call()
        self.times = timing.interleaved_ms(calls, self._device, rounds, turn_ms=4.0)

    def is_slow(self, contender: Contender) -> bool:
        ours, theirs = self.times[contender.name], self.times["torch"]
        judged = contender.route == "auto" and self._device.type == "cuda"
        return judged and theirs / ours < LEAST_SPEEDUP and ours - theirs > SLACK_MS

    def __str__(self) -> str:
        cells = [f"{self.shape!s:<50}{1000 * self.times['torch']:>8.0f} us"]
        for contender in self.contenders:
            speedup, choice = self.times["torch"] / self.times[contender.name], contender.choice
            ran = "torch" if choice.route == "torch" else choice.precision
            name = f"{contender.precision}>{ran:<5}" if contender.route == "auto" else contender.name
            cells.append(f"{name} {speedup:.2f}{' SLOW' if self.is_slow(contender) else ''}")
        return " | ".join(cells)

    def report(self) -> dict[str, object]:
        choices = {contender.name: asdict(contender.choice) for contender in self.contenders}
        return {"name": str(self.shape), "shape": to_json(self.shape), "milliseconds": self.times, "choices": choices}


def compile_kernels(rows: Sequence[Row], routes: Sequence[str]) -> None:
    # The route is a setting of the whole process, so the threads take one route at a time.
    for route in reversed(routes):
        chosen = [each for row in rows for each in row.contenders if each.route == route]
        with anyattn.settings(route=route):
            timing.compile_in_parallel(each.attend for each in chosen if each.choice.route != "torch")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="parts of the names to measure")
    parser.add_argument("--forced", type=Path, metavar="FILE", help="also time the forced route, and write JSON here")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each call")
    parser.add_argument("--cpu", action="store_true", help="run small on the CPU, even with a GPU at hand")
    arguments = parser.parse_args(argv)
    shapes = [shape for shape in SHAPES if any(word in str(shape) for word in arguments.words or [""])]
    if not shapes:
        parser.error(f"no name contains {' or '.join(arguments.words)}")

    start, device = time.perf_counter(), machine.select_device("cpu" if arguments.cpu else None)
    card = machine.card_of(device)
    own_route = "torch" if card is None else card.arch.routes[0]
    routes = ["auto", own_route] if arguments.forced else ["auto"]
    print(machine.headline(device) + ("" if card else ": small shapes, and no figure is judged"))
    rows = [Row(shape, routes, device) for shape in shapes]
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(compile_kernels, rows, routes)
        # cuDNN builds a plan for each new shape and caches it per thread, so torch is warmed up on this one.
        for row in rows:
            row.rival()
        compiled.result()
    print(f"compiled after {time.perf_counter() - start:.1f} s", flush=True)

    failed = 0
    anyattn.settings(route="auto", strict=True)
    for row in rows:
        try:
            row.measure(arguments.rounds)
            if any(map(row.is_slow, row.contenders)):
                row.measure(_RETRY_FACTOR * arguments.rounds)
        except Exception as error:
            print(f"{row.shape!s:<50} ERROR {display.one_line(error)}", flush=True)
            failed += 1
            continue
        print(row, flush=True)
        failed += any(map(row.is_slow, row.contenders))
    if arguments.forced:
        report = machine.report_header(device) | {"rows": [row.report() for row in rows]}
        arguments.forced.write_text(json.dumps(report, indent=1), encoding="utf-8")
    print(f"{failed} of {len(rows)} failed in {time.perf_counter() - start:.1f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
