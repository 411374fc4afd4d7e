"""`flash_attn_2_cuda`, which programs import to see whether FlashAttention was built. It has no kernels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]


def _absent(name: str, remedy: str) -> Callable[..., NoReturn]:
    def function(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"flash_attn_2_cuda.{name} is FlashAttention's compiled kernel, which anyattn's stand-in lacks; "
            f"call flash_attn.{remedy}, or install a working flash-attn"
        )

    function.__name__ = function.__qualname__ = name
    return function


fwd = _absent("fwd", "flash_attn_func")
bwd = _absent("bwd", "flash_attn_func under autograd")
varlen_fwd = _absent("varlen_fwd", "flash_attn_varlen_func")
varlen_bwd = _absent("varlen_bwd", "flash_attn_varlen_func under autograd")
fwd_kvcache = _absent("fwd_kvcache", "flash_attn_with_kvcache")

flash_attn_gpu = sys.modules[__name__]
