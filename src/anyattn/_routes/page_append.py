"""Appends new keys and values to a paged cache, in place: the torch form, and the plan of its kernel.

A token that has no place is dropped, since a write at a clamped place would land in another sequence's page.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from anyattn._jit.launch import Address
from anyattn._routes.cuda.arrays import Array, byte_strides, has_16b_rows
from anyattn._routes.cuda.builder import launch_of
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.plan import Plan
from anyattn._spec.call import Layout

PROGRAM = program_for("prepare/append_to_pages", 128, 4)
Layouts = tuple[Layout, ...]
"""One for each field of `Appending`."""


class Appending(NamedTuple):
    key_pool: Tensor
    """(pages, page size, heads, head dim), like `value_pool`. The two may overlap."""
    value_pool: Tensor
    key: Tensor
    """(tokens, heads, head dim) in its pool's dtype, like `value`."""
    value: Tensor
    table: Tensor
    """int32 (sequences, columns), with dense rows."""
    lengths: Tensor
    """Contiguous int32: the tokens that each sequence has already."""
    offsets: Tensor
    """Contiguous int32, (sequences + 1,): where each sequence's new tokens start, and where the last end."""


def by_torch(given: Appending) -> tuple[Tensor]:
    """Gives the new lengths, which are all -1 if the offsets are out of order or out of range."""
    offsets, tokens = given.offsets.long(), len(given.key)
    if tokens and given.table.numel() and given.key_pool.shape[0] and given.key_pool.shape[1]:
        _write(given, offsets)
    in_order = ((offsets[:-1] >= 0) & (offsets.diff() >= 0) & (offsets[1:] <= tokens)).all()
    lengths = given.lengths + offsets.diff()
    return (lengths.where(in_order & (lengths == lengths.int()), -1).int(),)


def _write(given: Appending, offsets: Tensor) -> None:
    (pages, page_size), columns = given.key_pool.shape[:2], given.table.shape[1]
    tokens = torch.arange(len(given.key), device=offsets.device)
    sequence = torch.bucketize(tokens, offsets[1:-1], right=True)
    position = given.lengths[sequence] + tokens - offsets[sequence]
    page = given.table[sequence, (position // page_size).clamp(0, columns - 1)].long()
    kept = (tokens >= offsets[sequence]) & (tokens < offsets[sequence + 1])
    kept &= (position >= 0) & (position < columns * page_size) & (page >= 0) & (page < pages)
    # Leaving tokens out would read the mask on the host. So a dropped token repeats the write of one that is kept, or
    # if there is none, puts back what it finds.
    any_kept, first_kept = kept.max(0)
    source = tokens.where(kept, first_kept)
    place = page[source].clamp(0, pages - 1), position[source] % page_size
    for pool, new in ((given.key_pool, given.key), (given.value_pool, given.value)):
        pool[place] = new[source].where(any_kept, pool[place])


def kernel_takes(layouts: Layouts) -> bool:
    """It moves 16 bytes at a time, of any dtype."""
    operands = [*layouts[:2], *map(_as_one_page, layouts[2:4])]
    sizes = (*layouts[0].shape[:1], layouts[0].shape[1] * layouts[4].shape[1], layouts[2].shape[0] + 1)
    return all(map(has_16b_rows, operands)) and max(sizes) < 2**31 and not any(0 in each.shape for each in layouts)


def plan(layouts: Layouts) -> Plan:
    (pages, page_size, _, _), (tokens, _, _), table = layouts[0].shape, layouts[2].shape, layouts[4]

    def array(slot: int, layout: Layout) -> Array:
        page, token, head, _ = byte_strides(layout)
        return Array(Address(slot), page, head, token)

    def new_tokens(slot: int) -> dict[str, object]:
        pool, new = layouts[slot], _as_one_page(layouts[slot + 2])
        chunks = pool.shape[3] * pool.dtype.itemsize // 16
        return {"pool": array(slot, pool), "tokens": array(slot + 2, new), "heads": pool.shape[2], "chunks": chunks}

    launch = launch_of(
        PROGRAM,
        tokens + 1,
        "AppendToPagesParams",
        key=new_tokens(0),
        value=new_tokens(1),
        table={"numbers": Address(4), "stride": table.strides[0], "pages": pages},
        lengths=Address(5),
        offsets=Address(6),
        new_lengths=Address(7),
        tokens=tokens,
        sequences=table.shape[0],
        page_size=page_size,
        capacity=page_size * table.shape[1],
    )
    return Plan((launch,), (Layout.dense(table.shape[:1], torch.int32),))


def _as_one_page(tokens: Layout) -> Layout:
    return tokens._replace(shape=(1, *tokens.shape), strides=(0, *tokens.strides))
