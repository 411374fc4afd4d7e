"""What the calls that choose their own tiles share: their checks, the scores of tiles, and their ops' result."""

from __future__ import annotations

import contextlib
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._core.args.tensors import cast_dtype, check_tensors
from anyattn._spec import settings
from anyattn._spec.call import Tensors
from anyattn._spec.precisions import PRECISIONS
from anyattn.sparse import _steps

_LARGEST_FP32 = 3.4e38


class Operands(NamedTuple):
    """Checked, and cast as autocast asks."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    precision: str
    autocast: torch.dtype | None


def check_operands(query: Tensor, key: Tensor, value: Tensor, scale: Any, precision: Any) -> Operands:
    autocast = check_tensors(Tensors(query, key, value), packed=False, enable_gqa=True).autocast
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (batch, heads, tokens, size)")
        if tensor.shape[0] != query.shape[0]:
            raise ValueError(f"{name} has a batch of {tensor.shape[0]}; it must have the query's, {query.shape[0]}")
    if value.shape[1] != key.shape[1]:
        raise ValueError(f"value has {value.shape[1]} heads; it must have as many as key, {key.shape[1]}")
    if scale is not None:
        scale = check_number("scale", scale, -_LARGEST_FP32, _LARGEST_FP32, "finite in fp32")
    precision = settings.read().precision if precision is None else precision
    settings.check_one_of("precision", precision, PRECISIONS)
    dtype = cast_dtype(query, autocast)
    return Operands(query.to(dtype), key.to(dtype), value.to(dtype), scale, precision, autocast)


def check_number(name: str, value: Any, low: float, high: float, remedy: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; it must be a Python number")
    number: Any = value
    if not low <= number <= high:
        raise ValueError(f"{name} is {value}; it must be {remedy}")
    return float(number)


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral, torch.SymInt)) and not isinstance(value, bool)


def as_integer(value: Any) -> int:
    """A symbolic one stays so."""
    integer: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    return integer  # type: ignore[no-any-return]


def without_autocast(query: Tensor) -> contextlib.AbstractContextManager[Any]:
    """The operands are cast by now, and the scores of tiles must stay in fp32."""
    kind = query.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def for_scores(query_means: Tensor, key_means: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """The scaled query means and the key means, in fp32 or wider. The choice of tiles has no gradient."""
    wide = torch.promote_types(query_means.dtype, torch.float32)
    scale = query_means.shape[3] ** -0.5 if scale is None else scale
    return query_means.detach().to(wide) * scale, key_means.detach().to(wide)


def products(queries: Tensor, keys: Tensor) -> Tensor:
    """Each query with each key of its key head: contiguous (batch, heads, queries, keys)."""
    batch, heads, count, size = queries.shape
    grouped = queries.reshape(batch, keys.shape[1], -1, size) @ keys.mT
    return grouped.reshape(batch, heads, count, keys.shape[2]).contiguous()


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    shape = (*query.shape[:3], value.shape[3])
    return torch.empty_permuted(shape, _steps.order_of(query), dtype=query.dtype, device=query.device)
