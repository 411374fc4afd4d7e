"""Measures the speed, error and memory that `tolerance` promises on an H100 or H200.

    python benchmarks/tolerance.py                       every section; it downloads DINOv2-small and Pythia-14m
    python benchmarks/tolerance.py speed errors          those sections
    python benchmarks/tolerance.py curve --plot FILE     speed against tolerance
    python benchmarks/tolerance.py regrouping FILE       one head's tiles before and after regrouping

For a machine with no network, save the inputs beforehand:

    python benchmarks/tolerance.py save DIR
    python benchmarks/tolerance.py --model DIR/dinov2 --pictures DIR/pictures.pt --pythia DIR/pythia.pt

It needs transformers, scikit-image unless the pictures are saved, and matplotlib for a figure. On Hopper, fp4 runs
on the tests' software for Blackwell's instructions, and so needs pytest. The exit status is 1 if a floor is missed or
a section raises. An aim is only reported.
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tolerance_figures as figures
import tolerance_inputs as real
import torch
from activations import fastest_route
from tolerance_inputs import Clip
from torch.nn.functional import cosine_similarity, scaled_dot_product_attention

import anyattn
from anyattn.cli import accuracy, coverage, display, inputs, machine, rivals, timing
from anyattn.cli.inputs import Inputs
from anyattn.cli.shapes import PRESETS, Shape

CAMERA_MOVE = Clip()
OTHER_CLIPS = {
    "half noise": Clip(noise=0.5),
    "coffee": Clip("coffee", frames=48),
    "rocket": Clip("rocket", frames=15, side=37),  # Its last tile is not full.
    "one photograph": Clip("chelsea", frames=1, side=128),
}
LIKE_CAMERA_MOVE, WAN = Shape.of(1, 72, 32768, 64), PRESETS["wan"]
CAUSAL = Shape.of(1, 32, 8192, 128, causal=True)
LARGE, LONG = replace(PRESETS["wan-14b"], structured=True), Shape.of(1, 12, 327600, 128, structured=True)

TOLERANCES, ONLY_REPORTED = (0.01, 0.02, 0.05, 0.1), 0.01
CURVE = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)
WORST_HEAD, LEAST_COSINE, MOST_SCRATCH_MIB = 1.5, 0.994, 512
SMALL_TOKENS = 1100
_SCORES_AT_ONCE = 2**28


class Context:
    """The device, and the inputs that the sections share."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.small = arguments, arguments.small
        self.device = machine.select_device(None)
        # A small call skips tiles only on a forced route.
        self.route = fastest_route(self.device) if self.small else "auto"
        self.judges_speed = self.device.type == "cuda" and not self.small

    @functools.cached_property
    def model(self) -> torch.nn.Module:
        return real.load_dinov2(self.arguments.model, layers=2 if self.small else None).to(self.device)

    @functools.cached_property
    def camera_move(self) -> Inputs:
        return self.activations(CAMERA_MOVE)

    def fit(self, clip: Clip) -> Clip:
        return clip._replace(frames=4, side=17) if self.small else clip

    def frames(self, clip: Clip) -> torch.Tensor:
        picture = real.load_pictures(self.arguments.pictures)[clip.picture]
        return real.frames_of(self.fit(clip), picture.to(self.device))

    def activations(self, clip: Clip) -> Inputs:
        query, key, value = real.all_heads(self.model, self.frames(clip))
        heads = slice(-2 if self.small else 0, None)
        return query[:, heads], key[:, heads], value[:, heads]

    def synthetic(self, shape: Shape) -> Inputs:
        small = replace(shape, heads=2, key_heads=2, queries=SMALL_TOKENS, keys=SMALL_TOKENS)
        return inputs.inputs_for(small if self.small else shape, self.device)

    def settings(self, route: str | None = None) -> AbstractContextManager[object]:
        return anyattn.settings(route=route or self.route, strict=True)


def ours(tensors: Inputs, tolerance: float, precision: str = "fp8", **keywords: object) -> partial[torch.Tensor]:
    return partial(anyattn.attention, *tensors, precision=precision, tolerance=tolerance, **keywords)


