"""Second and higher derivatives, for backward passes that autograd cannot differentiate.

With `create_graph=True` a backward pass still runs its fast code, `compute`. Only if its gradients are differentiated
in turn is the attention recomputed by a `reference` from `composite.py`, which costs quadratic memory.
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
"""Builds the `Call` on demand. That guards on symbolic sizes, which a traced backward pass must avoid if it can."""


def gradients(
    compute: Function,
    call: Call | Describe,
    wanted: Sequence[bool],
    seed: Tensor | None,
    upstream: Values,
    tensors: Values,
) -> Values:
    """Runs `compute(seed, grad_output, grad_lse, *tensors)`, a gradient for each of `Tensors`, differentiably."""
    return _differentiable(compute, partial(_composite_gradients, call, wanted), seed, *upstream, *tensors)


def first_order_only(name: str, compute: Function, *inputs: Tensor | None) -> Values:
    """Runs `compute(*inputs)`, and raises if it is differentiated. `inputs` must include all that needs a gradient.

    torch's `once_differentiable` raises only if the upstream gradient needs one, and otherwise gives a silent 0.
    """

    def refuse(*inputs: Tensor | None) -> NoReturn:
        raise RuntimeError(f"{name} has first derivatives only, one at a time and in reverse mode")

    return _differentiable(compute, refuse, *inputs)


def refuse_forward_mode(name: str) -> None:
    """Raises in a custom op of an exported program, where the dispatcher has silently dropped the inputs' tangents."""
    if is_forward_mode():
        raise RuntimeError(f"the exported operator of {name} has no forward-mode derivative")


def twice_differentiable(runner: Runner, call: Call) -> Runner:
    """Adds higher derivatives to a runner that calls one of torch's fused kernels, whose backward passes have none.

        inputs -> _Before -> aliases -> fused kernel -> _After -> output
                     `------------ carrier ---------------'

    The carrier is a dummy of the output's shape, through which `_After` sends dO straight to `_Before`. So `_Before`'s
    backward has the inputs, dO and the kernel's gradients together, and can make those gradients differentiable.
    """

    def run(tensors: Tensors) -> Result:
        carrier, *aliases = _Before.apply(call, *tensors[:4])  # type: ignore[no-untyped-call]
        return _After.apply(runner(Tensors(*aliases))[0], carrier), None  # type: ignore[no-untyped-call]

    return run


def vmap_by_loop(function: Any, batch_size: int, axes: Sequence[Any], arguments: Values) -> tuple[Any, Any]:
    """The `vmap` rule of an autograd function that returns a tuple: it runs the samples one by one."""

    def sample(index: int) -> Any:
        pairs = zip(arguments, axes, strict=True)
        return function.apply(*(item.select(axis, index) if isinstance(axis, int) else item for item, axis in pairs))

    stacks = zip(*map(sample, range(batch_size)), strict=True)
    results = tuple(None if samples[0] is None else torch.stack(samples) for samples in stacks)
    return results, tuple(None if result is None else 0 for result in results)


def _differentiable(compute: Function, reference: Function, *inputs: Any) -> Values:
    """Runs `compute`, with the derivatives of `reference`: the same function in operations that autograd follows."""
    if needs_reference(inputs):
        return reference(*inputs)
    if not torch.is_grad_enabled() and not are_transforms_active():
        return compute(*inputs)
    results: Values = _Gradients.apply(compute, reference, *inputs)  # type: ignore[no-untyped-call]
    return results


def needs_reference(inputs: Values) -> bool:
    """Whether the upstream gradient carries a forward-mode tangent, or is batched by `is_grads_batched`."""
    tensors = [tensor for tensor in inputs[:4] if tensor is not None]
    if any(map(is_legacy_batched, tensors)):
        return True
    # The forward-mode level is process-wide and another thread may have entered it, so check for real tangents.
    return is_forward_mode() and (are_transforms_active() or any(unpack_dual(x).tangent is not None for x in tensors))


class _Gradients(torch.autograd.Function):
    """Its forward is the fast backward pass, `compute`. Its backward differentiates `reference`."""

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


def _composite_gradients(call: Call | Describe, wanted: Sequence[bool], seed: Tensor | None, *inputs: Any) -> Values:
    grad_output, grad_lse, *tensors = inputs
    described = call if isinstance(call, Call) else call(Tensors(*tensors))
    return _vjp(
        lambda *tensors: composite.attend(described, Tensors(*tensors), seed), tensors, wanted, (grad_output, grad_lse)
    )


def _vjp(function: Function, inputs: Values, wanted: Sequence[bool], upstream: Values) -> Values:
    """The gradient of each wanted input, and None for the others. It is recorded if grad mode is on."""
    slots = [slot for slot, needed in enumerate(wanted) if needed]
    cotangents: list[Tensor] = []

    def of_wanted(*varied: Tensor) -> list[Tensor]:
        changes = dict(zip(slots, varied, strict=True))
        outputs = function(*(changes.get(slot, tensor) for slot, tensor in enumerate(inputs)))
        pairs = [pair for pair in zip(outputs, upstream, strict=False) if pair[0] is not None and pair[1] is not None]
        cotangents.extend(gradient for output, gradient in pairs if output.requires_grad)
        return [output for output, _ in pairs if output.requires_grad]

    grads: Values = [None] * len(slots)
    if is_transformed():
        grads = torch.func.vjp(of_wanted, *(inputs[slot] for slot in slots))[1](cotangents)
    else:
        # `torch.func.vjp` would do here too, but it refuses to run under checkpointing or offloading.
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A fresh view of each input keeps their gradients apart, even if K is V or is computed from Q.
            leaves = [inputs[slot].view_as(inputs[slot]) for slot in slots]
            leaves = [leaf if leaf.requires_grad else leaf.detach().requires_grad_() for leaf in leaves]
            if outputs := of_wanted(*leaves):
                grads = torch.autograd.grad(outputs, leaves, cotangents, create_graph=create_graph, allow_unused=True)
    by_slot = dict(zip(slots, grads, strict=True))
    return [by_slot.get(slot) for slot in range(len(inputs))]


class _Before(torch.autograd.Function):
    """Returns the carrier and aliases of the inputs. See `twice_differentiable`."""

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
    def backward(ctx: Any, grad_output: Tensor | None, *grads: Tensor | None) -> Any:
        if grad_output is None or not (torch.is_grad_enabled() or needs_reference([grad_output])):
            return None, *grads
        wanted = ctx.needs_input_grad[1:]

        def reference(*inputs: Any) -> Values:
            return _composite_gradients(ctx.call, wanted, None, inputs[0], None, *inputs[1:5])

        def compute(*inputs: Any) -> Values:
            return _detached(inputs[5:])

        return None, *_differentiable(compute, reference, grad_output, *ctx.saved_tensors, *_detached(grads))


class _After(torch.autograd.Function):
    """Returns the output, and sends its gradient to both the kernel and the carrier."""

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
        return None if needs_reference([grad_output]) else grad_output, grad_output


def _detached(values: Values) -> Values:
    return [None if tensor is None else tensor.detach() for tensor in values]
