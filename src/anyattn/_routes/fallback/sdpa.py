"""torch's fused kernels: which calls they can do, and how a call is fitted to them.

torch answers a call that fits none of them with a quadratic kernel, silently, so it is asked before each first run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyattn._compat import is_transformed
from anyattn._compat import sdpa as _attention
from anyattn._routes.fallback import sdpa_backends, sdpa_masks, sdpa_split
from anyattn._spec.call import Call, Layout, Result, Runner, Tensors, memory_order

_SUPPORTED = frozenset({"mask", "causal", "window", "dropout", "gradients", "deterministic"})
"""A window only if it hides no more than causality does."""
_LARGEST_SPAN = 2**31 - 1
_LARGEST_FLASH_SIZE = 256

Step = Callable[[torch.Tensor], torch.Tensor]
Direct = Callable[[Sequence[Any]], torch.Tensor]
"""From tensors that start with the query, the key and the value, to the output."""


def can_adapt(call: Call) -> bool:
    """Whether a fused kernel should be able to do the call, if need be in parts or on padded or repeated copies."""
    if not call.features <= _SUPPORTED or call.empty or _is_windowed(call):
        return False
    if call.device.type == "cpu":
        return call.dropout_p == 0 and not _needs_own_causality(call)
    return call.device.type in ("cuda", "xpu") and call.dtype != torch.float64 and call.dropout_p < 1


def is_fused(call: Call) -> bool:
    """Whether torch's fused call does the job directly: on the caller's query, key and value, with no copy."""
    if not can_adapt(call) or call.torch_kernel is None or call.deterministic or sdpa_split.is_too_large(call):
        return False
    if _needs_own_causality(call) or (call.mask is not None and call.mask.shape[3] != call.keys):
        return False
    # On a GPU, only the 16-bit kernels for the usual head sizes know grouped heads.
    knows_groups = call.device.type == "cpu" or (call.dtype != torch.float32 and call.head_dim <= _LARGEST_FLASH_SIZE)
    return not any(_steps(call, knows_groups and _may_share_heads(call)))


def kernel_for(call: Call) -> str | None:
    """The fused kernel that `plan` would use now. It asks torch, and runs nothing."""
    if not can_adapt(call):
        return None
    if sdpa_split.is_too_large(call):
        return (cut := sdpa_split.cut(call)) and kernel_for(cut.calls[1])
    form = _form_for(call, call.device)
    return form.name if form else None


def plan(call: Call, fallback: Callable[[Call], Runner]) -> Runner:
    if not sdpa_split.is_too_large(call):
        return FusedRunner(call, fallback)
    if (cut := sdpa_split.cut(call)) is None:
        return fallback(call)
    return functools.partial(cut.run, [plan(half, fallback) for half in cut.calls])


class FusedRunner:
    def __init__(self, call: Call, fallback: Callable[[Call], Runner]) -> None:
        self._call, self._fallback = call, fallback
        self._accepted: _Form | None = None
        self.direct: Direct | None = None
        """Set by a run, if torch takes the call just as it is."""

    def __call__(self, tensors: Tensors) -> Result:
        if self.direct:
            return self.direct(tensors), None
        # A refusal is not remembered, since it may come from another thread's `sdpa_kernel` block.
        if self._accepted is None and (form := _form_for(self._call, tensors.query.device)):
            self._accepted, self.direct = form, form.direct()
        return self._accepted.run(tensors) if self._accepted else self._fallback(self._call)(tensors)


def _form_for(call: Call, device: torch.device) -> _Form | None:
    """The first that torch has a kernel for."""
    # torch cannot see through `torch.func` that the mask needs a gradient, and might take a kernel that has none.
    if call.mask_needs_grad and is_transformed():
        return None
    repeatable = call.deterministic and device.type != "cpu"
    ways = [] if repeatable else [False]
    if (
        device.type == "cuda"
        and call.mask is None
        and not is_transformed()
        and (repeatable or _needs_own_causality(call))
    ):
        ways.insert(0, True)
    for by_name in ways:
        for share_heads in (True, False) if _may_share_heads(call) else (False,):
            if (form := _Form(call, device, share_heads, by_name)).name:
                return form
    return None


class _Form:
    """One way of handing a call to torch: to its public function, or `by_name` to one of its kernels."""

    def __init__(self, call: Call, device: torch.device, share_heads: bool, by_name: bool) -> None:
        self.call = call
        self.steps = _steps(call, share_heads)
        self.scale = abs(call.scale) or 1.0
        self.output = call.output
        diagonal = _diagonal(call)
        self.masked_diagonal = diagonal if _needs_own_causality(call) and not by_name else None
        """Set if causality goes into the mask."""
        self.has_mask = call.mask is not None or self.masked_diagonal is not None
        causal = diagonal is not None and not self.has_mask

        # torch takes `requires_grad` into account only in grad mode, which is off inside a custom op.
        with torch.enable_grad():
            query, key, value, mask = self._hollow(device, share_heads)
            if by_name:
                self.name = sdpa_backends.by_name(
                    query, key, value, call.dropout_p, share_heads, not call.deterministic
                )
            else:
                self.name = sdpa_backends.chosen(query, key, value, mask, call.dropout_p, causal, share_heads)
        # The memory-efficient kernel gets wholly hidden rows right. Only a learnt mask is sure to stay with it.
        stays_efficient = call.mask_needs_grad and self.name == sdpa_backends.EFFICIENT
        self.mends_rows = self.has_mask and call.device.type != "cpu" and not stays_efficient
        # It also makes its upstream gradient contiguous itself.
        self.guards_gradient = call.needs_grad and call.device.type != "cpu" and not stays_efficient
        self.kernel: Callable[..., torch.Tensor] = self._public(causal, share_heads)
        if by_name and self.name == sdpa_backends.FLASH:
            self.kernel = functools.partial(
                sdpa_backends.flash_bottom_right, dropout_p=call.dropout_p, scale=self.scale
            )
        elif by_name:
            options: dict[str, Any] = {"diagonal": diagonal, "deterministic": call.deterministic}
            self.kernel = functools.partial(
                sdpa_backends.efficient, dropout_p=call.dropout_p, scale=self.scale, **options
            )

    def _hollow(self, device: torch.device, share_heads: bool) -> list[Any]:
        """Tensors with one row of memory, which look to torch like the query, key, value and mask that it gets."""
        call, dtype = self.call, torch.float32 if _widens(self.call) else self.call.dtype

        def hollow(shape: tuple[int, ...], learns: bool) -> torch.Tensor:
            return torch.empty_strided(shape, (0, 0, 0, 1), dtype=dtype, device=device, requires_grad=learns)

        def operand(layout: Layout) -> torch.Tensor:
            batch, heads, tokens, size = layout.shape
            return hollow(
                (batch, heads if share_heads else call.heads, tokens, size + _padding(call, size)), call.as_in_training
            )

        mask = hollow((1, 1, call.queries, call.keys), call.mask_needs_grad) if self.has_mask else None
        return [operand(call.query), operand(call.key), operand(call.value), mask]

    def _public(self, causal: bool, share_heads: bool) -> Callable[..., torch.Tensor]:
        call = self.call
        options: dict[str, Any] = {"dropout_p": call.dropout_p, "is_causal": causal, "enable_gqa": share_heads}
        if any(self.steps) or self.scale != call.head_dim**-0.5:
            options["scale"] = self.scale
        # torch spends time on each argument that it is given, even on a default.
        options = {name: value for name, value in options.items() if value}
        return functools.partial(_attention, **options) if options else _attention

    def direct(self) -> Direct | None:
        if any(self.steps) or self.has_mask:
            return None
        attend, guards_gradient, strides = self.kernel, self.guards_gradient, self.output.strides

        def run(tensors: Sequence[Any]) -> torch.Tensor:
            output = attend(tensors[0], tensors[1], tensors[2])
            if guards_gradient:
                _guard_gradient(output)
            return output if output.stride() == strides else self._lay_out(output)

        return run

    def run(self, tensors: Tensors) -> Result:
        query, key, value = self._fit(tensors)
        if self.has_mask:
            masks = (tensors.mask, self.masked_diagonal)
            output = sdpa_masks.attend(self.call, self._attend, query, key, value, *masks, mends=self.mends_rows)
        else:
            output = self._attend(query, key, value)
        return self._lay_out(output), None

    def _fit(self, tensors: Tensors) -> list[torch.Tensor]:
        operands = [tensors.query, tensors.key, tensors.value]
        for slot, steps in enumerate(self.steps):
            for step in steps:
                operands[slot] = step(operands[slot])
        return operands

    def _attend(self, *tensors: torch.Tensor) -> torch.Tensor:
        output = self.kernel(*tensors)
        if self.guards_gradient:
            _guard_gradient(output)
        return output

    def _lay_out(self, output: torch.Tensor) -> torch.Tensor:
        shape, strides, dtype, _ = self.output
        if output.shape == shape and output.dtype == dtype:
            found = output.stride()
            if found == strides:
                return output
            if all(size == 1 or one == other for size, one, other in zip(shape, found, strides, strict=True)):
                return output.as_strided(shape, strides)
        unpadded = output if output.shape == shape else output[..., : shape[3]]
        return output.new_empty_strided(shape, strides, dtype=dtype).copy_(unpadded)


def _diagonal(call: Call) -> int | None:
    """Query i sees the keys up to i plus this. None if the window's right side hides nothing."""
    if call.window_right is None:
        return None
    diagonal = call.window_right + (call.keys - call.queries if call.bottom_right else 0)
    return None if diagonal >= call.keys - 1 else diagonal


