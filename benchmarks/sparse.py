"""What the steps around sparse attention cost, at the size of Wan 2.1 1.3B: 12 heads of 128, and 32,760 tokens.

    python benchmarks/sparse.py                  needs an NVIDIA card; the exit status is 1 if a target is missed
    python benchmarks/sparse.py dinov2.pt        adaptive attention's error on a capture of activations.py; any device

Inputs are bf16 unit Gaussians in (batch, tokens, heads, size). The calls of each line take turns.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

import anyattn
from anyattn._routes.sparse_ops import SELECT_ABOVE, TILE
from anyattn.cli import machine, timing
from anyattn.sparse import TileGrid, _adaptive, _steps, _video, adaptive_attention, video_sparse_attention

GRID, HEADS, HEAD_DIM, SPARSITY = (21, 30, 52), 12, 128, 0.8
TAU = 1.06  # keeps 15% of Gaussian scores, with the neighbours
THRESHOLDS = (-1.0, 0.0, 1.3)
ROUNDS = 5

Operands = list[torch.Tensor]


def interleaved_ms(calls: dict[str, timing.Work], device: torch.device) -> dict[str, float]:
    for call in calls.values():
        call()
    return timing.interleaved_ms(calls, device, ROUNDS)


def verdict(line: str, met: bool) -> bool:
    print(f"{line}  {'ok' if met else 'MISSED'}", flush=True)
    return met


def kernel_times(call: timing.Work) -> list[tuple[str, float]]:
    """The microseconds of each kernel, in order, in the last of three calls, by when the GPU is busy."""
    repeats = 3
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    events = [event for event in recording.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in events[-math.ceil(len(events) / repeats) :]]


def print_kernels(call: timing.Work) -> None:
    times = kernel_times(call)
    for name, microseconds in times:
        print(f"    {microseconds:8.1f} us  {name.removeprefix('void ').replace('at::native::', '')[:72]}")
    if times:
        total, longest = sum(time for _, time in times), max(time for _, time in times)
        print(f"    {total:8.1f} us  in all, {total / longest:.3f} times the longest", flush=True)


def layout(operands: Operands, grid: TileGrid) -> bool:
    slots, sources, _ = grid._tables(operands[0].device)
    places, order = slots.long().sort()

    def by_indexing() -> Operands:
        """As FastVideo does it: gather, scatter and transpose."""
        results = []
        for operand in operands:
            padded = operand.new_zeros(1, len(sources), HEADS, HEAD_DIM)
            padded[:, places] = operand.transpose(1, 2)[:, order]
            results.append(padded.transpose(1, 2).contiguous())
        return results

    fused = partial(_steps.run, TILE, sources, *operands, size=64, copied=4, pooled=3)
    pairs = zip(by_indexing(), fused()[:4], strict=True)
    same = all(torch.equal(plain.view(torch.int16), ours.view(torch.int16)) for plain, ours in pairs)
    ms = interleaved_ms({"fused": fused, "plain": by_indexing}, operands[0].device)
    ratio = ms["plain"] / ms["fused"]
    line = f"layout of Q, K, V and gate, with means: {ms['fused']:.3f} ms, indexing {ms['plain']:.3f} ms"
    return verdict(
        f"{line}, {ratio:.2f} times as fast (2.5), {'same' if same else 'OTHER'} bits", same and ratio >= 2.5
    )


def video(operands: Operands, grid: TileGrid, precision: str) -> bool:
    *inputs, gate = operands
    _, sources, sizes = grid._tables(gate.device)
    *tiled, query_means, key_means = _steps.run(TILE, sources, *inputs, size=64, copied=3, pooled=2)
    lists = _video._select(query_means, key_means, filled=None, scale=None, kept=math.ceil((1 - SPARSITY) * len(sizes)))
    blocks = anyattn.Blocks(*lists, key_sizes=sizes, query_sizes=sizes)
    whole = partial(video_sparse_attention, *inputs, grid, sparsity=SPARSITY, gate=gate, precision=precision)
    sparse = partial(anyattn.attention, *tiled, blocks=blocks, precision=precision)
    ms = interleaved_ms({"whole": whole, "sparse": sparse}, gate.device)
    ratio = ms["whole"] / ms["sparse"]
    line = f"VSA, {precision}: {ms['whole']:.3f} ms, its call with blocks {ms['sparse']:.3f} ms"
    met = verdict(f"{line}, {ratio:.3f} times as long (1.2)", ratio <= 1.2)
    print_kernels(whole)
    return met


def kept_share(query: torch.Tensor, key: torch.Tensor, tau: float, scale: float | None = None) -> float:
    means = _steps.run(TILE, None, query, key, size=64, copied=0, pooled=2)
    scores, thresholds = _adaptive._scores_and_thresholds(*means, tau, scale)
    options = {"size": 64, "last_size": 64, "dense_keys": (0, 0), "dense_queries": (0, 0)}
    return float(_steps.run(SELECT_ABOVE, scores, thresholds, **options)[1].sum()) / scores.numel()


def adaptive(inputs: Operands, precision: str) -> bool:
    ours = partial(adaptive_attention, *inputs, tau=TAU, precision=precision)
    ms = interleaved_ms(
        {"ours": ours, "dense": partial(functional.scaled_dot_product_attention, *inputs)}, inputs[0].device
    )
    ratio = ms["dense"] / ms["ours"]
    line = f"adaptive, {precision}, {kept_share(*inputs[:2], TAU):.1%} kept: {ms['ours']:.3f} ms"
    met = verdict(f"{line}, dense torch {ms['dense']:.3f} ms, {ratio:.2f} times as fast (3.5)", ratio >= 3.5)
    print_kernels(ours)
    return met


def speeds(device: torch.device) -> bool:
    shape, grid = (1, math.prod(GRID), HEADS, HEAD_DIM), TileGrid(GRID)
    operands = [torch.randn(shape, device=device, dtype=torch.bfloat16).transpose(1, 2) for _ in range(4)]
    cases: list[Callable[[], bool]] = [partial(layout, operands, grid)]
    for precision in ("exact", "fp8"):
        cases += [partial(video, operands, grid, precision), partial(adaptive, operands[:3], precision)]
    timing.compile_in_parallel(
        partial(call, precision=precision)
        for precision in ("exact", "fp8")
        for call in (partial(video_sparse_attention, *operands[:3], grid), partial(adaptive_attention, *operands[:3]))
    )
    met = [case() for case in cases]
    return all(met)


def errors(file: Path, device: torch.device) -> None:
    """Relative L2 against dense attention in float64, on every query."""
    figures: dict[float, list[tuple[float, float]]] = {tau: [] for tau in THRESHOLDS}
    for *tensors, causal, scale in torch.load(file, map_location=device, weights_only=True):
        if causal:
            raise SystemExit(f"{file} is of a causal model, and adaptive attention has no causal form")
        dense = functional.scaled_dot_product_attention(*(x.double() for x in tensors), scale=scale, enable_gqa=True)
        for tau, layers in figures.items():
            error = (adaptive_attention(*tensors, tau=tau, scale=scale) - dense).norm() / dense.norm()
            layers.append((kept_share(*tensors[:2], tau, scale), float(error)))
    for tau, layers in figures.items():
        shares, found = zip(*layers, strict=True)
        line = f"{file.name}  tau {tau}: {statistics.fmean(shares):.1%} kept, error {statistics.fmean(found):.1%}"
        print(f"{line} in the mean, {max(found):.1%} in the worst layer")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capture", type=Path, nargs="?")
    capture, device = parser.parse_args().capture, machine.select_device(None)
    print(machine.headline(device))
    anyattn.settings(strict=True)
    torch.manual_seed(0)
    if capture is not None:
        errors(capture, device)
        return 0
    if device.type != "cuda":
        parser.error("the timings need an NVIDIA card")
    return int(not speeds(device))


if __name__ == "__main__":
    sys.exit(main())
