"""The `wgmma` and `mma` routes. They share all but their tiles and their forward kernel."""

from __future__ import annotations

from anyattn._routes.cuda import plans
from anyattn._routes.cuda.autograd import training_plan
from anyattn._routes.cuda.config import Variant, candidates, is_decoding, variant_for
from anyattn._routes.cuda.formats import BLOCK_SCALED_TARGETS, TYPE_NAMES
from anyattn._routes.cuda.plans import Plan
from anyattn._routes.cuda.qat import qat_plan
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

__all__ = ["Plan", "candidates", "is_decoding", "plan", "qat_plan", "refusal", "variant_for"]

LARGEST_SIZE, _LARGEST_TRAINING_SIZE, _LARGEST_FP4_SIZE = 256, 128, 128
# Sums of positions and window sides must fit 32 bits, and so must a grid.
_MOST_TOKENS, _MOST_ROWS = 2**29, 2**31
# The kernels hold the scale, the cap and its reciprocal in fp32.
_LEAST_FACTOR, _LARGEST_FACTOR = 2.0**-100, 2.0**100


def plan(call: Call, card: Card, variant: Variant) -> Plan:
    return (training_plan if call.needs_grad else plans.plan)(call, card, variant)


def _gradient_refusal(call: Call, precision: str) -> str | None:
    if call.dtype.itemsize != 2 or precision != "exact":
        return "the kernels compute gradients for float16 and bfloat16 inputs, in exact precision"
    if (size := max(call.head_dim, call.head_dim_v)) > _LARGEST_TRAINING_SIZE:
        return f"the kernels compute gradients for head sizes up to {_LARGEST_TRAINING_SIZE}, not {size}"
    if call.needs_torchs_grad:
        return "the kernels compute no gradients for a mask or for slopes, or under torch.func"
    if call.key_heads != call.value.shape[1] or call.gathered:
        return "the kernels compute gradients only where keys and values are alike in heads"
    return None


def refusal(call: Call, card: Card, route: str, precision: str) -> str | None:
    """Why the route cannot take the call on a supported card, or None if it can."""
    if route == "wgmma" and card.capability != (9, 0):
        return "wgmma needs compute capability 9.0, and {} has {}.{}".format(card.name, *card.capability)
    if precision == "fp4" and card.target not in BLOCK_SCALED_TARGETS:
        if card.capability == (12, 1):
            return "fp4 on compute capability 12.1 needs NVRTC 12.9 or later"
        return "fp4 needs compute capability 12.0 or 12.1, and {} has {}.{}".format(card.name, *card.capability)
    if (precision == "fp4" or call.recipe) and (size := max(call.head_dim, call.head_dim_v)) > _LARGEST_FP4_SIZE:
        return f"fp4 takes head sizes up to {_LARGEST_FP4_SIZE}, not {size}"
    if call.needs_grad and call.recipe is None and (why := _gradient_refusal(call, precision)):
        return why
    if call.recipe and call.key_heads != call.value.shape[1]:
        return "the kernels train for fp4 only where keys and values are alike in heads"
    if call.dropout_p:
        return "the kernels have no dropout"
    if call.dtype not in TYPE_NAMES:
        return f"the kernels take float16, bfloat16 and float32, not {call.dtype}"
    if (size := max(call.head_dim, call.head_dim_v)) > LARGEST_SIZE:
        return f"the kernels take head sizes up to {LARGEST_SIZE}, not {size}"
    rows = call.batch * call.heads * (call.queries + (call.sequences or 0))
    if max(call.queries, call.keys) >= _MOST_TOKENS or rows >= _MOST_ROWS:
        return "the kernels take fewer than 2^29 tokens and 2^31 rows"
    if abs(call.scale) > _LARGEST_FACTOR or not _LEAST_FACTOR <= (call.softcap or 1) <= _LARGEST_FACTOR:
        return "the kernels take a scale up to 2^100, and a softcap from 2^-100 to 2^100"
    return None
