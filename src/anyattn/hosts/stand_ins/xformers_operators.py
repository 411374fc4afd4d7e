"""The operator classes by which callers select an xformers kernel. Each accepts every call; anyattn picks the route."""

from __future__ import annotations

__all__ = [
    "AttentionOp",
    "AttentionOpBase",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
]

# ComfyUI ignores xformers if this is False.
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
