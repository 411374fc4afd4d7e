"""What a sparse op consists of.

Operands are (batch, heads, tokens, head dim). Tables are contiguous int32, and an entry that is out of range gives a
row of NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyattn._jit.program import Program
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.plan import Plan
from anyattn._spec.call import Layout

THREADS = 128
Arguments = tuple[tuple["Tensor | None", ...], dict[str, Any]]
"""An op's tensors and its options."""


class SparseProbe:
    """Makes the self-check's small inputs on the CPU, with several CTAs and a tail, from a private generator."""

    TOKENS, TILES, TILE_SIZE = 171, 3, 64
    ORDER = (0, 2, 1, 3)

    def __init__(self, dtype: torch.dtype, aligned: bool) -> None:
        self._dtype, self._head_dim = dtype, 136 if aligned else 37
        self._generator = torch.Generator("cpu").manual_seed(0)

    def gaussian(self, *shape: int) -> Tensor:
        return torch.randn(2, 3, *shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def operand(self, tokens: int) -> Tensor:
        return self.gaussian(tokens, self._head_dim).to(self._dtype)

    def shuffled_slots(self) -> Tensor:
        return torch.randperm(self.TILES * self.TILE_SIZE, generator=self._generator, dtype=torch.int32, device="cpu")


@dataclass(frozen=True, eq=False)
class SparseOp:
    by_torch: Callable[..., list[Tensor]]
    """Its definition, for any device, differentiable and traceable. It takes tensors by position, options by name."""
    plan: Callable[..., Plan]
    """Takes the same, with a `Layout` for each tensor."""
    probe: Callable[[SparseProbe], Arguments]


def refusal(leading: Layout) -> str | None:
    """Why the kernels cannot take an op, from its first operand."""
    if leading.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the kernels take float16, bfloat16 and float32, not {leading.dtype}"
    return "the kernels take fewer than 2^29 tokens" if leading.shape[2] >= 2**29 else None


def sparse_program(name: str, shared_bytes: int = 0, ctas_per_sm: int = 4, **constants: str | int) -> Program:
    # Four CTAs leave a thread 128 registers, and keep 64 KiB of loads in flight on an SM.
    return program_for(f"sparse/{name}", THREADS, shared_bytes, **constants, CTAS_PER_SM=ctas_per_sm)
