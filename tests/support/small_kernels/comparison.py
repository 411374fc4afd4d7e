"""Compares two results element by element, and says enough about a mismatch to explain it without another run."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SHOWN = 8


@dataclass(frozen=True)
class Bound:
    """An element may be off by `ulps` or by `distance`, and `share` of them may be off at all."""

    ulps: int = 0
    distance: torch.Tensor | None = None
    share: float = 1.0


EXACT = Bound()


def mismatch(got: torch.Tensor, wanted: torch.Tensor, bound: Bound = EXACT, inputs: torch.Tensor | None = None) -> str:
    """Empty if the two agree. Any NaN equals any other, and -0 is one ulp from 0. `inputs` has a row for each row."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    got_values, wanted_values = got.double(), wanted.double()
    ulps = (_rank(got) - _rank(wanted)).masked_fill(got_values.isnan() & wanted_values.isnan(), 0)
    close = ulps.abs() <= bound.ulps
    if bound.distance is not None:
        close |= (got_values - wanted_values).abs() <= bound.distance
    far = ~close | (got_values.isnan() != wanted_values.isnan())
    differ = ulps != 0
    if not far.any() and differ.sum() <= bound.share * got.numel():
        return ""

    sizes = ulps[differ].abs()
    lines = [
        f"{differ.sum()} of {got.numel()} differ ({bound.share:.0%} may), and {far.sum()} are beyond the bound",
        f"ulps: median {sizes.median()}, largest {sizes.max()}",
        f"{(got_values.abs() < wanted_values.abs()).sum()} are nearer to zero, {got_values.isnan().sum()} are NaN",
    ]
    places = differ.nonzero()
    lines += [f"indices in dimension {i}: {_runs(places[:, i].unique().tolist())}" for i in range(got.dim())]
    for place in map(tuple, (far if far.any() else differ).nonzero()[:_SHOWN].tolist()):
        line = f"{list(place)}: {_show(got[place])} for {_show(wanted[place])}, {ulps[place]:+} ulps"
        lines.append(line if inputs is None else f"{line}, from {', '.join(map(_show, inputs[place[0]]))}")
    return "\n  ".join(lines)


def _rank(x: torch.Tensor) -> torch.Tensor:
    """Each value's place in the order of its type's values."""
    if not x.is_floating_point():
        return x.long()
    bits = x.view(_INTEGERS[x.element_size()]).long()
    return torch.where(bits < 0, -1 - bits - 2 ** (8 * x.element_size() - 1), bits)


def _show(x: torch.Tensor) -> str:
    bits = int(x.view(_INTEGERS[x.element_size()])) % 2 ** (8 * x.element_size())
    return f"{x.item():.10g} ({bits:#x})"


def _runs(indices: list[int]) -> str:
    present = set(indices)
    starts = [i for i in indices if i - 1 not in present]
    ends = [i for i in indices if i + 1 not in present]
    runs = [f"{start}-{end}" if start < end else str(start) for start, end in zip(starts, ends, strict=True)]
    return ", ".join(runs[:_SHOWN]) + (", ..." if len(runs) > _SHOWN else "")
