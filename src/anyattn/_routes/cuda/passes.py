"""Which launches of the backward loop a call gets. `_kernels/attention/bwd_tiles.cuh` explains the passes."""

from __future__ import annotations

from anyattn._routes.cuda import config
from anyattn._routes.cuda.arrays import byte_strides
from anyattn._routes.cuda.builder import SCRATCH_LIMIT
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._routes.cuda.tiles import Grads
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

_Q, _K, _V = Grads.Q, Grads.K, Grads.V
_WAYS = ((_Q | _K | _V,), (_Q, _K | _V), (_Q, _K, _V))
"""With five, seven and eight products."""
_SECTION_BYTES = 64 * 2**20  # of Q, dO and the sums of dQ
_LEAST_HEADS_WITH_TABLES = 8


def backward_passes(call: Call, card: Card, route: str) -> list[config.Variant]:
    """The way with the fewest products whose tiles fit the GPU. It is empty if there is none."""
    for way in _WAYS if _may_sum_dq(call) else _WAYS[1:]:
        choices = [config.backward_candidates(call, card, route, grads) for grads in way]
        if all(choices):
            return [variants[0] for variants in choices]
    return []


def heads_in_turn(call: Call) -> int:
    """The KV heads whose tiles alternate in a pass that sums dQ.

    More of them keep the tiles that wait for each other further apart in time, but then fall out of L2.
    """
    queries = call.heads // call.key_heads * ceil_div(call.queries, call.sequences or 1)
    return max(_SECTION_BYTES // (queries * (6 * call.head_dim + 2 * call.head_dim_v)), 1)


def _may_sum_dq(call: Call) -> bool:
    if call.recipe == "fastvideo":  # It rounds P by a running maximum, which only the dQ pass can follow.
        return False
    _, mask_by_head, mask_by_query, _ = byte_strides(call.mask) if call.mask else (0, 0, 0, 0)
    # Tiles of keys that visit different queries hold each other up, and one that visits them all holds up its head.
    if (mask_by_query or call.blocks) and heads_in_turn(call) < _LEAST_HEADS_WITH_TABLES:
        return False
    # The heads of a group go through one launch together, and must visit the same tiles.
    group, tiles_differ = call.heads // call.key_heads, mask_by_head or (call.blocks and call.blocks.heads > 1)
    return group == 1 or not (tiles_differ or 4 * group * call.queries * round_up(call.head_dim, 32) > SCRATCH_LIMIT)
