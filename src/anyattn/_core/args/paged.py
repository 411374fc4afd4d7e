"""What a call with a page table cannot have."""

from __future__ import annotations

from anyattn._compat import is_forward_mode, is_traced, is_transformed, needs_grad
from anyattn._spec.call import Tensors


def check_inference(tensors: Tensors, dropout_p: float) -> None:
    if dropout_p > 0:
        raise ValueError(f"dropout_p is {dropout_p}; with page_table it must be 0")
    if needs_grad(*tensors) or is_forward_mode() or (is_transformed() and not is_traced()):
        raise ValueError(
            "page_table is given, and a paged call has no gradients and does not work under torch.func; "
            "call it under torch.no_grad(), or pass packed keys and values"
        )
