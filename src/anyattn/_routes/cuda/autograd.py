"""An attention call's plans, and the runner that joins the forward and the backward one in autograd."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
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
from anyattn._spec.call import Call, Layout, Result, Runner, Tensors
from anyattn._spec.memory import is_readable

Backward = Callable[[Tensors, "Tensor | None", Tensor, Tensor, Tensor, "Tensor | None", bool], Tensors]
"""Takes the inputs, dropout's seed, the output, the LSE, the gradients of those two, and whether sinks need one."""


def plans_for(call: Call, card: Card, variant: Variant) -> tuple[Plan, ...]:
    """The forward plan, and if the call needs gradients the backward one, for which the first always gives the LSE."""
    if not call.needs_grad:
        return (forward_plan(call, card, variant),)
    forward = forward_plan(dataclasses.replace(call, return_lse=True), card, variant)
    return forward, backward_plan(call, card, variant.route)


def runner_for(call: Call, forward: LoadedPlan, launch_backward: LoadedPlan | None = None) -> Runner:
    if launch_backward is None and not call.dropout_p:
        return forward
    return seeded_runner(call, forward, launch_backward)


def seeded_runner(call: Call, forward: LoadedPlan, launch_backward: LoadedPlan | None = None) -> Callable[..., Result]:
    """A runner that also takes dropout's seed, and draws one if it is given none."""
    backward = launch_backward and backward_runner(call, launch_backward)

    def run(tensors: Tensors, seed: Tensor | None = None) -> Result:
        if seed is None and call.dropout_p:
            seed = draw_seed(call.device)
        if backward is None:
            output, lse = forward(_with_seed(tensors, seed))
        else:
            output, lse = _Attention.apply(call, forward, backward, seed, *tensors)  # type: ignore[no-untyped-call]
        return output, lse if call.return_lse else None

    return run


def _with_seed(tensors: tuple[Any, ...], seed: Tensor | None) -> tuple[Any, ...]:
    return tensors if seed is None else (*tensors, seed)


def backward_runner(call: Call, launch: LoadedPlan) -> Backward:
    layouts, output_layout = (call.query, call.key, call.value), call.output

    def run(
        tensors: Tensors, seed: Tensor | None, output: Tensor, lse: Tensor, grad_output: Tensor, grad_lse: Tensor | None, with_sinks: bool
    ) -> Tensors:
        # Checkpointing and saved-tensor hooks may hand back what was saved in another layout.
        operands = map(laid_out, tensors[:3], layouts)
        mask = None if tensors.mask is None or call.mask is None else laid_out(tensors.mask, call.mask)
        results = (laid_out(output, output_layout), dense(lse))
        upstream = (laid_out(grad_output, output_layout), None if grad_lse is None else dense(grad_lse))
        found = Tensors(*launch((*_with_seed((*operands, mask, *tensors[4:]), seed), *results, *upstream)))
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
        and tensor.stride() == layout.strides
        and (tensor.data_ptr() % 16 == 0 or not layout.aligned)
    ):
        return tensor
    copy = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=tensor.device)
    # Of a broadcast dimension there is one entry to write.
    own = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    copy[own] = tensor[own]
    return copy


def dense(tensor: Tensor) -> Tensor:
    if is_readable(tensor):
        return tensor.contiguous()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, forward: LoadedPlan, backward: Backward, seed: Any, *tensors: Any) -> Any:
        results = forward(_with_seed(tensors, seed))
        ctx.call, ctx.run_backward = call, backward
        ctx.save_for_backward(*results, seed, *tensors)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> Any:
        (output, lse, seed, *saved), wanted = ctx.saved_tensors, Tensors(*ctx.needs_input_grad[4:])
        upstream = (torch.zeros_like(output) if grad_output is None else grad_output, grad_lse)

        def compute(seed: Tensor | None, grad_output: Tensor, grad_lse: Tensor | None, *tensors: Any) -> Any:
            return ctx.run_backward(Tensors(*tensors), seed, output, lse, grad_output, grad_lse, bool(wanted.sinks))

        found = higher_order.gradients(compute, ctx.call, ctx.needs_input_grad[4:], seed, upstream, saved)
        return None, None, None, None, *found
