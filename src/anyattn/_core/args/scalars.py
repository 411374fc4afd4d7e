"""The arguments that are not tensors: their checks, and the form in which they go on."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from anyattn._mods import Mod
from anyattn._spec.blocks import Blocks, check_tile_size
from anyattn._spec.precisions import PRECISIONS
from anyattn._spec.settings import Settings, check_one_of, check_tolerance

_OPEN_SIDE = 2**31 - 1
_LARGEST_FP32 = 3.4e38


class Keywords(NamedTuple):
    """As the caller gave them, unchecked. A default, None or False, means that the feature is not asked for."""

    window: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False
    precision: Any = None
    align: Any = None
    softcap: Any = None
    tiling: Any = None
    """With blocks, their size and the number of key tiles that they were made for, if that is known."""
    return_lse: Any = False
    longest: Any = None
    """`(max_seqlen_q, max_seqlen_k)` in a packed call."""
    deterministic: Any = False
    """Whether the gradients must repeat bit for bit, also where torch computes them."""
    tolerance: Any = None
    dense_tokens: tuple[int, ...] | None = None
    """From `flat_ranges`."""
    recipe: str | None = None
    """Set by `qat_attention` alone."""
    mods: tuple[Mod, ...] | None = None
    """Score functions that have no keyword of their own. They apply after those that have."""


class Options(NamedTuple):
    """Checked. `Call` says what they mean. Up to `dense_tokens` they are in the order of the custom ops' schemas."""

    scale: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    bottom_right: bool = False
    dropout_p: float = 0.0
    softcap: float | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    precision: str = "exact"
    return_lse: bool = False
    block_size: int | None = None
    deterministic: bool = False
    tolerance: float | None = None
    """None if it is off."""
    dense_tokens: tuple[int, ...] | None = None
    recipe: str | None = None
    mods: tuple[Mod, ...] | None = None


def given_beyond(fields: Any, allowed: tuple[str, ...]) -> list[str]:
    """The names that are set in a `Tensors`, `Keywords` or `Options`, and are not among those allowed.

    It stands in for `Call.features` where there is no `Call`: while tracing, and for nested tensors.
    """
    others = [(name, getattr(fields, name)) for name in type(fields)._fields if name not in allowed]
    return [name for name, value in others if value is not None and value is not False]


def require_in_schema(options: Options, in_schema: tuple[str, ...]) -> None:
    if lacking := given_beyond(options, in_schema):
        raise NotImplementedError(f"a traced call cannot take {lacking[0]}: the custom op has no such argument")


def unpack_blocks(blocks: Any) -> tuple[tuple[Any, ...], tuple[int, int | None]]:
    """Its fields of `Tensors`, and `Keywords.tiling`."""
    if not isinstance(blocks, Blocks):
        raise TypeError(f"blocks is a {type(blocks).__name__}; it must be an anyattn.Blocks, or None")
    return (blocks.indices, blocks.counts, blocks.key_sizes, blocks.query_sizes), (blocks.size, blocks._key_tiles)


def block_fields(blocks: Any) -> tuple[dict[str, Any], tuple[int, int | None] | None]:
    """The same by name, and nothing for None."""
    if blocks is None:
        return {}, None
    (indices, counts, key_sizes, query_sizes), tiling = unpack_blocks(blocks)
    return {
        "block_indices": indices,
        "block_counts": counts,
        "key_sizes": key_sizes,
        "query_sizes": query_sizes,
    }, tiling


