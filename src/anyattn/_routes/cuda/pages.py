"""How the forward loops serve a paged call: which family, in which tiles, and with how many splits of the keys."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from anyattn._routes.cuda.arrays import is_16b_aligned, is_loadable
from anyattn._routes.cuda.formats import ceil_div
from anyattn._routes.cuda.geometry import Extent, Problem, Tiling
from anyattn._routes.cuda.tiles import fits_gpu, forward_smem
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

if TYPE_CHECKING:
    from anyattn._routes.cuda.config import Variant

_ONE_PAGE = 2**29  # More keys than any sequence has.
_LEAST_TMA_ROWS = 8  # One thread issues a copy for each page, and cannot keep up with smaller ones.
_CTAS_FOR_EACH_SM = 8
_LEAST_SPLIT_KEYS, _MOST_SPLIT_KEYS, _MOST_SPLITS = 256, 16384, 64


def refusal(call: Call, card: Card, precision: str) -> str | None:
    """The loops read the pools in place, so nothing can convert or realign them first."""
    if call.page_table is None:
        return None
    if call.dtype.itemsize != 2 or precision != "exact":
        return "the kernels read pages of float16 and bfloat16, in exact precision"
    if not (is_16b_aligned(call.key) and is_16b_aligned(call.value)):
        return "the kernels read pages whose rows are dense and start at multiples of 16 bytes"
    if not (is_loadable(call.key, card) and is_loadable(call.value, card)):
        return f"on {card.name} the kernels read pages whose head sizes are multiples of 8"
    return "the kernels take fewer than 2^31 pages" if call.key.shape[0] >= 2**31 else None


def route_for_pages(call: Call, card: Card) -> str:
    return "mma" if _page_size(call) % _LEAST_TMA_ROWS else card.arch.routes[0]


def variants_from(unpaged: list[Variant], call: Call, card: Card) -> list[Variant]:
    """The likely fastest first."""
    # `mma` reads pages by cp.async, and with three CTAs on an SM lacks the registers to look them up.
    usual = [each for each in unpaged if each.route == "wgmma" or (not each.tiles.tma and each.tiles.ctas_per_sm < 3)]
    # With two CTAs on an SM, one's loads fill the other's start and end, and two producers share the copies.
    doubled = [
        replace(each, tiles=replace(each.tiles, stages=2, ctas_per_sm=2))
        for each in usual
        if each.route == "wgmma" and each.decoding and each.tiles.block_n == 64 and each.formats.head_dim_v <= 128
    ]
    fitting = [
        each for each in doubled if fits_gpu(each.tiles, forward_smem(each.route, each.formats, each.tiles), card, None)
    ]
    return [replace(each, page_size=_page_size(call)) for each in dict.fromkeys((*fitting, *usual))]


def tiling_for(problem: Problem, variant: Variant, call: Call, card: Card) -> Tiling:
    """Prefill packs the heads of a group too, so that a decoding sequence in its batch reads K and V only once."""
    block_m = variant.tiles.block_m
    heads = math.gcd(1 << (problem.group - 1).bit_length() if variant.decoding else problem.group, block_m)
    return Tiling(
        query_tiles=problem.tile_slots(problem.queries, block_m // heads),
        query_bits=0,
        tile_queries=block_m // heads,
        group_tiles=ceil_div(problem.group, heads),
        tile_heads=heads,
        splits=_splits(call, card) if variant.decoding else 1,
        split_keys=problem.keys,
    )


def _splits(call: Call, card: Card) -> int:
    """Enough to fill the GPU, and to keep one long sequence from holding up a large batch.

    Only the device knows the lengths, so each sequence shares its own keys among them.
    """
    assert call.sequences
    filling = _CTAS_FOR_EACH_SM * card.multiprocessors // (call.sequences * Extent.of(call).key_heads)
    wanted = max(filling, ceil_div(call.keys, _MOST_SPLIT_KEYS))
    return min(wanted, ceil_div(call.keys, _LEAST_SPLIT_KEYS), _MOST_SPLITS)


def _page_size(call: Call) -> int:
    """As the kernels are compiled for it. Where each sequence has one page, one kernel serves every size."""
    assert call.page_table is not None
    return call.key.shape[2] if call.page_table.shape[1] > 1 else _ONE_PAGE
