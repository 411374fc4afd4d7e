"""Asks torch which fused SDPA backend takes a call, and calls two backends through their private aten ops.

Those ops have options that the public function lacks: bottom-right causality and a deterministic backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from anyattn import _compat
from anyattn._routes.fallback.higher_order import first_order_only

FLASH, CUDNN, EFFICIENT, OTHER = "FlashAttention", "cuDNN", "memory-efficient", "the device's own"
_NAMES = {
    SDPBackend.FLASH_ATTENTION.value: FLASH,
    SDPBackend.CUDNN_ATTENTION.value: CUDNN,
    SDPBackend.EFFICIENT_ATTENTION.value: EFFICIENT,
    SDPBackend.MATH.value: None,
    SDPBackend.ERROR.value: None,
}
TOP_LEFT, BOTTOM_RIGHT = 1, 2  # The memory-efficient kernel's `custom_mask_type`


def chosen(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> str | None:
    """The backend that `scaled_dot_product_attention` would run. None means its math backend, or an error."""
    try:
        if _compat.fused_sdp_choice is not None:
            backend = _compat.fused_sdp_choice(query, key, value, mask, dropout_p, is_causal, enable_gqa=enable_gqa)
            return _NAMES.get(backend, OTHER)
        # A torch without that private function: predict its choice from public ones.
        if not query.is_cuda:
            simple = query.is_cpu and query.dim() == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]
            simple = simple and query.shape[3] == value.shape[3] and (mask is None or not mask.requires_grad)
            return FLASH if simple and not dropout_p and cuda.flash_sdp_enabled() else None
        return _first_usable(cuda.SDPAParams(query, key, value, mask, dropout_p, is_causal, enable_gqa), flash=True)
    except (RuntimeError, IndexError):
        return None


def private_op_for(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, enable_gqa: bool, flash: bool
) -> str | None:
    """FLASH if `flash` is set and `flash_bottom_right` takes the call, else EFFICIENT if `efficient` does, or None."""
    name = _first_usable(
        cuda.SDPAParams(query, key, value, None, dropout_p, False, enable_gqa),
        flash=flash and _compat.flash_forward is not None,
    )
    has_efficient = _compat.efficient_forward is not None and _compat.efficient_backward is not None
    return None if name == EFFICIENT and not has_efficient else name


def _first_usable(parameters: Any, flash: bool) -> str | None:
    if flash and cuda.can_use_flash_attention(parameters):
        return FLASH
    return EFFICIENT if cuda.can_use_efficient_attention(parameters) else None


def flash_bottom_right(query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float) -> Tensor:
    """FlashAttention aligns causality to the bottom right. SDPA never passes it a causal call of unequal lengths."""
    output: Tensor = _compat.flash_forward(query, key, value, dropout_p, True, scale=scale)[0]
    return output


def efficient(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float, diagonal: int | None, deterministic: bool
) -> Tensor:
    """The memory-efficient kernel. `diagonal` is None for no causality, 0 for top-left, and else means bottom-right."""
    causality = 0 if diagonal is None else BOTTOM_RIGHT if diagonal else TOP_LEFT
    tokens_first = (operand.transpose(1, 2) for operand in (query, key, value))
    output: Tensor = _Efficient.apply(dropout_p, causality, scale, deterministic, *tokens_first)  # type: ignore[no-untyped-call]
    return output.transpose(1, 2)


class _Efficient(torch.autograd.Function):
    """Makes determinism a choice of each call, by `num_splits_key=1`.

    torch's own backward accumulates dQ with atomics, unless its process-wide deterministic flag is set.
    """

    @staticmethod
    def forward(
        ctx: Any, dropout_p: float, causality: int, scale: float, deterministic: bool, *operands: Tensor
    ) -> Any:
        no_bias_or_packing = (None,) * 5
        output, lse, seed, offset, *ctx.lengths = _compat.efficient_forward(
            *operands, *no_bias_or_packing, dropout_p, causality, any(ctx.needs_input_grad), scale=scale
        )
        ctx.options = dropout_p, causality, scale, deterministic
        ctx.save_for_backward(output, lse, seed, offset, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        output, lse, seed, offset, *operands = ctx.saved_tensors
        dropout_p, causality, scale, deterministic = ctx.options

        def compute(do: Tensor, *operands: Tensor) -> Any:
            results = (None, output, None, None, *ctx.lengths, lse, dropout_p, seed, offset, causality, False)
            return _compat.efficient_backward(
                do.contiguous(),
                *operands,
                *results,
                scale=scale,
                num_splits_key=1 if deterministic else None,
            )[:3]

        return None, None, None, None, *first_order_only("torch's fused attention", compute, grad_output, *operands)
