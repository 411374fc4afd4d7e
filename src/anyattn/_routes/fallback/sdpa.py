"""Runs a call on one of torch's fused SDPA kernels: FlashAttention, cuDNN or memory-efficient.

`can_adapt` says which calls qualify. An `_Adapter` pads, copies or repeats Q, K and V so that a kernel accepts them.
When none does, torch silently runs its math backend in quadratic memory, so torch is asked for its choice first.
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
"""A window is supported only where it amounts to causality. `_is_windowed` rules out the others."""
_MAX_SPAN = 2**31 - 1  # in elements, for kernels with 32-bit offsets
_MAX_FLASH_HEAD_DIM = 256

Transform = Callable[[torch.Tensor], torch.Tensor]
Direct = Callable[[Sequence[Any]], torch.Tensor]
"""Computes the output from a sequence that starts with Q, K and V. The warm path calls it with no `Tensors`."""


def can_adapt(call: Call) -> bool:
    """Whether a fused kernel should be able to do the call, if need be in parts or on padded or repeated copies."""
    if not call.features <= _SUPPORTED or call.empty or _is_windowed(call):
        return False
    if call.device.type == "cpu":
        return call.dropout_p == 0 and not _needs_custom_causal(call)
    return call.device.type in ("cuda", "xpu") and call.dtype != torch.float64 and call.dropout_p < 1


def is_fused(call: Call) -> bool:
    """Whether a fused kernel takes the caller's Q, K and V as they are, with no copy."""
    if not can_adapt(call) or call.torch_kernel is None or call.deterministic or sdpa_split.is_too_large(call):
        return False
    if _needs_custom_causal(call) or (call.mask is not None and call.mask.shape[3] != call.keys):
        return False
    # On a GPU, only the 16-bit kernels support GQA, and only up to FlashAttention's largest head dim.
    supports_gqa = call.device.type == "cpu" or (call.dtype != torch.float32 and call.head_dim <= _MAX_FLASH_HEAD_DIM)
    return not any(_transforms(call, supports_gqa and _is_gqa(call)))


def kernel_for(call: Call) -> str | None:
    """The fused kernel that `plan` would use now. It asks torch, and runs nothing."""
    if not can_adapt(call):
        return None
    if sdpa_split.is_too_large(call):
        return (split := sdpa_split.split(call)) and kernel_for(split.calls[1])
    adapter = _adapter_for(call, call.device)
    return adapter.name if adapter else None


def plan(call: Call, fallback: Callable[[Call], Runner]) -> Runner:
    """`fallback` plans the call, or a part of it, if no fused kernel takes it."""
    if not sdpa_split.is_too_large(call):
        return FusedRunner(call, fallback)
    if (split := sdpa_split.split(call)) is None:
        return fallback(call)
    return functools.partial(split.run, [plan(half, fallback) for half in split.calls])


class FusedRunner:
    """Looks for an adapter when it runs, since torch's choice depends on the flags that are set at that time."""

    def __init__(self, call: Call, fallback: Callable[[Call], Runner]) -> None:
        self._call, self._fallback = call, fallback
        self._adapter: _Adapter | None = None
        self.direct: Direct | None = None
        """Set by the first run that finds a kernel, if that needs no mask and no transform of Q, K or V."""

    def __call__(self, tensors: Tensors) -> Result:
        if self.direct:
            return self.direct(tensors), None
        # A refusal is not remembered, since it may come from another thread's `sdpa_kernel` block.
        if self._adapter is None and (adapter := _adapter_for(self._call, tensors.query.device)):
            self._adapter, self.direct = adapter, adapter.direct()
        return self._adapter.run(tensors) if self._adapter else self._fallback(self._call)(tensors)


def _adapter_for(call: Call, device: torch.device) -> _Adapter | None:
    """The first adapter for which torch has a fused kernel, or None."""
    # Under `torch.func` torch cannot see that the mask needs a gradient, and might pick a kernel that gives none.
    if call.mask_needs_grad and is_transformed():
        return None
    # The public function has no argument for a deterministic backward pass, nor for bottom-right causality.
    deterministic = call.deterministic and device.type != "cpu"
    private_op_options = [] if deterministic else [False]
    if (
        device.type == "cuda"
        and call.mask is None
        and not is_transformed()
        and (deterministic or _needs_custom_causal(call))
    ):
        private_op_options.insert(0, True)
    for private_op in private_op_options:
        for enable_gqa in (True, False) if _is_gqa(call) else (False,):
            if (adapter := _Adapter(call, device, enable_gqa, private_op)).name:
                return adapter
    return None


