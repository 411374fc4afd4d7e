"""What an audit says of one run: how long its attention took, and how much of it ran as an option asked."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import torch

from anyattn._core.audit.ledger import Calls
from anyattn._core.audit.timeline import Event, Timeline
from anyattn._spec.precisions import in_effect
from anyattn.hosts._compare.options import Option

_MOST_NOTES = 3
_NO_CALLS = "no attention reached anyattn, so no option can change this run"
_OUTSIDE = "its scores are built outside anyattn, by a softmax that anyattn.audit() can locate"


class Usage(NamedTuple):
    as_asked: float
    tiles_kept: float | None
    notes: tuple[str, ...]


def attention_seconds(timeline: Timeline) -> float | None:
    """The first call of each kind may have set something up, so it counts as the mean of the others."""
    times: defaultdict[Calls, list[float]] = defaultdict(list)
    for event in timeline.events:
        if event.found.seconds is not None:
            times[event.kind].append(event.found.seconds)
    return sum(statistics.fmean(each[1:] or each) * len(each) for each in times.values()) if times else None


def usage_of(timeline: Timeline, option: Option) -> Usage:
    """Calls are weighed by their scores. By count, a model's many small calls would outweigh those that matter."""
    shares: defaultdict[str | None, int] = defaultdict(int)
    skipped, could_skip = 0.0, False
    for event in timeline.events:
        scores = _scores(event)
        shares[_why_not_as_asked(event, option)] += scores
        if event.found.tiles_kept is not None:
            skipped, could_skip = skipped + scores * (1 - event.found.tiles_kept), True
    for matrix in timeline.score_matrices:
        shares[_OUTSIDE] += math.prod(matrix.shape) * matrix.count
    if not (total := sum(shares.values())):
        return Usage(0.0, None, (_NO_CALLS,))
    as_asked = shares.pop(None, 0) / total
    largest = sorted(shares, key=lambda reason: -shares[reason])[:_MOST_NOTES]
    notes = tuple(f"{100 * shares[reason] / total:.3g}% of attention: {reason}" for reason in largest)
    notes += _exact_heads(timeline, total)
    return Usage(as_asked, 1 - skipped / total if could_skip or option.tolerance else None, notes)


def _scores(event: Event) -> int:
    return math.prod(event.kind.query[:3]) * event.kind.key[2]


def _exact_heads(timeline: Timeline, total: int) -> tuple[str, ...]:
    """A tolerance may run heads exact. That is as asked, but their small error says nothing of the precision."""
    exact = sum(
        _scores(event) * heads.get("exact", 0) / max(sum(heads.values()), 1)
        for event in timeline.events
        if (heads := event.found.heads) and event.kind.precision != "exact"
    )
    return (f"{100 * exact / total:.3g}% of attention: it ran exact, to stay within the tolerance",) if exact else ()


def is_approximate(timeline: Timeline) -> bool:
    """A model's own `tau` outlasts the switch to torch."""
    return any("adaptive" in event.kind.features for event in timeline.events)


def _why_not_as_asked(event: Event, option: Option) -> str | None:
    kind, within_tolerance = event.kind, event.found.heads is not None
    adaptive, wants_adaptive = "adaptive" in kind.features, option.tau != -math.inf and not option.tolerance
    if kind.route == "torch" and not adaptive:
        # What follows the first semicolon differs between options and calls, and adds nothing here.
        return f"it ran on torch, as {kind.reason.partition(';')[0]}"
    if kind.precision != in_effect(option.precision, getattr(torch, kind.dtype).itemsize):
        return f"it ran in {kind.precision} ({kind.reason})"
    if within_tolerance != bool(option.tolerance):
        return f"it ran {'with' if within_tolerance else 'without'} a tolerance ({kind.reason})"
    if adaptive != wants_adaptive:
        return "it ran with the model's own tau" if adaptive else "it ran dense, as tau takes only long self-attention"
    return None
