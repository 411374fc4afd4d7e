"""The operator classes by which callers select an xformers kernel. Each accepts every call; anyattn picks the route."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "AttentionOp",
    "AttentionOpBase",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
]

# ComfyUI ignores xformers if this is False.
_has_cpp_library = True


@dataclass
class Inputs:
    """The arguments of a call, which programs gather to ask an operator whether it `supports` them."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Any = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False


class AttentionOpBase:
    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def supports(cls, inputs: object) -> bool:
        return True


class FwOp(AttentionOpBase):
    NAME = "anyattnF"


class BwOp(AttentionOpBase):
    NAME = "anyattnB"


AttentionOp = tuple[type[FwOp] | None, type[BwOp] | None]
MemoryEfficientAttentionCutlassFwdFlashBwOp = (FwOp, BwOp)
MemoryEfficientAttentionCutlassOp = (FwOp, BwOp)
MemoryEfficientAttentionFlashAttentionOp = (FwOp, BwOp)
