"""What the adapters share: anyattn's calls as these packages make them, and the refusal of an argument."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn import attention, varlen_attention
from anyattn._core.api import deterministic_attention

Result = tuple[Tensor, Any]
"""The output, and the LSE if it was asked for."""


def heads_first(query: Tensor, key: Tensor, value: Tensor, **keywords: Any) -> Result:
    check_ranks(query, key, value, token_axis=2)
    return _call(attention, (query, key, value), keywords)


def tokens_first(query: Tensor, key: Tensor, value: Tensor, **keywords: Any) -> Result:
    check_ranks(query, key, value, token_axis=1)
    output, lse = _call(attention, (query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)), keywords)
    return output.transpose(1, 2), lse


def varlen(*arguments: Any, **keywords: Any) -> Result:
    # `max_seqlen` is only a hint, so a tensor is passed on unread, which avoids a GPU sync.
    longest = [hint if isinstance(hint, Tensor) else to_python("max_seqlen", hint) for hint in arguments[5:]]
    return _call(varlen_attention, (*arguments[:5], *longest), keywords)


def to_python(name: str, value: Any) -> Any:
    """Converts NumPy values and tensors to Python numbers. The original packages read them on the host too."""
    if isinstance(value, (tuple, list)):
        return tuple([to_python(name, item) for item in value])
    if value is None or isinstance(value, (int, float)) or not hasattr(value, "tolist"):
        return value
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} needs a gradient, which anyattn gives to no number; detach it, or scale the query")
    return value.item() if math.prod(value.shape) == 1 and len(value.shape) < 2 else to_python(name, value.tolist())


def refuse(function: str, remedy: str, **arguments: Any) -> None:
    """Raises `ValueError` for the first of the unsupported `arguments` that is not None."""
    for name, value in arguments.items():
        if value is not None:
            shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{name} is {shown}, which anyattn's stand-in for {function} does not take; {remedy}")


def check_ranks(query: Tensor, key: Tensor, value: Tensor, token_axis: int) -> None:
    layout = "(batch, heads, tokens, size)" if token_axis == 2 else "(batch, tokens, heads, size)"
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != 4:
            raise ValueError(f"the {name} has shape {tuple(tensor.shape)}; it must be {layout}")


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Result:
    if keywords.pop("deterministic", False):
        function = deterministic_attention
    query = arguments[0]
    kind = query.device.type
    # The original packages ignore autocast, so a model that upcasts its inputs on purpose keeps that dtype here too.
    if kind != "meta" and torch.is_autocast_enabled(kind) and query.dtype != torch.get_autocast_dtype(kind):
        with torch.autocast(kind, enabled=False):
            return _call(function, arguments, keywords)
    result = function(*arguments, enable_gqa=True, **keywords)
    return result if isinstance(result, tuple) else (result, None)
