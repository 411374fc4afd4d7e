"""The custom ops that stand for a call in a traced program.

Exported programs store these schemas. A change that is not a new last argument with a default needs a new version.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from anyattn._compat import below_autograd, constant_when_compiled, is_forward_mode, is_transformed, needs_grad
from anyattn._core import describe, flops, runner_cache
from anyattn._core.args import normalize
from anyattn._core.args.paged import check_inference
from anyattn._core.args.scalars import Options, given_beyond, require_in_schema
from anyattn._core.dispatch import warn_once
from anyattn._core.library import gradients as op_gradients
from anyattn._core.ops import attention
from anyattn._core.ops.tolerance import op_for
from anyattn._routes import fallback
from anyattn._routes.fallback import composite, higher_order, sdpa_traced_dropout
from anyattn._spec.call import Result, Tensors
from anyattn._spec.precisions import in_effect
from anyattn._spec.settings import Settings
from anyattn._spec.settings import read as read_settings

# The fields of `Tensors` before `sources`, the seed of dropout, and the fields of `Options` before `deterministic`.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? key_lengths, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? block_indices, Tensor? block_counts, Tensor? key_sizes, "
    "Tensor? query_sizes, Tensor? seed, float? scale, SymInt? left, SymInt? right, "
    "bool bottom_right, float dropout_p, float? softcap, SymInt? max_seqlen_q, SymInt? max_seqlen_k, str precision, "
    "bool return_lse, int? block_size"
)
_SEED = Tensors._fields.index("sources")
_OPTIONS = Options._fields.index("deterministic")
_END_OF_OPTIONS = _SEED + 1 + _OPTIONS
_IN_SCHEMA = Options._fields[: Options._fields.index("recipe")]
_IN_TORCHS_DROPOUT = ("scale", "window_right", "bottom_right", "dropout_p", "precision", "tolerance", "dense_tokens")
_BEFORE_ARGUMENTS = "Tensor grad_output, Tensor? grad_lse, Tensor output, Tensor lse, bool[] wanted"
_AFTER_ARGUMENTS = (
    "bool needs_grad, bool needs_torchs_grad, bool deterministic=False, float? tolerance=None, "
    "SymInt[]? dense_tokens=None, Tensor? page_table=None"
)
_PAGE_TABLE = flops.names_in(f"{_ARGUMENTS}, {_AFTER_ARGUMENTS}").index("page_table")

# The output's strides follow the query's, so a compiler must not reorder those.
_TAGS = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
_library = torch.library.Library("anyattn", "DEF")
_library.define(f"attention_v1({_ARGUMENTS}, {_AFTER_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"attention_backward_v1({_BEFORE_ARGUMENTS}, {_ARGUMENTS}, bool deterministic=False) -> Tensor[]", tags=_TAGS
)
_attention = torch.ops.anyattn.attention_v1.default
_attention_backward = torch.ops.anyattn.attention_backward_v1.default


def attend(tensors: Tensors, options: Options, settings: Settings) -> Result:
    require_in_schema(options, _IN_SCHEMA)
    flops.register()
    tensors = fallback.in_slots(tensors)
    if options.dropout_p > 0 and _is_torchs_dropout(tensors, options, settings):
        is_lossy = in_effect(options.precision, tensors.query.dtype.itemsize) != "exact"
        if is_lossy and settings.route is None and needs_grad(*tensors):
            _report_lossy_training(options.precision)
        diagonal = tensors.key.shape[2] - tensors.query.shape[2] if options.bottom_right else 0
        output = sdpa_traced_dropout.attend(
            tensors, options.dropout_p, None if options.window_right is None else diagonal, options.scale
        )
        return normalize.in_order_of(tensors.query, output), None
    # With its randomness as an input the op is pure: a compiler may merge or repeat it, and backward can redo it.
    seed = fallback.draw_seed(tensors.query.device) if options.dropout_p > 0 else None
    # torch 2.7 cannot trace a slice of a named tuple.
    arguments = (*list(tensors)[:_SEED], seed, *list(options)[:_OPTIONS])
    last = (options.deterministic, options.tolerance, options.dense_tokens)
    output, lse = _attention(*arguments, False, is_forward_mode(), *last, tensors.page_table)
    return output, lse if options.return_lse else None


def _is_torchs_dropout(tensors: Tensors, options: Options, settings: Settings) -> bool:
    """Whether a call with dropout may be traced as torch's own, with nothing to add or refuse."""
    if given_beyond(tensors, ("query", "key", "value", "mask")) or given_beyond(options, _IN_TORCHS_DROPOUT):
        return False
    if (
        options.dropout_p == 1
        or (settings.strict and options.precision != "exact")
        or settings.route not in (None, "torch")
    ):
        return False
    return not is_forward_mode() and sdpa_traced_dropout.takes(
        tensors, options.window_left, options.window_right, options.bottom_right
    )


