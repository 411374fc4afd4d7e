"""Any `SparseOp` as an `Op`. It takes its kernel wherever that can run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._core import choice
from anyattn._core.choice import Decision
from anyattn._core.dispatch import Op
from anyattn._jit.launch import Device
from anyattn._routes import sparse_ops
from anyattn._routes.cuda.plan import LoadedPlan, Plan, programs_of
from anyattn._routes.sparse_ops.base import SparseOp, SparseProbe
from anyattn._spec.archs import Card
from anyattn._spec.call import Layout
from anyattn._spec.settings import Settings

SparseRunner = Callable[[tuple["Tensor | None", ...]], Sequence[Tensor]]


class SparseCall(NamedTuple):
    device: torch.device
    layouts: tuple[Layout | None, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None], options: dict[str, Any]) -> SparseCall:
        device = next(tensor.device for tensor in tensors if tensor is not None)
        return cls(device, tuple(None if tensor is None else Layout.of(tensor) for tensor in tensors), options)

    @property
    def leading(self) -> Layout:
        """The first operand."""
        return next(layout for layout in self.layouts if layout is not None and len(layout.shape) == 4)


@dataclass(frozen=True)
class Sparse(Op[SparseCall, SparseRunner]):
    op: SparseOp

    def choose(self, call: SparseCall, card: Card | None, settings: Settings) -> Decision:
        if any(layout and 0 in layout.shape for layout in call.layouts):
            return choice.to_torch("the call is empty")
        return choice.kernels_unless(sparse_ops.refusal(call.leading), card, settings.route, "exact")

    def plans(self, call: SparseCall, card: Card, decision: Decision) -> tuple[Plan, ...]:
        return (self.op.plan(*call.layouts, **call.options),)

    def runner(
        self, call: SparseCall, decision: Decision, loaded: Sequence[LoadedPlan], settings: Settings
    ) -> SparseRunner:
        return loaded[0]

    def fallback(self, call: SparseCall, decision: Decision) -> SparseRunner:
        return lambda tensors: self.op.by_torch(*tensors, **call.options)

    def self_check(self, call: SparseCall, device: Device, decision: Decision) -> str | None:
        programs = programs_of(self.plans(call, device.card, decision))
        # Aligned and unaligned rows have different kernels, and the probe must need the call's.
        for aligned in (True, False):
            on_cpu, options = self.op.probe(SparseProbe(call.leading.dtype, aligned))
            tensors = tuple(None if tensor is None else tensor.to(call.device) for tensor in on_cpu)
            plans = self.plans(SparseCall.of(tensors, options), device.card, decision)
            if programs_of(plans) == programs:
                break
        assert programs_of(plans) == programs
        found = plans[0].load(device, call.device)(tensors)
        for got, true in zip(found, self.op.by_torch(*on_cpu, **options), strict=True):
            slack = 2 * torch.finfo(true.dtype).eps + 1e-5 if true.is_floating_point() else 0
            if not torch.allclose(got.cpu().double(), true.double(), rtol=slack, atol=slack):
                return f"{programs[0].name} differs from torch"
        return None
