"""An attention call's plans, and the runner that joins the forward and the backward one in autograd."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._mods.dropout import draw_seed
from anyattn._routes.cuda.backward import backward_plan
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.forward import forward_plan
from anyattn._routes.cuda.plan import LoadedPlan, Plan
from anyattn._routes.fallback import higher_order
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout, Result, Tensors
from anyattn._spec.memory import is_readable

Backward = Callable[[Tensors, "Tensor | None", Tensor, Tensor, Tensor, "Tensor | None", bool], Tensors]
"""Takes the inputs, dropout's seed, the output, the LSE, the gradients of those two, and whether sinks need one."""


def plans_for(call: Call, card: Card, variant: Variant) -> tuple[Plan, ...]:
    """The forward plan, and if the call needs gradients the backward one, for which the first always gives the LSE."""
    if not call.needs_grad:
        return (forward_plan(call, card, variant),)
    forward = forward_plan(dataclasses.replace(call, return_lse=True), card, variant)
    return forward, backward_plan(call, card, variant.route)


class TrainingRunner:
    """A runner that also takes dropout's seed, and draws one if it is given none."""

    def __init__(self, call: Call, forward: LoadedPlan, launch_backward: LoadedPlan | None = None) -> None:
        self.call, self.forward, self.launch_backward = call, forward, launch_backward
        self.backward = launch_backward and backward_runner(call, launch_backward)

    def __call__(self, tensors: Tensors, seed: Tensor | None = None) -> Result:
        if seed is None and self.call.dropout_p:
            seed = draw_seed(self.call.device)
        if self.backward is None:
            output, lse = self.forward(with_seed(tensors, seed))
        else:
            output, lse = _Attention.apply(self, seed, *tensors)  # type: ignore[no-untyped-call]
        return output, lse if self.call.return_lse else None

    def gradients(self, wanted: Sequence[bool], upstream: Sequence[Any], saved: Sequence[Any]) -> Sequence[Any]:
        """One for each field of `Tensors`. `saved` is the output, the LSE, the seed and those fields."""
        (output, lse, seed, *inputs), with_sinks, backward = saved, bool(Tensors._make(wanted).sinks), self.backward
        assert backward is not None

        def compute(seed: Tensor | None, grad_output: Tensor, grad_lse: Tensor | None, *tensors: Any) -> Any:
            return backward(Tensors(*tensors), seed, output, lse, grad_output, grad_lse, with_sinks)

        return higher_order.gradients(compute, self.call, wanted, seed, upstream, inputs)


def with_seed(tensors: tuple[Any, ...], seed: Tensor | None) -> tuple[Any, ...]:
    return tensors if seed is None else (*tensors, seed)


def backward_runner(call: Call, launch: LoadedPlan) -> Backward:
    layouts, output_layout = (call.query, call.key, call.value), call.output

    def run(
        tensors: Tensors,
        seed: Tensor | None,
        output: Tensor,
        lse: Tensor,
        grad_output: Tensor,
        grad_lse: Tensor | None,
        with_sinks: bool,
    ) -> Tensors:
        # Checkpointing and saved-tensor hooks may hand back what was saved in another layout.
        operands = map(laid_out, tensors[:3], layouts)
        mask = None if tensors.mask is None or call.mask is None else laid_out(tensors.mask, call.mask)
        results = (laid_out(output, output_layout), dense(lse))
        upstream = (laid_out(grad_output, output_layout), None if grad_lse is None else dense(grad_lse))
        found = Tensors(*launch((*with_seed((*operands, mask, *tensors[4:]), seed), *results, *upstream)))
        if tensors.sinks is None or not with_sinks:
            return found
        return found._replace(sinks=_grad_sinks(tensors.sinks, output, lse, grad_output, grad_lse))

    return run


def _grad_sinks(sinks: Tensor, output: Tensor, lse: Tensor, grad_output: Tensor, grad_lse: Tensor | None) -> Tensor:
    # The gradient of a padding row may hold anything.
    delta = (grad_output.float() * output).where(output != 0, 0).sum(-1)
    p_sink = (sinks[:, None] - lse).exp().where(lse != -torch.inf, 0)
    return (p_sink * ((0 if grad_lse is None else grad_lse) - delta)).sum((0, 2))


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor or a copy, that a kernel can read. Autograd may hand over one that has no memory of its own."""
    if (
        is_readable(tensor)
        and (tensor.stride() == layout.strides or _differs_in_unused_strides(tensor, layout))
        and (tensor.data_ptr() % 16 == 0 or not layout.aligned)
    ):
        return tensor
    copy = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=tensor.device)
    # Of a broadcast dimension there is one entry to write.
    own = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    copy[own] = tensor[own]
    return copy


def _differs_in_unused_strides(tensor: Tensor, layout: Layout) -> bool:
    strides = zip(layout.shape, tensor.stride(), layout.strides, strict=True)
    return all(size == 1 or own == wanted for size, own, wanted in strides)


def dense(tensor: Tensor) -> Tensor:
    if is_readable(tensor):
        return tensor.contiguous()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: TrainingRunner, seed: Tensor | None, *tensors: Any) -> Any:
        results = runner.forward(with_seed(tensors, seed))
        ctx.runner = runner
        ctx.save_for_backward(*results, seed, *tensors)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        upstream = (torch.zeros_like(saved[0]) if grad_output is None else grad_output, grad_lse)
        return None, None, *ctx.runner.gradients(ctx.needs_input_grad[2:], upstream, saved)
