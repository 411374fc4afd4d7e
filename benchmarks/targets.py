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


class Stage:
    """The device, and what the cases share on it."""

    def __init__(self, device: torch.device, rounds: int, cleanup: ExitStack) -> None:
        self.device, self.rounds, self.cleanup = device, rounds, cleanup
        self.real = device.type == "cuda"
        self.tensors = functools.cache(lambda shape: inputs.gaussians(self.fit(shape), device))
        self.blocks = functools.cache(lambda shape: inputs.random_blocks(self.fit(shape), device))
        self.flex = functools.cache(lambda shape: flex.rival(self.tensors(shape), self.blocks(shape)))

    def fit(self, shape: Shape) -> Shape:
        return shape if self.real else shape.shrunk()

    def route(self, route: str | None) -> str | None:
        return route if self.real else "torch"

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
    """Gives the figure, and a few words on what it came from."""


@dataclass(frozen=True)
class Target:
    name: str
    relation: str
    bound: float
    route: str | None
    build: Callable[[Stage], Case]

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


def speedup(stage: Stage, shape: Shape, precision: str, mask: Mask | None = None, flash: bool = False) -> Case:
    """The rival's time over ours. The rival is torch, its FlashAttention 2 backend, or for tiles FlexAttention."""
    tensors, attn_mask = stage.tensors(shape), mask and mask(stage.fit(shape), stage.device)
    ours = stage.ours(shape, precision, attn_mask=attn_mask)
    if shape.tile is not None:
        name, rival = "Flex", stage.flex(shape)
    elif flash:
        name, rival = "FA2", partial(rivals.torch_flash_attention, tensors, shape.causal)
    else:
        name, rival = "torch", partial(scaled_dot_product_attention, *tensors, attn_mask, is_causal=shape.causal)

    def measure() -> tuple[float, str]:
        our_ms, rival_ms = stage.times(ours, rival)
        tflops = stage.fit(shape).operations / our_ms / 1e9
        error = accuracy.Errors.of(ours(), rival().double()).relative_l2
        detail = f"{our_ms:.3f} ms ({tflops:.0f} TFLOPS), {name} {rival_ms:.3f}"
        detail += f", results {display.percent(error)} apart"
        # A wrong result's speed counts for nothing. The second term leaves room for the rival's own error.
        if not error <= PRECISIONS[precision].error_limit + max(torch.finfo(tensors[0].dtype).eps, 1e-4):
            raise RuntimeError(f"wrong result: {detail}")
        return rival_ms / our_ms, detail

    return Case([ours], measure)


