"""torch's fused kernels: which calls they can do, and how a call is fitted to them.

torch answers a call that fits none of them with a quadratic kernel, silently, so it is asked before each first run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from anyattn._routes.torch_route import masked
from anyattn._spec.call import Call, Layout, Result, Runner, Tensors

# What `F.scaled_dot_product_attention` is until someone patches it.
_attention = torch._C._nn.scaled_dot_product_attention
_LARGEST_GRID = 65535
_LARGEST_SPAN = 2**31 - 1
_LARGEST_GRADIENT_BYTES = 2**32 - 1
_LARGEST_FLASH_SIZE = 256

Step = Callable[[torch.Tensor], torch.Tensor]
Direct = Callable[[Sequence[Any]], torch.Tensor]
"""From tensors that start with the query, the key and the value, to the output."""


def can_adapt(call: Call) -> bool:
    """Whether a fused kernel should be able to do the call, if need be on padded or repeated copies."""
    beyond_torch = call.softcap is not None or call.alibi_slopes is not None or call.has_sinks or call.return_lse
    if beyond_torch or call.has_key_lengths or call.sequences is not None or call.empty:
        return False
    if call.blocks is not None or call.gathered:
        return False
    causal = _causality(call)
    if causal is None or (call.mask is not None and (causal or call.mask.shape[3] != call.keys)):
        return False
    if call.device.type == "cpu":
        return call.dropout_p == 0
    return (
        call.device.type in ("cuda", "xpu")
        and call.dtype != torch.float64
        and call.dropout_p < 1
        and max(call.batch, call.heads) <= _LARGEST_GRID
        and not (call.needs_grad and math.prod(call.output.shape) * call.dtype.itemsize > _LARGEST_GRADIENT_BYTES)
    )


def is_fused(call: Call) -> bool:
    """Whether torch's fused call does the job directly: on the caller's query, key and value, with no copy."""
    if not can_adapt(call):
        return False
    # On a GPU, only the 16-bit kernels for the usual head sizes know grouped heads.
    knows_groups = call.device.type == "cpu" or (call.dtype != torch.float32 and call.size <= _LARGEST_FLASH_SIZE)
    return not any(_steps(call, knows_groups and _may_share_heads(call)))


def plan(call: Call, fallback: Runner) -> Runner:
    return FusedRunner(call, fallback)


class FusedRunner:
    def __init__(self, call: Call, fallback: Runner) -> None:
        self._call, self._fallback = call, fallback
        self._forms = [_Form(call, share_heads=False)]
        if _may_share_heads(call):
            self._forms.insert(0, _Form(call, share_heads=True))
        self._accepted: _Form | None = None
        self.direct: Direct | None = None
        """Set by a run, if torch takes the call just as it is."""

    def __call__(self, tensors: Tensors) -> Result:
        if self.direct:
            return self.direct(tensors), None
        # The kernels would hold the gradient of every score, however small the mask is.
        if self._call.needs_grad and tensors.mask is not None and tensors.mask.requires_grad:
            return self._fallback(tensors)
        # A refusal is not remembered, since it may come from an `sdpa_kernel` block that will end.
        if self._accepted is None and (form := next((form for form in self._forms if form.has_kernel(tensors)), None)):
            self._accepted, self.direct = form, form.direct()
        return self._accepted.run(tensors) if self._accepted else self._fallback(tensors)


class _Form:
    """One way of handing a call to torch."""

    def __init__(self, call: Call, share_heads: bool) -> None:
        self.call = call
        self.steps = _steps(call, share_heads)
        self.causal = bool(_causality(call))
        self.scale = abs(call.scale) or 1.0
        self.share_heads = share_heads
        self.output = call.output
        self.guards_gradient = call.needs_grad and call.device.type != "cpu"
        options: dict[str, Any] = {"dropout_p": call.dropout_p, "is_causal": self.causal, "enable_gqa": share_heads}
        if any(self.steps) or self.scale != call.size**-0.5:
            options["scale"] = self.scale
        # torch spends time on each argument that it is given, even on a default.
        options = {name: value for name, value in options.items() if value}
        self.kernel: Callable[..., torch.Tensor] = functools.partial(_attention, **options) if options else _attention

    def has_kernel(self, tensors: Tensors) -> bool:
        query, key, value = map(_outside_vmap, self._fit(tensors))
        mask = None if tensors.mask is None else masked.specimen(tensors.mask, query)
        try:
            backend = torch._fused_sdp_choice(
                query, key, value, mask, self.call.dropout_p, self.causal, scale=self.scale, enable_gqa=self.share_heads
            )
        except RuntimeError:
            return False
        return backend not in (SDPBackend.MATH.value, SDPBackend.ERROR.value)

    def direct(self) -> Direct | None:
        if any(self.steps) or self.call.mask is not None:
            return None
        attend, guards_gradient, strides = self.kernel, self.guards_gradient, self.output.strides

        def run(tensors: Sequence[Any]) -> torch.Tensor:
            output = attend(tensors[0], tensors[1], tensors[2])
            if guards_gradient:
                _keep_gradient_compact(output)
            return output if output.stride() == strides else self._lay_out(output)

        return run

    def run(self, tensors: Tensors) -> Result:
        query, key, value = self._fit(tensors)
        if tensors.mask is None:
            output = self._attend(query, key, value, None)
        else:
            output = masked.attend(self.call, self._attend, query, key, value, tensors.mask)
        return self._lay_out(output), None

    def _fit(self, tensors: Tensors) -> list[torch.Tensor]:
        operands = [tensors.query, tensors.key, tensors.value]
        for slot, steps in enumerate(self.steps):
            for step in steps:
                operands[slot] = step(operands[slot])
        return operands

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        output = self.kernel(query, key, value, mask)
        if self.guards_gradient:
            _keep_gradient_compact(output)
        return output

    def _lay_out(self, output: torch.Tensor) -> torch.Tensor:
        shape, strides, dtype, _ = self.output
        if output.shape == shape and output.dtype == dtype:
            found = output.stride()
            if found == strides:
                return output
            if all(size == 1 or one == other for size, one, other in zip(shape, found, strides, strict=True)):
                return output.as_strided(shape, strides)
        return output.new_empty_strided(shape, strides, dtype=dtype).copy_(output[..., : shape[3]])


def _outside_vmap(operand: torch.Tensor) -> torch.Tensor:
    """The operand or a stand-in with its layout, since torch cannot be asked for a kernel with `vmap`'s tensors."""
    if not torch._C._are_functorch_transforms_active():
        return operand
    return torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype, device=operand.device)


