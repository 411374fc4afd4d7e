"""Which launches of the backward loop a call gets. `_kernels/attention/bwd_tiles.cuh` explains the passes."""

from __future__ import annotations

from anyattn._routes.cuda import config
from anyattn._routes.cuda.arrays import byte_strides
from anyattn._routes.cuda.builder import SCRATCH_LIMIT
from anyattn._routes.cuda.formats import round_up
from anyattn._routes.cuda.tiles import Grads
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

_Q, _K, _V = Grads.Q, Grads.K, Grads.V
_WAYS = ((_Q | _K | _V,), (_Q, _K | _V), (_Q, _K, _V))
"""With five, seven and eight products."""


def backward_passes(call: Call, card: Card, route: str) -> list[config.Variant]:
    """The way with the fewest products whose tiles fit the GPU. It is empty if there is none."""
    for way in _WAYS if _may_sum_dq(call) else _WAYS[1:]:
        choices = [config.backward_candidates(call, card, route, grads) for grads in way]
        if all(choices):
            return [variants[0] for variants in choices]
    return []


def _may_sum_dq(call: Call) -> bool:
    if call.recipe == "fastvideo":  # It rounds P by a running maximum, which only the dQ pass can follow.
        return False
    group = call.heads // call.key_heads
    # The heads of a group go through one launch together, and must visit the same tiles.
    tiles_differ = (call.mask is not None and byte_strides(call.mask)[1]) or (call.blocks and call.blocks.heads > 1)
    sums_bytes = 4 * group * call.queries * round_up(call.head_dim, 32)
    return group == 1 or not (tiles_differ or sums_bytes > SCRATCH_LIMIT)
