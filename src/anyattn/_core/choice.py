"""Which route and precision a call gets. It depends on the description, the card and its tuning table alone."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from anyattn._core.tuned import lookup
from anyattn._core.tuned.table import Case, Table
from anyattn._jit import nvrtc
from anyattn._routes import kernel_route, torch_route
from anyattn._spec.call import Call
from anyattn._spec.cards import Card
from anyattn._spec.choice import PRECISIONS, Choice

# Below so many multiply-adds a call is over before further launches could pay for themselves.
_LEAST_WORK = 2**33
# Quantizing reads and writes each token once. That pays when each query meets this many keys, and each key as many.
_LEAST_REUSE = {"int8": 8192, "fp8": 2048}
_LEAST_REUSE_ELSEWHERE = 512
_FASTEST = "it is the fastest within the precision"
_TUNED = "`anyattn tune` found it the fastest within the precision"


def missing(card: Card | None) -> str | None:
    """Why no kernel can run here, with the remedy if there is one."""
    if card is None:
        return "the kernels need an NVIDIA card, and the tensors are not on one"
    if card.rocm:
        return f"the kernels need an NVIDIA card, and {card.name} runs on ROCm"
    if not card.supported:
        return "the kernels need compute capability 8.0 or later, and {} has {}.{}".format(card.name, *card.capability)
    if card.nvrtc is None:
        return f"NVRTC was not found: {nvrtc.remedy()}"
    if card.target is None:
        return "NVRTC {}.{} cannot compile for {}: install a newer torch and anyattn".format(*card.nvrtc, card.name)
    return None


def is_lossy(call: Call, precision: str) -> bool:
    return precision != "exact" and (precision != "fp16" or call.dtype.itemsize > 2)


def choose(call: Call, card: Card | None, precision: str, route: str | None, table: Table = ()) -> Choice:
    """Raises ValueError if a forced route cannot take the call."""
    case = lookup.case_for(call, table)
    choice = _route(call, card, precision, route, case)
    if card and _TUNED not in choice.reason and lookup.timed(case, call, card, choice.route, choice.precision):
        return replace(choice, reason=f"{choice.reason}; the tiles are those that `anyattn tune` found")
    return choice


def _route(call: Call, card: Card | None, precision: str, route: str | None, case: Case | None) -> Choice:
    if route == "torch":
        return Choice("torch", "exact", 'the settings say route="torch"')
    precision = precision if is_lossy(call, precision) else "exact"
    if route is not None:
        if why := missing(card) or (card and kernel_route.refusal(call, card, route, precision)):
            raise ValueError(f'route is "{route}", which cannot take this call: {why}. route="auto" can')
        return Choice(route, precision, f'the settings say route="{route}"')
    if card is None or not card.supported:
        return Choice("torch", "exact", str(missing(card)))
    fastest = _fastest(call, card, "exact" if call.needs_grad else precision, case)
    if fastest.route != "torch" and (why := missing(card)):
        return Choice("torch", "exact", why)
    return fastest


def _fastest(call: Call, card: Card, precision: str, case: Case | None) -> Choice:
    if precision == "fp4":
        return _fp4_or_finer(call, card, case)
    route = lookup.routes_of(card)[0]
    if why := kernel_route.refusal(call, card, route, precision):
        return Choice("torch", "exact", why)
    fused = torch_route.is_fused(call)
    # A case that lacks the likeliest winner would send the call to a slower one.
    if case and lookup.timed(case, call, card, route, precision):
        return _fastest_timed(call, card, precision, case, fused)
    if fused and card.capability[0] == 10:
        return Choice("torch", "exact", "torch has kernels for this card's own tensor cores")
    if fused and call.needs_grad and call.mask is None:
        return Choice("torch", "exact", "torch's backward kernel is as fast")
    if precision in _LEAST_REUSE and _quantizing_pays(call, card, precision):
        return Choice(route, precision, _FASTEST)
    if call.dtype == torch.float32:
        if fused and (_work(call) < _LEAST_WORK // 32 or kernel_route.is_decoding(call)):
            return Choice("torch", "exact", "torch is faster for so small a call")
        return Choice(route, "exact" if precision == "exact" else "fp16", "it is the fastest for fp32 inputs")
    if fused and (why := _why_torch_leads(call, card)):
        return Choice("torch", "exact", why if precision == "exact" else f"quantizing would not pay, and {why}")
    reason = "it is faster than torch's kernel" if fused else "torch has no fused kernel for this call"
    return Choice(route, "exact", reason if precision == "exact" else f"quantizing would not pay, and {reason}")


def _fp4_or_finer(call: Call, card: Card, case: Case | None) -> Choice:
    why_not = kernel_route.refusal(call, card, "mma", "fp4")
    if why_not is None and _quantizing_pays(call, card, "fp8"):
        return Choice("mma", "fp4", _FASTEST)
    finer = _fastest(call, card, "fp8", case)
    if why_not and finer.precision in ("int8", "fp8"):
        return replace(finer, reason=f"{why_not}, so the card's best 8-bit kernel stands in: {finer.reason}")
    return finer


def _fastest_timed(call: Call, card: Card, precision: str, case: Case, fused: bool) -> Choice:
    """Each contender, from the finest, must be clearly faster than the best before it."""
    best, least = Choice("torch", "exact", _TUNED), case.torch_milliseconds if fused else math.inf
    for allowed in PRECISIONS[: PRECISIONS.index(precision) + 1]:
        for route in lookup.routes_of(card):
            timed = lookup.timed(case, call, card, route, allowed)
            if timed and timed.milliseconds * lookup.LEAST_GAIN < least:
                best, least = Choice(route, allowed, _TUNED), timed.milliseconds
    return best


def _why_torch_leads(call: Call, card: Card) -> str | None:
    """For a 16-bit exact call that torch has a fused kernel for."""
    if not card.measured:
        return "torch's exact kernel is the known quantity on this card"
    if call.mask is not None:
        return "torch is as fast for so small a call" if _work(call) < _LEAST_WORK // 8 else None
    # A kernel of ours wins at the size that it is tuned for, once its tiles are many and long.
    fills_card = call.batch * call.heads * call.queries >= 1024 * card.multiprocessors
    if call.size == call.value_size == 128 and fills_card and min(_lengths(call)) >= 2048:
        return None
    return "torch's kernel is as fast"


def _lengths(call: Call) -> tuple[int, int]:
    """The queries in a sequence and the keys that each one meets, roughly."""
    sequences = call.sequences or 1
    queries, keys = call.queries // sequences, call.keys // sequences
    if call.blocks is not None:
        keys = min(keys, call.blocks.width * call.blocks.size)
    if call.left is not None and call.right is not None:
        return min(queries, call.left + call.right + 1), min(keys, call.left + call.right + 1)
    if call.right is not None and not call.bottom_right:
        keys = min(keys, queries + call.right)
    halved = (call.left is not None or call.right is not None) and keys <= 2 * queries
    return (queries // 2, keys // 2) if halved else (queries, keys)


def _work(call: Call) -> int:
    return call.batch * call.heads * call.queries * _lengths(call)[1] * (call.size + call.value_size)


def _quantizing_pays(call: Call, card: Card, precision: str) -> bool:
    queries, keys = _lengths(call)
    if kernel_route.is_decoding(call):
        return False
    reuse = min(queries * call.heads // call.key_heads, keys)
    if not card.measured:
        return reuse >= _LEAST_REUSE_ELSEWHERE and _work(call) >= _LEAST_WORK // 4
    # On Hopper the softmax bounds small heads, and narrower products gain nothing there.
    return reuse >= _LEAST_REUSE[precision] and _work(call) >= _LEAST_WORK and call.size > 64
