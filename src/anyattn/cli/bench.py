"""`anyattn bench`: whole calls of anyattn, torch and other libraries, timed in interleaved rounds."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

import anyattn
from anyattn.cli import accuracy, coverage, display, flex, machine, plot, rivals, timing
from anyattn.cli.arguments import UsageError
from anyattn.cli.inputs import inputs_for, random_blocks
from anyattn.cli.shapes import DEFAULT_PRESETS, DEFAULT_TOLERANCE, PLOTTED, PRESETS, Shape, to_json

_TAKE_BLOCKS = ("anyattn", "flex")


@dataclass
class Result:
    """One library's result on one shape. What could not be measured is None."""

    library: str
    precision_asked: str | None = None
    route: str | None = None
    precision: str | None = None
    reason: str | None = None
    milliseconds: float | None = None
    tflops: float | None = None
    speedup: float | None = None
    """torch's time over this one's."""
    peak_bytes: int | None = None
    relative_l2: float | None = None
    failure: str | None = None
    tolerance: float | None = None
    tiles_kept: float | None = None
    heads: dict[str, int] | None = None
    """Under a tolerance, how many heads ran in each precision."""

    @property
    def name(self) -> str:
        dense = self.library if self.precision_asked is None else f"{self.library} {self.precision_asked}"
        return _within(dense, self.tolerance)


@dataclass
class Benchmark:
    preset: str | None
    shape: Shape
    results: list[Result]
    failure: str | None = None

    @property
    def failed(self) -> bool:
        """Only anyattn's failures affect the exit status."""
        return self.failure is not None or any(result.failure for result in self.results if result.library == "anyattn")


def run(arguments: Namespace) -> int:
    device = machine.select_device(arguments.device)
    shapes = _shapes(arguments, device)
    if arguments.plot:
        if any(_tolerances(arguments, shape) for _, shape in shapes):
            raise UsageError("--plot has no line for a tolerance: add --tolerance 0, and no other")
        plot.check(arguments.plot, [shape for _, shape in shapes])
    benchmarks = []
    forced = anyattn.settings(route=arguments.route) if arguments.route else nullcontext()
    # Some rivals print, which would spoil the JSON.
    with forced, redirect_stdout(sys.stderr), display.progress(len(shapes) + 1) as step:
        step("looking for rivals")
        loaded, unusable = _load_rivals(arguments.rival)
        with_flex = "none" not in (arguments.rival or ())
        for preset, shape in shapes:
            step(f"compiling and timing {preset or shape}")
            precisions = list(dict.fromkeys(arguments.precision or _default_precisions(shape, device)))
            ours = [
                Result("anyattn", precision, tolerance=tolerance)
                for tolerance in (None, *_tolerances(arguments, shape))
                for precision in precisions
            ]
            try:
                results = _measure(shape, ours, loaded, with_flex, device, arguments.rounds)
                benchmarks.append(Benchmark(preset, shape, results))
            except Exception as error:  # Such as running out of memory. The next shape may still fit.
                benchmarks.append(Benchmark(preset, shape, [], display.one_line(error)))

    notes = _notes(device, shrunk=bool(arguments.preset or not arguments.shape))
    report = machine.report_header(device)
    report |= {"notes": notes, "unusable_rivals": unusable, "benchmarks": [to_json(each) for each in benchmarks]}
    if arguments.json:
        display.print_json(report)
    else:
        print(machine.headline(device), *notes, *(f"{name}: {why}" for name, why in unusable.items()), sep="\n")
        _print_tables(benchmarks)
    if arguments.plot:
        plot.save(report, arguments.plot)
    return int(any(benchmark.failed for benchmark in benchmarks))


def _shapes(arguments: Namespace, device: torch.device) -> list[tuple[str | None, Shape]]:
    presets = arguments.preset or (() if arguments.shape or arguments.plot else DEFAULT_PRESETS)
    named: list[tuple[str | None, Shape]] = [
        (name, PRESETS[name].shrunk() if device.type == "cpu" else PRESETS[name]) for name in presets
    ]
    named += [(None, Shape.of(*dimensions)) for dimensions in arguments.shape or ()]
    if not named:
        named = [(None, _scaled_down(shape) if device.type == "cpu" else shape) for shape in PLOTTED]
    given = {field: getattr(arguments, field) for field in ("keys", "key_heads", "dtype", "causal", "structured")}
    if _lacks_bf16(device):
        named = [(name, replace(shape, dtype="fp16") if shape.dtype == "bf16" else shape) for name, shape in named]
    changes = {field: value for field, value in given.items() if value is not None}
    named = [(name, replace(shape, **changes)) for name, shape in named]
    for name, shape in named:
        if shape.heads % shape.key_heads:
            raise UsageError(
                f"--key-heads {shape.key_heads} does not divide the {shape.heads} heads of {name or shape}"
            )
        if shape.tile is not None and (shape.causal or shape.keys % shape.tile):
            raise UsageError(f"{name} takes no --causal, and only --keys that {shape.tile} divides")
    return named


