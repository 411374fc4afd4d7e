"""On a GPU that the tests have never run on, each kernel's first use compares it with torch on small inputs.

This file keeps the verdicts. Each `Op` runs its own comparison, on inputs from `probes.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from anyattn._jit import cache, compiler
from anyattn._jit.launch import Device
from anyattn._jit.program import KernelError, OutOfMemory, Program
from anyattn._spec.archs import Card

_PASSED = "passed"

Programs = tuple[Program, ...]

_verdicts: dict[tuple[Programs, Card], str] = {}


def needed(card: Card) -> bool:
    return not card.arch.verified


def must_wait(programs: Programs, device: Device) -> bool:
    """Whether a check is due and cannot run now: it synchronizes, which a graph capture forbids."""
    return device.is_capturing() and _verdict(programs, device) is None


def require(programs: Programs, device: Device, find_fault: Callable[[], str | None]) -> None:
    """Raises `KernelError` unless these kernels are right on this GPU."""
    verdict = _verdict(programs, device)
    if verdict is None:
        try:
            verdict = _verdicts[programs, device.card] = find_fault() or _PASSED
        except torch.OutOfMemoryError as error:
            raise OutOfMemory("there is no memory for a kernel's self-check") from error
        cache.write(_cache_key(programs, device), verdict.encode())
    if verdict != _PASSED:
        raise KernelError(f"a kernel failed its self-check on {device.card.name}: {verdict}")


def compare(
    kernel: str, names: Sequence[str], found: Iterable[torch.Tensor], truths: Iterable[torch.Tensor], limit: float
) -> str | None:
    """Names the first result whose relative L2 error is over the limit or NaN."""
    for name, got, true in zip(names, found, truths, strict=False):
        error = float((got.cpu().double() - true.double()).norm() / true.double().norm())
        if not error <= limit:
            return f"the {name} of {kernel} is off by {error:.1e}, where {limit:.1e} is allowed"
    return None


def _verdict(programs: Programs, device: Device) -> str | None:
    key = (programs, device.card)
    if key not in _verdicts and (stored := cache.read(_cache_key(programs, device))) is not None:
        _verdicts[key] = stored.decode()
    return _verdicts.get(key)


def _cache_key(programs: Programs, device: Device) -> str:
    kernels = [compiler.fingerprint(program, str(device.card.target)) for program in programs]
    return f"verdict {kernels} {device.card.name} {device.card.capability} {device.driver_version}"
