"""How far a sampler has come. The wrappers and the override write it, and an audit reads it at each call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling


class Place(NamedTuple):
    step: int | None
    """From 1."""
    block: str


class Position:
    def __init__(self) -> None:
        self.start(is_audited=False)

    def start(self, is_audited: bool) -> None:
        self.is_audited = is_audited
        self.reached = False
        """Whether the override has had a call, or may have had one that it could not note."""
        self.began: float | None = None
        """When the model first ran, which is after it was loaded."""
        self.step: int | None = None
        self.calls = 0
        """In this evaluation of the model."""
        self._block: str | None = None

    def note_call(self, transformer_options: dict[str, Any]) -> None:
        # With gradients on, compiled code may be inside a checkpoint, where `torch.compile` refuses side effects.
        if not (is_compiling() and torch.is_grad_enabled()):
            self.reached = True
        # Reading the block's number would compile each block anew.
        if not is_compiling() and self.is_audited:
            self._block = _block_of(transformer_options)

    def place_of_call(self) -> Place:
        block, self._block = self._block, None
        self.calls += 1
        return Place(self.step, block or f"call {self.calls}")


def _block_of(options: dict[str, Any]) -> str | None:
    index, stage = options.get("block_index"), options.get("block")
    if isinstance(stage, tuple):  # A UNet's, as in ("input", 4).
        return " ".join(map(str, stage)) + ("" if index is None else f".{index}")
    return None if index is None else f"{options.get('block_type', 'block')} {index}"


current = Position()
