"""Shares each rank's arguments and errors with the others, so that a bad call raises everywhere and cannot hang."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

from torch import Tensor, is_grad_enabled

from anyattn._core.args.sdpa_forms import is_causal_bias
from anyattn._spec.blocks import Blocks
from anyattn.distributed._ranks import Ranks

_PER_RANK_VALUES = 2
_REFUSALS = {"ValueError": ValueError, "TypeError": TypeError}


class Agreement:
    """Collects a rank's arguments and errors. `synchronize` compares them across the group in one all-gather."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._error: Exception | None = None
        self.must_match: dict[str, Any] = {}
        """The arguments that must be the same on every rank, by the name that the error message gives them."""
        self.per_rank: Sequence[int] = (0,) * _PER_RANK_VALUES
        """Two integers that may differ and that every rank needs, such as the numbers of queries and keys."""

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Keeps an exception for `synchronize` to raise on every rank. The block must not communicate."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def synchronize(self) -> list[list[int]]:
        """Gathers `per_rank`, as [value][rank]. Raises on every rank if one had an error or if `must_match` differs."""
        summaries = {name: _summary(value) for name, value in self.must_match.items() if value is not None}
        digest = int.from_bytes(hashlib.sha256(json.dumps(summaries, sort_keys=True).encode()).digest()[:7], "big")
        rows = self._ranks.gather([self._error is not None, digest, *self.per_rank])
        failed, digests, *numbers = map(list, zip(*rows, strict=True))
        if any(failed):
            self._raise_error_of(failed.index(1))
        if len(set(digests)) > 1:
            by_rank = [json.loads(text) for text in self._ranks.gather_text(json.dumps(summaries))]
            raise ValueError(_difference(by_rank))
        self.must_match = {}
        return numbers

    def _raise_error_of(self, rank: int) -> None:
        texts = self._ranks.gather_text(f"{type(self._error).__name__}: {self._error}")
        if self._error is not None:
            raise self._error
        raise _REFUSALS.get(texts[rank].partition(":")[0], RuntimeError)(f"rank {rank} raised {texts[rank]}")


def _summary(value: Any) -> str:
    """An argument as text to compare. It reads no tensor's contents, and an unknown object counts by its type."""
    if is_causal_bias(value):
        return f"{value.variant} of {value.seq_len_q} by {value.seq_len_kv}"
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} {value.dtype}" + " with gradients" * (value.requires_grad and is_grad_enabled())
    if isinstance(value, Blocks):
        return f"Blocks({_summary((value.indices, value.key_sizes, value.query_sizes))}, size={value.size})"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_summary, value))})"
    if value is None or isinstance(value, (bool, str, Integral)):
        return str(value)
    return str(float(value)).removesuffix(".0") if isinstance(value, Real) else f"a {type(value).__name__}"


def _difference(by_rank: Sequence[Mapping[str, str]]) -> str:
    name, rank = next(
        (name, rank)
        for rank, own in enumerate(by_rank)
        for name in {**by_rank[0], **own}
        if own.get(name) != by_rank[0].get(name)
    )
    first, other = (by_rank[index].get(name, "not given") for index in (0, rank))
    return f"the ranks disagree on {name}: {first} on rank 0, {other} on rank {rank}; it must be the same on all"
