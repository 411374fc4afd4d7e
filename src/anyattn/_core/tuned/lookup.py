"""What a table says of a call."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from anyattn._core.tuned.table import INPUTS, Case, Table, stored_tiles
from anyattn._routes import cuda
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.tiles import Tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call
from anyattn._spec.choice import Choice

LEAST_GAIN = 1.02
"""Times move by about this much between runs. Within it, the usual tiles and the finer precision keep their place."""

PRECISIONS = {"16-bit": ("exact", "int8", "fp8"), "fp32": ("exact", "fp16")}
"""Those that are tuned. fp4 is not, since its key tile is part of its arithmetic."""

SHAPE = ("rows", "keys", "threads", "stages", "blocks", "teams", "at_once", "copy_engine")
"""The stored keys that tell candidates apart. The others follow from these, by rules that releases change."""

_MOST_UNEVEN = 4


class Timed(NamedTuple):
    tiles: Tiles
    milliseconds: float


def routes_of(card: Card) -> tuple[str, ...]:
    """The kernel routes, the card's own first."""
    return ("wgmma", "mma") if card.capability == (9, 0) else ("mma",)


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
    if case is None or route not in routes_of(card) or precision not in PRECISIONS[case.inputs]:
        return None
    for winner in case.winners:
        if (winner.route, winner.precision) == (route, precision):
            for variant in cuda.candidates(call, card, route, precision):
                # Only the fields that both releases have count. A newer one gets the value that is preferred.
                offered = stored_tiles(variant.tiles)
                if all(winner.tiles[name] == offered[name] for name in SHAPE if name in winner.tiles):
                    return Timed(variant.tiles, winner.milliseconds)
    return None


def variant_for(call: Call, card: Card, choice: Choice, case: Case | None) -> Variant:
    variant = cuda.variant_for(call, card, choice.route, choice.precision)
    winner = timed(case, call, card, choice.route, choice.precision)
    return variant if winner is None else replace(variant, tiles=winner.tiles)


def _runs_the_timed_kernels(call: Call) -> bool:
    """Other features are compiled in, so their kernels were neither timed nor checked. A window is unlike in speed."""
    compiled_in = (call.mask, call.softcap, call.alibi_slopes, call.blocks, call.recipe)
    return (
        all(feature is None for feature in compiled_in)
        and not (call.needs_grad or call.gathered or cuda.is_decoding(call))
        and call.head_dim == call.head_dim_v
        and call.output.strides[3] == 1
        and call.window_left is None
        and call.window_right in (None, 0)
    )
