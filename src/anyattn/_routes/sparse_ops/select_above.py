"""Block lists of the tiles that score above a threshold, for adaptive attention."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anyattn._jit.launch import Address
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.sparse_ops.base import Arguments, SparseOp, SparseProbe, sparse_program
from anyattn._routes.sparse_ops.select_top import launch_by_score_rows
from anyattn._spec.call import Layout

Range = tuple[int, int]


def by_torch(
    scores: Tensor, thresholds: Tensor, *, size: int, last_size: int, dense_keys: Range, dense_queries: Range
) -> list[Tensor]:
    """Lists of the kept tiles, ending in -1; their counts; and a bias for each tile's mean.

    The bias is the logarithm of a skipped tile's size, and -inf for a kept one. The dense ranges are in tiles.
    """
    rows = torch.arange(scores.shape[-2], device=scores.device)[:, None]
    columns = torch.arange(scores.shape[-1], device=scores.device)
    always = (rows - columns).abs() <= 1
    always = always | (columns >= dense_keys[0]) & (columns < dense_keys[1])
    always = always | (rows >= dense_queries[0]) & (rows < dense_queries[1])
    skipped = (scores <= thresholds) & ~always
    counts = (~skipped).sum(-1, dtype=torch.int32)
    indices = skipped.to(torch.uint8).argsort(dim=-1, stable=True).int().masked_fill(columns >= counts[..., None], -1)
    sizes = torch.where(columns < scores.shape[-1] - 1, size, last_size).to(scores.dtype)
    return [indices, counts, torch.where(skipped, sizes.log(), -math.inf)]


def plan(
    scores: Layout, thresholds: Layout, *, size: int, last_size: int, dense_keys: Range, dense_queries: Range
) -> Plan:
    launch = launch_by_score_rows(
        sparse_program("select_above", LOADS_IN_FLIGHT=4),
        "SelectAboveParams",
        scores,
        first_output=2,
        thresholds=Address(1),
        biases=Address(4),
        bias=math.log(size),
        last_bias=math.log(last_size),
        query_tiles=scores.shape[2],
        dense_keys_start=dense_keys[0],
        dense_keys_stop=dense_keys[1],
        dense_queries_start=dense_queries[0],
        dense_queries_stop=dense_queries[1],
    )
    indices, counts = Layout.dense(scores.shape, torch.int32), Layout.dense(scores.shape[:3], torch.int32)
    return Plan((launch,), (indices, counts, Layout.dense(scores.shape, torch.float32)))


def probe(make: SparseProbe) -> Arguments:
    options = {"size": make.TILE_SIZE, "last_size": 9, "dense_keys": (20, 23), "dense_queries": (3, 4)}
    return (make.gaussian(5, 171), make.gaussian(5, 1)), options


SELECT_ABOVE = SparseOp(by_torch, plan, probe)
