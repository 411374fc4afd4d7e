"""A call's way down: by the plan of an earlier call, or through its checks to a new plan or to the custom op."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from anyattn._compat import dispatch_modes, is_jit_tracing, is_transformed
from anyattn._core import describe, runner_cache
from anyattn._core.args import normalize, sdpa_forms
from anyattn._core.args.scalars import Keywords, Options, check_flag, check_options
from anyattn._core.args.tensors import BroadcastShape, check_blocks, check_tensors
from anyattn._core.ops import attention as attention_op
from anyattn._routes import fallback
from anyattn._routes.fallback.sdpa import FusedRunner
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.choice import Choice
from anyattn._spec.memory import PLAIN_TENSORS, materialized
from anyattn._spec.settings import Settings
from anyattn._spec.settings import read as read_settings

_LONGEST = Keywords._fields.index("longest")
_new_tuple = tuple.__new__  # Half the cost of a NamedTuple's own constructor.


def run(given: tuple[Any, ...], keywords: tuple[Any, ...], settings: Settings | None = None) -> Any:
    """The arguments are plain tuples with the fields of `Tensors` and `Keywords`, unchecked.

    They may stop short, so that a dense call's key does not pay for the fields of blocks. A caller that has read the
    settings passes them on.
    """
    settings = settings or read_settings()
    if is_dynamo_compiling() or dispatch_modes() or is_jit_tracing():
        return _run_cold(given, Keywords(*keywords), settings, None, traced=True)
    try:
        scalars = keywords if keywords[0] is None is keywords[_LONGEST] else _with_pairs_spread(keywords)
        key = runner_cache.key_of(given, scalars, settings)
        plan = runner_cache.find(key)
    except TypeError:  # The checks will say which argument it was.
        key = plan = None
    if plan is None:
        return _run_cold(given, Keywords(*keywords), settings, key, traced=False)
    return plan(given)


def choice_for(given: Tensors, keywords: Keywords, settings: Settings) -> Choice:
    keywords = sdpa_forms.with_plain_scalars(keywords)
    if sdpa_forms.is_nested(given, keywords):
        sdpa_forms.check_nested(given, keywords, settings)
        return sdpa_forms.NESTED_CHOICE
    if sdpa_forms.is_causal_bias(given.mask):
        given, keywords = sdpa_forms.without_causal_bias(given, keywords)
    broadcast, options = _check(given, keywords, settings)
    if normalize.would_copy_mask(given.mask, broadcast):
        return choice_for(normalize.first_dimension_at(given, 0, broadcast), keywords, settings)
    tensors = normalize.normalize(given, broadcast)
    call = describe.describe(tensors, options, describe.needs_grad(tensors) or is_transformed())
    return describe.choice_for(call, options.precision, settings)


def _with_pairs_spread(keywords: tuple[Any, ...]) -> tuple[Any, ...]:
    """`window` and `longest` laid out flat, so that the key sees the types of their items, and a list can be hashed."""
    window, longest = keywords[0], keywords[_LONGEST]
    sides = window if isinstance(window, (tuple, list)) else ()
    # A tensor's value is never read, and the key must not keep it alive.
    hints = [(hint.shape, hint.dtype) if isinstance(hint, torch.Tensor) else hint for hint in longest or ()]
    return (type(window), len(sides), *sides, *keywords[1:_LONGEST], *keywords[_LONGEST + 1 :], len(hints), *hints)


def _check(given: Tensors, keywords: Keywords, settings: Settings) -> tuple[BroadcastShape, Options]:
    broadcast = check_tensors(given, keywords.longest is not None, check_flag("enable_gqa", keywords.enable_gqa))
    options = check_options(keywords, broadcast.queries, broadcast.keys, given.alibi_slopes is not None, settings)
    if options.block_size is not None:
        check_blocks(given, broadcast, options.block_size, keywords.tiling[1])
    return broadcast, options


def _run_cold(fields: tuple[Any, ...], keywords: Keywords, settings: Settings, key: Hashable, traced: bool) -> Any:
    given = Tensors(*fields)
    if sdpa_forms.has_boxed_scalar(keywords):
        return run(given, sdpa_forms.with_plain_scalars(keywords), settings)
    if sdpa_forms.is_nested(given, keywords):
        return sdpa_forms.attend_nested(given, keywords, settings)
    if sdpa_forms.is_causal_bias(given.mask):
        given, keywords = sdpa_forms.without_causal_bias(given, keywords)
        return run(given, keywords, settings)
    broadcast, options = _check(given, keywords, settings)
    if normalize.would_copy_mask(given.mask, broadcast):
        return _run_in_parts(given, keywords, broadcast, settings)
    if traced or _holds_no_data(given):
        return _finish(
            attention_op.attend(normalize.normalize(given, broadcast), options, settings), given.query, broadcast
        )

    tensors = normalize.normalize(given if is_transformed() else Tensors(*map(materialized, given)), broadcast)
    call = describe.describe(tensors, options, describe.needs_grad(tensors) or is_transformed())
    runner = describe.runner_for(call, options.precision, settings)
    if _lacks_second_derivatives(call, given, keywords, options, settings):
        runner = fallback.twice_differentiable(runner, call)
    result = runner(tensors)
    finished = _finish(result, given.query, broadcast)
    if key is not None:
        runner_cache.keep(key, _plan(runner, broadcast, fields, tensors, result, finished), call.device)
    return finished


def _lacks_second_derivatives(
    call: Call, given: Tensors, keywords: Keywords, options: Options, settings: Settings
) -> bool:
    """Where torch's own call has them. What a fused kernel has dropped cannot be found again."""
    if not call.needs_grad or call.dropout_p or not fallback.only_anyattn_fuses(call, given, keywords.enable_gqa):
        return False
    return describe.choice_for(call, options.precision, settings).route == "torch"


