"""The arguments that are not tensors: their checks, and the form in which they go on."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from anyattn._spec.blocks import Blocks, check_tile_size
from anyattn._spec.choice import PRECISIONS
from anyattn._spec.settings import Settings, check_one_of

_OPEN_SIDE = 2**31 - 1
_LARGEST_FP32 = 3.4e38


class Keywords(NamedTuple):
    """As the caller gave them, unchecked."""

    window: Any
    dropout_p: Any
    is_causal: Any
    scale: Any
    enable_gqa: Any
    precision: Any
    align: Any
    softcap: Any
    tiling: Any
    """With blocks, their size and the key tiles that they were made for, if known. Otherwise None."""
    return_lse: Any
    longest: Any
    """`(max_seqlen_q, max_seqlen_k)` in a packed call, and otherwise None."""
    deterministic: Any = False
    """Whether the gradients must repeat bit for bit, also where torch computes them."""


class Options(NamedTuple):
    """Checked, and in the order of the custom ops' schemas. `Call` says what they mean."""

    scale: float | None
    window_left: int | None
    window_right: int | None
    bottom_right: bool
    dropout_p: float
    softcap: float | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    precision: str
    return_lse: bool
    block_size: int | None = None
    deterministic: bool = False


def unpack_blocks(blocks: Any) -> tuple[tuple[Any, ...], tuple[int, int | None]]:
    """Its fields of `Tensors`, and `Keywords.tiling`."""
    if not isinstance(blocks, Blocks):
        raise TypeError(f"blocks is a {type(blocks).__name__}; it must be an anyattn.Blocks, or None")
    return (blocks.indices, blocks.counts, blocks.key_sizes, blocks.query_sizes), (blocks.size, blocks._key_tiles)


def check_options(keywords: Keywords, queries: int, keys: int, has_slopes: bool, settings: Settings) -> Options:
    precision = settings.precision if keywords.precision is None else keywords.precision
    check_one_of("precision", precision, PRECISIONS)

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
    dropout_p = 0.0 if keywords.dropout_p is False else _check_number("dropout_p", keywords.dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
    softcap = None if keywords.softcap is None else _check_number("softcap", keywords.softcap)
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap is {softcap}; it must be above 0, or None for no cap")

    packed = keywords.longest is not None
    return Options(
        None if keywords.scale is None else _check_number("scale", keywords.scale),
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
    )


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    # A branch, so that tracing settles a symbolic flag.
    if value:  # noqa: SIM103
        return True
    return False


def _check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; it must be a Python number")
    number: Any = value
    if not -_LARGEST_FP32 <= number <= _LARGEST_FP32:
        raise ValueError(f"{name} is {value}; it must be finite in fp32")
    return float(number)


def _check_count(name: str, value: Any, remedy: str) -> int | None:
    """A count of tokens, or None if it is more than any sequence has."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; it must be {remedy}")
    count: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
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
