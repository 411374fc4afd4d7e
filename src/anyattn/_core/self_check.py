"""On a kind of card that the kernels have never run on, their first use compares them with torch."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import torch

from anyattn._compat import with_autograd
from anyattn._jit import cache, compiler
from anyattn._jit.launch import Device
from anyattn._jit.program import KernelError, OutOfMemory, Program
from anyattn._routes import cuda, fallback
from anyattn._routes.cuda.arrays import is_16b_aligned
from anyattn._spec.archs import Card
from anyattn._spec.call import BlockShape, Call, Layout, Runner, Tensors
from anyattn._spec.precisions import PRECISIONS

PASSED = "passed"
_EXACT_LIMITS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 5e-6}
# The limits are for larger samples, and a fault is seldom subtle.
_MARGIN = 1.5
_BATCH, _HEADS, _KEY_HEADS = 2, 4, 2

_RESULTS = ("output", "log-sum-exp", "query's gradient", "key's gradient", "value's gradient")

Programs = tuple[Program, ...]

_verdicts: dict[tuple[Programs, Card], str] = {}


def needed(card: Card) -> bool:
    return not card.arch.verified


def is_due(programs: Programs, device: Device) -> bool:
    return needed(device.card) and _verdict(programs, device) is None


def must_wait(programs: Programs, device: Device) -> bool:
    """Whether a check is due and cannot run now: it synchronizes, which a capture forbids."""
    return device.is_capturing() and is_due(programs, device)


def checked_runner(plan: cuda.Plan, precision: str, device: Device) -> Runner:
    """Raises `KernelError` unless the plan's kernels compile, load and are right on this card."""
    runner = plan.runner(device)
    require(plan.programs, device, lambda: examine(plan, precision, device))
    return runner


def require(programs: Programs, device: Device, examine: Callable[[], str]) -> None:
    """Raises `KernelError` unless these kernels are right on this card. `examine` gives `PASSED`, or the fault."""
    if not needed(device.card):
        return
    verdict = _verdict(programs, device)
    if verdict is None:
        try:
            verdict = _verdicts[programs, device.card] = examine()
        except torch.OutOfMemoryError as error:
            raise OutOfMemory("there is no memory for a kernel's self-check") from error
        cache.write(_cache_key(programs, device), verdict.encode())
    if verdict != PASSED:
        raise KernelError(f"a kernel failed its self-check on {device.card.name}: {verdict}")


def _verdict(programs: Programs, device: Device) -> str | None:
    key = (programs, device.card)
    if key not in _verdicts and (stored := cache.read(_cache_key(programs, device))) is not None:
        _verdicts[key] = stored.decode()
    return _verdicts.get(key)


def _cache_key(programs: Programs, device: Device) -> str:
    kernels = [compiler.fingerprint(program, str(device.card.target)) for program in programs]
    return f"verdict {kernels} {device.card.name} {device.card.capability} {device.driver_version}"


def examine(plan: cuda.Plan, precision: str, device: Device) -> str:
    call, tensors = _specimen(plan)
    wide = Tensors(*(widened(tensor) for tensor in tensors))  # type: ignore[arg-type]
    found = _results(cuda.plan(call, device.card, plan.variant).runner(device), tensors, call.needs_grad)
    truths = _results(fallback.plan(described(call, wide)), wide, call.needs_grad)

    limit = _MARGIN * (_EXACT_LIMITS[call.dtype] if precision == "exact" else PRECISIONS[precision].error_limit)
    for name, got, true in zip(_RESULTS, found, truths, strict=False):
        error = float((got.cpu().double() - true).norm() / true.norm())
        if not error <= limit:
            return (
                f"the {name} of {plan.variant.route} in {precision} is off by {error:.1e}, where {limit:.1e} is allowed"
            )
    return PASSED


def _results(runner: Runner, tensors: Tensors, with_gradients: bool) -> list[torch.Tensor]:
    # The check may run inside a custom op, where autograd is off, or under checkpointing, which counts what is saved.
    with with_autograd(), _own_saving() if with_gradients else contextlib.nullcontext():
        leaves = [operand.detach().requires_grad_(with_gradients) for operand in tensors[:3]]
        output, lse = runner(tensors._replace(query=leaves[0], key=leaves[1], value=leaves[2]))
        assert lse is not None
        upstream = torch.arange(output.numel(), device=output.device).remainder(7).sub(3).view(output.shape)
        gradients = torch.autograd.grad(output, leaves, upstream.to(output.dtype)) if with_gradients else ()
    return [output.detach(), lse.detach(), *gradients]