def _is_windowed(call: Call) -> bool:
    """Whether the window hides other keys than causality does, or leaves a query with none."""
    if call.window_left is not None and call.window_left < (call.keys if call.bottom_right else call.queries) - 1:
        return True
    diagonal = _diagonal(call)
    return diagonal is not None and diagonal != 0 and (call.window_right != 0 or diagonal < 0)


def _needs_own_causality(call: Call) -> bool:
    """torch's `is_causal` starts at the top left, and only some of its kernels take it beside a mask."""
    diagonal = _diagonal(call)
    return diagonal is not None and (diagonal != 0 or call.mask is not None)


def _may_share_heads(call: Call) -> bool:
    return call.key_heads == call.value.shape[1] != call.heads


def _steps(call: Call, share_heads: bool) -> tuple[list[Step], ...]:
    """What the query, the key and the value go through. Each step costs memory linear in the length."""
    on_cpu = call.device.type == "cpu"

    def steps_for(layout: Layout) -> list[Step]:
        steps: list[Step] = [torch.Tensor.float] if _widens(call) else []
        heads, size = layout.shape[1], layout.shape[3]
        if padding := _padding(call, size):
            steps.append(lambda operand: torch.nn.functional.pad(operand, (0, padding)))
        if layout.strides[3] != 1 or not (on_cpu or padding or _is_readable_on_gpu(layout)):
            steps.append(_compact)
        if heads == 1 != call.heads and not share_heads:
            steps.append(lambda operand: operand.expand(-1, call.heads, -1, -1))
        elif heads != call.heads and not share_heads:
            steps.append(lambda operand: operand[:, :, None].expand(-1, -1, call.heads // heads, -1, -1).flatten(1, 2))
        return steps

    query_steps = steps_for(call.query)
    if call.scale <= 0:
        # The kernels give NaN for such a scale. Its sign moves to the query without rounding.
        query_steps.append(lambda query: query * (-1 if call.scale else 0))
    return query_steps, steps_for(call.key), steps_for(call.value)


def _widens(call: Call) -> bool:
    """On a GPU a mask must have the query's dtype, and rounding it would change the result."""
    return call.device.type != "cpu" and call.mask is not None and call.mask.dtype == torch.float32 != call.dtype


def _padding(call: Call, size: int) -> int:
    return call.widest_head_dim - size if call.device.type == "cpu" else -size % 8


def _is_readable_on_gpu(layout: Layout) -> bool:
    aligned = layout.aligned and all(stride * layout.dtype.itemsize % 16 == 0 for stride in layout.strides[:3])
    return aligned and _span(layout.shape, layout.strides) <= max(_LARGEST_SPAN, math.prod(layout.shape))


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _guard_gradient(output: torch.Tensor) -> None:
    """Copies an upstream gradient for which torch's backward kernel would be wrong.

    cuDNN's reads it with the strides of the first one that it met at this shape, so it always gets the output's. The
    others are reported to be wrong for one that spans more than 4 GiB, which after `plan` only one with gaps can.
    """
    if (node := output.grad_fn) is not None:
        is_cudnn = "Cudnn" in node.name()
        node.register_prehook(functools.partial(_with_strides, output.stride()) if is_cudnn else _without_gaps)


def _with_strides(strides: tuple[int, ...], gradients: tuple[Any, ...]) -> tuple[torch.Tensor | None, ...] | None:
    upstream = gradients[0]
    if upstream is None or upstream.stride() == strides:
        return None
    order = memory_order(strides, tuple(upstream.shape))
    return upstream.permute(order).contiguous().permute([order.index(axis) for axis in range(4)]), *gradients[1:]


def _without_gaps(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...] | None:
    upstream = gradients[0]
    if upstream is None or upstream.is_contiguous() or _span(upstream.shape, upstream.stride()) <= upstream.numel():
        return None
    return upstream.clone(), *gradients[1:]
