"""What `FlopCounterMode` counts for the custom ops. As for torch's attention, causality and masks save nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from anyattn._compat import active_dispatch_modes, constant_when_compiled

_formulas: dict[Any, Callable[..., int]] = {}


def define(operator: Any, names: Sequence[str], formula: Callable[..., int]) -> None:
    """`formula` gets the operator's arguments under these `names`."""

    def count(*arguments: Any, out_val: object = None, **keywords: Any) -> int:
        return formula(**dict(zip(names, arguments, strict=False)), **keywords)

    _formulas[operator] = count
    register()


def names_in(arguments: str) -> list[str]:
    """Of the arguments in a schema."""
    return [argument.split()[1].partition("=")[0] for argument in arguments.split(",")]


@constant_when_compiled
def register() -> None:
    """To be called before an op runs, since torch's module is not imported for this: it imports Triton."""
    if (module := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    # A counter copies the registry when it is made, which may be before anyattn's first use.
    counters = [getattr(mode, "counter", mode) for mode in active_dispatch_modes()]
    for owner in (module, *counters):
        registry = getattr(owner, "flop_registry", {})
        registry.update({operator: count for operator, count in _formulas.items() if operator not in registry})


def forward(query: Tensor, key: Tensor, value: Tensor, **others: Any) -> int:
    """QK and PV."""
    return 2 * _scores(query, key, **others) * (query.shape[3] + value.shape[3])


def backward(query: Tensor, key: Tensor, value: Tensor, **others: Any) -> int:
    """QK again, dP, dQ, dK and dV."""
    return 2 * _scores(query, key, **others) * (3 * query.shape[3] + 2 * value.shape[3])


def _scores(
    query: Tensor,
    key: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | None = None,
    block_size: int | None = None,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    **others: Any,
) -> int:
    """Offsets and counts are read if they hold data. Otherwise sequences count as alike, and tables as full."""
    batch, heads, queries, _ = query.shape
    if cu_seqlens_q is not None and page_table is not None:
        if not _holds_data(cu_seqlens_q):
            return heads * queries * page_table.shape[1] * key.shape[2]
        if key_lengths is not None:
            return heads * int((cu_seqlens_q.diff().long() * key_lengths).sum())
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        if _holds_data(cu_seqlens_q):
            return heads * int((cu_seqlens_q.diff().long() * cu_seqlens_k.diff()).sum())
        return heads * queries * key.shape[2] // max(cu_seqlens_q.shape[0] - 1, 1)
    if block_indices is not None and block_counts is not None and block_size is not None:
        if _holds_data(block_counts):
            return int(block_counts.expand(batch, heads, -1).sum()) * block_size**2
        return batch * heads * queries * min(key.shape[2], block_indices.shape[3] * block_size)
    return batch * heads * queries * key.shape[2]


def _holds_data(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta
