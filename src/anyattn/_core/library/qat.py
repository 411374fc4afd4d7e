"""The custom ops that stand for `qat_attention` in a traced program. Each chooses its own route.

Exported programs store these schemas. A change that is not a new last argument with a default needs a new version.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._core import describe, flops, runner_cache
from anyattn._core.args import normalize
from anyattn._core.args.scalars import Options, require_in_schema
from anyattn._core.ops.qat import passes_for
from anyattn._routes.fallback.higher_order import first_order_only, refuse_forward_mode
from anyattn._spec.call import QatPasses, Result, Tensors
from anyattn._spec.settings import Settings
from anyattn._spec.settings import read as read_settings

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? block_indices, Tensor? block_counts, Tensor? key_sizes, "
    "Tensor? query_sizes, float? scale, bool is_causal, int? block_size, str recipe"
)
_NAMES, _TENSORS = flops.names_in(_ARGUMENTS), _ARGUMENTS.count("Tensor")
# A recipe fixes the precision and has no dropout, so those two fields keep their defaults.
_IN_SCHEMA = ("scale", "window_right", "block_size", "recipe", "precision", "dropout_p")

# The output's strides follow the query's, so a compiler must not reorder those.
_TAGS = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
_library = torch.library.Library("anyattn", "FRAGMENT")
_library.define(f"qat_attention_v1({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"qat_attention_backward_v1(Tensor grad_output, Tensor smooth, Tensor lse, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
_attention = torch.ops.anyattn.qat_attention_v1.default
_attention_backward = torch.ops.anyattn.qat_attention_backward_v1.default


def attend(tensors: Tensors, options: Options, settings: Settings) -> Result:
    require_in_schema(options, _IN_SCHEMA)
    flops.register()
    lists = (tensors.block_indices, tensors.block_counts, tensors.key_sizes, tensors.query_sizes)
    scalars = (options.scale, options.window_right is not None, options.block_size, options.recipe)
    return _attention(tensors.query, tensors.key, tensors.value, *lists, *scalars)[0], None


def _planned(arguments: Sequence[Any], needs_grad: bool) -> tuple[QatPasses, Tensors]:
    tensors = Tensors(**dict(zip(_NAMES[:_TENSORS], arguments, strict=False)))
    settings = read_settings()
    key = runner_cache.key_of(tensors, ("qat op", needs_grad, *arguments[_TENSORS:]), settings)
    passes: QatPasses | None = runner_cache.find(key)
    if passes is None:
        scale, is_causal, block_size, recipe = arguments[_TENSORS:]
        options = Options(scale, window_right=0 if is_causal else None, block_size=block_size, recipe=recipe)
        passes = passes_for(describe.describe(tensors, options, needs_grad), settings)
        runner_cache.keep(key, passes, tensors.query.device)
    return passes, tensors


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    refuse_forward_mode("qat_attention")
    passes, tensors = _planned(arguments, needs_grad=False)
    return passes.forward(tensors)


def _forward_fake(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*query.shape[:3], value.shape[3])
    return (
        normalize.empty_in_order_of(query, shape, query.dtype),
        query.new_empty(shape, dtype=torch.bfloat16),
        query.new_empty((2, *shape[:3]), dtype=torch.float32),
    )


def _backward(grad_output: Tensor, out_unrounded: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    passes, tensors = _planned(arguments, needs_grad=True)
    return tuple(map(_laid_out_like, arguments[:3], passes.backward(tensors, out_unrounded, lse, grad_output)))


def _laid_out_like(operand: Tensor, gradient: Tensor) -> Tensor:
    """With the strides that the fake promises."""
    fits = gradient.stride() == torch.empty_like(operand, device="meta").stride() and gradient.storage_offset() == 0
    return gradient if fits else torch.empty_like(operand).copy_(gradient)


def _backward_fake(grad_output: Tensor, out_unrounded: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(operand) for operand in arguments[:3])


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.scalars = inputs[_TENSORS:]
    ctx.save_for_backward(*output[1:], *inputs[:_TENSORS])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_output: Tensor | None, *unused: Any) -> Any:
    def compute(*tensors: Any) -> Any:
        return _attention_backward(*tensors, *ctx.scalars)

    gradients = (
        () if grad_output is None else first_order_only("qat_attention", compute, grad_output, *ctx.saved_tensors)
    )
    return *gradients, *[None] * (_TENSORS + len(ctx.scalars) - len(gradients))


torch.library.impl("anyattn::qat_attention_v1", "CompositeExplicitAutograd", _forward, lib=_library)
torch.library.register_fake("anyattn::qat_attention_v1", _forward_fake, lib=_library)
torch.library.register_autograd("anyattn::qat_attention_v1", _differentiate, setup_context=_save, lib=_library)
torch.library.impl("anyattn::qat_attention_backward_v1", "CompositeExplicitAutograd", _backward, lib=_library)
torch.library.register_fake("anyattn::qat_attention_backward_v1", _backward_fake, lib=_library)
flops.define(torch.ops.anyattn.qat_attention_v1, _NAMES, flops.forward)
flops.define(
    torch.ops.anyattn.qat_attention_backward_v1,
    ["grad_output", "smooth", "lse", *_NAMES],
    flops.backward,
)
