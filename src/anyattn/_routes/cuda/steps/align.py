"""Copies a 16-bit operand that the main loops cannot load in place."""

from __future__ import annotations

from anyattn._routes.cuda.arrays import Array, View, is_16b_aligned, is_loadable
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.formats import ceil_div, round_up

PROGRAM = program_for("prepare/realign", 256)
_CTA_TOKENS = 128


def aligned(b: PlanBuilder, operand: View, heads: int) -> Array:
    """The operand itself if its rows can be read 16 bytes at a time and need no gather, and otherwise a copy."""
    given, layout = operand
    if is_loadable(layout, b.card) and not b.call.gathered:
        return given
    batch, heads = b.part.extent.batch if given.batch else 1, heads if given.head else 1
    tokens, head_dim = layout.shape[2:]
    copy = b.scratch(batch, heads, tokens, 2 * round_up(head_dim, 8), 2)
    sources = Array(b.address("sources"), token=4) if b.call.gathered else None
    copy_rows(b, given, copy, (batch, heads, tokens, head_dim), sources=sources, aligned=is_16b_aligned(layout))
    return copy


def copy_rows(b: PlanBuilder, source: Array, copy: Array, shape: tuple[int, int, int, int], **fields: object) -> None:
    """`shape` is the copy's, in elements of 16 bits. `fields` are further ones of `RealignParams`."""
    batch, heads, tokens, head_dim = shape
    b.launch(
        PROGRAM,
        batch * heads * ceil_div(tokens, _CTA_TOKENS),
        "RealignParams",
        **{"from": source, "to": copy, "head_repeat": 1} | fields,
        batch=batch,
        heads=heads,
        tokens=tokens,
        head_dim=head_dim,
    )
