"""What a table says of a call."""

from __future__ import annotations

from typing import NamedTuple

from anyattn._core.tuned.table import INPUTS, Case, Table, stored_tiles
from anyattn._routes import cuda
from anyattn._routes.cuda.tiles import Tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call
from anyattn._spec.precisions import finest_alike, tuned_for

LEAST_GAIN = 1.02
"""Times move by about this much between runs. Within it, the usual tiles and the finer precision keep their place."""

_TIMED = frozenset({"causal", "packed", "key_lengths", "sinks", "return_lse"})
"""The features that run the timed kernels at the timed speed. Most others are compiled in, and a window is faster."""

SHAPE = ("rows", "keys", "threads", "stages", "blocks", "teams", "at_once", "copy_engine")
"""The stored keys that tell candidates apart. The others follow from these, by rules that releases change."""

_MOST_UNEVEN = 4


class Timed(NamedTuple):
    tiles: Tiles
    milliseconds: float


def case_for(call: Call, table: Table) -> Case | None:
    if not table or not _runs_the_timed_kernels(call):
        return None
    shorter, longer = sorted(tokens // (call.sequences or 1) for tokens in (call.queries, call.keys))
    if longer > _MOST_UNEVEN * shorter:
        return None
    kind = (INPUTS.get(call.dtype.itemsize), call.head_dim, call.window_right is not None)
    for case in table:
        if (case.inputs, case.head_dim, case.causal) == kind and case.shortest <= shorter <= (case.longest or shorter):
            return case if call.batch * call.heads * call.queries >= case.least_rows else None
    return None


def timed(case: Case | None, call: Call, card: Card, route: str, precision: str) -> Timed | None:
    """The winner, unless this release no longer offers its tiles."""
    if case is None or route not in card.arch.routes or precision not in tuned_for(case.inputs):
        return None
    precision = finest_alike(precision, card.has | {route})
    for winner in case.winners:
        if (winner.route, winner.precision) == (route, precision):
            for variant in cuda.candidates(call, card, route, precision):
                # Only the fields that both releases have count. A newer one gets the value that is preferred.
                offered = stored_tiles(variant.tiles)
                if all(winner.tiles[name] == offered[name] for name in SHAPE if name in winner.tiles):
                    return Timed(variant.tiles, winner.milliseconds)
    return None


def _runs_the_timed_kernels(call: Call) -> bool:
    alike = call.head_dim == call.head_dim_v and call.output.strides[3] == 1
    return call.features <= _TIMED and alike and not cuda.is_decoding(call)
