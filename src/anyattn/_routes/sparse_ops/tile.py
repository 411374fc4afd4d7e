"""Copies tokens into tile order, and takes each tile's mean on the way."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anyattn._jit.launch import Address
from anyattn._routes.cuda.builder import launch_of
from anyattn._routes.cuda.formats import ceil_div
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.sparse_ops.base import THREADS, Arguments, SparseOp, SparseProbe, sparse_program
from anyattn._routes.sparse_ops.rows import Vec, arrays, gather, with_tokens
from anyattn._spec.call import Layout

_OPERANDS = ("first", "second", "third", "fourth")


def by_torch(sources: Tensor | None, *operands: Tensor, size: int, copied: int, pooled: int) -> list[Tensor]:
    """The first `copied` operands in tile order, then the tile means of the first `pooled`; all contiguous.

    `sources` has whole tiles of `size` slots, with each slot's token or -1. None leaves the tokens in order. Padding is
    0, and so is the mean of an empty tile.
    """
    copies, means = [], []
    for index, operand in enumerate(operands):
        table = _identity(operand, size) if sources is None else sources
        padding = table == -1
        tiled = gather(operand, table).masked_fill(padding[:, None], 0).contiguous()
        if index < copied:
            copies.append(tiled)
        if index < pooled:
            tiles = (table.shape[0] // size, size)
            sums = tiled.unflatten(2, tiles).sum(3, dtype=torch.promote_types(operand.dtype, torch.float32))
            means.append((sums / (~padding).view(tiles).sum(1, keepdim=True).clamp(min=1)).to(operand.dtype))
    return copies + means


def _identity(operand: Tensor, size: int) -> Tensor:
    tokens = operand.shape[2]
    slots = torch.arange((tokens + size - 1) // size * size, dtype=torch.int32, device=operand.device)
    return slots.masked_fill(slots >= tokens, -1)


def plan(sources: Layout | None, *operands: Layout, size: int, copied: int, pooled: int) -> Plan:
    tiles = [ceil_div(x.shape[2] if sources is None else sources.shape[0], size) for x in operands]
    outputs = [with_tokens(x, count * size) for x, count in zip(operands[:copied], tiles, strict=False)]
    outputs += [with_tokens(x, count) for x, count in zip(operands[:pooled], tiles, strict=False)]
    vec, slots = Vec.of(*operands), arrays(sources, *operands, *outputs)
    copies, means = slots[1 + len(operands) :], slots[1 + len(operands) + copied :]
    fields, grid = {}, 0
    for index, operand in enumerate(operands[: max(copied, pooled)]):
        first_cta, grid = grid, grid + math.prod(operand.shape[:2]) * tiles[index]
        fields[_OPERANDS[index]] = {
            "from": slots[1 + index],
            "to": copies[index] if index < copied else None,
            "means": means[index] if index < pooled else None,
            "chunks": vec.row_chunks(operand) | {"count": tiles[index]},
            "tokens": operand.shape[2],
            "first_cta": first_cta,
            "end_cta": grid,
        }
    shared_bytes = 4 * THREADS * (vec.size + 1)
    program = sparse_program("tile_tokens", shared_bytes, ctas_per_sm=6, **vec.constants, LOADS_IN_FLIGHT=8)
    launch = launch_of(program, grid, "TileTokensParams", **fields, sources=sources and Address(0), tile_slots=size)
    return Plan((launch,), tuple(outputs))


def probe(make: SparseProbe) -> Arguments:
    sources = make.shuffled_slots()
    operands = [make.operand(make.TOKENS) for _ in range(4)]
    options = {"size": make.TILE_SIZE, "copied": 4, "pooled": 3}
    return (sources.masked_fill(sources >= make.TOKENS, -1), *operands), options


TILE = SparseOp(by_torch, plan, probe)
