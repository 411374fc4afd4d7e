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
from anyattn._routes.fallback.higher_order import needs_reference
from anyattn._spec.call import Call, Layout


def can_train_packed(call: Call) -> bool:
    return call.sequences is not None and call.needs_grad and not (call.return_lse or call.has_sinks)


class PackedRunner:
    """From `Tensors` whose query, key and value are packed to the packed output."""

    def __init__(self, runner: TrainingRunner) -> None:
        call, self.runner = runner.call, runner
        operands, lse = (call.query, call.key, call.value), Layout.dense(call.output.shape[:3], torch.float32)
        self.operands, self.output = [_packed(layout) for layout in operands], _packed(call.output)
        self.results = (self.output[:3], lse[:3])
        self.gradients = (*(_packed(gradient_layout(layout))[:3] for layout in operands), None)

    def __call__(self, tensors: list[Any]) -> Tensor:
        call = self.runner.call
        seed = draw_seed(call.device) if call.dropout_p else None
        output: Tensor = _PackedAttention.apply(self, seed, *tensors)  # type: ignore[no-untyped-call]
        return output


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: PackedRunner, seed: Tensor | None, *tensors: Any) -> Any:
        output, lse = packed.runner.forward(with_seed(tensors, seed), packed.results)
        ctx.packed = packed
        ctx.save_for_backward(output, lse, seed, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        packed, (output, lse, seed, *tensors) = ctx.packed, ctx.saved_tensors
        operands, tables = tensors[:3], tensors[3:]
        if torch.is_grad_enabled() or is_transformed() or needs_reference([grad_output]):
            saved = (_as_batch(output), lse, seed, *map(_as_batch, operands), *tables)
            found = packed.runner.gradients(ctx.needs_input_grad[2:], (_as_batch(grad_output), None), saved)
            gradients = [None if x is None else x.squeeze(0).transpose(0, 1) for x in found[:3]]
        else:
            inputs = with_seed((*map(laid_out, operands, packed.operands), *tables), seed)
            rest = (laid_out(output, packed.output), dense(lse), laid_out(grad_output, packed.output), None)
            gradients = packed.runner.launch_backward((*inputs, *rest), packed.gradients)[:3]
        return None, None, *gradients, *[None] * len(tables)


def _packed(layout: Layout) -> Layout:
    (_, heads, tokens, head_dim), (_, head, token, channel) = layout[:2]
    return layout._replace(shape=(tokens, heads, head_dim), strides=(token, head, channel))


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).unsqueeze(0)