def _causality(call: Call) -> bool | None:
    """The `is_causal` that hides the same keys as the call's window, or None if neither value does."""
    diagonal = call.keys - call.queries if call.bottom_right else 0
    if call.left is not None and call.left < call.queries - 1 + diagonal:
        return None
    if call.right is None or call.right + diagonal >= call.keys - 1:
        return False
    return True if call.right + diagonal == 0 else None


def _may_share_heads(call: Call) -> bool:
    return call.key_heads == call.value.shape[1] != call.heads


def _steps(call: Call, share_heads: bool) -> tuple[list[Step], ...]:
    """What the query, the key and the value go through. Each step costs memory linear in the length."""
    on_cpu = call.device.type == "cpu"
    # On a GPU a mask must have the query's dtype, and rounding it would change the result.
    widen = not on_cpu and call.mask is not None and call.mask.dtype == torch.float32 != call.dtype

    def steps_for(layout: Layout) -> list[Step]:
        steps: list[Step] = [torch.Tensor.float] if widen else []
        heads, size = layout.shape[1], layout.shape[3]
        padding = max(call.size, call.value_size) - size if on_cpu else -size % 8
        if padding:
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


def _is_readable_on_gpu(layout: Layout) -> bool:
    aligned = layout.aligned and all(stride * layout.dtype.itemsize % 16 == 0 for stride in layout.strides[:3])
    return aligned and _span(layout.shape, layout.strides) <= max(_LARGEST_SPAN, math.prod(layout.shape))


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _keep_gradient_compact(output: torch.Tensor) -> None:
    """torch's backward is reported to be wrong for an upstream gradient that spans more than 4 GiB.

    `can_adapt` has seen to it that only one with gaps can, so those are copied.
    """
    if (node := output.grad_fn) is not None:
        node.register_prehook(_without_gaps)


def _without_gaps(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...] | None:
    upstream = gradients[0]
    if upstream is None or upstream.is_contiguous() or _span(upstream.shape, upstream.stride()) <= upstream.numel():
        return None
    return upstream.clone(), *gradients[1:]
