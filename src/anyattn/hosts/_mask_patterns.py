"""Reads the mask functions of transformers as windows, lengths and offsets."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_CLOSURES = (
    *("and_masks", "sliding_window_overlay", "sliding_window_bidirectional_overlay"),
    *("packed_sequence_mask_function", "remap_positions_for_packed_sequence"),
)


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A mask of (batch, 1, queries, keys), in the terms of `attention` and `varlen_attention`."""

    left: int | None = None
    right: int | None = None
    """The sides of the window. Causal is a `right` of 0."""
    align: str = "top_left"
    real_keys: Tensor | None = None
    """Any padding, as a mask of (batch, 1, 1, keys)."""
    key_lengths: Tensor | None = None
    """The same, if it is all on the right."""
    key_offsets: Tensor | None = None
    """The same, if it is all on the left: each batch entry is two sequences, and the first is its padding."""
    query_offsets: Tensor | None = None
    """For those sequences. The padding has no queries."""
    offsets: Tensor | None = None
    """Of packed sequences, through the whole batch. There is then no padding."""
    on_kernels: dict[Hashable, bool] = dataclasses.field(default_factory=dict)
    """For each kind of layer that has used it, whether anyattn's kernels take the call."""


@dataclasses.dataclass
class _Terms:
    """What a conjunction of transformers' own mask functions asks for."""

    left: int | None = None
    right: int | None = None
    sequence_ids: Tensor | None = None
    position_ids: Tensor | None = None

    def add(self, function: Callable[..., Any]) -> bool:
        """False if the function, or a part of it, is not known."""
        name = _known_functions().get(getattr(function, "__code__", None))
        if name is None:
            return False
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        match name, {variable: cell.cell_contents for variable, cell in cells}:
            case "bidirectional_mask_function", _:
                pass
            case "causal_mask_function", _:
                self.right = 0
            case "and_masks", {"mask_functions": parts}:
                return all(map(self.add, parts))
            case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0 and self.left is None:
                self.left = size - 1
            case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
                self.left, self.right = (size if side is None else min(side, size) for side in (self.left, self.right))
            case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if self.sequence_ids is None:
                self.sequence_ids = ids
            case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids}:
                # Only a window means the same in positions as in tokens.
                outer, self.position_ids = (self.position_ids, self.sequence_ids), ids
                return outer[0] is None and self.add(inner) and self.sequence_ids is outer[1]
            case _:
                return False
        return True


@functools.cache
def _known_functions() -> dict[Any, str]:
    """By code object, which all closures from one factory share."""
    from transformers import masking_utils

    known = {
        getattr(masking_utils, name).__code__: name for name in ("causal_mask_function", "bidirectional_mask_function")
    }
    for name in _CLOSURES:
        if factory := getattr(masking_utils, name, None):
            known |= {item: name for item in factory.__code__.co_consts if isinstance(item, type(factory.__code__))}
    return known


def pattern_of(function: Callable[..., Any], padding: Tensor, query_offset: int, key_offset: int) -> Pattern | None:
    """None if the mask has no pattern. `padding` has the mask's shape, and hides the padding alone.

    The offsets are the positions of the first query and key. It reads the padding and the packing on the host, once
    for all layers, as transformers itself does.
    """
    terms = _Terms()
    if not terms.add(function):
        return None
    batch, _, queries, keys = padding.shape
    has_diagonal = terms.left is not None or terms.right is not None
    fits_top_left = not has_diagonal or query_offset == key_offset
    fits_bottom_right = not has_diagonal or query_offset - key_offset == keys - queries
    if not fits_top_left and not fits_bottom_right:
        return None
    pattern = Pattern(terms.left, terms.right, "top_left" if fits_top_left else "bottom_right")

    real = padding[:, 0, 0]
    lengths, places = real.sum(1), torch.arange(keys, device=real.device)
    shapes = (real, real == (places < lengths[:, None]), real == (places >= keys - lengths[:, None]))
    is_whole, pads_right, pads_left = torch.stack(shapes).flatten(1).all(1).tolist()
    if terms.sequence_ids is not None or terms.position_ids is not None:
        fits = is_whole and queries == keys and query_offset == key_offset == 0
        offsets = _packed_offsets(terms, batch, keys) if fits else None
        return None if offsets is None else dataclasses.replace(pattern, offsets=offsets)
    if is_whole:
        return pattern
    pattern = dataclasses.replace(pattern, real_keys=real[:, None, None])
    if pads_right and fits_top_left:
        return dataclasses.replace(pattern, key_lengths=lengths.int())
    if pads_left and fits_bottom_right:
        entries = torch.arange(2 * batch + 1, device=real.device) // 2
        key_offsets = entries * keys
        key_offsets[1::2] += keys - lengths
        return dataclasses.replace(pattern, query_offsets=(entries * queries).int(), key_offsets=key_offsets.int())
    return pattern


def _packed_offsets(terms: _Terms, batch: int, tokens: int) -> Tensor | None:
    """None unless each sequence is one run of tokens, with consecutive positions."""
    ids, positions = terms.sequence_ids, terms.position_ids
    if ids is None or ids.shape != (batch, tokens) or (positions is not None and positions.shape != ids.shape):
        return None
    steps = ids.diff(dim=1)
    in_order = steps >= 0 if positions is None else (steps > 0) | ((steps == 0) & (positions.diff(dim=1) == 1))
    if not in_order.all():
        return None
    first = in_order.new_ones(batch, 1)
    return torch.cat([torch.cat([first, steps > 0], 1).flatten(), first[0]]).nonzero()[:, 0].int()