@constant_when_compiled
def _report_lossy_training(precision: str) -> None:
    """While tracing, since no op of ours will run."""
    warn_once(attention.lossy_training_warning(precision), Settings())


def _parse(arguments: Sequence[Any], last: Sequence[Any] = ()) -> tuple[Tensors, torch.Tensor | None, Options]:
    """`last` are the options from `deterministic` on. The dispatcher leaves out those that have their defaults."""
    options: list[Any] = [*arguments[_SEED + 1 : _END_OF_OPTIONS]]
    options += [tuple(option) if isinstance(option, list) else option for option in last]
    page_table = arguments[_PAGE_TABLE] if len(arguments) > _PAGE_TABLE else None
    fields: list[Any] = [*arguments[:_SEED], None, page_table]
    return Tensors(*fields), arguments[_SEED], Options(*options)


def _forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    query = arguments[0]
    if torch.is_autocast_enabled(query.device.type):
        # The casts were traced, and the result's dtype with them.
        with torch.autocast(query.device.type, enabled=False):
            return _forward(*arguments)
    tensors, seed, options = _parse(arguments, arguments[_END_OF_OPTIONS + 2 : _PAGE_TABLE])
    with_grad, needs_torchs_grad = arguments[_END_OF_OPTIONS : _END_OF_OPTIONS + 2]
    settings = read_settings()
    key = runner_cache.key_of(tensors, ("op", with_grad, needs_torchs_grad, *options), settings)
    runner: Any = runner_cache.find(key)
    if runner is None:
        # Only the backward pass needs the mask's gradient, and it plans for itself.
        call = describe.describe(tensors, options, with_grad, learning=(False, needs_torchs_grad))
        op = op_for(options)
        if seed is not None:
            op, call = attention.SeededAttention(options.precision), dataclasses.replace(call, torch_kernel=None)
        if with_grad and not needs_torchs_grad:
            runner = op_gradients.forward_runner(op, call, tensors, options, settings)
        else:
            runner = op.runner_for(call, settings)
        runner_cache.keep(key, runner, query.device)
    output, lse = runner(tensors) if seed is None else runner(tensors, seed=seed)
    return output, _blank_lse(query, options, with_grad) if lse is None else lse


def _blank_lse(query: torch.Tensor, options: Options, with_grad: bool) -> torch.Tensor:
    """The backward kernels need the LSE, and a graph's shapes cannot depend on whether they will run."""
    return query.new_zeros(query.shape[:3] if options.return_lse or with_grad else (0,), dtype=torch.float32)


