"""Times Turing's form of `exact` against torch's memory-efficient kernel, in each tile shape that 7.5 is offered.

    python benchmarks/turing.py

On Hopper the GPU poses as 7.5, with Turing's instructions and tiles. That checks the loop, and says nothing of a Turing
GPU's speed. The exit status is 1 if a result is wrong, or if the default tiles miss the floor.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyattn._jit import devices
from anyattn._jit.launch import Device
from anyattn._spec.call import Tensors
from anyattn.cli import accuracy, display, inputs, machine, rivals, timing
from anyattn.cli.shapes import Shape
from anyattn.cli.tune.candidates import Candidate, candidates, describe

SHAPE = Shape.of(1, 24, 4608, 128, "fp16")
FLOOR, ERROR_LIMIT, ROUNDS = 1.2, 5e-4, 7


def contenders(offered: list[Candidate]) -> list[Candidate]:
    """The default tiles come first. They are also timed with each scheduling switch the other way."""
    default = offered[0].tiles
    switched = (replace(default, **{name: not getattr(default, name)}) for name in ("overlap_pv", "sched_barriers"))
    return [*offered, *(Candidate("mma", "exact", tiles, is_default=False) for tiles in switched)]


def report(shape: Shape, torch_device: torch.device, device: Device, backend: SDPBackend) -> int:
    call, operands = describe(shape, torch_device), inputs.gaussians(shape, torch_device)
    chosen, expected = (
        contenders(candidates(call, device.card, ("exact",))),
        accuracy.sampled_reference(operands, False),
    )
    timing.compile_in_parallel(partial(each.runner, call, device) for each in chosen)
    calls = {each: partial(each.runner(call, device), Tensors(*operands)) for each in chosen}
    # All the outputs are held at once, so that none can inherit another's memory with the right answer in it.
    outputs = [run()[0] for run in calls.values()]
    errors = [accuracy.Errors.of(accuracy.sample(output), expected).relative_l2 for output in outputs]
    with sdpa_kernel(backend):
        rival = partial(rivals.torch_attention, operands, False)
        rival()
        times = timing.interleaved_ms({None: rival, **calls}, torch_device, ROUNDS)

    def figures(each: Candidate | None) -> list[str]:
        tflops = shape.operations / times[each] / 1e9
        return [f"{times[each]:.3f}", f"{tflops:.0f}", f"{times[None] / times[each]:.2f}x"]

    rows = [["torch", *figures(None), ""]]
    rows += [[name_of(each), *figures(each), f"{error:.1e}"] for each, error in zip(chosen, errors, strict=True)]
    display.print_table(str(shape), ["", "ms", "TFLOPS", "vs torch", "error"], rows, text=(0,))
    speedup, right = times[None] / times[chosen[0]], all(error <= ERROR_LIMIT for error in errors)
    print(f"\nThe default tiles are {speedup:.2f} times as fast as torch, and the floor is {FLOOR}.")
    print("Every result is right." if right else f"WRONG: an error is over {ERROR_LIMIT}.")
    return int(speedup < FLOOR or not right)


def name_of(candidate: Candidate) -> str:
    tiles = candidate.tiles
    switches = [name for name in ("q_in_registers", "overlap_pv", "sched_barriers") if getattr(tiles, name)]
    return " ".join((f"{tiles.block_m}x{tiles.block_n}, {tiles.threads // 32} warps", *switches))


def main() -> int:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.targets import PosedDevice

    torch_device = machine.select_device(None)
    if (real := devices.device_for(torch_device)) is None:
        sys.exit("this needs an NVIDIA GPU")
    print(machine.headline(torch_device))
    return report(SHAPE, torch_device, PosedDevice(real, (7, 5)), SDPBackend.EFFICIENT_ATTENTION)


if __name__ == "__main__":
    sys.exit(main())
