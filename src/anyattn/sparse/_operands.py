"""What the calls that choose their own tiles share: their checks, the scores of tiles, and their ops' result."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._core.args.normalize import order_of
from anyattn._core.args.scalars import check_number, check_precision
from anyattn._core.args.tensors import cast_dtype, check_four_dimensions, check_tensors
from anyattn._spec import settings
from anyattn._spec.call import Tensors


class Operands(NamedTuple):
    """Checked, and cast as autocast asks."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    precision: str
    autocast: torch.dtype | None


def check_operands(query: Tensor, key: Tensor, value: Tensor, scale: Any, precision: Any) -> Operands:
    given = Tensors(query, key, value)
    autocast = check_tensors(given, packed=False, enable_gqa=True).autocast
    check_four_dimensions(given)
    scale = None if scale is None else check_number("scale", scale)
    precision = check_precision(precision, settings.read())
    dtype = cast_dtype(query, autocast)
    return Operands(query.to(dtype), key.to(dtype), value.to(dtype), scale, precision, autocast)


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
    batch, heads, count, head_dim = queries.shape
    grouped = queries.reshape(batch, keys.shape[1], -1, head_dim) @ keys.mT
    return grouped.reshape(batch, heads, count, keys.shape[2]).contiguous()


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    shape = (*query.shape[:3], value.shape[3])
    return torch.empty_permuted(shape, order_of(query), dtype=query.dtype, device=query.device)