def audited(call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, str]:
    """The result, and what ran."""
    with anyattn.audit() as audit:
        result = call()
    entry = audit.calls[-1]
    ran = f"{entry.route} {display.heads(entry.heads) if entry.heads else entry.precision}"
    return result, ran if entry.tiles_kept is None else f"{ran}, {entry.tiles_kept:.1%} kept"


def in_float64(tensors: Inputs, causal: bool = False, scale: float | None = None) -> torch.Tensor:
    """Every row, a few at a time: one head's scores would take 8 GiB."""
    query, key, value = tensors
    queries, keys = query.shape[2], key.shape[2]
    step, parts = _SCORES_AT_ONCE // keys, []
    for rows in (slice(first, first + step) for first in range(0, queries, step)):
        visible = accuracy.causal_mask(queries, keys, query.device, rows) if causal else None
        parts.append(accuracy.reference((query[:, :, rows], key, value), visible, scale))
    return torch.cat(parts, 2)


def size_of(tensors: Inputs) -> str:
    return "x".join(map(str, tensors[0].shape))


def verdict(line: str, met: bool | None) -> bool:
    """Prints a line, and says whether it passes. None is for a figure that is only reported."""
    print(f"{'-' if met is None else 'ok' if met else 'MISSED':<7}{line}", flush=True)
    return met is not False


# Each section yields whether each of its lines passes.


class Speed(NamedTuple):
    name: str
    shape: Shape | None
    """Of Gaussians. None is the camera move."""
    tolerance: float
    rival: str
    floor: float
    aim: float
    route: str | None = None


SPEEDS = (
    Speed("camera move", None, 0.05, "torch", 3.5, 6),
    Speed("camera move", None, 0.02, "torch", 2.2, 3.5),
    Speed("camera move, mma", None, 0.05, "FA2", 3.5, 6, "mma"),
    Speed("Gaussians", WAN, 0.05, "dense fp8", 0.8, 0.95),
    Speed("Gaussians", WAN, 0.01, "torch", 1.0, 1.15),
    Speed("Gaussians, causal", CAUSAL, 0.06, "dense fp8", 0.85, 0.95),
    # The automatic route may find that sampling does not pay, and run the call above exact.
    Speed("the same, wgmma", CAUSAL, 0.06, "dense fp8", 0.85, 0.95, "wgmma"),
)


def speed(context: Context) -> Iterator[bool]:
    """The rival's time over ours, for whole calls in fp8 that take turns."""
    for case in SPEEDS:
        tensors = context.synthetic(case.shape) if case.shape else context.camera_move
        causal = case.shape is not None and case.shape.causal
        call, exact = ours(tensors, case.tolerance, is_causal=causal), partial(rivals.torch_attention, tensors, causal)
        rival = {
            "torch": exact,
            "FA2": partial(rivals.torch_flash_attention, tensors, causal),
            "dense fp8": ours(tensors, 0, is_causal=causal),
        }[case.rival]
        with context.settings(case.route):
            output, ran = audited(call)
            ms = warm_ms({"ours": call, "rival": rival}, context)
        ratio, apart = ms["rival"] / ms["ours"], float(accuracy.head_errors(output, exact().double()).max())
        line = f"{case.name:<18}{size_of(tensors):<16}{case.tolerance:<5} {ratio:5.2f} (at least {case.floor}, aim "
        line += f"{case.aim})  {ms['ours']:.3f} ms, {case.rival} {ms['rival']:.3f}; {ran}; worst head {apart:.2%} off"
        # A wrong result's speed counts for nothing. The second term leaves room for torch's own error.
        right = apart <= WORST_HEAD * case.tolerance + torch.finfo(output.dtype).eps / 2
        yield verdict(line, right and (ratio >= case.floor if context.judges_speed else None))


