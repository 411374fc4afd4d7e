"""Runs a step around the attention by its kernel, or by torch where that cannot run. The rules are `attention`'s."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from anyattn._compat import dispatch_modes, is_forward_mode, is_jit_tracing, is_transformed
from anyattn._core import flops, runner_cache
from anyattn._core.choice import why_no_kernels
from anyattn._core.dispatch import report_failure, report_unchecked, warn_once
from anyattn._jit import devices
from anyattn._jit.program import KernelError, OutOfMemory
from anyattn._routes import sparse_ops
from anyattn._routes.fallback.higher_order import refuse_forward_mode
from anyattn._routes.sparse_ops import Step
from anyattn._routes.sparse_ops.plans import Runner
from anyattn._spec.call import memory_order
from anyattn._spec.memory import PLAIN_TENSORS, materialized
from anyattn._spec.settings import Settings
from anyattn._spec.settings import read as read_settings
from anyattn.sparse import _self_check


def run(step: Step, *tensors: Tensor | None, **options: Any) -> list[Tensor]:
    """With gradients it is the torch form on every route. `_tiling` has backward passes that use the kernels."""
    if not needs_grad(*tensors) and not is_traced(*tensors):
        settings = read_settings()
        key = runner_cache.key_of(tensors, (step, *options.items()), settings)
        if key is None:
            tensors = tuple(map(materialized, tensors))
        runner = runner_cache.find(key) or _new_runner(step, tensors, options, settings, key)
        if runner is not None:
            return runner(tensors)
    return step.by_torch(*tensors, **options)


def needs_op(*tensors: Tensor | None) -> bool:
    """Whether a whole call is to be one custom op. One with gradients is traced through its torch forms."""
    if not is_traced(*tensors) or needs_grad(*tensors):
        return False
    flops.register()
    return True


def custom_op(name: str, function: Callable[..., Tensor]) -> Any:
    @functools.wraps(function)
    def body(*arguments: Any) -> Tensor:
        refuse_forward_mode(name)
        return function(*arguments)

    schema = torch.library.infer_schema(function, mutates_args=())
    return torch.library.custom_op(f"anyattn::{name}_v1", body, mutates_args=(), schema=schema)


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return True
    return is_forward_mode() or (not is_dynamo_compiling() and is_transformed())


def is_traced(*tensors: Tensor | None) -> bool:
    if is_dynamo_compiling() or dispatch_modes() or is_jit_tracing():
        return True
    return any(tensor is not None and (tensor.is_meta or type(tensor) not in PLAIN_TENSORS) for tensor in tensors)


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its axes, from the outermost in memory to the innermost."""
    # Tracing takes a symbolic size to be 2 or more; asking it would add a guard.
    sizes = tuple([size if isinstance(size, int) else 2 for size in tensor.shape])
    return tuple(memory_order(tensor.stride(), sizes))


def _new_runner(
    step: Step, tensors: Sequence[Tensor | None], options: dict[str, Any], settings: Settings, key: Any
) -> Runner | None:
    """None where torch is to serve."""
    given = [tensor for tensor in tensors if tensor is not None]
    if settings.route == "torch" or any(tensor.numel() == 0 for tensor in given):
        return None
    leading = next(tensor for tensor in given if tensor.dim() == 4)
    where, device = leading.device, devices.device_for(leading.device)
    if why := why_no_kernels(device.card if device else None) or sparse_ops.refusal(leading):
        _refuse_if_forced(why, settings.route)
        if device and device.card.supported and why == why_no_kernels(device.card):
            warn_once(f"{why}. Calls run through torch", settings)
        return None

    assert device is not None
    plan = _self_check.plan_for(step, tensors, options)
    # The check synchronizes, which a capture forbids. Nothing is kept, so the next call outside one runs it.
    if _self_check.is_due(plan, device) and device.is_capturing():
        report_unchecked(settings)
        return None
    runner: Runner
    try:
        runner = plan.runner(device, where)
        _self_check.require(step, plan, device, where)
    except KernelError as error:
        report_failure(error, settings)
        if isinstance(error, OutOfMemory):
            return None
        runner = lambda tensors: step.by_torch(*tensors, **options)  # noqa: E731
    runner_cache.keep(key, runner, where)
    return runner


def _refuse_if_forced(why: str, route: str | None) -> None:
    if route is not None and route != "torch":
        raise ValueError(f'route is "{route}", which cannot take this call: {why}. route="auto" can')
