"""Zeroes scratch memory."""

from __future__ import annotations

from anyattn._jit.launch import Address
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._routes.cuda.geometry import Problem

PROGRAM = program_for("prepare/clear", 256)


def clear(b: PlanBuilder, data: Address, size: int) -> None:
    words = ceil_div(size, 4)
    b.launch(PROGRAM, ceil_div(words, PROGRAM.threads), "ClearParams", words=data, count=words)


def cleared_key_flags(b: PlanBuilder, problem: Problem) -> Array:
    """A byte for each key, in which a later step marks the visible ones."""
    keys = round_up(problem.keys, 16)
    flags = b.scratch(problem.batch, problem.key_heads, 1, keys)
    clear(b, flags.data, problem.batch * problem.key_heads * keys)
    return flags
