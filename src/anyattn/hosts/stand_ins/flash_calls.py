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
    window, softcap = calls.plain("window_size", window), calls.plain("softcap", softcap)
    sides = [None if side is None or side < 0 else side for side in window or (None, None)]
    return {
        "scale": calls.plain("softmax_scale", scale),
        "is_causal": bool(causal),
        "window": None if all(side is None for side in sides) else tuple(sides),
        "align": "bottom_right",
        "softcap": softcap if softcap is not None and softcap > 0 else None,
        "return_lse": bool(return_lse),
        "deterministic": bool(deterministic),
    }


def attend(tensors: Sequence[Tensor], packing: Sequence[Any], options: dict[str, Any]) -> calls.Result:
    """`packing` is the two offsets and the two longest lengths, or empty for a batch."""
    output, lse = (calls.packed if packing else calls.tokens_first)(*tensors, *packing, **options)
    # Callers view the output, and ComfyUI's custom op promises this layout. It is seldom a copy.
    return output.contiguous(), lse


def unpack(name: str, tensor: Tensor, count: int) -> tuple[Tensor, ...]:
    if tensor.dim() < 4 or tensor.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (..., tokens, {count}, heads, size)")
    return tensor.unbind(-3)
