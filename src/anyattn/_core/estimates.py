"""How fast a call is likely to be, from its description alone."""

from __future__ import annotations

from anyattn._routes import cuda
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._spec.archs import Card
from anyattn._spec.call import Call
from anyattn._spec.precisions import PRECISIONS

_TORCHS_ROWS = 128
# A causal call meets half the keys but takes well over half the time, so quantizing weighs less than `reuse` says.
_ONE_SIDED_REUSE = 1.6


def lengths(call: Call) -> tuple[int, int]:
    """The queries in a sequence and the keys that each one meets, roughly."""
    sequences = call.sequences or 1
    queries, keys = call.queries // sequences, call.keys // sequences
    if call.blocks is not None:
        keys = min(keys, call.blocks.width * call.blocks.size)
    if call.window_left is not None and call.window_right is not None:
        return min(queries, call.window_left + call.window_right + 1), min(
            keys, call.window_left + call.window_right + 1
        )
    if call.window_right is not None and not call.bottom_right:
        keys = min(keys, queries + call.window_right)
    halved = (call.window_left is not None or call.window_right is not None) and keys <= 2 * queries
    return (queries // 2, keys // 2) if halved else (queries, keys)


def work(call: Call) -> int:
    """In multiply-adds."""
    return call.batch * call.heads * call.queries * lengths(call)[1] * (call.head_dim + call.head_dim_v)


def reuse(call: Call) -> int:
    """How many keys a query meets, or how many queries a key, whichever is less.

    Grouped heads share the cost of quantizing V, but each pays for its own K.
    """
    queries, keys = lengths(call)
    return min(2 * queries * call.heads // (call.heads + call.key_heads), keys)


def speedup(call: Call, card: Card, precision: str) -> float:
    """Torch's time without a mask over ours, on a GPU that has been timed. It is 0 for a precision that has not."""
    assert card.arch.speedups is not None
    gain = card.arch.speedups[round_up(call.widest_head_dim, 32)].get(precision, 0.0)
    if not gain:
        return 0.0
    one_sided = (call.window_left is None) != (call.window_right is None)
    halved = one_sided and 2 * lengths(call)[1] * (call.sequences or 1) <= call.keys
    gain /= 1 + PRECISIONS[precision].quantize_cost / max(reuse(call) * (_ONE_SIDED_REUSE if halved else 1), 1)
    if call.blocks is not None or call.sequences is not None:
        return gain
    rows = cuda.variant_for(call, card, card.arch.routes[0], precision).tiles.block_m
    paired = 2 if one_sided else 1
    return gain * _rows_in_turn(call, card, _TORCHS_ROWS) / _rows_in_turn(call, card, paired * rows)


def _rows_in_turn(call: Call, card: Card, rows: int) -> int:
    """The rows that the busiest SM takes, in tiles of `rows`."""
    return ceil_div(call.batch * call.heads * ceil_div(call.queries, rows), card.multiprocessors) * rows