def warm_ms(calls: dict[object, timing.Work], context: Context, rounds: int | None = None) -> dict[object, float]:
    for call in calls.values():
        call()
    return timing.interleaved_ms(calls, context.device, 1 if context.small else rounds or context.arguments.rounds)


def errors(context: Context) -> Iterator[bool]:
    """Each head's error on all rows against float64, over the tolerance: the mean within 1, the worst within 1.5."""
    yield from _errors("camera move", context.camera_move)
    yield from _errors("heads in pairs", real.in_pairs(context.camera_move))
    for name, clip in OTHER_CLIPS.items():
        yield from _errors(name, context.activations(clip))
    yield from _errors("Gaussians", context.synthetic(WAN))


def _errors(
    name: str, tensors: Inputs, precision: str = "fp8", causal: bool = False, scale: float | None = None
) -> Iterator[bool]:
    expected = in_float64(tensors, causal, scale)
    for tolerance in TOLERANCES:
        output, ran = audited(ours(tensors, tolerance, precision, is_causal=causal, scale=scale))
        over = accuracy.head_errors(output, expected) / tolerance
        line = f"{name:<18}{size_of(tensors):<16}{tolerance:<5} {_mean_and_worst(over)}, {int((over > 1).sum())} over 1"
        met = bool(over.mean() <= 1 and over.max() <= WORST_HEAD)
        yield verdict(f"{line}; {ran}", None if tolerance == ONLY_REPORTED and over.isfinite().all() else met)


def _mean_and_worst(over: torch.Tensor) -> str:
    return f"mean {over.mean():.2f}, worst {over.max():.2f}"


def small_object(context: Context) -> Iterator[bool]:
    """Each head's error on the rows of a small, distinct object, over the tolerance."""
    clip = CAMERA_MOVE._replace(has_object=True)
    tensors, rows = context.activations(clip), real.object_tokens(context.fit(clip)).flatten().to(context.device)
    expected = in_float64(tensors)
    for tolerance in TOLERANCES:
        output, ran = audited(ours(tensors, tolerance))
        on_object = accuracy.head_errors(output[:, :, rows], expected[:, :, rows]) / tolerance
        line = f"{rows.float().mean():.2%} of the tokens  {tolerance:<5} {_mean_and_worst(on_object)}, median "
        line += (
            f"{on_object.median():.2f}; all rows: {_mean_and_worst(accuracy.head_errors(output, expected) / tolerance)}"
        )
        yield verdict(f"{line}; {ran}", None)


def pythia(context: Context) -> Iterator[bool]:
    """As `errors`, on Pythia's last layer. The route is forced, since the automatic one runs so short a call exact."""
    *operands, causal, scale = real.load_pythia(context.arguments.pythia)[-1]
    query, key, value = (tensor.to(context.device) for tensor in operands)
    for precision, place in (("fp8", context.settings(fastest_route(context.device))), ("fp4", with_fp4(context))):
        with place:
            output, ran = audited(ours((query, key, value), 0, precision, is_causal=causal, scale=scale))
            dense = accuracy.head_errors(output, in_float64((query, key, value), causal, scale))
            yield verdict(
                f"{precision} with no tolerance: mean {dense.mean():.1%}, worst {dense.max():.1%}; {ran}", None
            )
            yield from _errors(precision, (query, key, value), precision, causal, scale)


@contextmanager
def with_fp4(context: Context) -> Iterator[None]:
    with context.settings("mma"):
        if coverage.typical_refusal(context.device, machine.card_of(context.device), "mma", "fp4") is None:
            yield
            return
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        from support.targets import EMULATED_120, HOPPER, POSED_120

        if context.device.type == "cuda" and torch.cuda.get_device_capability() != HOPPER:
            raise RuntimeError("fp4 needs compute capability 12.x, or Hopper to run it in software")
        with (POSED_120 if context.device.type == "cuda" else EMULATED_120).entered():
            yield