def _own_saving() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def widened(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """On the CPU and in float64, where no setting of torch's makes a product less exact."""
    if tensor is None:
        return None
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


def described(call: Call, tensors: Tensors) -> Call:
    return dataclasses.replace(
        call,
        device=tensors.query.device,
        query=Layout.of(tensors.query),
        key=Layout.of(tensors.key),
        value=Layout.of(tensors.value),
        mask=None if tensors.mask is None else Layout.of(tensors.mask),
    )


def _specimen(plan: cuda.Plan) -> tuple[Call, Tensors]:
    """A small call that needs the same kernels: several tiles and a tail, with both plain tiles and edges."""
    like, packed = plan.call, plan.call.sequences is not None
    queries, keys = (13, 1110) if plan.variant.decoding else (171, 406)
    queries = keys if like.gathered else queries
    batch, tokens = (1, _BATCH) if packed else (_BATCH, 1)
    # The rows of a head share much of their error, so a head of few channels is too small a sample.
    heads, key_heads = (count * -(-8 // like.head_dim_v) for count in (_HEADS, _KEY_HEADS))
    generator = torch.Generator("cpu").manual_seed(0)

    def gaussian(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like.device, dtype)

    def operand(layout: Layout, heads: int, length: int) -> torch.Tensor:
        size = layout.shape[3]
        # Rows that are out of line need one kernel more.
        start = 0 if is_16b_aligned(layout) else 1
        return gaussian(batch, heads, tokens * length, size + 8 - size % 8, dtype=like.dtype)[..., start : start + size]

    def integers(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=like.device)

    mask = None
    if like.mask is not None:
        # Rows that are in line take both ways of reading: whole tiles in packets, and the tail by element.
        mask = gaussian(batch, 1, queries if plan.variant.mask_has_rows else 1, keys + -keys % 16) / 2
        mask[..., :128], mask[..., 128:256] = -torch.inf, 0
        mask = (mask > -0.25 if like.mask.dtype == torch.bool else mask.to(like.mask.dtype))[..., :keys]
    tensors = Tensors(
        operand(like.query, heads, queries),
        operand(like.key, key_heads, keys),
        operand(like.value, key_heads, keys),
        mask,
        key_lengths=integers(keys, keys - 37),
        alibi_slopes=gaussian(1, heads).abs() / 256 if "alibi" in like.features else None,
        sinks=gaussian(heads),
        cu_seqlens_q=integers(0, queries - 9, 2 * queries) if packed else None,
        cu_seqlens_k=integers(0, keys, 2 * keys) if packed else None,
    )
    mock: Any = types.SimpleNamespace(per_head=lambda *_: None)
    blocks = like.blocks and BlockShape(like.blocks.size, 1, 1, -(-keys // like.blocks.size), True, False)
    if blocks:
        # Each list runs backwards, and all but the first lack the first tile.
        lists = range(-(-queries // blocks.size))
        tensors = tensors._replace(
            block_indices=integers(*[*reversed(range(blocks.width))] * len(lists)).view(1, 1, -1, blocks.width),
            block_counts=integers(*(blocks.width - (row > 0) for row in lists)).view(1, 1, -1),
            key_sizes=integers(*(blocks.size - 5 * (tile % 2) for tile in range(blocks.width))),
        )
    if like.gathered:
        tensors = tensors._replace(sources=integers(*reversed(range(keys))))
    call = dataclasses.replace(
        described(like, tensors),
        blocks=blocks,
        scale=like.head_dim**-0.5,
        window_left=None,
        window_right=0,
        bottom_right=True,
        mods=tuple(mod.probe(mock) for mod in like.mods),
        has_key_lengths=True,
        has_sinks=True,
        sequences=_BATCH if packed else None,
        longest=(queries + 9, keys) if packed else None,
        return_lse=True,
    )
    return call, tensors
