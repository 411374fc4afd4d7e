"""The `wgmma` and `mma` routes. They share all but their tiles and their forward kernel."""

from __future__ import annotations

from anyattn._routes.kernel_route.formats import TYPE_NAMES
from anyattn._routes.kernel_route.plans import Plan, plan
from anyattn._routes.kernel_route.variant import is_decoding, variant_for
from anyattn._spec.call import Call
from anyattn._spec.cards import Card

__all__ = ["Plan", "is_decoding", "plan", "refusal", "variant_for"]

LARGEST_SIZE = 256
# Sums of positions and window sides must fit 32 bits, and so must a grid.
_MOST_TOKENS, _MOST_ROWS = 2**29, 2**31
# The kernels hold the scale, the cap and its reciprocal in fp32.
_LEAST_FACTOR, _LARGEST_FACTOR = 2.0**-100, 2.0**100


def refusal(call: Call, card: Card, route: str, precision: str) -> str | None:
    """Why the route cannot take the call on a supported card, or None if it can."""
    if route == "wgmma" and card.capability != (9, 0):
        return "wgmma needs compute capability 9.0, and {} has {}.{}".format(card.name, *card.capability)
    if precision == "fp4":
        return "there is no fp4 kernel"
    if call.needs_grad:
        return "the kernels compute no gradients"
    if call.dropout_p:
        return "the kernels have no dropout"
    if call.dtype not in TYPE_NAMES:
        return f"the kernels take float16, bfloat16 and float32, not {call.dtype}"
    if (size := max(call.size, call.value_size)) > LARGEST_SIZE:
        return f"the kernels take head sizes up to {LARGEST_SIZE}, not {size}"
    rows = call.batch * call.heads * (call.queries + (call.sequences or 0))
    if max(call.queries, call.keys) >= _MOST_TOKENS or rows >= _MOST_ROWS:
        return "the kernels take fewer than 2^29 tokens and 2^31 rows"
    if abs(call.scale) > _LARGEST_FACTOR or not _LEAST_FACTOR <= (call.softcap or 1) <= _LARGEST_FACTOR:
        return "the kernels take a scale up to 2^100, and a softcap from 2^-100 to 2^100"
    return None
