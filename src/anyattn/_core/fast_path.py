"""The warm call: it finds the runner that an earlier call has left, and runs it. A miss goes on to `pipeline.py`.

A short call's host time counts, so here alone arguments travel as plain tuples in the order of `Tensors` and
`Keywords`. They are unchecked: a runner is found only under arguments that have passed the checks before.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from anyattn._compat import dispatch_modes, is_jit_tracing, tensor_guards
from anyattn._core import pipeline, runner_cache
from anyattn._core.args.scalars import Keywords
from anyattn._core.replay import Replay
from anyattn._spec.call import Tensors
from anyattn._spec.settings import Settings
from anyattn._spec.settings import read as read_settings

Guard = Callable[[Tensor, Tensor, Tensor], bool]

_LONGEST = Keywords._fields.index("longest")
_MOST_OF_ONE_SIZE = 16
# By the elements of the query and of the key. Comparing the rest costs less than hashing it.
_guarded: dict[Hashable, tuple[tuple[object, Guard, Replay], ...]] = runner_cache.new_table()


def run(given: tuple[Any, ...], keywords: tuple[Any, ...], settings: Settings | None = None) -> Any:
    """Any call. The tuples may stop short, so that a dense call's key does not pay for the fields of blocks."""
    settings = settings or read_settings()
    cache_key = None
    if not (is_dynamo_compiling() or dispatch_modes() or is_jit_tracing()):
        try:
            scalars = keywords if keywords[0] is None is keywords[_LONGEST] else _with_pairs_spread(keywords)
            cache_key = runner_cache.key_of(given, scalars, settings)
            replay = runner_cache.find(cache_key)
        except TypeError:  # An argument cannot be hashed. The checks will say which.
            cache_key = replay = None
        if replay is not None:
            return replay(given)
    return pipeline.run(Tensors(*given), Keywords(*keywords), settings, cache_key, run)


def run_plain(
    query: Any, key: Any, value: Any, dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any, precision: Any
) -> Any:
    """A quicker way for a call with torch's arguments but no mask, and perhaps a precision.

    Such a call may cost the host little more than torch's own, and reading three layouts in Python would be most of
    that. A `TensorGuards` of torch's compiler compares them in C++ instead: type, sizes, strides, dtype, device,
    `requires_grad` and dispatch keys. All else that a key of `runner_cache` holds is compared here.
    """
    given = (query, key, value, None, None, None, None, None, None)
    sizes, settings = None, read_settings()
    if not (
        is_dynamo_compiling()
        or dispatch_modes()
        or is_jit_tracing()
        or type(query) is not Tensor
        or type(key) is not Tensor
        or type(value) is not Tensor
        # No guard passes a tensor that it is given twice.
        or query is key
        or key is value
        or value is query
    ) and _are_dense_and_aligned(query, key, value):
        sizes = query.numel(), key.numel()
        # The types come first, so that only arguments of a valid type are compared.
        rest = (
            type(dropout_p), type(is_causal), type(scale), type(enable_gqa), type(precision),
            dropout_p, is_causal, scale, enable_gqa, precision, runner_cache.state(query, settings),
        )  # fmt: skip
        for known, fits, replay in _guarded.get(sizes, ()):
            if known == rest and fits(query, key, value):
                return replay(given)
    keywords = (None, dropout_p, is_causal, scale, enable_gqa, precision, None, None, None, False, None)
    if sizes and (found := _add_guard(sizes, rest, given, keywords, settings)):
        return found(given)
    return run(given, keywords, settings)


def _with_pairs_spread(keywords: tuple[Any, ...]) -> tuple[Any, ...]:
    """`window` and `longest` laid out flat, so that the key sees the types of their items, and a list can be hashed."""
    window, longest = keywords[0], keywords[_LONGEST]
    sides = window if isinstance(window, (tuple, list)) else ()
    # A tensor's value is never read, and the key must not keep it alive.
    hints = [(hint.shape, hint.dtype) if isinstance(hint, Tensor) else hint for hint in longest or ()]
    return (type(window), len(sides), *sides, *keywords[1:_LONGEST], *keywords[_LONGEST + 1 :], len(hints), *hints)


def _are_dense_and_aligned(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """A guard that is shown a tensor without strides aborts the process."""
    if query.is_nested or key.is_nested or value.is_nested:
        return False
    try:
        return not (query.data_ptr() | key.data_ptr() | value.data_ptr()) & 15
    except RuntimeError:  # A sparse tensor has no address.
        return False


def _add_guard(
    sizes: Hashable, rest: tuple[Any, ...], given: tuple[Any, ...], keywords: tuple[Any, ...], settings: Settings
) -> Replay | None:
    """What an earlier call has left in `runner_cache`, if anything. It gets a guard for the next time."""
    try:
        cache_key: Any = runner_cache.key_of(given, keywords, settings)
        replay: Replay | None = runner_cache.find(cache_key)
    except TypeError:  # An argument cannot be hashed. The checks will say which.
        return None
    if replay and cache_key[0] == rest[-1] and (fits := _guard_for(given[:3])):
        others = _guarded.get(sizes, ())[: _MOST_OF_ONE_SIZE - 1]
        runner_cache.put(_guarded, sizes, ((rest, fits, replay), *others))
    return replay


def _guard_for(operands: tuple[Tensor, ...]) -> Guard | None:
    """None if this torch has no such guard, which is no public part of it. Making one loads none of the compiler."""
    layouts: dict[str, Any] = {
        "dynamic_dims_sizes": [list(operand.shape) for operand in operands],
        "dynamic_dims_strides": [list(operand.stride()) for operand in operands],
    }
    try:
        return None if tensor_guards is None else tensor_guards(*operands, **layouts).check
    except (AttributeError, TypeError):
        return None
