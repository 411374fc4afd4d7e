"""Derivatives of gradients.

A backward pass gives its usual values, at its usual cost, also when it is recorded. Only when those gradients are
differentiated in turn is the attention recomputed in plain operations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from anyattn._compat import are_transforms_active, is_forward_mode, is_legacy_batched, is_transformed
from anyattn._routes.fallback import composite
from anyattn._spec.call import Call, Result, Runner, Tensors

Values = Sequence[Any]
"""Tensors, or None."""
Function = Callable[..., Values]
Describe = Callable[[Tensors], Call]
"""For a traced backward pass, which must not ask about its symbolic sizes unless it is differentiated."""


def gradients(
    compute: Function,
    call: Call | Describe,
    wanted: Sequence[bool],
    seed: Tensor | None,
    upstream: Values,
    tensors: Values,
) -> Values:
    """`compute(seed, grad_output, grad_lse, *tensors)`, with derivatives. It gives one for each field of `Tensors`."""
    return _differentiable(compute, partial(_plain_gradients, call, wanted), seed, *upstream, *tensors)


def first_order_only(name: str, compute: Function, *inputs: Tensor | None) -> Values:
    """`compute(*inputs)`, whose derivative is an error. `inputs` must be all that needs a gradient.

    torch's `once_differentiable` raises only if the upstream gradient needs one, and otherwise gives a silent 0.
    """

    def refuse(*inputs: Tensor | None) -> NoReturn:
        raise RuntimeError(f"{name} has first derivatives only, one at a time and in reverse mode")

    return _differentiable(compute, refuse, *inputs)


def refuse_forward_mode(name: str) -> None:
    """For the body of a custom op in an exported program. The dispatcher has dropped its inputs' tangents by then."""
    if is_forward_mode():
        raise RuntimeError(f"the exported operator of {name} has no forward-mode derivative")


def twice_differentiable(runner: Runner, call: Call) -> Runner:
    """For a runner that ends in one of torch's fused kernels, whose backward passes have no derivatives."""

    def run(tensors: Tensors) -> Result:
        carrier, *aliases = _Before.apply(call, *tensors[:4])  # type: ignore[no-untyped-call]
        return _After.apply(runner(Tensors(*aliases))[0], carrier), None  # type: ignore[no-untyped-call]

    return run


def vmap_by_loop(function: Any, batch_size: int, axes: Sequence[Any], arguments: Values) -> tuple[Any, Any]:
    """The `vmap` rule of an autograd function that gives a tuple."""

    def sample(index: int) -> Any:
        pairs = zip(arguments, axes, strict=True)
        return function.apply(*(item.select(axis, index) if isinstance(axis, int) else item for item, axis in pairs))

    stacks = zip(*map(sample, range(batch_size)), strict=True)
    results = tuple(None if samples[0] is None else torch.stack(samples) for samples in stacks)
    return results, tuple(None if result is None else 0 for result in results)


def _differentiable(compute: Function, reference: Function, *inputs: Any) -> Values:
    """`reference` gives the same as `compute`, in operations that have every derivative and batching rule."""
    if _needs_plain_operations(inputs):
        return reference(*inputs)
    if not torch.is_grad_enabled() and not are_transforms_active():
        return compute(*inputs)
    results: Values = _Gradients.apply(compute, reference, *inputs)  # type: ignore[no-untyped-call]
    return results


def _needs_plain_operations(inputs: Values) -> bool:
    """The upstream gradient may carry a tangent, or be a batch of `is_grads_batched`."""
    tensors = [tensor for tensor in inputs[:4] if tensor is not None]
    if any(map(is_legacy_batched, tensors)):
        return True
    # The level belongs to the whole process, so another thread may have opened it.
    return is_forward_mode() and (are_transforms_active() or any(unpack_dual(x).tangent is not None for x in tensors))


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        compute, _, *inputs = arguments
        return tuple(compute(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.reference = inputs[1]
        ctx.save_for_backward(*inputs[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
        return vmap_by_loop(_Gradients, info.batch_size, axes, arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        return None, None, *_vjp(ctx.reference, ctx.saved_tensors, ctx.needs_input_grad[2:], upstream)


def _plain_gradients(call: Call | Describe, wanted: Sequence[bool], seed: Tensor | None, *inputs: Any) -> Values:
    grad_output, grad_lse, *tensors = inputs
    described = call if isinstance(call, Call) else call(Tensors(*tensors))
    return _vjp(
        lambda *tensors: composite.attend(described, Tensors(*tensors), seed), tensors, wanted, (grad_output, grad_lse)
    )


def _vjp(function: Function, inputs: Values, wanted: Sequence[bool], upstream: Values) -> Values:
    """The gradient of each wanted input, and None for the others. It is recorded if grad mode is on."""
    slots = [slot for slot, needed in enumerate(wanted) if needed]
    used: list[Tensor] = []

    def of_wanted(*varied: Tensor) -> list[Tensor]:
        changes = dict(zip(slots, varied, strict=True))
        outputs = function(*(changes.get(slot, tensor) for slot, tensor in enumerate(inputs)))
        pairs = [pair for pair in zip(outputs, upstream, strict=False) if pair[0] is not None and pair[1] is not None]
        used.extend(gradient for output, gradient in pairs if output.requires_grad)
        return [output for output, _ in pairs if output.requires_grad]

    found: Values = [None] * len(slots)
    if is_transformed():
        found = torch.func.vjp(of_wanted, *(inputs[slot] for slot in slots))[1](used)
    else:
        # `torch.func` would serve here too, but it refuses to run under checkpointing or offloading.
        records = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, since one input may be another, or be made from another.
            leaves = [inputs[slot].view_as(inputs[slot]) for slot in slots]
            leaves = [leaf if leaf.requires_grad else leaf.detach().requires_grad_() for leaf in leaves]
            if outputs := of_wanted(*leaves):
                found = torch.autograd.grad(outputs, leaves, used, create_graph=records, allow_unused=True)
    by_slot = dict(zip(slots, found, strict=True))
    return [by_slot.get(slot) for slot in range(len(inputs))]


class _Before(torch.autograd.Function):
    """Passes the inputs on. The gradient of its first result, the carrier, is that of the attention's output."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        call, *inputs = arguments
        carrier = inputs[0].new_zeros(()).expand(call.output.shape)
        return carrier, *(None if tensor is None else tensor.detach() for tensor in inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)
        pairs = zip(inputs[1:], output[1:], strict=True)
        if not are_transforms_active():
            ctx.mark_non_differentiable(
                *(alias for given, alias in pairs if not (given is None or given.requires_grad))
            )

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *found: Tensor | None) -> Any:
        if grad_output is None or not (torch.is_grad_enabled() or _needs_plain_operations([grad_output])):
            return None, *found
        wanted = ctx.needs_input_grad[1:]

        def reference(*inputs: Any) -> Values:
            return _plain_gradients(ctx.call, wanted, None, inputs[0], None, *inputs[1:5])

        def compute(*inputs: Any) -> Values:
            return _detached(inputs[5:])

        return None, *_differentiable(compute, reference, grad_output, *ctx.saved_tensors, *_detached(found))


class _After(torch.autograd.Function):
    """Passes the output on, and hands its gradient to the carrier as well."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        # A copy, since the kernel has saved its output, and the math backend lets a caller change it in place.
        return arguments[0].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return None if _needs_plain_operations([grad_output]) else grad_output, grad_output


def _detached(values: Values) -> Values:
    return [None if tensor is None else tensor.detach() for tensor in values]
