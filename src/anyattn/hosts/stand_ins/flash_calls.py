"""FlashAttention's conventions, which its versions 2 and 3 share. The precision is the setting's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anyattn.hosts.stand_ins import calls


def keywords(
    scale: float | None,
    causal: bool,
    window: Sequence[int] | None,
    softcap: float | None,
    return_lse: bool,
    deterministic: bool = False,
) -> dict[str, Any]:
    window, softcap = calls.to_python("window_size", window), calls.to_python("softcap", softcap)
    sides = [None if side is None or side < 0 else side for side in window or (None, None)]
    return {
        "scale": calls.to_python("softmax_scale", scale),
        "is_causal": bool(causal),
        "window": None if all(side is None for side in sides) else tuple(sides),
        "align": "bottom_right",
        "softcap": softcap if softcap is not None and softcap > 0 else None,
        "return_lse": bool(return_lse),
        "deterministic": bool(deterministic),
    }


def attend(tensors: Sequence[Tensor], varlen_args: Sequence[Any], options: dict[str, Any]) -> calls.Result:
    """`varlen_args` is (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), or empty for a padded batch."""
    output, lse = (calls.varlen if varlen_args else calls.tokens_first)(*tensors, *varlen_args, **options)
    # Callers use `.view` on the output, and ComfyUI's custom op declares it contiguous. This seldom copies.
    return output.contiguous(), lse


def unpack(name: str, tensor: Tensor, count: int) -> tuple[Tensor, ...]:
    if tensor.dim() < 4 or tensor.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (..., tokens, {count}, heads, size)")
    return tensor.unbind(-3)
