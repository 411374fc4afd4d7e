"""`qat_attention`: its checks, and its way down to a plan or to its custom op."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from anyattn._compat import dispatch_modes, is_forward_mode, is_jit_tracing, is_transformed
from anyattn._core import describe, qat_dispatch, runner_cache
from anyattn._core.args import normalize
from anyattn._core.args.scalars import Keywords, Options, check_options, unpack_blocks
from anyattn._core.args.tensors import BroadcastShape, check_blocks, check_tensors
from anyattn._core.ops import qat as qat_op
from anyattn._routes.fallback.higher_order import first_order_only
from anyattn._spec.blocks import Blocks
from anyattn._spec.call import QatPasses, Tensors
from anyattn._spec.memory import PLAIN_TENSORS, materialized
from anyattn._spec.settings import Settings, check_one_of
from anyattn._spec.settings import read as read_settings

RECIPES = ("nvfp4-v1", "fastvideo")
_LARGEST_SIZE = 128


def qat_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    blocks: Blocks | None = None,
    recipe: str = "nvfp4-v1",
) -> Tensor:
    """Attention with the roundings of `precision="fp4"`, on any device, and gradients that pass straight through them.

    A model that is fine-tuned with it learns to tolerate those roundings. The setting `precision` has no effect on it.

    Args:
        query: (batch, heads, queries, size), with any strides. Sizes are at most 128.
        key: (batch, key heads, keys, size). The key heads divide the heads.
        value: (batch, key heads, keys, value size).
        is_causal: Hide the keys after the diagonal, which starts at the top left.
        scale: The factor of the scores; None is `size ** -0.5`.
        blocks: The key tiles that each query tile sees.
        recipe: "nvfp4-v1", which `precision="fp4"` serves, or "fastvideo", the roundings of FastVideo's Attn-QAT.

    Returns:
        (batch, heads, queries, value size), in the query's memory order.
    """
    lists, tiling = ((), None) if blocks is None else unpack_blocks(blocks)
    given = Tensors(query, key, value, None, None, None, None, None, None, *lists)
    traced = is_dynamo_compiling() or bool(dispatch_modes()) or is_jit_tracing()
    plan_key, settings = None, read_settings()
    if not traced:
        try:
            plan_key = runner_cache.key_of(given, ("qat", is_causal, scale, tiling, recipe), settings)
            plan = runner_cache.find(plan_key)
        except TypeError:  # The checks will say which argument it was.
            plan_key = plan = None
        if plan is not None:
            return plan(given)  # type: ignore[no-any-return]
    if is_forward_mode() or (is_transformed() and not traced):
        raise RuntimeError("qat_attention does not work under torch.func or forward-mode AD; use torch.autograd")

    keywords = Keywords(None, 0.0, is_causal, scale, True, "exact", None, None, tiling, False, None)
    broadcast, options = _check(given, keywords, recipe, settings)
    if traced or query.is_meta or any(x is not None and type(x) not in PLAIN_TENSORS for x in given):
        return qat_op.attend(normalize.normalize(given, broadcast), options, recipe)
    return _run_and_keep(given, broadcast, options, recipe, settings, plan_key)


def _check(given: Tensors, keywords: Keywords, recipe: str, settings: Settings) -> tuple[BroadcastShape, Options]:
    check_one_of("recipe", recipe, RECIPES)
    broadcast = check_tensors(given, packed=False, enable_gqa=True)
    for name, tensor in (("query", given.query), ("key", given.key), ("value", given.value)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (batch, heads, tokens, size)")
        if tensor.shape[0] != given.query.shape[0]:
            raise ValueError(
                f"{name} has a batch of {tensor.shape[0]}; it must have the query's, {given.query.shape[0]}"
            )
        if tensor.shape[3] > _LARGEST_SIZE:
            raise ValueError(
                f"{name} has head size {tensor.shape[3]}; the recipes have sizes up to {_LARGEST_SIZE}. "
                "anyattn.attention takes larger ones"
            )
    if given.value.shape[1] != given.key.shape[1]:
        raise ValueError(f"value has {given.value.shape[1]} heads; it must have as many as key, {given.key.shape[1]}")
    options = check_options(keywords, broadcast.queries, broadcast.keys, has_slopes=False, settings=settings)
    if options.block_size is not None:
        check_blocks(given, broadcast, options.block_size, keywords.tiling[1])
    return broadcast, options


def _run_and_keep(
    given: Tensors, broadcast: BroadcastShape, options: Options, recipe: str, settings: Settings, plan_key: Hashable
) -> Tensor:
    tensors = normalize.normalize(Tensors(*map(materialized, given)), broadcast)
    needs_grad = describe.needs_grad(tensors)
    passes, lasting = qat_dispatch.passes_for(tensors, options, recipe, needs_grad, settings)
    converts = any(before is not after for before, after in zip(given, tensors, strict=True))

    def run(tensors: Tensors) -> Tensor:
        if needs_grad:
            return _Differentiable.apply(passes, *tensors)  # type: ignore[no-untyped-call, no-any-return]
        return passes.forward(tensors)[0]

    if lasting:
        plan = (lambda given: run(normalize.normalize(given, broadcast))) if converts else run
        runner_cache.keep(plan_key, plan, tensors.query.device)
    return run(tensors)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: QatPasses, *tensors: Any) -> Tensor:
        output, smooth, lse = passes.forward(Tensors(*tensors))
        ctx.run_backward = passes.backward
        ctx.save_for_backward(smooth, lse, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        smooth, lse, *saved = ctx.saved_tensors

        def compute(upstream: Tensor, *tensors: Any) -> Tensors:
            return Tensors(*ctx.run_backward(Tensors(*tensors), smooth, lse, upstream))

        return None, *first_order_only("qat_attention", compute, grad_output, *saved)