def training_speedup(stage: Stage, shape: Shape, mask: Mask | None = None, flash: bool = False) -> Case:
    """As `speedup`, for a forward and a backward pass together."""
    leaves = tuple(tensor.detach().requires_grad_() for tensor in stage.tensors(shape))
    upstream, blocks = stage.tensors(shape)[2].flip(2), stage.blocks(shape)
    attn_mask = mask and mask(stage.fit(shape), stage.device)
    ours = partial(anyattn.attention, *leaves, attn_mask, is_causal=shape.causal, precision="exact", blocks=blocks)
    if blocks is not None and stage.real:
        name, rival = "Flex", flex.rival(leaves, blocks)
    elif flash:
        name, rival = "FA2", partial(rivals.torch_flash_attention, leaves, shape.causal)
    else:
        if blocks is not None:  # FlexAttention has no backward pass on the CPU.
            kept = inputs.tile_mask(blocks, leaves[1].shape[2] // blocks.size)
            attn_mask = kept.repeat_interleave(blocks.size, 2).repeat_interleave(blocks.size, 3)
        name, rival = "torch", partial(scaled_dot_product_attention, *leaves, attn_mask, is_causal=shape.causal)

    def step(forward: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(forward(), leaves, upstream)

    def measure() -> tuple[float, str]:
        our_ms, rival_ms = stage.times(partial(step, ours), partial(step, rival))
        # By convention a backward pass counts as five products, and a forward pass as two.
        tflops = 3.5 * stage.fit(shape).operations / our_ms / 1e9
        pairs = zip(step(ours), step(rival), strict=True)
        errors = [accuracy.Errors.of(got, want.double()).relative_l2 for got, want in pairs]
        detail = f"{our_ms:.3f} ms ({tflops:.0f} TFLOPS), {name} {rival_ms:.3f}"
        detail += f", gradients {display.percent(max(errors))} apart"
        if not all(error <= torch.finfo(upstream.dtype).eps for error in errors):
            raise RuntimeError(f"wrong result: {detail}")
        return rival_ms / our_ms, detail

    return Case([ours, partial(step, ours)], measure)


def t5_cost(stage: Stage) -> Case:
    """Our time over torch's for a training step with a learnt bias and dropout."""
    shape = Shape.of(16, 12, 512, 64)
    query, _, value = tensors = stage.tensors(shape)
    bias = torch.randn(1, *query.shape[1:3], query.shape[2], device=stage.device, dtype=query.dtype)
    leaves, upstream = [tensor.detach().requires_grad_() for tensor in (*tensors, bias)], value.flip(2)

    def step(forward: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(forward(*leaves, 0.1), leaves, upstream)

    def measure() -> tuple[float, str]:
        our_ms, rival_ms = stage.times(partial(step, anyattn.attention), partial(step, scaled_dot_product_attention))
        return our_ms / rival_ms, f"{our_ms:.3f} ms, torch {rival_ms:.3f}"

    return Case([partial(anyattn.attention, *leaves, 0.1)], measure)


def as_on_windows(stage: Stage, capability: tuple[int, int] | None = None) -> Case:
    """`speedup` at Flux's shape with torch's FlashAttention and cuDNN off. The GPU may pose as another."""
    case = speedup(stage, Shape.of(1, 24, 4608, 128), "exact")

    def measure() -> tuple[float, str]:
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
            if capability and (real := devices.device_for(stage.device)):
                posed = mock.Mock(wraps=real, card=replace(real.card, capability=capability), driver_version=0)
                stack.enter_context(mock.patch.object(devices, "device_for", return_value=posed))
                stack.callback(runner_cache.clear)
                runner_cache.clear()
            figure, detail = case.measure()
            return figure, f"{choice_of(case)}, {detail}"

    return Case([], measure)


def qat_cost(stage: Stage, shape: Shape) -> Case:
    """The time of `qat_attention` over that of torch's exact attention, for a forward and a backward pass together."""
    leaves = tuple(tensor.detach().requires_grad_() for tensor in stage.tensors(shape))
    upstream = stage.tensors(shape)[2].flip(2)

    def step(forward: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        output = forward(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, upstream)

    ours, rival = partial(step, anyattn.qat_attention), partial(step, scaled_dot_product_attention)

    def measure() -> tuple[float, str]:
        our_ms, rival_ms = stage.times(ours, rival)
        errors = [accuracy.Errors.of(got, want.double()).relative_l2 for got, want in zip(ours(), rival(), strict=True)]
        detail = f"{our_ms:.3f} ms, torch {rival_ms:.3f}, results and gradients {display.percent(max(errors))} apart"
        # The gradients for queries and keys pass through more roundings than the output.
        if not all(error <= 1.25 * PRECISIONS["fp4"].error_limit for error in errors):
            raise RuntimeError(f"wrong result: {detail}")
        return our_ms / rival_ms, detail

    return Case([ours], measure)


def share_of_dense_time(stage: Stage, shape: Shape, **keywords: object) -> Case:
    ours, dense = stage.ours(shape, **keywords), stage.ours(shape)

    def measure() -> tuple[float, str]:
        our_ms, dense_ms = stage.times(ours, dense)
        return our_ms / dense_ms, f"{our_ms:.3f} ms, dense {dense_ms:.3f}"

    return Case([ours, dense], measure)


def padding_cost(stage: Stage) -> Case:
    return share_of_dense_time(stage, MEDIUM, attn_mask=key_padding(stage.fit(MEDIUM), stage.device))


def window_cost(stage: Stage) -> Case:
    shape = Shape.of(1, 12, 32768, 128)
    half = stage.fit(shape).keys // 64
    return share_of_dense_time(stage, shape, window=(half, half - 1))


def packed_rate(stage: Stage) -> Case:
    """Scores a second on sixteen sequences of 100 to 8,000 tokens, over those of a dense call."""
    shortest, longest = (100, 8000) if stage.real else (2, 62)
    lengths = [shortest + (longest - shortest) * (7 * index % 16) // 15 for index in range(16)]
    dense_shape = stage.fit(MEDIUM)
    tensors = inputs.gaussians(Shape.of(1, dense_shape.heads, sum(lengths), dense_shape.size), stage.device)
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=stage.device)
    packed = (tensor[0].transpose(0, 1).contiguous() for tensor in tensors)
    ours = partial(anyattn.varlen_attention, *packed, starts, starts, longest, longest, precision="exact")
    dense = stage.ours(MEDIUM)
    operations = sum(Shape.of(1, dense_shape.heads, length, dense_shape.size).operations for length in lengths)

    def measure() -> tuple[float, str]:
        our_ms, dense_ms = stage.times(ours, dense)
        rate, dense_rate = operations / our_ms / 1e9, dense_shape.operations / dense_ms / 1e9
        return rate / dense_rate, f"{rate:.0f} TFLOPS, dense {dense_rate:.0f}"

    return Case([ours, dense], measure)


def sparse_rate(stage: Stage, shape: Shape) -> Case:
    """Kept scores a second, over the scores a second of a dense call on the same tensors."""
    ours = stage.ours(shape)
    dense = partial(ours, blocks=None)

    def measure() -> tuple[float, str]:
        our_ms, dense_ms = stage.times(ours, dense)
        rate = stage.fit(shape).operations / our_ms / 1e9
        dense_rate = replace(stage.fit(shape), tile=None).operations / dense_ms / 1e9
        return rate / dense_rate, f"{rate:.0f} TFLOPS, dense {dense_rate:.0f}"

    return Case([ours, dense], measure)


def decoding_rate(stage: Stage) -> Case:
    """Bytes of K and V read a second, over the bytes that a copy reads and writes a second."""
    shape = Shape.of(4, 32, 1, 128, keys=32768, key_heads=8)
    query, key, _ = stage.tensors(shape)
    ours = stage.ours(shape, sinks=torch.zeros(query.shape[1], device=stage.device))
    copy = partial(torch.empty_like(key).copy_, key)

    def measure() -> tuple[float, str]:
        our_ms, copy_ms = stage.times(ours, copy)
        rate, copy_rate = (2 * key.nbytes / milliseconds / 1e6 for milliseconds in (our_ms, copy_ms))
        return rate / copy_rate, f"{rate:.0f} GB/s, copy {copy_rate:.0f}"

    return Case([ours], measure)


def scratch_mib(stage: Stage, shape: Shape, precision: str, mask: Mask | None = None) -> Case:
    ours = stage.ours(shape, precision, attn_mask=mask and mask(stage.fit(shape), stage.device))
    output_bytes = stage.tensors(shape)[0].nbytes

    def measure() -> tuple[float, str]:
        ours()
        peak = timing.peak_bytes(ours, stage.device) or output_bytes
        return (peak - output_bytes) / 2**20, f"MiB beyond the output's {output_bytes / 2**20:.0f}"

    return Case([ours], measure)


def host_time(stage: Stage) -> Case:
    shape = Shape.of(1, 2, 128 if stage.real else 8, 128)
    ours = partial(anyattn.attention, *stage.tensors(shape), precision="exact")
    rival = partial(scaled_dot_product_attention, *stage.tensors(shape))

    def measure() -> tuple[float, str]:
        ours()
        rival()
        times = timing.interleaved_host_us({"ours": ours, "torch": rival}, stage.device, stage.rounds)
        return times["ours"] / times["torch"], f"{times['ours']:.1f} us, torch {times['torch']:.1f}"

    return Case([ours], measure)


class FirstCall:
    """A child process that has loaded torch, and waits to make its first call: fp8, which has the most kernels."""

    def __init__(self, stage: Stage, cache: str) -> None:
        script = Path(__file__).with_name("first_call.py")
        arguments = [str(stage.device), str(stage.route("wgmma")), "fp8", "4096" if stage.real else "64"]
        # NVRTC has a cache of its own in the driver's, which would make a cold compile look warm.
        environment = os.environ | {"ANYATTN_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            [sys.executable, script, *arguments], stdin=pipe, stdout=pipe, env=environment, text=True
        )
        self._child = stage.cleanup.enter_context(child)
        stage.cleanup.callback(child.kill)

    @functools.cached_property
    def seconds(self) -> float:
        answer, _ = self._child.communicate("go\n", timeout=CHILD_SECONDS)
        if self._child.returncode:
            raise RuntimeError(f"the child process ended with status {self._child.returncode}")
        return float(answer)


@functools.cache
def first_calls(stage: Stage) -> tuple[FirstCall, FirstCall]:
    """Two processes with one new cache, which the first fills for the second."""
    cache = stage.cleanup.enter_context(tempfile.TemporaryDirectory())
    return FirstCall(stage, cache), FirstCall(stage, cache)


def first_call_seconds(stage: Stage, cached: bool) -> Case:
    cold, warm = first_calls(stage)

    def measure() -> tuple[float, str]:
        cold_seconds = cold.seconds  # which fills the cache
        return warm.seconds if cached else cold_seconds, "seconds from `import anyattn` to the first fp8 result"

    return Case([], measure)


def at_least(bound: float, name: str, route: str | None, build: Callable[..., Case], *given: object, **more: object):
    return Target(name, ">=", bound, route, lambda stage: build(stage, *given, **more))


def at_most(bound: float, name: str, route: str | None, build: Callable[..., Case], *given: object, **more: object):
    return Target(name, "<=", bound, route, lambda stage: build(stage, *given, **more))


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
    at_least(0.8, "walks/packed", "wgmma", packed_rate),
    at_least(0.6, "walks/decoding", None, decoding_rate),
    at_least(1.3, "sparse/64-exact", "wgmma", speedup, SPARSE_64, "exact"),
    at_least(1.3, "sparse/128-exact", "wgmma", speedup, SPARSE_128, "exact"),
    at_least(1.9, "sparse/64-fp8", "wgmma", speedup, SPARSE_64, "fp8"),
    at_least(0.85, "sparse/128-mma-rate", "mma", sparse_rate, SPARSE_128),
    at_least(0.9, "training/4096", "wgmma", training_speedup, MEDIUM),
    at_least(0.9, "training/4096-mma", "mma", training_speedup, MEDIUM, flash=True),
    at_least(1.3, "training/sparse-128", "wgmma", training_speedup, SPARSE_128),
    # At most 5% slower than torch.
    at_least(0.953, "training/auto", None, training_speedup, MEDIUM),
    at_least(0.953, "training/auto-causal", None, training_speedup, MEDIUM_CAUSAL),
    at_least(0.953, "training/auto-padding", None, training_speedup, MEDIUM, key_padding),
    at_least(0.953, "training/auto-bool", None, training_speedup, MEDIUM, random_bool),
    at_least(0.953, "training/auto-additive", None, training_speedup, MEDIUM, additive),
    at_least(0.953, "training/auto-sdxl-bool", None, training_speedup, PRESETS["sdxl"], random_bool),
    at_least(0.953, "training/auto-sdxl", None, training_speedup, PRESETS["sdxl"]),
    at_most(1.8, "qat/31200", "wgmma", qat_cost, Shape.of(1, 6, 31200, 128)),
    at_most(512, "memory/wan-14b-exact", "wgmma", scratch_mib, PRESETS["wan-14b"], "exact"),
    at_most(512, "memory/wan-14b-int8", "wgmma", scratch_mib, PRESETS["wan-14b"], "int8"),
    at_most(512, "memory/wan-14b-fp8", "wgmma", scratch_mib, PRESETS["wan-14b"], "fp8"),
    # Nothing of queries by keys: one byte for each would be 16 MiB.
    at_most(8, "memory/padding", None, scratch_mib, MEDIUM, "exact", key_padding),
    at_most(8, "memory/bool", None, scratch_mib, MEDIUM, "exact", random_bool),
    at_most(8, "memory/additive", None, scratch_mib, MEDIUM, "exact", additive),
    at_most(1.25, "training/t5", None, t5_cost),
    at_least(1.8, "windows/flux", None, as_on_windows),
    at_least(1.8, "windows/flux-as-8.9", None, as_on_windows, (8, 9)),
    at_most(1.3, "host/automatic", None, host_time),
    at_most(1.3, "host/torch", "torch", host_time),
    at_most(1.3, "host/kernel", "wgmma", host_time),
    at_most(5.0, "start/cold", "wgmma", first_call_seconds, cached=False),
    at_most(0.3, "start/cached", "wgmma", first_call_seconds, cached=True),
]


def build_and_compile(targets: Sequence[Target], stage: Stage) -> dict[Target, Case | Exception]:
    def build(target: Target) -> Case | Exception:
        try:
            return target.build(stage)
        except Exception as error:
            return error

    # Last first, so that the child processes load torch while the kernels compile.
    cases = {target: build(target) for target in reversed(targets)}
    # The route is a setting of the whole process, so the threads take one route at a time.
    for route in dict.fromkeys(target.route for target in targets):
        built = [case for target, case in cases.items() if target.route == route and isinstance(case, Case)]
        with stage.settings(route):
            timing.compile_in_parallel(call for case in built for call in case.calls)
    return cases


def choice_of(case: Case) -> str:
    if not case.calls or case.calls[0].func is not anyattn.attention:
        return ""
    choice = anyattn.explain(*case.calls[0].args, **case.calls[0].keywords)
    return f"{choice.route} {choice.precision}"


def judge(target: Target, case: Case | Exception, stage: Stage) -> tuple[bool, str]:
    """Whether all is well, and the table's line."""
    bound = f"{target.relation} {target.bound:<5g}"
    try:
        if isinstance(case, Exception):
            raise case
        with stage.settings(target.route):
            figure, detail = case.measure()
            ran = choice_of(case)
    except Exception as error:
        return False, f"{target.name:<22}{'-':>8} {bound} ERROR  {display.one_line(error)}"
    verdict = "-" if not stage.real else "ok" if target.is_met(figure) else "MISSED"
    return verdict != "MISSED", f"{target.name:<22}{figure:>8.3f} {bound} {verdict:<6} {ran:<12} {detail}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="parts of the names to measure")
    parser.add_argument("--list", action="store_true", help="print the names and bounds, and measure nothing")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each side of a ratio")
    parser.add_argument("--cpu", action="store_true", help="run small on the CPU, even with a GPU at hand")
    arguments = parser.parse_args(argv)
    if unknown := [word for word in arguments.words if not any(word in target.name for target in TARGETS)]:
        parser.error(f"no name contains {', '.join(unknown)}; see --list")
    targets = [target for target in TARGETS if any(word in target.name for word in arguments.words or [""])]
    if arguments.list:
        for target in targets:
            print(f"{target.name:<22}{target.relation} {target.bound:<5g} {target.route or 'automatic'}")
        return 0

    start, failed = time.perf_counter(), []
    with ExitStack() as cleanup:
        stage = Stage(machine.select_device("cpu" if arguments.cpu else None), arguments.rounds, cleanup)
        print(machine.headline(stage.device) + ("" if stage.real else ": small shapes, and no figure is judged"))
        cases = build_and_compile(targets, stage)
        print(f"compiled after {time.perf_counter() - start:.1f} s", flush=True)
        for target in targets:
            well, line = judge(target, cases[target], stage)
            print(line, flush=True)
            if not well:
                failed.append(target.name)
    print(f"{len(failed)} of {len(targets)} failed in {time.perf_counter() - start:.1f} s", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
