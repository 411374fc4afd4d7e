"""A quicker way to the plan of a plain call: one with torch's arguments but no mask, and perhaps a precision.

Such a call may cost the host little more than torch's own, and reading three layouts in Python would be most of that.
The guard of torch's compiler compares them in C++ instead. It sees a tensor's type, sizes, strides, dtype, device,
`requires_grad` and dispatch keys. All else that a plan's key holds is compared here.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from anyattn._compat import dispatch_modes, is_jit_tracing, tensor_guards
from anyattn._core import runner_cache
from anyattn._core.pipeline import run
from anyattn._spec.settings import Settings
from anyattn._spec.settings import read as read_settings

Guard = Callable[[Tensor, Tensor, Tensor], bool]

_MOST_OF_ONE_SIZE = 16
# By the elements of the query and of the key. Comparing the rest costs less than hashing it.
_shortcuts: dict[Hashable, tuple[tuple[object, Guard, runner_cache.Plan], ...]] = runner_cache.new_table()


def run_plain(
    query: Any, key: Any, value: Any, dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any, precision: Any
) -> Any:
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
        for known, fits, plan in _shortcuts.get(sizes, ()):
            if known == rest and fits(query, key, value):
                return plan(given)
    keywords = (None, dropout_p, is_causal, scale, enable_gqa, precision, None, None, None, False, None)
    if sizes and (found := _add(sizes, rest, given, keywords, settings)):
        return found(given)
    return run(given, keywords, settings)


def _are_dense_and_aligned(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """A guard that is shown a tensor without strides aborts the process."""
    if query.is_nested or key.is_nested or value.is_nested:
        return False
    try:
        return not (query.data_ptr() | key.data_ptr() | value.data_ptr()) & 15
    except RuntimeError:  # A sparse tensor has no address.
        return False


def _add(
    sizes: Hashable, rest: tuple[Any, ...], given: tuple[Any, ...], keywords: tuple[Any, ...], settings: Settings
) -> runner_cache.Plan | None:
    """The plan of an earlier call, if there is one. It gets a shortcut."""
    try:
        key: Any = runner_cache.key_of(given, keywords, settings)
        plan = runner_cache.find(key)
    except TypeError:  # The checks will say which argument it was.
        return None
    if plan and key[0] == rest[-1] and (fits := _guard_for(given[:3])):
        others = _shortcuts.get(sizes, ())[: _MOST_OF_ONE_SIZE - 1]
        runner_cache.put(_shortcuts, sizes, ((rest, fits, plan), *others))
    return plan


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
