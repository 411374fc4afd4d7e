"""How fast a call is likely to be, from its description alone. `benchmarks/sweep.py --forced` gives the figures."""

from __future__ import annotations

from anyattn._routes import cuda
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

# torch's time over that of `wgmma` for long sequences of 16-bit inputs, by padded head size.
_GAINS = {
    32: {"exact": 0.98, "int8": 0.95, "fp8": 1.5},
    64: {"exact": 1.03, "int8": 0.97, "fp8": 1.5},
    96: {"exact": 1.24, "int8": 1.14, "fp8": 1.7},
    128: {"exact": 1.05, "int8": 1.13, "fp8": 1.55},
    160: {"exact": 1.25, "int8": 1.37, "fp8": 1.6},
    192: {"exact": 0.96, "int8": 1.3, "fp8": 1.5},
    224: {"exact": 0.96, "int8": 1.19, "fp8": 1.5},
    256: {"exact": 1.13, "int8": 1.19, "fp8": 1.5},
}
# Quantizing reads and writes each token once, which takes as long as meeting so many others.
_QUANTIZING = {"exact": 0, "int8": 650, "fp8": 1200}
_TORCHS_ROWS = 128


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
    """How many keys a query meets, or how many queries a key, whichever is less."""
    queries, keys = lengths(call)
    return min(queries * call.heads // call.key_heads, keys)


def gain_on_hopper(call: Call, card: Card, precision: str) -> float:
    """torch's time without a mask over ours."""
    gain = _GAINS[round_up(max(call.head_dim, call.head_dim_v), 32)][precision]
    gain /= 1 + _QUANTIZING[precision] / max(reuse(call), 1)
    if call.blocks is not None or call.sequences is not None:
        return gain
    rows = cuda.variant_for(call, card, "wgmma", precision).tiles.block_m
    paired = 2 if (call.window_left is None) != (call.window_right is None) else 1
    return gain * _rows_in_turn(call, card, _TORCHS_ROWS) / _rows_in_turn(call, card, paired * rows)


def _rows_in_turn(call: Call, card: Card, rows: int) -> int:
    """The rows that the busiest multiprocessor takes, in tiles of `rows`."""
    return ceil_div(call.batch * call.heads * ceil_div(call.queries, rows), card.multiprocessors) * rows
