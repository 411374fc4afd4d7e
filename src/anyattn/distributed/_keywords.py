"""The keywords of a Ulysses call that have a dimension of heads: their checks, and a rank's part of each."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anyattn._core.args.sdpa_forms import is_causal_bias
from anyattn._spec.blocks import Blocks
from anyattn.distributed._operands import Operands

_HEAD_AXES = {"attn_mask": -3, "blocks": -3, "alibi_slopes": -1, "sinks": -1}
_WITHOUT_HEADS = ("key_lengths",)


def check_heads(keywords: Mapping[str, Any], heads: int) -> None:
    """Checks the head counts before slicing, since a slice of a tensor with too many heads would look valid."""
    for name, given in keywords.items():
        found = _heads_of(name, given)
        if found not in (None, heads):
            raise ValueError(f"{name} has {found} heads; it must describe all {heads}, on every rank")
        listed = given if isinstance(given, (tuple, list)) else [given]
        has_tables = any(isinstance(item, Blocks) or (isinstance(item, Tensor) and item.dim()) for item in listed)
        if has_tables and name not in (*_HEAD_AXES, *_WITHOUT_HEADS):
            raise TypeError(
                f"{name} holds a tensor, and ulysses_attention does not know how to divide it among the ranks; "
                "if it is the same for every head, bind it to `attend` with functools.partial"
            )


def hides_keys_by_head(keywords: Mapping[str, Any]) -> bool:
    return any(_heads_of(name, keywords.get(name)) is not None for name in ("attn_mask", "blocks"))


def for_heads(keywords: Mapping[str, Any], heads: range) -> dict[str, Any]:
    own = dict(keywords)
    for name, given in keywords.items():
        if _heads_of(name, given) is None:
            continue
        if isinstance(given, Blocks):
            own[name] = copy.copy(given)
            own[name].indices = given.indices.narrow(-3, heads.start, len(heads))
            own[name].counts = given.counts.narrow(-2, heads.start, len(heads))
        else:
            own[name] = given.narrow(_HEAD_AXES[name], heads.start, len(heads))
    return own


def checked_gate(gate: Any, operands: Operands) -> Tensor:
    """The gate, broadcast to this rank's output, since it is resharded in the same way as the query."""
    query = operands.query
    if not isinstance(gate, Tensor):
        raise TypeError(f"gate is a {type(gate).__name__}; it must be a torch.Tensor, or None")
    if gate.device != query.device:
        raise ValueError(f"gate is on {gate.device}; it must be on the query's device, {query.device}")
    shape = (*query.shape[:3], operands.value.shape[3])
    if gate.dim() > 4 or any(gate.shape[axis] not in (1, shape[axis]) for axis in range(-gate.dim(), 0)):
        raise ValueError(f"gate has shape {tuple(gate.shape)}; it must broadcast to this rank's output, {shape}")
    return torch.broadcast_to(gate, shape)


def _heads_of(name: str, given: Any) -> int | None:
    """A keyword's number of heads. None if it broadcasts over them, or if the local attention will refuse it anyway."""
    table = given.indices if isinstance(given, Blocks) else given
    if name not in _HEAD_AXES or not isinstance(table, Tensor) or is_causal_bias(table):
        return None
    axis = _HEAD_AXES[name]
    if table.dim() < -axis or (axis == -3 and table.shape[axis] == 1):
        return None
    return table.shape[axis]
