"""Which tensors a kernel may read by address."""

from __future__ import annotations

from typing import Any

import torch

from anyattn._compat import PLAIN_TENSORS


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values: it has the negative bit, or is one of autograd's zero tensors."""
    return tensor.is_neg() or (not tensor.data_ptr() and not tensor.is_meta and tensor.numel() > 0)


def is_readable(tensor: torch.Tensor) -> bool:
    """A subclass may only wrap another tensor, as the result of a collective that is still under way does."""
    return type(tensor) in PLAIN_TENSORS and not is_lazy(tensor)


def materialized(tensor: Any) -> Any:
    """The tensor or None as it is, or if it is lazy a copy that is not. The copy passes gradients on."""
    return torch.empty_like(tensor).copy_(tensor) if tensor is not None and is_lazy(tensor) else tensor
