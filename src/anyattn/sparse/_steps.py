"""How the sparse patterns run a `SparseOp`, and become custom ops in a traced program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from anyattn._compat import is_forward_mode, is_traced, is_transformed, needs_grad
from anyattn._core import flops, runner_cache
from anyattn._core.dispatch import resolve
from anyattn._core.ops.sparse import Sparse, SparseCall, SparseRunner
from anyattn._routes.fallback.higher_order import refuse_forward_mode
from anyattn._routes.sparse_ops import SparseOp
from anyattn._spec.memory import materialized
from anyattn._spec.settings import read as read_settings


def run(op: SparseOp, *tensors: Tensor | None, **options: Any) -> Sequence[Tensor]:
    """With gradients it is the torch form on every route. `_tiling` has backward passes that use the kernels."""
    if needs_grad(*tensors) or is_traced(*tensors) or is_transformed():
        return op.by_torch(*tensors, **options)
    settings = read_settings()
    key = runner_cache.key_of(tensors, (op, *options.items()), settings)
    if key is None:
        tensors = tuple(map(materialized, tensors))
    runner: SparseRunner | None = runner_cache.find(key)
    if runner is None:
        call = SparseCall.of(tensors, options)
        runner = resolve(Sparse(op), call, settings)
        runner_cache.keep(key, runner, call.device)
    return runner(tensors)


def needs_op(*tensors: Tensor | None) -> bool:
    """Whether a whole call is to be one custom op. One with gradients is traced through its torch forms."""
    if not is_traced(*tensors) or is_differentiated(*tensors):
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


def is_differentiated(*tensors: Tensor | None) -> bool:
    """By autograd, in forward mode or by `torch.func`."""
    return needs_grad(*tensors) or is_forward_mode() or (not is_dynamo_compiling() and is_transformed())