def check_options(keywords: Keywords, queries: int, keys: int, has_slopes: bool, settings: Settings) -> Options:
    precision = check_precision(keywords.precision, settings)
    left, right = _check_window(keywords.window)
    if keywords.align is not None:
        check_one_of("align", keywords.align, ("top_left", "bottom_right"))
    elif (left is not None or right is not None or has_slopes) and queries != keys:
        raise ValueError(
            f"align is None, but with {queries} queries and {keys} keys {'alibi_slopes' if has_slopes else 'window'} "
            "needs to know where the diagonal lies; pass 'top_left' or 'bottom_right'"
        )
    if check_flag("is_causal", keywords.is_causal):
        right = 0

    # Models write `self.training and self.dropout`.
    dropout_p = 0.0 if keywords.dropout_p is False else check_number("dropout_p", keywords.dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
    softcap = None if keywords.softcap is None else check_number("softcap", keywords.softcap)
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap is {softcap}; it must be above 0, or None for no cap")

    tolerance = tolerance_in_effect(keywords.tolerance, keywords.precision, settings)
    if keywords.dense_tokens:
        _check_dense_tokens(keywords.dense_tokens, max(queries, keys))

    packed = keywords.longest is not None
    return Options(
        None if keywords.scale is None else check_number("scale", keywords.scale),
        left,
        right,
        keywords.align == "bottom_right",
        dropout_p,
        softcap,
        _check_longest("max_seqlen_q", keywords.longest[0]) if packed else None,
        _check_longest("max_seqlen_k", keywords.longest[1]) if packed else None,
        precision,
        check_flag("return_lse", keywords.return_lse),
        None if keywords.tiling is None else check_tile_size(keywords.tiling[0]),
        keywords.deterministic,
        tolerance if tolerance > 0 else None,
        keywords.dense_tokens if tolerance > 0 else None,
        keywords.recipe,
        keywords.mods,
    )


def check_precision(given: Any, settings: Settings) -> str:
    precision: str = settings.precision if given is None else given
    check_one_of("precision", precision, PRECISIONS)
    return precision


def tolerance_in_effect(given: Any, precision: Any, settings: Settings) -> float:
    """`precision` is the call's own. A call that itself asks for exact results ignores the setting."""
    if given is not None:
        return check_tolerance(given)
    return 0.0 if precision == "exact" else float(settings.tolerance)


def flat_ranges(dense_tokens: Any) -> tuple[int, ...] | None:
    """Starts and stops in turn, which can be hashed and are what the custom op takes. None if there are none."""
    if dense_tokens is None:
        return None
    is_sequence = isinstance(dense_tokens, (tuple, list))
    is_list = is_sequence and (len(dense_tokens) == 0 or isinstance(dense_tokens[0], (tuple, list)))
    flat = []
    for pair in dense_tokens if is_list else [dense_tokens]:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and is_integer(pair[0]) and is_integer(pair[1])):
            raise TypeError(f"dense_tokens is {dense_tokens!r}; it must be integers (start, stop), or a list of such")
        flat += [as_integer(pair[0]), as_integer(pair[1])]
    return tuple(flat) if flat else None


def _check_dense_tokens(flat: tuple[int, ...], tokens: int) -> None:
    for index in range(0, len(flat), 2):
        start, stop = flat[index], flat[index + 1]
        if not 0 <= start <= stop <= tokens:
            raise ValueError(f"dense_tokens has ({start}, {stop}); it must have 0 <= start <= stop <= {tokens}")


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    # A branch, so that tracing settles a symbolic flag.
    if value:  # noqa: SIM103
        return True
    return False


def check_number(
    name: str, value: Any, low: float = -_LARGEST_FP32, high: float = _LARGEST_FP32, allowed: str = "finite in fp32"
) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; it must be a Python number")
    number: Any = value
    if not low <= number <= high:
        raise ValueError(f"{name} is {value}; it must be {allowed}")
    return float(number)


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral, torch.SymInt)) and not isinstance(value, bool)


def as_integer(value: Any) -> int:
    """A symbolic one stays so."""
    integer: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    return integer  # type: ignore[no-any-return]


def _check_count(name: str, value: Any, remedy: str) -> int | None:
    """A count of tokens, or None if it is more than any sequence has."""
    if not is_integer(value):
        raise TypeError(f"{name} is {value!r}; it must be {remedy}")
    count = as_integer(value)
    if count < 0:
        raise ValueError(f"{name} is {value}; it must be {remedy}")
    return count if count < _OPEN_SIDE else None


def _check_window(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        error = ValueError if isinstance(window, (tuple, list)) else TypeError
        raise error(f"window is {window!r}; it must be a pair (left, right), or None")
    remedy = "an integer of 0 or more, or None for an open side"
    return (
        None if window[0] is None else _check_count("window's left side", window[0], remedy),
        None if window[1] is None else _check_count("window's right side", window[1], remedy),
    )


def _check_longest(name: str, value: Any) -> int | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_floating_point():
        return None  # It is only a hint, and reading it would synchronize.
    return _check_count(name, value, "an integer of 0 or more")
