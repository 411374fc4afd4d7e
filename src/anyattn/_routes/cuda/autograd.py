"""A call that needs gradients: its forward plan, its backward launches, and their place in autograd."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from anyattn._jit.launch import Device, Launch
from anyattn._jit.program import Program
from anyattn._routes.cuda.arrays import gradient_layout
from anyattn._routes.cuda.backward import backward_launches
from anyattn._routes.cuda.config import Variant, backward_variant
from anyattn._routes.cuda.plans import Plan, plan
from anyattn._routes.fallback import higher_order
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout, Result, Runner, Tensors
from anyattn._spec.memory import is_readable

Backward = Callable[[Tensors, torch.Tensor, torch.Tensor, torch.Tensor, "torch.Tensor | None"], list[torch.Tensor]]
"""From the inputs, the output, the LSE and the gradients of those two, to those of the query, key and value."""


@dataclasses.dataclass(frozen=True)
class TrainingPlan(Plan):
    """Its own launches are the forward pass's, and always give the LSE."""

    backward_launches: tuple[Launch, ...]
    backward_scratch_bytes: int

    @property
    def programs(self) -> tuple[Program, ...]:
        return tuple(dict.fromkeys(launch.program for launch in self.launches + self.backward_launches))

    def runner(self, device: Device) -> Runner:
        forward = Plan(_with_lse(self.call), self.variant, self.launches, self.scratch_bytes).runner(device)
        backward, call = self.backward(device), self.call

        def run(tensors: Tensors) -> Result:
            output, lse = _Attention.apply(call, forward, backward, *tensors)  # type: ignore[no-untyped-call]
            return output, lse if call.return_lse else None

        return run

    def backward(self, device: Device) -> Backward:
        launch, call, scratch_bytes = device.prepare(self.backward_launches), self.call, self.backward_scratch_bytes
        layouts = [gradient_layout(layout) for layout in (call.query, call.key, call.value)]
        # No block takes the keys past a sequence's length.
        has_gaps = call.has_key_lengths or call.sequences is not None

        def run(
            tensors: Tensors,
            output: torch.Tensor,
            lse: torch.Tensor,
            grad_output: torch.Tensor,
            grad_lse: torch.Tensor | None,
        ) -> list[torch.Tensor]:
            # Checkpointing and hooks may hand back what was saved in another layout.
            operands = map(laid_out, tensors[:3], (call.query, call.key, call.value))
            mask = None if tensors.mask is None or call.mask is None else laid_out(tensors.mask, call.mask)
            gradients = [allocated(layout, call.device) for layout in layouts]
            for gradient in gradients[1:] if has_gaps else ():
                gradient.zero_()
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=call.device)
            results = (laid_out(output, call.output), dense(lse))
            upstream = (laid_out(grad_output, call.output), None if grad_lse is None else dense(grad_lse))
            launch((*operands, mask, *tensors[4:], *results, scratch, *upstream, *gradients))
            return gradients

        return run


def training_plan(call: Call, card: Card, variant: Variant) -> TrainingPlan:
    forward = plan(_with_lse(call), card, variant)
    variants = (backward_variant(call, card, variant.route, transposed) for transposed in (False, True))
    launches, scratch_bytes = backward_launches(call, card, *variants)
    return TrainingPlan(call, variant, forward.launches, forward.scratch_bytes, tuple(launches), scratch_bytes)


def gradients(
    backward: Backward,
    tensors: Tensors,
    output: torch.Tensor,
    lse: torch.Tensor,
    grad_output: torch.Tensor,
    grad_lse: torch.Tensor | None,
    with_sinks: bool,
) -> Tensors:
    found = Tensors(*backward(tensors, output, lse, grad_output, grad_lse))
    if tensors.sinks is None or not with_sinks:
        return found
    # The gradient of a padding row may hold anything.
    delta = (grad_output.float() * output).where(output != 0, 0).sum(-1)
    shares = (tensors.sinks[:, None] - lse).exp().where(lse != -torch.inf, 0)
    return found._replace(sinks=(shares * ((0 if grad_lse is None else grad_lse) - delta)).sum((0, 2)))


def _with_lse(call: Call) -> Call:
    return dataclasses.replace(call, return_lse=True)


def allocated(layout: Layout, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)


def laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The tensor or a copy, that a kernel can read. Autograd may hand over one that has no memory of its own."""
    if (
        is_readable(tensor)
        and tensor.stride() == layout.strides
        and (tensor.data_ptr() % 16 == 0 or not layout.aligned)
    ):
        return tensor
    copy = allocated(layout, tensor.device)
    # Of a broadcast dimension there is one entry to write.
    own = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    copy[own] = tensor[own]
    return copy


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if is_readable(tensor):
        return tensor.contiguous()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, forward: Runner, backward: Backward, *tensors: Any) -> Any:
        results = forward(Tensors(*tensors))
        ctx.call, ctx.run_backward = call, backward
        ctx.save_for_backward(*results, *tensors)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor | None, grad_lse: torch.Tensor | None) -> Any:
        (output, lse, *saved), wanted = ctx.saved_tensors, Tensors(*ctx.needs_input_grad[3:])
        upstream = (torch.zeros_like(output) if grad_output is None else grad_output, grad_lse)

        def compute(seed: None, grad_output: torch.Tensor, grad_lse: torch.Tensor | None, *tensors: Any) -> Tensors:
            results = (output, lse, grad_output, grad_lse)
            return gradients(ctx.run_backward, Tensors(*tensors), *results, bool(wanted.sinks))

        return (
            None,
            None,
            None,
            *higher_order.gradients(compute, ctx.call, ctx.needs_input_grad[3:], None, upstream, saved),
        )