def _holds_no_data(given: Tensors) -> bool:
    """Whether a kernel may not read these: they are on the meta device, or of a subclass, as fake tensors are."""
    return given.query.is_meta or any(tensor is not None and type(tensor) not in PLAIN_TENSORS for tensor in given)


def _run_in_parts(given: Tensors, keywords: Keywords, broadcast: BroadcastShape, settings: Settings) -> Any:
    parts = [
        run(normalize.first_dimension_at(given, index, broadcast), keywords, settings)
        for index in range(broadcast.batch_shape[0])
    ]
    if not keywords.return_lse:
        return normalize.in_order_of(given.query, torch.stack(parts))
    output = normalize.in_order_of(given.query, torch.stack([part[0] for part in parts]))
    return output, torch.stack([part[1] for part in parts])


def _finish(result: Result, query: torch.Tensor, broadcast: BroadcastShape) -> Any:
    output = normalize.restore_output(result[0], query, broadcast)
    return output if result[1] is None else (output, normalize.restore_lse(result[1], broadcast))


def _plan(
    runner: Runner, broadcast: BroadcastShape, given: tuple[Any, ...], tensors: Tensors, result: Result, finished: Any
) -> runner_cache.Plan:
    """What later calls with the same key need to do, and no more, learnt from what this one did."""
    conversions = [
        (slot, _as_one_view(before, after) or _converter(slot, broadcast))
        for slot, (before, after) in enumerate(zip(given, tensors, strict=False))
        if before is not None and after is not None and after is not before
    ]
    returns_lse, absent = result[1] is not None, (None,) * (len(tensors) - len(given))
    if not conversions and broadcast.rank == 4:
        if isinstance(runner, FusedRunner) and runner.direct:
            return runner.direct
        if returns_lse:
            return lambda given: runner(_new_tuple(Tensors, given + absent))
        return lambda given: runner(_new_tuple(Tensors, given + absent))[0]
    restore = None if returns_lse else _as_one_view(result[0], finished)

    def convert_and_run(given: tuple[Any, ...]) -> Any:
        tensors: list[Any] = [*given, *absent]
        for slot, convert in conversions:
            tensors[slot] = convert(tensors[slot])
        result = runner(_new_tuple(Tensors, tensors))
        return restore(result[0]) if restore else _finish(result, given[0], broadcast)

    return convert_and_run


def _converter(slot: int, broadcast: BroadcastShape) -> Callable[[torch.Tensor], torch.Tensor]:
    convert = normalize.CONVERSIONS[slot]
    return lambda tensor: convert(tensor, broadcast)


def _as_one_view(before: torch.Tensor, after: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """One operation that does what a chain of views did, since each costs a microsecond. Its gradient would be slow."""
    if after is before:
        return lambda tensor: tensor
    if before.requires_grad or before.numel() == 0 or after.data_ptr() != before.data_ptr():
        return None
    shape, strides = tuple(after.shape), after.stride()
    return lambda tensor: tensor.as_strided(shape, strides)