class _Adapter:
    """One way to pass a call to torch: to `scaled_dot_product_attention`, or with `private_op` to a kernel's aten op.

    `name` is the fused kernel that torch would run, or None if it has none for these inputs.
    """

    def __init__(self, call: Call, device: torch.device, enable_gqa: bool, private_op: bool) -> None:
        self.call = call
        self.transforms = _transforms(call, enable_gqa)
        self.scale = abs(call.scale) or 1.0
        self.output = call.output
        diagonal = _diagonal(call)
        self.masked_diagonal = diagonal if _needs_custom_causal(call) and not private_op else None
        """Set if causality has to be folded into the mask."""
        self.has_mask = call.mask is not None or self.masked_diagonal is not None
        causal = diagonal is not None and not self.has_mask

        # torch takes `requires_grad` into account only in grad mode, which is off inside a custom op.
        with torch.enable_grad():
            query, key, value, mask = self._stubs(device, enable_gqa)
            if private_op:
                self.name = sdpa_backends.private_op_for(
                    query, key, value, call.dropout_p, enable_gqa, not call.deterministic
                )
            else:
                self.name = sdpa_backends.chosen(query, key, value, mask, call.dropout_p, causal, enable_gqa)
        # The memory-efficient kernel handles empty rows correctly. But torch chooses again on each run, and is sure to
        # choose that kernel only if the mask needs a gradient.
        stays_efficient = call.mask_needs_grad and self.name == sdpa_backends.EFFICIENT
        self.fixes_empty_rows = self.has_mask and call.device.type != "cpu" and not stays_efficient
        # That kernel also makes dO contiguous itself.
        self.guards_gradient = call.needs_grad and call.device.type != "cpu" and not stays_efficient
        self.kernel: Callable[..., torch.Tensor] = self._public_sdpa(causal, enable_gqa)
        if private_op and self.name == sdpa_backends.FLASH:
            self.kernel = functools.partial(
                sdpa_backends.flash_bottom_right, dropout_p=call.dropout_p, scale=self.scale
            )
        elif private_op:
            options: dict[str, Any] = {"diagonal": diagonal, "deterministic": call.deterministic}
            self.kernel = functools.partial(
                sdpa_backends.efficient, dropout_p=call.dropout_p, scale=self.scale, **options
            )

    def _stubs(self, device: torch.device, enable_gqa: bool) -> list[Any]:
        """Stubs of the transformed Q, K, V and mask, for asking torch's choice. Each has one row of memory."""
        call, dtype = self.call, torch.float32 if _upcasts(self.call) else self.call.dtype

        def stub(shape: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
            return torch.empty_strided(shape, (0, 0, 0, 1), dtype=dtype, device=device, requires_grad=requires_grad)

        def operand(layout: Layout) -> torch.Tensor:
            batch, heads, tokens, head_dim = layout.shape
            return stub(
                (batch, heads if enable_gqa else call.heads, tokens, head_dim + _padding(call, head_dim)),
                call.as_in_training,
            )

        mask = stub((1, 1, call.queries, call.keys), call.mask_needs_grad) if self.has_mask else None
        return [operand(call.query), operand(call.key), operand(call.value), mask]

    def _public_sdpa(self, causal: bool, enable_gqa: bool) -> Callable[..., torch.Tensor]:
        call = self.call
        options: dict[str, Any] = {"dropout_p": call.dropout_p, "is_causal": causal, "enable_gqa": enable_gqa}
        if any(self.transforms) or self.scale != call.head_dim**-0.5:
            options["scale"] = self.scale
        # Parsing each argument costs host time, so defaults are left out.
        options = {name: value for name, value in options.items() if value}
        return functools.partial(_attention, **options) if options else _attention

    def direct(self) -> Direct | None:
        if any(self.transforms) or self.has_mask:
            return None
        attend, guards_gradient, strides = self.kernel, self.guards_gradient, self.output.strides

        def run(tensors: Sequence[Any]) -> torch.Tensor:
            output = attend(tensors[0], tensors[1], tensors[2])
            if guards_gradient:
                _guard_gradient(output)
            return output if output.stride() == strides else self._to_output_layout(output)

        return run

    def run(self, tensors: Tensors) -> Result:
        query, key, value = self._transformed(tensors)
        if self.has_mask:
            masks = (tensors.mask, self.masked_diagonal)
            output = sdpa_masks.attend(
                self.call, self._attend, query, key, value, *masks, fix_empty_rows=self.fixes_empty_rows
            )
        else:
            output = self._attend(query, key, value)
        return self._to_output_layout(output), None

    def _transformed(self, tensors: Tensors) -> list[torch.Tensor]:
        operands = [tensors.query, tensors.key, tensors.value]
        for slot, transforms in enumerate(self.transforms):
            for transform in transforms:
                operands[slot] = transform(operands[slot])
        return operands

    def _attend(self, *tensors: torch.Tensor) -> torch.Tensor:
        output = self.kernel(*tensors)
        if self.guards_gradient:
            _guard_gradient(output)
        return output

    def _to_output_layout(self, output: torch.Tensor) -> torch.Tensor:
        """Gives the output the shape, dtype and strides of `Call.output`, with no copy if it has them in effect."""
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
    """Query i sees the keys up to i plus this offset. None if the window's right side hides nothing."""
    if call.window_right is None:
        return None
    diagonal = call.window_right + (call.keys - call.queries if call.bottom_right else 0)
    return None if diagonal >= call.keys - 1 else diagonal


def _is_windowed(call: Call) -> bool:
    """Whether the window is more than top-left or bottom-right causality, or leaves a row empty."""
    if call.window_left is not None and call.window_left < (call.keys if call.bottom_right else call.queries) - 1:
        return True
    diagonal = _diagonal(call)
    return diagonal is not None and diagonal != 0 and (call.window_right != 0 or diagonal < 0)


def _needs_custom_causal(call: Call) -> bool:
    """Whether `is_causal` cannot be used: it aligns to the top left, and not every kernel takes it with a mask."""
    diagonal = _diagonal(call)
    return diagonal is not None and (diagonal != 0 or call.mask is not None)


def _is_gqa(call: Call) -> bool:
    return call.key_heads == call.value.shape[1] != call.heads


def _transforms(call: Call, enable_gqa: bool) -> tuple[list[Transform], ...]:
    """The casts, paddings and copies that Q, K and V each need. Each costs memory linear in the length."""
    on_cpu = call.device.type == "cpu"

    def transforms_for(layout: Layout) -> list[Transform]:
        transforms: list[Transform] = [torch.Tensor.float] if _upcasts(call) else []
        heads, head_dim = layout.shape[1], layout.shape[3]
        if padding := _padding(call, head_dim):
            transforms.append(lambda operand: torch.nn.functional.pad(operand, (0, padding)))
        if layout.strides[3] != 1 or not (on_cpu or padding or _is_readable_on_gpu(layout)):
            transforms.append(_compact)
        if heads == 1 != call.heads and not enable_gqa:
            transforms.append(lambda operand: operand.expand(-1, call.heads, -1, -1))
        elif heads != call.heads and not enable_gqa:
            transforms.append(
                lambda operand: operand[:, :, None].expand(-1, -1, call.heads // heads, -1, -1).flatten(1, 2)
            )
        return transforms

    query_transforms = transforms_for(call.query)
    if call.scale <= 0:
        # The kernels give NaN for a scale of 0 or less. Multiplying Q by its sign is exact.
        query_transforms.append(lambda query: query * (-1 if call.scale else 0))
    return query_transforms, transforms_for(call.key), transforms_for(call.value)


def _upcasts(call: Call) -> bool:
    """Whether to run in fp32. On a GPU the mask must have Q's dtype, and rounding an fp32 mask changes the result."""
    return call.device.type != "cpu" and call.mask is not None and call.mask.dtype == torch.float32 != call.dtype


def _padding(call: Call, head_dim: int) -> int:
    """The CPU kernel needs equal head dims for Q and V. The GPU kernels need multiples of 8."""
    return call.widest_head_dim - head_dim if call.device.type == "cpu" else -head_dim % 8


def _is_readable_on_gpu(layout: Layout) -> bool:
    aligned = layout.aligned and all(stride * layout.dtype.itemsize % 16 == 0 for stride in layout.strides[:3])
    return aligned and _span(layout.shape, layout.strides) <= max(_MAX_SPAN, math.prod(layout.shape))


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of elements from the first to the last in memory, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _guard_gradient(output: torch.Tensor) -> None:
    """Adds a hook that copies dO if its layout would make torch's backward kernel give wrong gradients.

    cuDNN reads dO with the strides of the first dO that it saw at this shape, so it always gets the output's strides.
    The other kernels are reported to be wrong when dO spans more than 4 GiB. `plan` splits larger outputs, so only a
    dO with gaps between its elements can span that much.
    """
    if (node := output.grad_fn) is not None:
        is_cudnn = "Cudnn" in node.name()
        node.register_prehook(functools.partial(_with_strides, output.stride()) if is_cudnn else _without_gaps)


def _with_strides(strides: tuple[int, ...], gradients: tuple[Any, ...]) -> tuple[torch.Tensor | None, ...] | None:
    grad_output = gradients[0]
    if grad_output is None or grad_output.stride() == strides:
        return None
    order = memory_order(strides, tuple(grad_output.shape))
    return grad_output.permute(order).contiguous().permute([order.index(axis) for axis in range(4)]), *gradients[1:]


def _without_gaps(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...] | None:
    grad_output = gradients[0]
    if (
        grad_output is None
        or grad_output.is_contiguous()
        or _span(grad_output.shape, grad_output.stride()) <= grad_output.numel()
    ):
        return None
    return grad_output.clone(), *gradients[1:]
