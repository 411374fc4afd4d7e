"""On a kind of card that the kernels have never run on, a step's first use compares its kernel with its torch form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyattn._core import self_check
from anyattn._jit.launch import Device
from anyattn._routes.sparse_ops import Plan, Step
from anyattn._routes.sparse_ops.specimens import Maker
from anyattn._spec.call import Layout


def plan_for(step: Step, tensors: Sequence[torch.Tensor | None], options: dict[str, Any]) -> Plan:
    return step.plan(*(None if tensor is None else Layout.of(tensor) for tensor in tensors), **options)


def is_due(plan: Plan, device: Device) -> bool:
    return self_check.is_due((plan.launch.program,), device)


def require(step: Step, plan: Plan, device: Device, where: torch.device) -> None:
    """Raises `KernelError` unless the plan's kernel is right on this card."""
    self_check.require((plan.launch.program,), device, lambda: _examine(step, plan, device, where))


def _examine(step: Step, like: Plan, device: Device, where: torch.device) -> str:
    on_host, options = step.specimen(Maker(like.pieces))
    tensors = [None if tensor is None else tensor.to(where) for tensor in on_host]
    plan = plan_for(step, tensors, options)
    assert plan.launch.program == like.launch.program
    for got, true in zip(plan.runner(device, where)(tensors), step.by_torch(*on_host, **options), strict=True):
        slack = 2 * torch.finfo(true.dtype).eps + 1e-5 if true.is_floating_point() else 0
        if not torch.allclose(got.cpu().double(), true.double(), rtol=slack, atol=slack):
            return f"{plan.launch.program.name} differs from torch"
    return self_check.PASSED
