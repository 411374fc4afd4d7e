"""Measures the speed, memory and start-up figures that anyattn promises on an H100 or H200.

    python benchmarks/targets.py               all of them
    python benchmarks/targets.py masks fp8     those whose names contain any of these words
    python benchmarks/targets.py --list

The exit status is 1 if a figure is missed, a result is wrong or a case raises. Without a GPU the cases run small on
the torch route, which tests this script and judges no figure.
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn._core import runner_cache
from anyattn._jit import devices
from anyattn._spec.precisions import PRECISIONS
from anyattn.cli import accuracy, display, flex, inputs, machine, rivals, timing
from anyattn.cli.shapes import PRESETS, Shape

WAN, SHARP = PRESETS["wan"], PRESETS["sharp"]
MEDIUM = Shape.of(2, 24, 4096, 128)
MEDIUM_CAUSAL = Shape.of(2, 24, 4096, 128, causal=True)
MEDIUM_FP16 = Shape.of(2, 24, 4096, 128, "fp16")
MEDIUM_FP32 = Shape.of(2, 24, 4096, 128, "fp32")
CROSS = Shape.of(1, 12, 32760, 128, keys=512)
SPARSE_64, SPARSE_128 = PRESETS["sparse-64"], PRESETS["sparse-128"]
VAE = Shape.of(1, 1, 16384, 512)
CHILD_SECONDS = 60


class Context:
    """The device, and the tensors and rivals that the cases share on it."""

    def __init__(self, device: torch.device, rounds: int, cleanup: ExitStack) -> None:
        self.device, self.rounds, self.cleanup = device, rounds, cleanup
        self.on_gpu = device.type == "cuda"
        self.tensors = functools.cache(lambda shape: inputs.gaussians(self.fit(shape), device))
        self.blocks = functools.cache(lambda shape: inputs.random_blocks(self.fit(shape), device))
        self.flex = functools.cache(lambda shape: flex.rival(self.tensors(shape), self.blocks(shape)))

    def fit(self, shape: Shape) -> Shape:
        return shape if self.on_gpu else shape.shrunk()

    def route(self, route: str | None) -> str | None:
        return route if self.on_gpu else "torch"

    def settings(self, route: str | None) -> AbstractContextManager[object]:
        return anyattn.settings(route=self.route(route), strict=True)

    def ours(self, shape: Shape, precision: str = "exact", **keywords: object) -> partial[object]:
        keywords |= {"precision": precision, "is_causal": shape.causal, "enable_gqa": shape.grouped}
        return partial(anyattn.attention, *self.tensors(shape), blocks=self.blocks(shape), **keywords)

    def times(self, ours: timing.Work, other: timing.Work) -> tuple[float, float]:
        ours()
        other()
        times = timing.interleaved_ms({"ours": ours, "other": other}, self.device, self.rounds)
        return times["ours"], times["other"]


class Case(NamedTuple):
    """A target with its tensors made."""

    calls: Sequence[partial[object]]
    """Each of anyattn's calls, for compiling ahead. The first is the one whose route is shown."""
    measure: Callable[[], tuple[float, str]]
    """Returns the figure, and a short text with the measurements behind it."""


@dataclass(frozen=True)
class Target:
    name: str
    relation: str
    bound: float
    route: str | None
    build: Callable[[Context], Case]

    def is_met(self, figure: float) -> bool:
        return figure >= self.bound if self.relation == ">=" else figure <= self.bound


# Masks

Mask = Callable[[Shape, torch.device], torch.Tensor]


