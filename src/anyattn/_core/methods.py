"""What a tolerance does to a call's choice: whether tiles may be skipped, and which precisions its heads may get."""

from __future__ import annotations

from dataclasses import replace

import torch

from anyattn._core.choice import Decision
from anyattn._core.estimates import lengths, speedup, work
from anyattn._core.tuned.lookup import LEAST_GAIN
from anyattn._routes import cuda
from anyattn._routes.cuda.arrays import byte_strides
from anyattn._routes.cuda.formats import formats_for
from anyattn._routes.cuda.tolerance import Method, samples_for
from anyattn._spec import precisions
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

LEAST_TOKENS = 12288
"""In a shorter call, finding the tiles to skip is estimated to take over a fifth of the dense time."""
_LEAST_TOKENS_FORCED, _LEAST_QUERIES_FORCED = 1024, 256
_WITH_SKIPPING = frozenset({"mask", "key_lengths"})
_FEATURE_NAMES = {"causal": "causality", "window": "a window", "packed": "packed sequences", "return_lse": "the LSE"}

# Sampling takes a dozen more launches, which last about as long as so many multiply-adds.
_LAUNCHES_AS_WORK, _LAUNCHES_AS_WORK_UNTIMED = 2**33, 2**31
_TILE_ROWS = 128
_GAIN_UNTIMED, _GAIN_IN_FP32 = 1.5, 2.0


def why_no_skipping(call: Call, card: Card, dense: Decision, forced: str | None) -> str | None:
    """`dense` is the call's choice without a tolerance."""
    if lacking := call.features - _WITH_SKIPPING:
        return f"the call has {_FEATURE_NAMES.get(min(lacking), min(lacking))}"
    if call.mask is not None and byte_strides(call.mask)[2]:
        return "the mask differs between queries"
    if min(call.queries, call.keys) < (least := _LEAST_TOKENS_FORCED if forced else LEAST_TOKENS):
        return f"the call has fewer than {least:,} tokens"
    if call.head_dim == 1:
        return "keys of one channel have no directions to regroup them by"
    if dense.route == "torch" and "tcgen05" in card.has:
        return "torch's dense kernel is too far ahead on this GPU"
    return cuda.refusal(call, card, forced or card.arch.routes[0], "exact")


def sampling_pays(call: Call, card: Card, precision: str, forced: str | None) -> bool:
    """Whether a dense call in this lossy precision is still faster than an exact one, after its two sample passes."""
    queries = call.queries // (call.sequences or 1)
    if forced or queries < _LEAST_QUERIES_FORCED:
        return queries >= _LEAST_QUERIES_FORCED
    sampled = samples_for(call, skips_tiles=False) / queries
    if call.window_left is not None and call.window_right is not None:
        # However narrow the window is, the tiles of sampled rows together span every key.
        sampled += _TILE_ROWS / max(lengths(call)[1], 1)
    launches = _LAUNCHES_AS_WORK_UNTIMED if card.arch.speedups is None else _LAUNCHES_AS_WORK
    return ((1 + sampled) / _gain(call, card, precision) + sampled + launches / work(call)) * LEAST_GAIN <= 1


def methods_for(call: Call, card: Card, route: str, dense: Decision, *, skips_tiles: bool) -> tuple[Method, ...]:
    """From the precision of `dense` down to exact, by each arithmetic between them that is worth its launches."""
    ladder = {formats_for(call, card, route, "exact"): Method("exact", sparse=False)}
    for each in precisions.up_to(dense.precision)[:-1]:
        if _gain(call, card, each.name) >= LEAST_GAIN:
            ladder.setdefault(formats_for(call, card, route, each.name), Method(each.name, sparse=False))
    ladder[formats_for(call, card, route, dense.precision)] = Method(dense.precision, False, dense.tiles)
    methods = tuple(reversed(ladder.values()))
    return (*(Method(each.precision, sparse=True) for each in methods if skips_tiles), *methods)


def with_remark(decision: Decision, remark: str) -> Decision:
    return replace(decision, reason=f"{decision.reason}; {remark}")


def _gain(call: Call, card: Card, precision: str) -> float:
    """Of a lossy precision over the fastest exact kernel."""
    if call.dtype == torch.float32:
        return _GAIN_IN_FP32
    if card.arch.speedups is None:
        return _GAIN_UNTIMED
    return speedup(call, card, precision) / max(speedup(call, card, "exact"), call.mask is None)
