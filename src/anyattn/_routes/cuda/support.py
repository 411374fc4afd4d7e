"""What the kernels take. A feature that is not named here is refused."""

from __future__ import annotations

from anyattn._routes.cuda import config, pages
from anyattn._routes.cuda.formats import TYPE_NAMES
from anyattn._routes.cuda.passes import backward_passes
from anyattn._spec.archs import Card, capabilities_where, dotted
from anyattn._spec.call import Call
from anyattn._spec.precisions import PRECISIONS, Precision

_QAT = frozenset({"qat", "causal", "blocks", "gradients"})
_WITH_GRADIENTS = frozenset(
    {"mask", "causal", "window", "packed", "blocks", "key_lengths", "sinks", "return_lse", "gradients", "deterministic"}
)
_WITH_GRADIENTS |= {"dropout"}
_FORWARD_ONLY = frozenset({"gathered", "paged"})

MAX_HEAD_DIM = 256
# Sums of positions and window sides must fit 32 bits, and so must a grid.
_MAX_TOKENS, _MAX_ROWS = 2**29, 2**31
_MAX_SCALE = 2.0**100  # The kernels hold it in fp32.


def refusal(call: Call, card: Card, route: str, precision: str) -> str | None:
    """Why the route cannot take the call on a supported GPU, or None if it can."""
    return (
        _gpu_refusal(card, route, PRECISIONS[precision])
        or _training_refusal(call, card)
        or _precision_refusal(call, PRECISIONS["fp4" if call.recipe else precision])
        or (_qat_refusal(call) if call.recipe else _gradient_refusal(call, precision))
        or _feature_refusal(call)
        or _operand_refusal(call)
        or pages.refusal(call, card, precision)
        or _shared_memory_refusal(call, card, route, precision)
    )


def _gpu_refusal(card: Card, route: str, precision: Precision) -> str | None:
    found = f"{card.name} has {dotted(card.capability)}"
    if route not in card.arch.routes:
        return f"{route} needs compute capability {capabilities_where(lambda arch: route in arch.routes)}, and {found}"
    if precision.arithmetic(card.has | {route}):
        return None
    if precision.arithmetic(card.arch.has | {route}):
        capability, nvrtc = dotted(card.capability), dotted(card.arch.first_nvrtc)
        return f"{precision.name} on compute capability {capability} needs NVRTC {nvrtc} or later"
    able = capabilities_where(lambda arch: precision.arithmetic(arch.has.union(arch.routes)) is not None)
    return f"{precision.name} needs compute capability {able}, and {found}"


def _training_refusal(call: Call, card: Card) -> str | None:
    if (call.needs_grad or call.recipe) and "cp_async" in card.arch.lacks:
        what = "train for fp4" if call.recipe else "compute gradients"
        return f"the kernels do not {what} on compute capability {dotted(card.capability)}"
    return None


def _precision_refusal(call: Call, precision: Precision) -> str | None:
    if precision.max_head_dim and call.widest_head_dim > precision.max_head_dim:
        return f"{precision.name} takes head sizes up to {precision.max_head_dim}, not {call.widest_head_dim}"
    return None


def _qat_refusal(call: Call) -> str | None:
    if call.key_heads != call.value.shape[1]:
        return "the kernels train for fp4 only where keys and values are alike in heads"
    return None


def _gradient_refusal(call: Call, precision: str) -> str | None:
    if not call.as_in_training:
        return None
    if call.dtype.itemsize != 2 or precision != "exact":
        what = "compute gradients" if call.needs_grad else "have dropout"
        return f"the kernels {what} for float16 and bfloat16 inputs, in exact precision"
    if call.needs_torchs_grad:
        return "the kernels compute no gradients for slopes, or under torch.func"
    if call.key_heads != call.value.shape[1]:
        return "the kernels compute gradients only where keys and values are alike in heads"
    return None


def _feature_refusal(call: Call) -> str | None:
    if call.recipe:
        lacking = call.features - _QAT
    else:
        lacking = call.built_in_features - _WITH_GRADIENTS - (frozenset() if call.as_in_training else _FORWARD_ONLY)
    return f"the kernels have no {min(lacking)}" if lacking else None


def _operand_refusal(call: Call) -> str | None:
    if call.dtype not in TYPE_NAMES:
        return f"the kernels take float16, bfloat16 and float32, not {call.dtype}"
    if call.widest_head_dim > MAX_HEAD_DIM:
        return f"the kernels take head sizes up to {MAX_HEAD_DIM}, not {call.widest_head_dim}"
    rows = call.batch * call.heads * (call.queries + (call.sequences or 0))
    if max(call.queries, call.keys) >= _MAX_TOKENS or rows >= _MAX_ROWS:
        return "the kernels take fewer than 2^29 tokens and 2^31 rows"
    if abs(call.scale) > _MAX_SCALE:
        return "the kernels take a scale up to 2^100, and a softcap from 2^-100 to 2^100"
    return next(filter(None, (mod.refusal() for mod in call.mods)), None)


def _shared_memory_refusal(call: Call, card: Card, route: str, precision: str) -> str | None:
    if "cp_async" in card.arch.lacks:  # Only there do some forward passes have no tiles.
        fits = config.candidates(call, card, route, precision)
        what = f"{precision} on {call.dtype} at head size {call.widest_head_dim}"
        return None if fits else f"{card.name} has too little shared memory for {what}"
    if not call.as_in_training or call.recipe or backward_passes(call, card, route):
        return None
    return f"{card.name} has too little shared memory for gradients at head size {call.widest_head_dim}"
