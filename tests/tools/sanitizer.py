"""Runs every kernel under NVIDIA's compute-sanitizer, on a Hopper card.

python tests/tools/sanitizer.py                   memcheck, racecheck and synccheck
python tests/tools/sanitizer.py racecheck wgmma   the runs whose names contain all these words

The exit status is 1 if a tool finds anything, or if a whole run leaves a kernel out.
"""

import dataclasses
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import anyattn
from anyattn._core.ops.page_append import append
from anyattn._jit import devices
from anyattn._routes.page_append import Appending

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import paging, tolerances
from support.targets import GPU_MMA, GPU_WGMMA, POSED_75, POSED_86, POSED_89, POSED_120

TOOLS = ("memcheck", "racecheck", "synccheck")
TARGETS = {
    target.name: target
    for target in (
        *GPU_WGMMA.targets("exact-bf16", "exact-f32", "int8-f16", "fp8-bf16"),
        *GPU_MMA.targets("exact-bf16", "exact-f32", "int8-f16"),
        *POSED_75.targets("exact-f16", "int8-bf16"),
        *POSED_86.targets("exact-bf16", "int8-bf16"),
        *POSED_89.targets("fp8-bf16"),
        *POSED_120.targets("fp4-bf16"),
    )
}
WITH_TOLERANCE = ("cuda-wgmma-fp8-bf16", "posed8.9-mma-fp8-bf16", "posed7.5-mma-int8-bf16")
KERNELS = {path.stem for path in Path(anyattn.__file__).with_name("_kernels").rglob("*.cu")}
# A race on a ring's buffer shows only when the buffer is used again, so both lengths go round the longest ring.
QUERIES, KEYS = 601, 900
LAUNCHED = "launched: "


def dense(target):
    for size in (64, 128, target.largest_size):
        inputs = target.inputs(QUERIES, KEYS, batch=1, heads=2, size=size)
        inputs[1][:, 0, 500] = 100  # This key overflows a fixed maximum.
        target.attention(*inputs)
    inputs = target.inputs(QUERIES, KEYS, batch=1, heads=2, key_heads=1, size=128)
    inputs[0].add_(2)  # Balancing has a further step for queries with a large mean.
    target.attention(*inputs, is_causal=True, align="bottom_right", enable_gqa=True, return_lse=True)
    target.attention(*inputs, target.chance(0.5, QUERIES, KEYS), enable_gqa=True)
    target.attention(*inputs, target.positions(KEYS)[None] < KEYS - 70, enable_gqa=True)
    finite_mask = (target.positions(KEYS)[None] >= KEYS - 70).to(target.dtype) * -10000
    target.attention(*inputs, finite_mask, is_causal=True, enable_gqa=True)
    target.attention(*target.inputs(QUERIES, KEYS, batch=1, heads=2, size=37))
    target.varlen_attention(*target.packed_inputs([300, 0, 129], [KEYS, 5, 70], heads=2, spare=2))


def sparse(target):
    inputs = target.inputs(QUERIES, KEYS, batch=1, heads=2, size=128)
    for size in (64, 128):
        target.attention(*inputs, blocks=target.blocks(QUERIES, KEYS, size, (1, 2)))
    inputs, grid = target.inputs(630, 630, batch=1, heads=2, size=128), anyattn.sparse.TileGrid((7, 9, 10))
    anyattn.sparse.video_sparse_attention(*inputs, grid, sparsity=0.5, gate=inputs[0], precision=target.precision)
    anyattn.sparse.adaptive_attention(*inputs, tau=0.5, precision=target.precision)


def within_a_tolerance(target):
    """With over 32 tiles, so that all sizes of CTA order them. The tighter tolerance takes the finer precisions."""
    inputs = tolerances.clustered(target, 2150, heads=2, key_heads=1)
    inputs[0][:, 1] = target.randn(2150, 64)
    mask = target.positions(2150)[None] < 2100
    for tolerance in (0.3, 0.005):
        target.attention(*inputs, mask, enable_gqa=True, tolerance=tolerance, dense_tokens=(5, 20))
    target.varlen_attention(*target.packed_inputs([700, 0, 129], [700, 5, 70], heads=2), is_causal=True, tolerance=0.3)