def key_padding(shape: Shape, device: torch.device) -> torch.Tensor:
    valid = torch.tensor([shape.keys, shape.keys * 3900 // 4096], device=device)
    return torch.arange(shape.keys, device=device) < valid.view(2, 1, 1, 1)


def random_bool(shape: Shape, device: torch.device) -> torch.Tensor:
    return torch.rand(2, 1, shape.queries, shape.keys, generator=inputs.generator(device), device=device) < 0.5


def additive(shape: Shape, device: torch.device) -> torch.Tensor:
    return torch.randn(1, 1, shape.queries, shape.keys, generator=inputs.generator(device), device=device).bfloat16()


# Kinds of case


def speedup(context: Context, shape: Shape, precision: str, mask: Mask | None = None, flash: bool = False) -> Case:
    """The rival's time over ours. The rival is torch, its FlashAttention 2 backend, or for tiles FlexAttention."""
    tensors, attn_mask = context.tensors(shape), mask and mask(context.fit(shape), context.device)
    ours = context.ours(shape, precision, attn_mask=attn_mask)
    if shape.tile is not None:
        name, rival = "Flex", context.flex(shape)
    elif flash:
        name, rival = "FA2", partial(rivals.torch_flash_attention, tensors, shape.causal)
    else:
        keywords = {"is_causal": shape.causal, "enable_gqa": shape.grouped}
        name, rival = "torch", partial(scaled_dot_product_attention, *tensors, attn_mask, **keywords)

    def measure() -> tuple[float, str]:
        our_ms, rival_ms = context.times(ours, rival)
        tflops = context.fit(shape).operations / our_ms / 1e9
        error = accuracy.Errors.of(ours(), rival().double()).relative_l2
        detail = f"{our_ms:.3f} ms ({tflops:.0f} TFLOPS), {name} {rival_ms:.3f}"
        detail += f", results {display.percent(error)} apart"
        # A wrong result's speed counts for nothing. The second term leaves room for the rival's own error.
        if not error <= PRECISIONS[precision].error_limit + max(torch.finfo(tensors[0].dtype).eps, 1e-4):
            raise RuntimeError(f"wrong result: {detail}")
        return rival_ms / our_ms, detail

    return Case([ours], measure)


def as_on_windows(context: Context, capability: tuple[int, int] | None = None) -> Case:
    """`speedup` at Flux's shape with torch's FlashAttention and cuDNN off. `capability` fakes another GPU."""
    case = speedup(context, Shape.of(1, 24, 4608, 128), "exact")

    def measure() -> tuple[float, str]:
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
            if capability and (real := devices.device_for(context.device)):
                fake = mock.Mock(wraps=real, card=replace(real.card, capability=capability), driver_version=0)
                stack.enter_context(mock.patch.object(devices, "device_for", return_value=fake))
                stack.callback(runner_cache.clear)
                runner_cache.clear()
            figure, detail = case.measure()
            return figure, f"{choice_of(case)}, {detail}"

    return Case([], measure)


def share_of_dense_time(context: Context, shape: Shape, **keywords: object) -> Case:
    ours, dense = context.ours(shape, **keywords), context.ours(shape)

    def measure() -> tuple[float, str]:
        our_ms, dense_ms = context.times(ours, dense)
        return our_ms / dense_ms, f"{our_ms:.3f} ms, dense {dense_ms:.3f}"

    return Case([ours, dense], measure)


def padding_cost(context: Context) -> Case:
    return share_of_dense_time(context, MEDIUM, attn_mask=key_padding(context.fit(MEDIUM), context.device))


def window_cost(context: Context) -> Case:
    shape = Shape.of(1, 12, 32768, 128)
    half = context.fit(shape).keys // 64
    return share_of_dense_time(context, shape, window=(half, half - 1))


def varlen_rate(context: Context) -> Case:
    """The TFLOPS of a varlen call on sixteen sequences of 100 to 8,000 tokens, over those of a dense call."""
    shortest, longest = (100, 8000) if context.on_gpu else (2, 62)
    lengths = [shortest + (longest - shortest) * (7 * index % 16) // 15 for index in range(16)]
    dense_shape = context.fit(MEDIUM)
    tensors = inputs.gaussians(Shape.of(1, dense_shape.heads, sum(lengths), dense_shape.head_dim), context.device)
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=context.device)
    packed = (tensor[0].transpose(0, 1).contiguous() for tensor in tensors)
    ours = partial(anyattn.varlen_attention, *packed, starts, starts, longest, longest, precision="exact")
    dense = context.ours(MEDIUM)
    operations = sum(Shape.of(1, dense_shape.heads, length, dense_shape.head_dim).operations for length in lengths)

    def measure() -> tuple[float, str]:
        our_ms, dense_ms = context.times(ours, dense)
        rate, dense_rate = operations / our_ms / 1e9, dense_shape.operations / dense_ms / 1e9
        return rate / dense_rate, f"{rate:.0f} TFLOPS, dense {dense_rate:.0f}"

    return Case([ours, dense], measure)


def sparse_rate(context: Context, shape: Shape) -> Case:
    """The TFLOPS on the kept tiles, over those of a dense call on the same tensors."""
    ours = context.ours(shape)
    dense = partial(ours, blocks=None)

    def measure() -> tuple[float, str]:
        our_ms, dense_ms = context.times(ours, dense)
        rate = context.fit(shape).operations / our_ms / 1e9
        dense_rate = replace(context.fit(shape), tile=None).operations / dense_ms / 1e9
        return rate / dense_rate, f"{rate:.0f} TFLOPS, dense {dense_rate:.0f}"

    return Case([ours, dense], measure)


def decoding_rate(context: Context) -> Case:
    """The bandwidth at which K and V are read, over that of a device copy, counting its reads and writes."""
    shape = Shape.of(4, 32, 1, 128, keys=32768, key_heads=8)
    query, key, _ = context.tensors(shape)
    ours = context.ours(shape, sinks=torch.zeros(query.shape[1], device=context.device))
    copy = partial(torch.empty_like(key).copy_, key)

    def measure() -> tuple[float, str]:
        our_ms, copy_ms = context.times(ours, copy)
        rate, copy_rate = (2 * key.nbytes / milliseconds / 1e6 for milliseconds in (our_ms, copy_ms))
        return rate / copy_rate, f"{rate:.0f} GB/s, copy {copy_rate:.0f}"

    return Case([ours], measure)


def scratch_mib(context: Context, shape: Shape, precision: str, mask: Mask | None = None) -> Case:
    ours = context.ours(shape, precision, attn_mask=mask and mask(context.fit(shape), context.device))
    output_bytes = context.tensors(shape)[0].nbytes

    def measure() -> tuple[float, str]:
        ours()
        peak = timing.peak_bytes(ours, context.device) or output_bytes
        return (peak - output_bytes) / 2**20, f"MiB beyond the output's {output_bytes / 2**20:.0f}"

    return Case([ours], measure)


def host_time(context: Context) -> Case:
    shape = Shape.of(1, 2, 128 if context.on_gpu else 8, 128)
    ours = partial(anyattn.attention, *context.tensors(shape), precision="exact")
    rival = partial(scaled_dot_product_attention, *context.tensors(shape))

    def measure() -> tuple[float, str]:
        ours()
        rival()
        times = timing.interleaved_host_us({"ours": ours, "torch": rival}, context.device, context.rounds)
        return times["ours"] / times["torch"], f"{times['ours']:.1f} us, torch {times['torch']:.1f}"

    return Case([ours], measure)


class FirstCall:
    """A child process that has loaded torch, and waits to make its first call: fp8, which has the most kernels."""

    def __init__(self, context: Context, cache: str) -> None:
        script = Path(__file__).with_name("first_call.py")
        arguments = [str(context.device), str(context.route("wgmma")), "fp8", "4096" if context.on_gpu else "64"]
        # NVRTC also caches in the driver's compute cache, which would make a cold compile look warm.
        environment = os.environ | {"ANYATTN_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            [sys.executable, script, *arguments], stdin=pipe, stdout=pipe, env=environment, text=True
        )
        self._child = context.cleanup.enter_context(child)
        context.cleanup.callback(child.kill)

    @functools.cached_property
    def seconds(self) -> float:
        answer, _ = self._child.communicate("go\n", timeout=CHILD_SECONDS)
        if self._child.returncode:
            raise RuntimeError(f"the child process ended with status {self._child.returncode}")
        return float(answer)


@functools.cache
def first_calls(context: Context) -> tuple[FirstCall, FirstCall]:
    """Two processes with one new cache, which the first fills for the second."""
    cache = context.cleanup.enter_context(tempfile.TemporaryDirectory())
    return FirstCall(context, cache), FirstCall(context, cache)


def first_call_seconds(context: Context, cached: bool) -> Case:
    cold, warm = first_calls(context)

    def measure() -> tuple[float, str]:
        cold_seconds = cold.seconds  # which fills the cache
        return warm.seconds if cached else cold_seconds, "seconds from `import anyattn` to the first fp8 result"

    return Case([], measure)


def at_least(bound: float, name: str, route: str | None, build: Callable[..., Case], *given: object, **more: object):
    return Target(name, ">=", bound, route, lambda context: build(context, *given, **more))


def at_most(bound: float, name: str, route: str | None, build: Callable[..., Case], *given: object, **more: object):
    return Target(name, "<=", bound, route, lambda context: build(context, *given, **more))


TARGETS = [
    at_least(1.05, "dense/wan-exact", "wgmma", speedup, WAN, "exact"),
    at_least(1.2, "dense/wan-int8", "wgmma", speedup, WAN, "int8"),
    at_least(1.6, "dense/wan-fp8", "wgmma", speedup, WAN, "fp8"),
    at_least(1.0, "dense/4096-exact", "wgmma", speedup, MEDIUM, "exact"),
    at_least(1.0, "dense/4096-causal", "wgmma", speedup, MEDIUM_CAUSAL, "exact"),
    at_least(1.15, "dense/4096-fp8", "wgmma", speedup, MEDIUM_FP16, "fp8"),
    at_least(0.95, "dense/sdxl-fp8", None, speedup, PRESETS["sdxl"], "fp8"),
    at_least(0.95, "dense/cross-fp8", None, speedup, CROSS, "fp8"),
    # No slower than torch. This may be torch's own kernel, so the bound leaves room for the timer's noise.
    at_least(0.98, "dense/vae", None, speedup, VAE, "exact"),
    at_least(1.0, "mma/4096-exact", "mma", speedup, MEDIUM, "exact", flash=True),
    at_least(1.35, "mma/wan-int8", "mma", speedup, WAN, "int8", flash=True),
    at_most(1.1, "mma/padding-cost", "mma", padding_cost),
    at_least(2.0, "fp32/sharp-exact", None, speedup, SHARP, "exact"),
    at_least(3.2, "fp32/4096-exact", None, speedup, MEDIUM_FP32, "exact"),
    at_least(1.7, "fp32/4096-exact-mma", "mma", speedup, MEDIUM_FP32, "exact"),
    at_least(4.0, "fp32/sharp-fp16", None, speedup, SHARP, "fp16"),
    at_least(1.4, "masks/padding-exact", None, speedup, MEDIUM, "exact", key_padding),
    at_least(1.55, "masks/padding-fp8", None, speedup, MEDIUM, "fp8", key_padding),
    at_least(1.2, "masks/bool", None, speedup, MEDIUM, "exact", random_bool),
    at_least(1.1, "masks/additive", None, speedup, MEDIUM, "exact", additive),
    at_most(0.1, "walks/window", "wgmma", window_cost),
    at_least(0.8, "walks/packed", "wgmma", varlen_rate),
    at_least(0.6, "walks/decoding", None, decoding_rate),
    at_least(1.3, "sparse/64-exact", "wgmma", speedup, SPARSE_64, "exact"),
    at_least(1.3, "sparse/128-exact", "wgmma", speedup, SPARSE_128, "exact"),
    at_least(1.9, "sparse/64-fp8", "wgmma", speedup, SPARSE_64, "fp8"),
    at_least(0.85, "sparse/128-mma-rate", "mma", sparse_rate, SPARSE_128),
    at_most(512, "memory/wan-14b-exact", "wgmma", scratch_mib, PRESETS["wan-14b"], "exact"),
    at_most(512, "memory/wan-14b-int8", "wgmma", scratch_mib, PRESETS["wan-14b"], "int8"),
    at_most(512, "memory/wan-14b-fp8", "wgmma", scratch_mib, PRESETS["wan-14b"], "fp8"),
    # No scratch may have the size of the score matrix: one byte for each score would be 16 MiB.
    at_most(8, "memory/padding", None, scratch_mib, MEDIUM, "exact", key_padding),
    at_most(8, "memory/bool", None, scratch_mib, MEDIUM, "exact", random_bool),
    at_most(8, "memory/additive", None, scratch_mib, MEDIUM, "exact", additive),
    at_least(1.8, "windows/flux", None, as_on_windows),
    at_least(1.8, "windows/flux-as-8.9", None, as_on_windows, (8, 9)),
    at_most(1.3, "host/automatic", None, host_time),
    at_most(1.3, "host/torch", "torch", host_time),
    at_most(1.3, "host/kernel", "wgmma", host_time),
    at_most(5.0, "start/cold", "wgmma", first_call_seconds, cached=False),
    at_most(0.3, "start/cached", "wgmma", first_call_seconds, cached=True),
]


def build_and_compile(targets: Sequence[Target], context: Context) -> dict[Target, Case | Exception]:
    def build(target: Target) -> Case | Exception:
        try:
            return target.build(context)
        except Exception as error:
            return error

    # In reverse, so that the child processes load torch while the kernels compile.
    cases = {target: build(target) for target in reversed(targets)}
    # The route is a setting of the whole process, so the threads take one route at a time.
    for route in dict.fromkeys(target.route for target in targets):
        built = [case for target, case in cases.items() if target.route == route and isinstance(case, Case)]
        with context.settings(route):
            timing.compile_in_parallel(call for case in built for call in case.calls)
    return cases


def choice_of(case: Case) -> str:
    if not case.calls or case.calls[0].func is not anyattn.attention:
        return ""
    choice = anyattn.explain(*case.calls[0].args, **case.calls[0].keywords)
    return f"{choice.route} {choice.precision}"


def judge(target: Target, case: Case | Exception, context: Context) -> tuple[bool, str]:
    """Whether the target passed, and its line of the table."""
    bound = f"{target.relation} {target.bound:<5g}"
    try:
        if isinstance(case, Exception):
            raise case
        with context.settings(target.route):
            figure, detail = case.measure()
            ran = choice_of(case)
    except Exception as error:
        return False, f"{target.name:<22}{'-':>8} {bound} ERROR  {display.one_line(error)}"
    verdict = "-" if not context.on_gpu else "ok" if target.is_met(figure) else "MISSED"
    return verdict != "MISSED", f"{target.name:<22}{figure:>8.3f} {bound} {verdict:<6} {ran:<12} {detail}"


def main(argv: Sequence[str] | None = None, table: Sequence[Target] = TARGETS, about: str | None = __doc__) -> int:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="parts of the names to measure")
    parser.add_argument("--list", action="store_true", help="print the names and bounds, and measure nothing")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each side of a ratio")
    parser.add_argument("--cpu", action="store_true", help="run small on the CPU, even with a GPU at hand")
    arguments = parser.parse_args(argv)
    if unknown := [word for word in arguments.words if not any(word in target.name for target in table)]:
        parser.error(f"no name contains {', '.join(unknown)}; see --list")
    targets = [target for target in table if any(word in target.name for word in arguments.words or [""])]
    if arguments.list:
        for target in targets:
            print(f"{target.name:<22}{target.relation} {target.bound:<5g} {target.route or 'automatic'}")
        return 0

    start, failed = time.perf_counter(), []
    with ExitStack() as cleanup:
        context = Context(machine.select_device("cpu" if arguments.cpu else None), arguments.rounds, cleanup)
        print(machine.headline(context.device) + ("" if context.on_gpu else ": small shapes, and no figure is judged"))
        cases = build_and_compile(targets, context)
        print(f"compiled after {time.perf_counter() - start:.1f} s", flush=True)
        for target in targets:
            well, line = judge(target, cases[target], context)
            print(line, flush=True)
            if not well:
                failed.append(target.name)
    print(f"{len(failed)} of {len(targets)} failed in {time.perf_counter() - start:.1f} s", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
