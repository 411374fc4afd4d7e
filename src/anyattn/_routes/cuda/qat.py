"""Training for fp4. Each pass rounds the inputs to NVFP4, held in bf16, and runs the exact loops on those.

The loops are compiled with the recipe, and so add the keys' bias and round the weights.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from anyattn._jit.launch import Device, Launch
from anyattn._jit.program import Program
from anyattn._routes.cuda import config as programs
from anyattn._routes.cuda.arrays import Array, Buffers, Scratch, gradient_layout
from anyattn._routes.cuda.autograd import allocated, dense, laid_out
from anyattn._routes.cuda.backward import slice_backward
from anyattn._routes.cuda.formats import FASTVIDEO_KEYS, FP4_KEYS, Formats, ceil_div, qat_formats
from anyattn._routes.cuda.forward import ForwardPass
from anyattn._routes.cuda.geometry import Extent, Slice
from anyattn._routes.cuda.plans import in_slices
from anyattn._routes.cuda.preparation import PreparingPass
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout, QatPasses, Tensors, strides_in_order_of

_OPERANDS = ("query", "key", "value")


@dataclasses.dataclass(frozen=True)
class QatPlan:
    call: Call
    forward: tuple[Sequence[Launch], int]
    """The launches, and the bytes of scratch memory that they need."""
    backward: tuple[Sequence[Launch], int]

    @property
    def programs(self) -> tuple[Program, ...]:
        return tuple(dict.fromkeys(launch.program for launch in (*self.forward[0], *self.backward[0])))

    def passes(self, device: Device) -> QatPasses:
        """Compiles what is new, or raises `KernelError`."""
        launch_forward, launch_backward = (device.prepare(each[0]) for each in (self.forward, self.backward))
        call, where, smooth_layout = self.call, self.call.device, _dense_bf16(self.call.output.shape)
        layouts = (call.query, call.key, call.value)

        def scratch(size: int) -> torch.Tensor:
            return torch.empty(size, dtype=torch.uint8, device=where)

        def forward(tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            output, smooth = allocated(call.output, where), allocated(smooth_layout, where)
            lse = torch.empty((2, *output.shape[:3]), dtype=torch.float32, device=where)
            launch_forward((*tensors, *Buffers(output, lse, scratch(self.forward[1]), out_unrounded=smooth)))
            return output, smooth, lse

        def backward(
            tensors: Tensors, smooth: torch.Tensor, lse: torch.Tensor, grad_output: torch.Tensor
        ) -> list[torch.Tensor]:
            operands = map(laid_out, tensors[:3], layouts)
            results = (laid_out(smooth, smooth_layout), dense(lse))
            upstream = (laid_out(grad_output.bfloat16(), smooth_layout), None)
            gradients = [allocated(gradient_layout(layout), where) for layout in layouts]
            launch_backward((*operands, *tensors[3:], *results, scratch(self.backward[1]), *upstream, *gradients))
            return gradients

        return QatPasses(forward, backward)


def qat_plan(call: Call, card: Card, route: str) -> QatPlan:
    rounded = _rounded_call(call)
    variant = dataclasses.replace(
        programs.variant_for(rounded, card, route, "exact"),
        output=qat_formats(call).input,
        wide_stores=call.head_dim_v % 4 == 0 and call.output.strides[3] == 1,
    )
    by_query, by_key = (programs.backward_variant(rounded, card, route, transposed) for transposed in (False, True))

    def forward(part: Slice) -> tuple[list[Launch], int]:
        scratch = Scratch()
        rounding = _Rounding(call, card, variant, part, None, scratch)
        places = rounding.round_operands() | rounding.results()
        loop = ForwardPass(rounded, card, variant, _ungrouped(part), None, scratch, places)
        return rounding.launches + loop.launches, scratch.used

    def backward(part: Slice) -> tuple[list[Launch], int]:
        scratch = Scratch()
        rounding = _Rounding(call, card, variant, part, None, scratch)
        places = rounding.round_operands() | rounding.room_for_gradients()
        launches = rounding.launches + slice_backward(
            rounded, card, (by_query, by_key), _ungrouped(part), None, scratch, places
        )
        return launches + rounding.restore_gradients(places), scratch.used

    return QatPlan(call, *(in_slices(call, steps, cut_groups=False) for steps in (forward, backward)))


def _dense_bf16(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, strides_in_order_of((0,) * len(shape), shape), torch.bfloat16, aligned=True)


def _rounded_call(call: Call) -> Call:
    """What the loops see. The rotation has made products `size` times as large."""
    size = qat_formats(call).head_dim
    shapes = ((call.queries, size), (call.keys, size), (call.keys, call.head_dim_v))
    query, key, value = (_dense_bf16((call.batch, call.heads, *shape)) for shape in shapes)
    scale = call.scale if call.recipe == "fastvideo" else call.scale / size
    return dataclasses.replace(call, query=query, key=key, value=value, scale=scale, return_lse=True)


def _ungrouped(part: Slice) -> Slice:
    return part._replace(extent=Extent(part.extent.batch, part.extent.heads, 1))


class _Rounding(PreparingPass):
    """The launches on either side of the loops, for the caller's own tensors."""

    @property
    def _formats(self) -> Formats:
        return qat_formats(self._call)

    def round_operands(self) -> dict[str, Array]:
        return self._quantize(self._formats, FP4_KEYS, self._list_tiles(mark_seen=True)[1])

    def results(self) -> dict[str, Array]:
        smooth = Array.of("out_unrounded", _dense_bf16(self._call.output.shape))
        return {"output": self._given("output"), "out_unrounded": smooth.starting_at(*self._part[:2])}

    def room_for_gradients(self) -> dict[str, Array]:
        call, formats, heads = self._call, self._formats, (self._part.extent.batch, self._part.extent.heads)
        room = {
            "grad_query": self._scratch.array(*heads, call.queries, 2 * formats.head_dim, 2),
            "grad_key": self._scratch.array(*heads, call.keys, 2 * formats.head_dim, 2),
            "grad_value": self._scratch.array(*heads, call.keys, 2 * formats.head_dim_v, 2),
        }
        if call.recipe == "fastvideo":
            peaks = self._scratch.array(*heads, ceil_div(call.keys, FASTVIDEO_KEYS), 4 * call.queries, 4)
            room["running_max"] = peaks._replace(token=peaks.channel, channel=peaks.token)
        else:
            room["grad_key_bias"] = self._scratch.array(*heads, call.keys, 4)
        return room

    def restore_gradients(self, places: dict[str, Array]) -> list[Launch]:
        self.launches = []
        extent = self._part.extent
        for name in _OPERANDS:
            tokens, size = self._layout(name).shape[2:]
            heads = extent.heads if name == "query" else extent.key_heads
            padded = self._formats.head_dim_v if name == "value" else self._formats.head_dim
            program = programs.qat_bwd_postprocess(self._formats.input, padded)
            self._add(
                program,
                extent.batch * heads * ceil_div(tokens, program.threads // 4),
                "QatBwdPostprocessParams",
                **{"from": places[f"grad_{name}"], "to": self._given(f"grad_{name}")},
                grad_key_bias=places.get("grad_key_bias"),
                query_means=places.get("query_means") if name == "key" else None,
                scale=self._call.scale,
                heads=heads,
                group=extent.heads // heads,
                tokens=tokens,
                head_dim=size,
                rotated=name != "value" and self._call.recipe != "fastvideo",
            )
        return self.launches
