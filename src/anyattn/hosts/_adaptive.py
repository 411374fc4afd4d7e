"""The hosts' `tau` and `tolerance`: which of a model's calls go to `adaptive_attention`, and which to `attention`."""

from __future__ import annotations

import math

from torch import Tensor

from anyattn._core.api import attention
from anyattn._core.args.scalars import check_flag, check_number, tolerance_in_effect
from anyattn._spec import settings
from anyattn.hosts._prompt import Ranges
from anyattn.sparse import adaptive_attention
from anyattn.sparse._steps import is_differentiated

LEAST_TOKENS = 12288


def check_tau(tau: object) -> float | None:
    return None if tau is None else check_number("tau", tau, -math.inf, math.inf, "a number or an infinity")


def has_tolerance(tolerance: float | None, precision: str | None) -> bool:
    """Whether a call with these arguments has one, of its own or from the setting."""
    return tolerance_in_effect(tolerance, precision, settings.read()) > 0


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: str | None,
    tau: float | None,
    tolerance: float | None,
    dense_tokens: Ranges | None,
) -> Tensor:
    # `tau` is tested first, so that a model compiled without it gets no guard on its sequence length.
    if tau is not None and tau != -math.inf and not has_tolerance(tolerance, precision):
        plain = mask is None and dropout_p == 0 and not check_flag("is_causal", is_causal)
        if (
            plain
            and _is_long_self_attention(query, key, value, enable_gqa)
            and not is_differentiated(query, key, value)
        ):
            return adaptive_attention(query, key, value, tau=tau, scale=scale, precision=precision)
    return attention(
        query,
        key,
        value,
        mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        precision=precision,
        tolerance=tolerance,
        dense_tokens=dense_tokens,
    )


def _is_long_self_attention(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """False for a call that broadcasts or is malformed, which is left for `attention` to serve or refuse."""
    for tensor in (query, key, value):
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.dim() != 4:
            return False
    batch, heads, tokens, _ = query.shape
    if tokens < LEAST_TOKENS or key.shape[0] != batch or key.shape[2] != tokens or key.shape[:3] != value.shape[:3]:
        return False
    return key.shape[1] == heads or (enable_gqa and 0 < key.shape[1] < heads and heads % key.shape[1] == 0)
