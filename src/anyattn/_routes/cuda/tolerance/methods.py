"""The ways in which a head of a call with a tolerance may run."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from anyattn._routes.cuda.config import Variant, variant_for
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._routes.cuda.tiles import Tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import BlockShape, Call

# As in `_kernels/tolerance/summary.cuh`.
TILE, REGROUPED_SAMPLES, SCREENED_SAMPLES, LEVELS = 64, 512, 64, 64
_LEAST_FOR_MORE_SAMPLES = 16384


class Method(NamedTuple):
    precision: str
    sparse: bool
    tiles: Tiles | None = None
    """Those that `anyattn tune` found, or None for the first that fit."""


class Tolerance(NamedTuple):
    error: float
    methods: tuple[Method, ...]
    """Any sparse ones and then the dense ones, each from the coarsest to exact."""
    dense_tokens: tuple[int, ...] = ()
    """Starts and stops in turn."""

    @property
    def skips_tiles(self) -> bool:
        return self.methods[0].sparse


def samples_for(call: Call, skips_tiles: bool) -> int:
    """The rows on which each head is judged. Rounding errors are more even than those of skipping, and need fewer."""
    if skips_tiles:
        return REGROUPED_SAMPLES
    if call.blocks is not None:
        return 1024  # They come in whole tiles, whose rows are alike.
    return 384 if call.queries // (call.sequences or 1) >= _LEAST_FOR_MORE_SAMPLES else 192


def first_pooled_key(call: Call) -> int:
    return round_up(call.keys, TILE)


def sparse_call(call: Call) -> Call:
    """What a sparse method's main loop sees. Its lists leave the padding out, and the pooled keys follow."""
    keys = first_pooled_key(call) + ceil_div(call.keys, TILE)
    key, value = (each._replace(shape=(*each.shape[:2], keys, each.shape[3])) for each in (call.key, call.value))
    lists = BlockShape(TILE, call.batch, call.heads, ceil_div(keys, TILE), has_key_sizes=False, has_query_sizes=False)
    return replace(call, key=key, value=value, mask=None, has_key_lengths=False, blocks=lists)


def variant_of(call: Call, card: Card, route: str, method: Method) -> Variant:
    variant = variant_for(sparse_call(call) if method.sparse else call, card, route, method.precision)
    return replace(variant, tiles=method.tiles or variant.tiles, has_tolerance=True, regrouped=method.sparse)
