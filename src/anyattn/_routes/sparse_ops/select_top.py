"""Block lists of each query tile's highest scores, for VSA."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anyattn._jit.launch import Address, Launch
from anyattn._jit.program import Program
from anyattn._routes.cuda.builder import launch_of
from anyattn._routes.cuda.formats import ceil_div
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.sparse_ops.base import THREADS, Arguments, SparseOp, SparseProbe, sparse_program
from anyattn._spec.call import Layout


def by_torch(scores: Tensor, *, kept: int) -> list[Tensor]:
    """Ascending lists of each row's `kept` highest scores, and their counts. Ties go to the lower index."""
    # A radix sort would tell the signs of NaN and of zero apart.
    unsigned = (scores + 0.0).masked_fill(scores.isnan(), math.nan)
    best = unsigned.argsort(dim=-1, descending=True, stable=True)[..., :kept]
    counts = torch.full(scores.shape[:-1], kept, dtype=torch.int32, device=scores.device)
    return [best.sort(dim=-1).values.int(), counts]


def plan(scores: Layout, *, kept: int) -> Plan:
    program, rows = sparse_program("select_top", SCORES_IN_REGISTERS=32), scores.shape[:3]
    outputs = (Layout.dense((*rows, kept), torch.int32), Layout.dense(rows, torch.int32))
    return Plan((launch_by_score_rows(program, "SelectTopParams", scores, 1, kept=kept),), outputs)


def launch_by_score_rows(program: Program, struct: str, scores: Layout, first_output: int, **fields: object) -> Launch:
    """A warp takes a row of the contiguous scores, which are input 0. The first outputs are indices and counts."""
    rows = math.prod(scores.shape[:3])
    lists = {"scores": Address(0), "indices": Address(first_output), "counts": Address(first_output + 1)}
    extent = {"rows": rows, "key_tiles": scores.shape[3]}
    return launch_of(program, ceil_div(rows, THREADS // 32), struct, lists=lists | extent, **fields)


def probe(make: SparseProbe) -> Arguments:
    # Rounded, so that there are ties.
    return (make.gaussian(5, 1601).bfloat16().float(),), {"kept": 321}


SELECT_TOP = SparseOp(by_torch, plan, probe)
