"""On a kind of card that the kernels have never run on, a step's first use compares its kernel with its torch form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyattn._core import self_check
from anyattn._jit import cache, compiler
from anyattn._jit.launch import Device
from anyattn._jit.program import KernelError, Program
from anyattn._routes.tile_route import Plan, Step
from anyattn._routes.tile_route.specimens import Maker
from anyattn._spec.call import Layout
from anyattn._spec.cards import Card

_PASSED = "passed"

_verdicts: dict[tuple[Program, Card], str] = {}


def plan_for(step: Step, tensors: Sequence[torch.Tensor | None], options: dict[str, Any]) -> Plan:
    return step.plan(*(None if tensor is None else Layout.of(tensor) for tensor in tensors), **options)


def is_due(plan: Plan, device: Device) -> bool:
    return self_check.needed(device.card) and _verdict(plan.launch.program, device) is None


def require(step: Step, plan: Plan, device: Device, where: torch.device) -> None:
    """Raises `KernelError` unless the plan's kernel is right on this card."""
    if not self_check.needed(device.card):
        return
    program = plan.launch.program
    verdict = _verdict(program, device)
    if verdict is None:
        verdict = _verdicts[program, device.card] = _examine(step, plan, device, where)
        cache.write(_cache_key(program, device), verdict.encode())
    if verdict != _PASSED:
        raise KernelError(f"a kernel failed its self-check on {device.card.name}: {verdict}")


def _verdict(program: Program, device: Device) -> str | None:
    key = (program, device.card)
    if key not in _verdicts and (stored := cache.read(_cache_key(program, device))) is not None:
        _verdicts[key] = stored.decode()
    return _verdicts.get(key)


def _cache_key(program: Program, device: Device) -> str:
    kernel = compiler.fingerprint(program, str(device.card.target))
    return f"verdict {kernel} {device.card.name} {device.card.capability} {device.driver_version}"


def _examine(step: Step, like: Plan, device: Device, where: torch.device) -> str:
    on_host, options = step.specimen(Maker(like.pieces))
    tensors = [None if tensor is None else tensor.to(where) for tensor in on_host]
    plan = plan_for(step, tensors, options)
    assert plan.launch.program == like.launch.program
    for got, true in zip(plan.runner(device, where)(tensors), step.by_torch(*on_host, **options), strict=True):
        slack = 2 * torch.finfo(true.dtype).eps + 1e-5 if true.is_floating_point() else 0
        if not torch.allclose(got.cpu().double(), true.double(), rtol=slack, atol=slack):
            return f"{plan.launch.program.name} differs from torch"
    return _PASSED
