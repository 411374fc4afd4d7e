"""How fast a call is likely to be, from its description alone."""

from __future__ import annotations

from anyattn._routes import cuda
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._routes.cuda.loop import pieces_for
from anyattn._routes.cuda.tiles import Tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call
from anyattn._spec.precisions import PRECISIONS

_TORCHS_ROWS = _SHORTER_ROWS = 128
# `Arch.speedups` and tuned times are for bf16, which needs no running maximum. By head dim, what that gains.
_FIXED_MAX_GAINS = {64: 1.12, 128: 1.05}
# What starting and ending a shorter tile costs, and what converting fp32 inputs to f16 does, in keys met.
_START_AS_KEYS, _CONVERSION_AS_KEYS = 48, 600
# A causal call meets half the keys but takes well over half the time, so quantizing weighs less than `reuse` says.
_ONE_SIDED_REUSE = 1.2
# By the pieces that a tile is cut into. Fewer warpgroups hide less of each other's softmax.
_TIME_OF_A_PIECE = {1: 1.0, 2: 0.78, 3: 0.6}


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
    cost = PRECISIONS[precision].quantize_cost or (_CONVERSION_AS_KEYS if call.dtype.itemsize == 4 else 0)
    gain /= 1 + cost / max(reuse(call) * (_ONE_SIDED_REUSE if halved else 1), 1)
    if call.blocks is not None or call.sequences is not None:
        return gain
    variant = cuda.variant_for(call, card, card.arch.routes[0], precision)
    if precision == "exact" and not variant.fixed_max:
        gain /= fixed_max_gain(call)
    shorter = shorter_tiles(call, card, precision)
    ours = (
        _cost_of_shorter(call, card, variant)
        if shorter
        else _rows_in_turn(call, card, variant.tiles.block_m, variant.may_rest)
    )
    return gain * _rows_in_turn(call, card, _TORCHS_ROWS, cuts=False) / ours


def fixed_max_gain(call: Call) -> float:
    """How much faster an exact call of this head dim is if it needs no running maximum."""
    return _FIXED_MAX_GAINS.get(round_up(call.widest_head_dim, 64), 1.0)


def shorter_tiles(call: Call, card: Card, precision: str) -> Tiles | None:
    """Those of two warpgroups, where three would leave too many SMs idle in the last round.

    Without a mask or a window, the height of its tile changes no bit of a row.
    """
    if card.arch.speedups is None or call.features - {"return_lse"}:
        return None
    usual, *others = cuda.candidates(call, card, card.arch.routes[0], precision)
    if usual.tiles.block_m <= _SHORTER_ROWS:
        return None
    pays = _cost_of_shorter(call, card, usual) < _rows_in_turn(call, card, usual.tiles.block_m, usual.may_rest)
    shape = (_SHORTER_ROWS, usual.tiles.block_n)
    return next((each.tiles for each in others if pays and (each.tiles.block_m, each.tiles.block_n) == shape), None)


def _cost_of_shorter(call: Call, card: Card, usual: cuda.Variant) -> float:
    """In rows of the usual tiles. Two warpgroups hide less of the softmax, which matters most where it is long."""
    long_softmax = usual.formats.quantizes_qk or usual.formats.head_dim <= 64
    return (
        _rows_in_turn(call, card, _SHORTER_ROWS, usual.may_rest)
        * (1.18 if long_softmax else 1.05)
        * (1 + _START_AS_KEYS / call.keys)
    )


def _rows_in_turn(call: Call, card: Card, rows: int, cuts: bool) -> float:
    """The rows that the busiest SM takes, in tiles of `rows`. `cuts` says that the last round's may be cut."""
    if (call.window_left is None) != (call.window_right is None):
        # Tiles of all lengths share out evenly, but the longest is twice the average.
        return max(call.batch * call.heads * call.queries / card.multiprocessors, 2 * rows)
    rounds, last_round = divmod(call.batch * call.heads * ceil_div(call.queries, rows), card.multiprocessors)
    pieces = pieces_for(last_round, card.multiprocessors, rows) if cuts and call.window_left is None else 1
    return (rounds + bool(last_round) * _TIME_OF_A_PIECE[pieces]) * rows
