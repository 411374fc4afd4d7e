"""The names by which callers pick one of xformers' kernels. Each takes every call, and anyattn makes the choice."""

from __future__ import annotations

__all__ = [
    "AttentionOp",
    "AttentionOpBase",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
]

# ComfyUI does not use an xformers that denies this.
_has_cpp_library = True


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