def features(context: Context) -> Iterator[bool]:
    """The cosine of DINOv2's final features to those of fp32 attention, with every layer under the tolerance."""
    video = context.frames(CAMERA_MOVE)
    exact = real.final_features(context.model, video, scaled_dot_product_attention)
    for tolerance in (0.05,) if context.small else TOLERANCES:

        def attend(*tensors: torch.Tensor, tolerance: float = tolerance) -> torch.Tensor:
            return ours(tuple(tensor.bfloat16() for tensor in tensors), tolerance)()

        found, ran = audited(partial(real.final_features, context.model, video, attend))
        cosines = cosine_similarity(found, exact)
        line = f"{tolerance:<5} mean {cosines.mean():.4f}, first percentile {cosines.quantile(0.01):.4f}; {ran}"
        if tolerance == 0.05:
            yield verdict(f"{line} (at least {LEAST_COSINE})", bool(cosines.mean() >= LEAST_COSINE))
        else:
            yield verdict(line, None)


def memory(context: Context) -> Iterator[bool]:
    """Scratch memory beyond the output, at the size of Wan 14B."""
    tensors = context.synthetic(LARGE)
    call = ours(tensors, 0.05)
    ran, scratch = audited(call)[1], scratch_mib(call, context)
    line = f"synthetic video   {size_of(tensors):<16}0.05  {scratch:.0f} MiB (at most {MOST_SCRATCH_MIB}); {ran}"
    yield verdict(line, scratch <= MOST_SCRATCH_MIB if context.judges_speed else None)


def scratch_mib(call: partial[torch.Tensor], context: Context) -> float:
    """NaN where torch does not track it."""
    output_bytes, peak = call().nbytes, timing.peak_bytes(call, context.device)
    return torch.nan if peak is None else (peak - output_bytes) / 2**20


def long(context: Context) -> Iterator[bool]:
    """Time and memory at ten times Wan's length. The share of tiles is the synthetic video's, and not a model's."""
    tensors = context.synthetic(LONG)
    call, rows = ours(tensors, 0.05), accuracy.spread_rows(tensors[0].shape[2])
    output, ran = audited(call)
    over = accuracy.head_errors(output[:, :, rows], accuracy.sampled_reference(tensors, False, rows=rows)) / 0.05
    calls = {"ours": call, "dense fp8": ours(tensors, 0), "torch": partial(rivals.torch_attention, tensors, False)}
    ms = warm_ms(calls, context, rounds=1)
    line = f"synthetic video   {size_of(tensors):<16}0.05  " + ", ".join(f"{name} {ms[name]:.1f} ms" for name in ms)
    line += f"; scratch {scratch_mib(call, context):.0f} MiB; {ran}; sampled rows: {_mean_and_worst(over)}"
    yield verdict(line, None if over.isfinite().all() else False)


def curve(context: Context) -> Iterator[bool]:
    """torch's time over ours on the camera move, for each tolerance. 0 is the dense call."""
    tensors, precisions = context.camera_move, ("exact", "fp8")
    tolerances = (0, *(CURVE[::3] if context.small else CURVE))
    calls = {(precision, each): ours(tensors, each, precision) for precision in precisions for each in tolerances}
    ms = warm_ms({**calls, "torch": partial(rivals.torch_attention, tensors, False)}, context, rounds=5)
    speedups = {precision: {each: ms["torch"] / ms[precision, each] for each in tolerances} for precision in precisions}
    for (precision, tolerance), call in calls.items():
        line = f"{precision:<6}{tolerance:<6}{speedups[precision][tolerance]:5.2f}  {ms[precision, tolerance]:.3f} ms"
        yield verdict(f"{line}, torch {ms['torch']:.3f}; {audited(call)[1]}", None)
    if path := context.arguments.plot:
        title = f"Speed against tolerance on {machine.device_name(context.device)}"
        figures.draw_speed(speedups, title, f"DINOv2 on a camera move, {size_of(tensors)}, bf16. Whole calls.", path)


SECTIONS = {
    "speed": speed,
    "errors": errors,
    "object": small_object,
    "pythia": pythia,
    "features": features,
    "memory": memory,
    "long": long,
    "curve": curve,
}


