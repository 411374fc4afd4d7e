"""The tile configurations to time, and the checks that they must pass."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace

import torch

from anyattn._core.choice import Decision
from anyattn._core.ops.attention import Attention
from anyattn._core.tuned.table import stored_tiles
from anyattn._jit import compiler
from anyattn._jit.launch import Device
from anyattn._jit.program import KernelError
from anyattn._routes import cuda
from anyattn._routes.cuda.tiles import Tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout, Runner
from anyattn._spec.precisions import finest_alike
from anyattn.cli.inputs import torch_dtype
from anyattn.cli.shapes import Shape

# A small spill may lie outside the main loop, where it costs nothing.
MOST_SPILL_BYTES = 64


def describe(shape: Shape, torch_device: torch.device) -> Call:
    """The `Call` for contiguous inputs of this shape, such as `gaussians` makes."""
    meta = torch.empty(shape.batch, shape.heads, shape.queries, shape.head_dim, device="meta")
    layout = Layout(tuple(meta.shape), meta.stride(), torch_dtype(shape.dtype), aligned=True)
    return Call(
        torch_device, layout, layout, layout, scale=shape.head_dim**-0.5, window_right=0 if shape.causal else None
    )


def varlen_variant(call: Call) -> Call:
    """The call as varlen, and in the other 16-bit dtype. A saved winner serves that too, but as a separate kernel."""
    other = {torch.bfloat16: torch.float16, torch.float16: torch.bfloat16}.get(call.dtype, call.dtype)
    layout = call.query._replace(dtype=other)
    return replace(call, query=layout, key=layout, value=layout, sequences=1, longest=(call.queries, call.keys))


@dataclass(frozen=True)
class Candidate:
    route: str
    precision: str
    tiles: Tiles
    is_default: bool = field(compare=False)
    """Whether these are the tiles that an untuned call gets."""

    def __str__(self) -> str:
        fields = (
            name if value is True else f"{name}={value}" for name, value in stored_tiles(self.tiles).items() if value
        )
        return " ".join((self.route, self.precision, *fields))

    def runner(self, call: Call, device: Device) -> Runner:
        return self._plan(call, device.card).load(device, call.device)

    def build(self, call: Call, device: Device) -> str | None:
        """Compiles and loads the kernels. Returns why the candidate is unusable, or None."""
        try:
            plan = self._plan(call, device.card)
            # Only the main loop's spills count. The other kernels prepare the operands, and many candidates share them.
            (main_loop,) = (program for program in cuda.programs_of([plan]) if program.name.startswith("forward"))
            spilled = compiler.spill_bytes(main_loop, str(device.card.target))
            if spilled > MOST_SPILL_BYTES and not self.is_default:
                return f"it spills {spilled} bytes"
            plan.load(device, call.device)
        except KernelError as error:
            return f"it does not compile or load: {' '.join(str(error).split())[:300]}"
        return None

    def check_edge_cases(self, call: Call, device: Device) -> str | None:
        """Runs the self-check, whose ragged tails, padding, GQA and sinks the timed shapes lack. Returns any fault."""
        return Attention(self.precision).self_check(call, device, self._decision)

    @property
    def _decision(self) -> Decision:
        return Decision(self.route, self.precision, "it is being tuned", tiles=self.tiles)

    def _plan(self, call: Call, card: Card) -> cuda.Plan:
        return Attention(self.precision).plans(call, card, self._decision)[0]


def candidates(call: Call, card: Card, precisions: tuple[str, ...]) -> list[Candidate]:
    """Ordered by rank across routes and precisions, so that running out of time drops the least promising."""
    lists = [
        [
            Candidate(route, precision, variant.tiles, is_default=rank == 0)
            for rank, variant in enumerate(cuda.candidates(call, card, route, precision))
        ]
        for route in card.arch.routes
        for precision in precisions
        if finest_alike(precision, card.has | {route}) == precision
    ]
    return list(dict.fromkeys(each for rank in itertools.zip_longest(*lists) for each in rank if each is not None))
