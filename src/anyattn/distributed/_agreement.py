"""How ranks learn of each other's arguments and errors, so that none waits for a transfer that will never come."""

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

_NUMBERS = 2
_REFUSALS = {"ValueError": ValueError, "TypeError": TypeError}


class Agreement:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._error: Exception | None = None
        self.facts: dict[str, Any] = {}
        """What must be the same on every rank."""
        self.numbers: Sequence[int] = (0,) * _NUMBERS
        """What may differ, and the others need to know."""

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """For work that sends nothing. Its error is kept for `settle`."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def settle(self) -> list[list[int]]:
        """Each of the numbers, by rank. Raises on every rank if one had an error or if their facts differ."""
        facts = {name: _summary(fact) for name, fact in self.facts.items() if fact is not None}
        digest = int.from_bytes(hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()[:7], "big")
        rows = self._ranks.gather([self._error is not None, digest, *self.numbers])
        failed, digests, *numbers = map(list, zip(*rows, strict=True))
        if any(failed):
            self._raise_error_of(failed.index(1))
        if len(set(digests)) > 1:
            raise ValueError(_difference([json.loads(text) for text in self._ranks.gather_text(json.dumps(facts))]))
        self.facts = {}
        return numbers

    def _raise_error_of(self, rank: int) -> None:
        texts = self._ranks.gather_text(f"{type(self._error).__name__}: {self._error}")
        if self._error is not None:
            raise self._error
        raise _REFUSALS.get(texts[rank].partition(":")[0], RuntimeError)(f"rank {rank} raised {texts[rank]}")


def _summary(fact: Any) -> str:
    """What the host knows of it. Tensors' contents and other objects' insides are not compared."""
    if is_causal_bias(fact):
        return f"{fact.variant} of {fact.seq_len_q} by {fact.seq_len_kv}"
    if isinstance(fact, Tensor):
        return f"{tuple(fact.shape)} {fact.dtype}" + " with gradients" * (fact.requires_grad and is_grad_enabled())
    if isinstance(fact, Blocks):
        return f"Blocks({_summary((fact.indices, fact.key_sizes, fact.query_sizes))}, size={fact.size})"
    if isinstance(fact, (tuple, list)):
        return f"({', '.join(map(_summary, fact))})"
    if fact is None or isinstance(fact, (bool, str, Integral)):
        return str(fact)
    return str(float(fact)).removesuffix(".0") if isinstance(fact, Real) else f"a {type(fact).__name__}"


def _difference(by_rank: Sequence[Mapping[str, str]]) -> str:
    name, rank = next(
        (name, rank)
        for rank, facts in enumerate(by_rank)
        for name in {**by_rank[0], **facts}
        if facts.get(name) != by_rank[0].get(name)
    )
    first, other = (by_rank[index].get(name, "not given") for index in (0, rank))
    return f"the ranks disagree on {name}: {first} on rank 0, {other} on rank {rank}; it must be the same on all"