def _forward_fake(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    tensors, _, options = _parse(arguments)
    query = tensors.query
    output = normalize.empty_in_order_of(query, (*query.shape[:3], tensors.value.shape[3]), query.dtype)
    return output, _blank_lse(query, options, arguments[_END_OF_OPTIONS])


def _backward(*given: Any) -> list[torch.Tensor]:
    grad_output, grad_lse, output, lse, wanted, *arguments = given
    tensors, seed, options = _parse(arguments, arguments[_END_OF_OPTIONS:])
    upstream = (grad_output, grad_lse)
    with torch.autocast(output.device.type, enabled=False):
        gradients = op_gradients.gradients(tensors, seed, options, [*wanted, False, False], (output, lse), upstream)
    return [_like(tensors[slot], gradient) for slot, gradient in enumerate(gradients) if gradient is not None]


def _like(tensor: Any, gradient: torch.Tensor) -> torch.Tensor:
    """The gradient with the strides that the fake promises."""
    promised = torch.empty_like(tensor)
    fits = gradient.stride() == promised.stride() and gradient.storage_offset() == 0
    return gradient if fits else promised.copy_(gradient)


def _backward_fake(*given: Any) -> list[torch.Tensor]:
    wanted, *arguments = given[4:]
    return [torch.empty_like(arguments[slot]) for slot in range(_SEED) if wanted[slot]]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, last: Sequence[Any], *arguments: Any) -> Any:
        _, _, ctx.options = _parse(arguments, last)
        with below_autograd():
            output, lse = _attention(*arguments, True, op_gradients.needs_torch(ctx.needs_input_grad[1:]), *last)
        ctx.save_for_backward(output, lse, *arguments[: _SEED + 1])
        if not ctx.options.return_lse:
            ctx.mark_non_differentiable(lse)
        return output, lse

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor, grad_lse: torch.Tensor) -> Any:
        wanted, options = list(ctx.needs_input_grad[1 : _SEED + 1]), ctx.options
        upstream = (grad_output, grad_lse if options.return_lse else None)
        output, lse, *tensors, seed = ctx.saved_tensors

        def compute(seed: torch.Tensor | None, grad_output: Any, grad_lse: Any, *tensors: Any) -> Any:
            found = iter(
                _attention_backward(
                    grad_output, grad_lse, output, lse, wanted, *tensors, seed, *options[: _OPTIONS + 1]
                )
            )
            return [next(found) if needed else None for needed in wanted]

        call = partial(describe.for_plain_operations, options=options)
        found = higher_order.gradients(compute, call, wanted, seed, upstream, tensors)
        return None, *found, *[None] * (_END_OF_OPTIONS - _SEED)


def _autograd(*arguments: Any) -> Any:
    flops.register()
    tensors, seed, options = _parse(arguments)
    if tensors.page_table is not None:
        check_inference(tensors, options.dropout_p)
    # `needs_grad` is set here and not while tracing, so that a program exported with gradients enabled still gets
    # the inference kernels when it runs without them.
    with_grad = needs_grad(*tensors)
    # A graph enters forward mode where Python cannot see it, so `attend` says so by `needs_torchs_grad` alone.
    traced_with_tangents = arguments[_END_OF_OPTIONS + 1] and not arguments[_END_OF_OPTIONS]
    if traced_with_tangents or is_forward_mode() or (with_grad and is_transformed()):
        # The op would drop a tangent in silence, and `torch.func` cannot call an autograd function from here.
        output, lse = composite.attend(describe.for_plain_operations(tensors, options), tensors, seed)
        return output, lse if options.return_lse else _blank_lse(tensors.query, options, arguments[_END_OF_OPTIONS])
    if with_grad:
        return _Differentiable.apply(arguments[_END_OF_OPTIONS + 2 :], *arguments[:_END_OF_OPTIONS])  # type: ignore[no-untyped-call]
    with below_autograd():
        return _attention(*arguments)


torch.library.impl("anyattn::attention_v1", "CompositeExplicitAutograd", _forward, lib=_library)
torch.library.impl("anyattn::attention_v1", "Autograd", _autograd, lib=_library)
torch.library.register_fake("anyattn::attention_v1", _forward_fake, lib=_library)
torch.library.impl("anyattn::attention_backward_v1", "CompositeExplicitAutograd", _backward, lib=_library)
torch.library.register_fake("anyattn::attention_backward_v1", _backward_fake, lib=_library)
flops.define(torch.ops.anyattn.attention_v1, flops.names_in(f"{_ARGUMENTS}, {_AFTER_ARGUMENTS}"), flops.forward)
flops.define(
    torch.ops.anyattn.attention_backward_v1, flops.names_in(f"{_BEFORE_ARGUMENTS}, {_ARGUMENTS}"), flops.backward
)