def paged(target):
    """Decoding and prefill. The first sequence has a bad page before its window, and the last has one within it."""
    for queries, page_size in itertools.product(([1, 0, 3, 1], [300, 0, 1, 70]), (16, 256, 3)):
        packed = target.packed_inputs(queries, [2 * KEYS, 5, KEYS, 70], heads=4, key_heads=2, size=128, spare=2)
        cache = paging.in_pages(packed, page_size)
        cache.table[0, : (KEYS - queries[0]) // page_size] = cache.table[3, 0] = len(cache.key)
        paging.attend(target, packed, cache, window=(KEYS, 0), align="bottom_right", enable_gqa=True)
        append(
            Appending(
                *cache[:2], *(x[:78] for x in packed[1:3]), cache.table, cache.lengths - 4, packed[3].clamp(max=78)
            )
        )


def training(target):
    inputs = [operand.requires_grad_() for operand in target.inputs(QUERIES, KEYS, batch=1, heads=2, size=128)]
    outputs = [
        target.attention(*inputs),
        target.attention(*inputs, target.chance(0.5, QUERIES, KEYS)),
        *(target.attention(*inputs, blocks=target.blocks(QUERIES, KEYS, size, (1, 2))) for size in (64, 128)),
        *(anyattn.qat_attention(*inputs, recipe=recipe) for recipe in ("nvfp4-v1", "fastvideo")),
    ]
    # The first rows see only keys at -1e9, so that their sums are computed again.
    bias = target.randn(1, KEYS).masked_fill(target.positions(KEYS) < 200, -1e9).requires_grad_()
    outputs.append(target.attention(*inputs, bias, 0.1, is_causal=True, key_lengths=target.integers([KEYS - 70])))
    wide = [operand.requires_grad_() for operand in target.inputs(QUERIES, KEYS, batch=1, heads=1, size=256)]
    (torch.stack(outputs).square().sum() + target.attention(*wide).square().sum()).backward()


def make_calls(target):
    target.attention(*target.inputs(4, 2500, batch=1, heads=4, key_heads=2, size=128), enable_gqa=True)
    # On a card this small, each block of `wgmma` takes several pieces of work.
    posed = devices.device_for(target.device)
    posed.card = dataclasses.replace(posed.card, multiprocessors=2)
    dense(target)
    sparse(target)
    if target.name in WITH_TOLERANCE:
        within_a_tolerance(target)
    if not target.lossy and target.dtype != torch.float32:
        if target.place is not POSED_75:
            training(target)
        paged(target)


def run_under(tool, name):
    """The kernels that ran, or None on a fault. Others' kernels are left out: they overflow the barrier table."""
    ours = [f"--kernel-name=kne={kernel}" for kernel in sorted(KERNELS)]
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=5", *ours]
    # A pooled allocation would hide an overrun.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    command += [sys.executable, __file__, "--inside", name]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        print(f"{tool} {name} FAILED\n{done.stdout}{done.stderr}", flush=True)
        return None
    launched = json.loads(done.stdout.partition(LAUNCHED)[2].splitlines()[0])
    print(f"{tool} {name}: {len(launched)} variants, {done.stdout.splitlines()[-1].strip('= ')}", flush=True)
    return set(launched)


def main(words):
    if words[:1] == ["--inside"]:
        with TARGETS[words[1]].opened() as target:
            make_calls(target)
            torch.cuda.synchronize()
        print(LAUNCHED + json.dumps([program.name for program in set(target.programs)]))
        return 0
    runs = [run for run in itertools.product(TOOLS, TARGETS) if all(word in " ".join(run) for word in words)]
    if not runs:
        sys.exit(f"no run has all of {words} in its name")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda run: run_under(*run), runs))
    if None in results:
        return 1
    if not words and (missed := KERNELS.difference(*results)):
        sys.exit(f"no call reached {', '.join(sorted(missed))}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
