"""The kernels that compete, and the checks that they must pass."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace

import torch

from anyattn._core import self_check
from anyattn._core.tuned.table import stored_tiles
from anyattn._jit import compiler
from anyattn._jit.launch import Device
from anyattn._jit.program import KernelError
from anyattn._routes import cuda
from anyattn._routes.cuda.tiles import Tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout, Runner
from anyattn.cli.inputs import torch_dtype
from anyattn.cli.shapes import Shape

# A few registers on the stack may lie outside the main loop, and then cost nothing.
MOST_SPILL_BYTES = 64


def describe(shape: Shape, where: torch.device) -> Call:
    """The call on `gaussians` of that shape."""
    hollow = torch.empty(shape.batch, shape.heads, shape.queries, shape.size, device="meta")
    layout = Layout(tuple(hollow.shape), hollow.stride(), torch_dtype(shape.dtype), aligned=True)
    return Call(where, layout, layout, layout, scale=shape.size**-0.5, window_right=0 if shape.causal else None)


def counterpart(call: Call) -> Call:
    """What else a winner will serve: packed sequences, and the other 16-bit type, which is a kernel of its own."""
    layout = call.query._replace(dtype=torch.float16 if call.dtype == torch.bfloat16 else call.dtype)
    return replace(call, query=layout, key=layout, value=layout, sequences=1, longest=(call.queries, call.keys))


@dataclass(frozen=True)
class Candidate:
    route: str
    precision: str
    tiles: Tiles
    usual: bool = field(compare=False)
    """Whether a call gets these tiles without a table."""

    def __str__(self) -> str:
        fields = (
            name if value is True else f"{name}={value}" for name, value in stored_tiles(self.tiles).items() if value
        )
        return " ".join((self.route, self.precision, *fields))

    def runner(self, call: Call, device: Device) -> Runner:
        return self._plan(call, device.card).runner(device)

    def build(self, call: Call, device: Device) -> str | None:
        """Compiles and loads it. Gives what makes it unfit, if anything does."""
        try:
            plan = self._plan(call, device.card)
            # The others prepare the operands, and many candidates share them.
            (main_loop,) = (program for program in plan.programs if program.name.startswith("forward"))
            spilled = compiler.spill_bytes(main_loop, str(device.card.target))
            if spilled > MOST_SPILL_BYTES and not self.usual:
                return f"it spills {spilled} bytes"
            plan.runner(device)
        except KernelError as error:
            return f"it does not compile or load: {' '.join(str(error).split())[:300]}"
        return None

    def fault_at_edges(self, call: Call, device: Device) -> str | None:
        """Against float64 on a small call with tails, padding, grouped heads and sinks, which the timed ones lack."""
        verdict = self_check.examine(self._plan(call, device.card), self.precision, device)
        return None if verdict == self_check.PASSED else verdict

    def _plan(self, call: Call, card: Card) -> cuda.Plan:
        variant = cuda.variant_for(call, card, self.route, self.precision)
        return cuda.plan(call, card, replace(variant, tiles=self.tiles))


def candidates(call: Call, card: Card, precisions: tuple[str, ...]) -> list[Candidate]:
    """The first of each route and precision, then the second of each, so that a list cut short lacks the least."""
    lists = [
        [
            Candidate(route, precision, variant.tiles, usual=rank == 0)
            for rank, variant in enumerate(cuda.candidates(call, card, route, precision))
        ]
        for route in card.arch.routes
        for precision in precisions
    ]
    return list(dict.fromkeys(each for rank in itertools.zip_longest(*lists) for each in rank if each is not None))