def _lacks_bf16(device: torch.device) -> bool:
    """Whether torch would take quadratic memory in bf16, and so be no rival."""
    card = machine.card_of(device)
    return card is not None and "bf16_mma" in card.arch.lacks


def _scaled_down(shape: Shape) -> Shape:
    """Small enough for a CPU. `shrunk` alone would give all the plotted shapes the same length."""
    return replace(shape.shrunk(), queries=shape.queries // 128, keys=shape.keys // 128)


def _tolerances(arguments: Namespace, shape: Shape) -> list[float]:
    default = [DEFAULT_TOLERANCE] if shape.structured else []
    return [tolerance for tolerance in dict.fromkeys(arguments.tolerance or default) if tolerance]


def _default_precisions(shape: Shape, device: torch.device) -> tuple[str, ...]:
    everywhere = ("exact", "fp16", "int8", "fp8") if shape.dtype == "fp32" else ("exact", "int8", "fp8")
    lacks_fp4 = shape.head_dim > 128 or coverage.typical_refusal(device, machine.card_of(device), "mma", "fp4")
    return everywhere if lacks_fp4 else (*everywhere, "fp4")


def _load_rivals(asked: Sequence[str] | None) -> tuple[dict[str, rivals.Attend], dict[str, str]]:
    """The rivals that import, and what is wrong with the others. One that is absent counts only if it was asked for."""
    loaded, unusable = {}, {}
    for name in asked or rivals.LIBRARIES:
        try:
            attend = None if name == "none" else rivals.load(name)
        except Exception as error:
            unusable[name] = f"installed, but it does not import: {display.one_line(error)}"
            continue
        if attend is not None:
            loaded[name] = attend
        elif asked and name != "none":
            unusable[name] = "not installed"
    return loaded, unusable


def _measure(
    shape: Shape,
    ours: Sequence[Result],
    loaded: Mapping[str, rivals.Attend],
    with_flex: bool,
    device: torch.device,
    rounds: int,
) -> list[Result]:
    inputs, blocks = inputs_for(shape, device), random_blocks(shape, device)
    rows = accuracy.spread_rows(shape.queries) if shape.structured else accuracy.LAST_ROWS

    def keywords(result: Result) -> dict[str, Any]:
        # A tolerance of None would take ANYATTN_TOLERANCE.
        allowed = {"precision": result.precision_asked, "tolerance": result.tolerance or 0}
        return {"is_causal": shape.causal, "enable_gqa": shape.grouped, "blocks": blocks, **allowed}

    contenders: list[tuple[Result, Callable[[], torch.Tensor]]] = [
        (Result("torch"), partial(rivals.torch_attention, inputs, shape.causal)),
        *((result, partial(anyattn.attention, *inputs, **keywords(result))) for result in ours),
        *((Result(name), partial(attend, inputs, shape.causal)) for name, attend in loaded.items()),
    ]
    if blocks is not None and with_flex:
        contenders.append((Result("flex"), flex.rival(inputs, blocks)))

    def shape_for(result: Result) -> Shape:
        return shape if result.library in _TAKE_BLOCKS else replace(shape, tile=None)

    @cache
    def expected(computed: Shape) -> torch.Tensor:
        return accuracy.sampled_reference(inputs, shape.causal, blocks=blocks if computed.tile else None, rows=rows)

    def first_calls(result: Result, call: Callable[[], torch.Tensor]) -> None:
        result.relative_l2 = accuracy.Errors.of(accuracy.sample(call(), rows), expected(shape_for(result))).relative_l2
        result.peak_bytes = timing.peak_bytes(call, device)
        if result.library == "anyattn":
            choice = anyattn.explain(*inputs, **keywords(result))
            result.route, result.precision, result.reason = choice.route, choice.precision, choice.reason
        if result.tolerance:
            with anyattn.audit() as audit:
                call()
            (entry,) = audit.calls
            result.tiles_kept, result.heads = 1.0 if entry.tiles_kept is None else entry.tiles_kept, entry.heads

    timing.compile_in_parallel(call for result, call in contenders if result.library == "anyattn")
    for result, call in contenders:
        _guarded(result, partial(first_calls, result, call))

    working = {result.name: partial(_guarded, result, call) for result, call in contenders if not result.failure}
    times = timing.interleaved_ms(working, device, rounds)
    results = [result for result, _ in contenders]
    for result in results:
        if not result.failure:
            result.milliseconds = times[result.name]
            result.tflops = shape_for(result).operations / result.milliseconds / 1e9
            result.speedup = None if results[0].failure else times["torch"] / result.milliseconds
    return results


def _guarded(result: Result, call: timing.Work) -> None:
    """Records an exception in `result`. A call that worked at first may still run out of memory while it is timed."""
    try:
        call()
    except Exception as error:
        result.failure = display.one_line(error)


def _notes(device: torch.device, shrunk: bool) -> list[str]:
    notes = []
    if device.type == "cpu":
        shapes = " with small shapes" if shrunk else ""
        notes.append(f"No GPU is in use: this ran on the CPU{shapes}, and says nothing of a GPU's speed.")
    if _lacks_bf16(device):
        notes.append("torch has no fused kernel for bf16 on this GPU, so fp16 takes its place unless --dtype is given.")
    if why := machine.why_no_kernels(machine.card_of(device)):
        notes.append(f"No kernels: {why}")
    return notes


def _print_tables(benchmarks: Sequence[Benchmark]) -> None:
    columns = ("", "ran as", "ms", "TFLOPS", "vs torch", "peak MiB", "error")
    for benchmark in benchmarks:
        title = f"{benchmark.preset}: {benchmark.shape}" if benchmark.preset else str(benchmark.shape)
        if benchmark.failure:
            print(f"\n{title}\nfailed: {benchmark.failure}")
            continue
        if any(result.tolerance for result in benchmark.results):
            rows = [_row(result) + _kept(result) for result in benchmark.results]
            display.print_table(title, (*columns, "tiles kept"), rows, text=(0, 1))
            print("Under a tolerance, TFLOPS counts the skipped tiles too.")
        else:
            display.print_table(title, columns, map(_row, benchmark.results), text=(0, 1))
        if benchmark.shape.structured:
            print("These tokens are synthetic. A model's will keep another share of tiles, which anyattn.audit shows.")
        if benchmark.shape.tile is not None:
            print(f"Only {' and '.join(_TAKE_BLOCKS)} skip tiles. The others compute dense attention.")
        for result in benchmark.results:
            if result.failure:
                print(f"{result.name}: {result.failure}")
    if len(benchmarks) > 1:
        _print_summary(benchmarks)
    print("\n'vs torch' is torch's time over this one's, for whole calls. Peak memory includes the output.")
    print(
        f"The error is relative L2 against float64, on the last {accuracy.SAMPLED_QUERIES} queries of Gaussian inputs."
    )
    if any(benchmark.shape.structured for benchmark in benchmarks):
        print("On a synthetic video, those queries are spread over all the frames.")


def _row(result: Result) -> list[str]:
    if result.failure:
        return [result.name, "did not run"]
    precisions = display.heads(result.heads) if result.heads else result.precision
    return [
        result.name,
        f"{result.route} {precisions}" if result.route else "",
        f"{result.milliseconds:.3f}",
        f"{result.tflops:.4g}",
        _ratio(result.speedup),
        "-" if result.peak_bytes is None else f"{result.peak_bytes / 2**20:.1f}",
        display.percent(result.relative_l2),
    ]


def _kept(result: Result) -> list[str]:
    return [display.percent(result.tiles_kept)] if result.tolerance and not result.failure else []


def _print_summary(benchmarks: Sequence[Benchmark]) -> None:
    speedups: list[tuple[str, dict[str, float | None]]] = []
    for benchmark in benchmarks:
        label, results = benchmark.preset or str(benchmark.shape), benchmark.results[1:]
        # A tolerance gets a row, since a column for each would not fit in a terminal.
        for tolerance in dict.fromkeys([None, *(result.tolerance for result in results)]):
            row = {
                each.precision_asked or each.library: each.speedup for each in results if each.tolerance == tolerance
            }
            speedups.append((_within(label, tolerance), row))
    names = list(dict.fromkeys(name for _, row in sorted(speedups, key=lambda pair: -len(pair[1])) for name in row))
    rows = [[label, *(_ratio(row.get(name)) for name in names)] for label, row in speedups]
    display.print_table("Speed against torch", ["", *names], rows)


def _within(name: str, tolerance: float | None) -> str:
    return f"{name} within {tolerance}" if tolerance else name


def _ratio(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"
