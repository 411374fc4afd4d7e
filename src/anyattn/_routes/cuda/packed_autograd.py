"""Trains on the caller's packed tensors as they are, (tokens, heads, head dim).

A launch needs only addresses. The views to and from four dimensions, and their nodes in the graph, would take a third
of a short call's time on the host.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn._compat import is_transformed
from anyattn._mods.dropout import draw_seed
from anyattn._routes.cuda.arrays import gradient_layout
from anyattn._routes.cuda.autograd import TrainingRunner, dense, laid_out, with_seed
from anyattn._routes.cuda.plan import LoadedPlan
from anyattn._routes.fallback.higher_order import needs_reference
from anyattn._spec.call import Call, Layout, Result, Tensors


class PackedRunner(TrainingRunner):
    """For a packed call that needs gradients, and has neither sinks nor an LSE."""

    def __init__(self, call: Call, forward: LoadedPlan, launch_backward: LoadedPlan) -> None:
        super().__init__(call, forward, launch_backward)
        operands, lse = (call.query, call.key, call.value), Layout.dense(call.output.shape[:3], torch.float32)
        self.operands, self.output = [_packed(layout) for layout in operands], _packed(call.output)
        self.result_layouts = (self.output[:3], lse[:3])
        self.gradient_layouts = (*(_packed(gradient_layout(layout))[:3] for layout in operands), None)

    def __call__(self, tensors: Tensors, seed: Tensor | None = None) -> Result:
        """Through `on_packed` too, since a checkpoint must find the same saved shapes whichever way it recomputes."""
        return _as_batch(self.on_packed([*map(_as_packed, tensors[:3]), *tensors[3:]], seed)), None

    def on_packed(self, tensors: list[Any], seed: Tensor | None = None) -> Tensor:
        """From the fields of `Tensors`, with query, key and value packed, to the packed output."""
        if seed is None and self.call.dropout_p:
            seed = draw_seed(self.call.device)
        output: Tensor = _PackedAttention.apply(self, seed, *tensors)  # type: ignore[no-untyped-call]
        return output


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: PackedRunner, seed: Tensor | None, *tensors: Any) -> Any:
        output, lse = packed.forward(with_seed(tensors, seed), packed.result_layouts)
        ctx.packed = packed
        ctx.save_for_backward(output, lse, seed, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        packed, (output, lse, seed, *tensors) = ctx.packed, ctx.saved_tensors
        operands, tables = tensors[:3], tensors[3:]
        if torch.is_grad_enabled() or is_transformed() or needs_reference([grad_output]):
            saved = (_as_batch(output), lse, seed, *map(_as_batch, operands), *tables)
            found = packed.gradients(ctx.needs_input_grad[2:], (_as_batch(grad_output), None), saved)
            gradients = [None if x is None else _as_packed(x) for x in found[:3]]
        else:
            inputs = with_seed((*map(laid_out, operands, packed.operands), *tables), seed)
            rest = (laid_out(output, packed.output), dense(lse), laid_out(grad_output, packed.output), None)
            gradients = packed.launch_backward((*inputs, *rest), packed.gradient_layouts)[:3]
        return None, None, *gradients, *[None] * len(tables)


def _packed(layout: Layout) -> Layout:
    (_, heads, tokens, head_dim), (_, head, token, channel) = layout[:2]
    return layout._replace(shape=(tokens, heads, head_dim), strides=(token, head, channel))


def _as_packed(tensor: Any) -> Any:
    return tensor.squeeze(0).transpose(0, 1)


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).unsqueeze(0)
