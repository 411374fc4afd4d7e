"""Copies tokens back from tile order, and adds VSA's gated coarse branch on the way."""

from __future__ import annotations

import torch
from torch import Tensor

from anyattn._jit.launch import Address
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.sparse_ops.base import Arguments, SparseOp, SparseProbe
from anyattn._routes.sparse_ops.rows import Vec, arrays, gather, in_order, plan_by_output_rows, with_tokens
from anyattn._spec.call import Layout


def by_torch(
    tiled: Tensor, slots: Tensor, gate: Tensor | None, coarse: Tensor | None, *, size: int, order: tuple[int, ...]
) -> list[Tensor]:
    """Each token's row from its slot, plus its gate times its tile's row of `coarse`, with the axes in `order`."""
    rows = gather(tiled, slots)
    if gate is not None and coarse is not None:
        rows = torch.addcmul(rows, gate, gather(coarse, slots // size))
    return [in_order(rows, order, tiled.dtype)]


def plan(
    tiled: Layout, slots: Layout, gate: Layout | None, coarse: Layout | None, *, size: int, order: tuple[int, ...]
) -> Plan:
    output = with_tokens(tiled, slots.shape[0], order)
    fields = dict(
        zip(("from", "slots", "gate", "coarse", "to"), arrays(tiled, slots, gate, coarse, output), strict=True)
    )
    fields |= {"slots": Address(1), "slot_count": tiled.shape[2], "tile_slots": size}
    return plan_by_output_rows(
        "untile_tokens", "UntileTokensParams", output, Vec.of(tiled, gate, coarse, output), fields
    )


def probe(make: SparseProbe) -> Arguments:
    tiled, slots = make.operand(make.TILES * make.TILE_SIZE), make.shuffled_slots()[: make.TOKENS]
    tensors = (tiled, slots, make.operand(make.TOKENS), make.operand(make.TILES))
    return tensors, {"size": make.TILE_SIZE, "order": make.ORDER}


UNTILE = SparseOp(by_torch, plan, probe)