def compile_ahead(names: Sequence[str], context: Context) -> None:
    """On threads. Gaussians need the same kernels as the activations."""
    narrow, wide = context.synthetic(LIKE_CAMERA_MOVE), context.synthetic(WAN)
    calls = [ours(narrow, 0.05)] if {"speed", "errors", "object", "features", "curve"}.intersection(names) else []
    if {"speed", "errors", "memory", "long"}.intersection(names):
        calls += [ours(wide, 0.05), ours(wide, 0)]
    if "speed" in names:
        calls += [ours(context.synthetic(CAUSAL), tolerance, is_causal=True) for tolerance in (0.06, 0)]
    if "curve" in names:
        calls += [ours(narrow, 0), ours(narrow, 0, "exact")]
    with context.settings():
        timing.compile_in_parallel(calls)


def parser_for(name: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(name, description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=real.CHECKPOINT, metavar="PATH", help="DINOv2's folder, or its name")
    parser.add_argument("--pictures", type=Path, metavar="FILE", help="the pictures.pt of `save`")
    parser.add_argument("--small", action="store_true", help="tests this script, on two heads of 1,100 tokens or so")
    return parser


def measure(argv: Sequence[str]) -> int:
    parser = parser_for(None)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--pythia", type=Path, metavar="FILE", help="the pythia.pt of `save`, or of activations.py")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where the section `curve` draws")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each side of a ratio")
    arguments = parser.parse_args(argv)
    names = arguments.sections or list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"there is no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    if arguments.plot and "curve" not in names:
        parser.error("--plot needs the section curve")

    start, context, failed = time.perf_counter(), context_for(parser, arguments), []
    print(machine.headline(context.device) + ("" if context.judges_speed else ": no time or memory is judged"))
    compile_ahead(names, context)
    for name in names:
        print(f"\n{name}, from {time.perf_counter() - start:.0f} s. {SECTIONS[name].__doc__}", flush=True)
        try:
            with context.settings():
                passed = list(SECTIONS[name](context))
        except Exception:  # The other sections may still run.
            traceback.print_exc(limit=-3, file=sys.stdout)
            passed = [False]
        if not all(passed):
            failed.append(name)
    print(f"\n{len(failed)} of {len(names)} failed in {time.perf_counter() - start:.0f} s", *failed)
    return 1 if failed else 0


def context_for(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Context:
    context = Context(arguments)
    if why := machine.why_no_kernels(machine.card_of(context.device)):
        parser.error(why)
    return context


def regrouping(argv: Sequence[str]) -> int:
    parser = parser_for("tolerance.py regrouping")
    parser.add_argument("file", type=Path)
    parser.add_argument("--head", type=int, help="among all the layers' (default: the median in tiles needed after)")
    arguments = parser.parse_args(argv)
    # Few enough tiles to tell apart in the picture.
    clip, context = Clip(frames=16, side=24), context_for(parser, arguments)
    heads = list(zip(*(tensor.split(1, 1) for tensor in context.activations(clip)), strict=True))
    numbers = range(len(heads)) if arguments.head is None else [arguments.head]
    after = {number: figures.tile_mass(heads[number], figures.kernel_order(heads[number])) for number in numbers}
    number = sorted(after, key=lambda number: figures.share_needed(after[number]))[len(after) // 2]
    subtitle = f"DINOv2 on a camera move of {context.fit(clip).frames} frames, {heads[0][0].shape[2]:,} tokens."
    figures.draw_regrouping(figures.tile_mass(heads[number], slice(None)), after[number], subtitle, arguments.file)
    print(f"{arguments.file}: head {number} of 0 to {len(heads) - 1}")
    return 0


def save(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("tolerance.py save")
    parser.add_argument("folder", type=Path)
    real.save(parser.parse_args(argv).folder)
    return 0


def main(argv: Sequence[str]) -> int:
    commands = {"regrouping": regrouping, "save": save}
    return commands[argv[0]](argv[1:]) if argv and argv[0] in commands else measure(argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
