"""What the steps' kernels are compiled for: a type, and whether rows move 16 bytes at a time."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from anyattn._jit.program import Program
from anyattn._routes.cuda.config import SOURCES
from anyattn._routes.cuda.formats import TYPE_NAMES

THREADS = 128
IN_FLIGHT = {"tile_tokens": 8, "untile_tokens": 4, "join_results": 4}
"""The rows that a thread loads before it uses any."""


class Pieces(NamedTuple):
    """What a thread moves in one access."""

    dtype: torch.dtype
    wide: bool

    @property
    def width(self) -> int:
        return 16 // self.dtype.itemsize if self.wide else 1


def _program(name: str, shared_bytes: int = 0, *types: str, **constants: int) -> Program:
    # Four blocks leave a thread 128 registers, and keep 64 KiB of loads in flight on a multiprocessor.
    constants |= {"THREADS": THREADS, "CTAS_PER_SM": 6 if name == "tile_tokens" else 4}
    lines = ["#pragma once", *types, *(f"constexpr int {key} = {value};" for key, value in constants.items()), ""]
    return Program(SOURCES, name, "\n".join(lines), THREADS, shared_bytes, "sparse")


@functools.cache
def mover(name: str, pieces: Pieces) -> Program:
    shared_bytes = 4 * THREADS * (pieces.width + 1) if name == "tile_tokens" else 0
    element = f"using Element = {TYPE_NAMES[pieces.dtype]};"
    return _program(name, shared_bytes, element, VEC_SIZE=pieces.width, LOADS_IN_FLIGHT=IN_FLIGHT[name])


SELECT_TOP = _program("select_top", SCORES_IN_REGISTERS=32)
SELECT_ABOVE = _program("select_above", LOADS_IN_FLIGHT=4)
