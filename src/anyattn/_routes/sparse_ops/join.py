"""Attention over two sets of keys, from the output and the LSE over each."""

from __future__ import annotations

from torch import Tensor

from anyattn._routes.cuda.plan import Plan
from anyattn._routes.sparse_ops.base import Arguments, SparseOp, SparseProbe
from anyattn._routes.sparse_ops.rows import Vec, arrays, in_order, plan_by_output_rows, with_tokens
from anyattn._spec.call import Layout


def by_torch(
    first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor, *, order: tuple[int, ...]
) -> list[Tensor]:
    """The result has its axes in `order`. One of the sets may be empty."""
    lead = (first_lse - second_lse)[..., None]
    return [in_order(first * lead.sigmoid() + second * (-lead).sigmoid(), order, first.dtype)]


def plan(first: Layout, first_lse: Layout, second: Layout, second_lse: Layout, *, order: tuple[int, ...]) -> Plan:
    output = with_tokens(first, first.shape[2], order)
    names = ("first", "first_lse", "second", "second_lse", "to")
    fields = dict(zip(names, arrays(first, first_lse, second, second_lse, output), strict=True))
    return plan_by_output_rows("join_results", "JoinResultsParams", output, Vec.of(first, second, output), fields)


def probe(make: SparseProbe) -> Arguments:
    tokens = make.TOKENS
    tensors = (make.operand(tokens), make.gaussian(tokens), make.operand(tokens), make.gaussian(tokens))
    return tensors, {"order": make.ORDER}


JOIN = SparseOp(by_torch, plan, probe)
