"""The rarer forms of argument that torch's call takes: boxed scalars, `CausalBias` and nested tensors."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from anyattn._compat import sdpa
from anyattn._core.args.scalars import Keywords, check_flag, check_options, given_beyond
from anyattn._spec.call import Tensors
from anyattn._spec.choice import Choice
from anyattn._spec.settings import Settings

NESTED_CHOICE = Choice("torch", "exact", "only torch takes nested tensors")
_LOWER_RIGHT = 2
_Fields = TypeVar("_Fields", Tensors, Keywords)
_TORCH_SCALARS = ("dropout_p", "is_causal", "scale", "enable_gqa")
_NESTED = ("query", "key", "value", "mask", *_TORCH_SCALARS, "precision", "tolerance")


def has_boxed_scalar(keywords: Keywords) -> bool:
    return any(_is_boxed(getattr(keywords, name)) for name in _TORCH_SCALARS)


def with_plain_scalars(keywords: Keywords) -> Keywords:
    """As in torch, a tensor is read at each call, with a wait if it is on a GPU. No runner is keyed on one."""
    boxed = [name for name in _TORCH_SCALARS if _is_boxed(getattr(keywords, name))]
    return _replaced(keywords, {name: getattr(keywords, name).item() for name in boxed})


def _replaced(fields: _Fields, changes: dict[str, Any]) -> _Fields:
    """A named tuple's `_replace`, which torch 2.7 cannot trace."""
    kind = type(fields)
    return kind(*[changes.get(name, getattr(fields, name)) for name in kind._fields])


def _is_boxed(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() == 0 and not value.requires_grad
    if value is None or isinstance(value, (int, float)):
        return False
    # NumPy's bool is of no standard type, and torch.compile takes all its scalars for arrays.
    return type(value).__name__ in ("bool", "bool_", "ndarray") and value.ndim == 0


def is_causal_bias(mask: object) -> bool:
    # By name, because importing its module imports torch's compiler, which takes seconds.
    return type(mask).__name__ == "CausalBias"


def without_causal_bias(given: Tensors, keywords: Keywords) -> tuple[Tensors, Keywords]:
    """The same call with `is_causal` and `align` in place of the bias, whose storage means nothing."""
    bias: Any = given.mask
    if check_flag("is_causal", keywords.is_causal):
        raise ValueError("is_causal is True and attn_mask is a CausalBias; pass only one of them")
    align = "bottom_right" if bias.variant == _LOWER_RIGHT else "top_left"
    if keywords.align is not None and keywords.align != align:
        raise ValueError(f"align is {keywords.align!r}, but attn_mask is a CausalBias aligned {align!r}; pass None")
    lengths = tuple(
        [
            operand.shape[-2]
            for operand in (given.query, given.key)
            if isinstance(operand, torch.Tensor) and operand.dim() > 1
        ]
    )
    if align == "bottom_right" and len(lengths) == 2 and lengths != (bias.seq_len_q, bias.seq_len_kv):
        if bias.seq_len_q != bias.seq_len_kv:
            raise ValueError(
                f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
                f"it must be for {lengths[0]} and {lengths[1]}"
            )
        align = "top_left"  # torch reads a square bias as is_causal, whatever the lengths.
    return _replaced(given, {"mask": None}), _replaced(keywords, {"is_causal": True, "align": align})


def is_nested(given: Tensors, keywords: Keywords) -> bool:
    return keywords.longest is None and isinstance(given.query, torch.Tensor) and given.query.is_nested


def check_nested(given: Tensors, keywords: Keywords, settings: Settings) -> None:
    if keywords.tiling is not None:
        raise ValueError("blocks is a Blocks, which nested tensors do not take; pad them, and pass key_lengths")
    taken = (*_NESTED, "align") if keywords.align == "top_left" else _NESTED
    for fields in (keywords, given):
        for name in given_beyond(fields, taken):
            value = getattr(fields, name)
            shown = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise ValueError(f"{name} is {shown}, which nested tensors do not take; pack them for varlen_attention")
    check_options(keywords, queries=0, keys=0, has_slopes=False, settings=settings)
    check_flag("enable_gqa", keywords.enable_gqa)
    route = settings.route
    if route is not None and route != "torch":
        raise ValueError(f"route is {route!r}, but only 'torch' takes nested tensors; pack them for varlen_attention")


def attend_nested(given: Tensors, keywords: Keywords, settings: Settings) -> torch.Tensor:
    check_nested(given, keywords, settings)
    tensors = given.query, given.key, given.value, given.mask
    return sdpa(*tensors, keywords.dropout_p, keywords.is_causal, scale=keywords.scale, enable_gqa=keywords.enable_gqa)
