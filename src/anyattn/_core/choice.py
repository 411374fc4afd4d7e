"""Which route and precision a call gets. It depends on the description, the card and its tuning table alone."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from anyattn._core.estimates import gain_on_hopper, lengths, reuse, work
from anyattn._core.tuned import lookup
from anyattn._core.tuned.table import Case, Table
from anyattn._jit import nvrtc
from anyattn._routes import cuda, fallback
from anyattn._routes.fallback.kernels import EFFICIENT
from anyattn._spec.archs import Card
from anyattn._spec.call import Call
from anyattn._spec.choice import PRECISIONS, Choice

# Below so many multiply-adds a call is over before further launches could pay for themselves.
_LEAST_WORK = 2**33
_LEAST_REUSE_ELSEWHERE = 512
_SHORTEST_ON_HOPPER, _LONGEST_HOST_BOUND = 1024, 512
_SHORT_QUERIES = 64
# Padded and rotated, fewer channels repeat each other, and so do their rounding errors.
_LEAST_FP4_SIZE = 32
_FASTEST = "it is the fastest within the precision"
_TUNED = "`anyattn tune` found it the fastest within the precision"


def why_no_kernels(card: Card | None) -> str | None:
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
        if why := why_no_kernels(card) or (card and cuda.refusal(call, card, route, precision)):
            raise ValueError(f'route is "{route}", which cannot take this call: {why}. route="auto" can')
        return Choice(route, precision, f'the settings say route="{route}"')
    if card is None or not card.supported:
        return Choice("torch", "exact", str(why_no_kernels(card)))
    fastest = _fastest(call, card, "exact" if call.needs_grad else precision, case)
    if fastest.route != "torch" and (why := why_no_kernels(card)):
        return Choice("torch", "exact", why)
    return fastest


def _fastest(call: Call, card: Card, precision: str, case: Case | None) -> Choice:
    if precision == "fp4":
        return _fp4_or_finer(call, card, case)
    route = lookup.routes_of(card)[0]
    if why := cuda.refusal(call, card, route, precision):
        return Choice("torch", "exact", why)
    # torch's memory-efficient kernel takes about twice as long as its others, and is all that it has on Windows.
    outpaced = call.torch_kernel == EFFICIENT and call.dtype.itemsize == 2 and _outpaces_efficient(call, card)
    direct = fallback.is_fused(call)
    fused = direct and not outpaced
    # A case that lacks the likeliest winner would send the call to a slower one.
    if case and lookup.timed(case, call, card, route, precision):
        return _fastest_timed(call, card, precision, case, fused)
    if fused and card.capability[0] == 10:
        return Choice("torch", "exact", "torch has kernels for this card's own tensor cores")
    if fused and call.needs_grad and call.mask is None:
        return Choice("torch", "exact", "torch's backward kernel is as fast")
    if quantized := _quantized(call, card, precision, fused):
        return Choice(route, quantized, _FASTEST)
    if call.dtype == torch.float32:
        if fused and _torch_leads_in_fp32(call, card):
            return Choice("torch", "exact", "torch is faster for so small a call")
        return Choice(route, "exact" if precision == "exact" else "fp16", "it is the fastest for fp32 inputs")
    if fused and (why := _why_torch_leads(call, card)):
        return Choice("torch", "exact", why if precision == "exact" else f"quantizing would not pay, and {why}")
    reason = "it is faster than torch's kernel" if direct else "torch has no fused kernel for this call"
    return Choice(route, "exact", reason if precision == "exact" else f"quantizing would not pay, and {reason}")


def _outpaces_efficient(call: Call, card: Card) -> bool:
    """Whether the kernels beat the `torch` route when that runs torch's memory-efficient kernel in 16 bits."""
    if _is_short(call):
        return call.mask is not None and not _fills(call, card)
    # A backward pass of ours costs the host more than torch's.
    return not call.needs_grad or call.mask is not None or work(call) >= _LEAST_WORK // 8


def _is_short(call: Call) -> bool:
    """Whether our tiles, which are taller than torch's, would be mostly padding."""
    return call.queries <= _SHORT_QUERIES and call.keys < _LONGEST_HOST_BOUND


def _fills(call: Call, card: Card) -> bool:
    """Whether a short call has so many heads that the GPU's time counts, and not the host's."""
    return call.batch * call.heads > 8 * card.multiprocessors


def _fp4_or_finer(call: Call, card: Card, case: Case | None) -> Choice:
    why_not = cuda.refusal(call, card, "mma", "fp4")
    if why_not is None and call.head_dim < _LEAST_FP4_SIZE:
        why_not = f"fp4 keeps its error limit from head size {_LEAST_FP4_SIZE} on"
    if why_not is None and _quantized(call, card, "fp8", fused=False):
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
        # torch must convert a bool mask, which costs it more than it gains in a forward pass alone.
        costly = call.mask.shape[2] > 1 and (call.needs_grad or call.mask.dtype != torch.bool)
        if costly and max(call.head_dim, call.head_dim_v) <= 96 and work(call) >= _LEAST_WORK:
            return "torch is faster where reading the mask is most of the work"
        # In a small call, mending the rows that a mask hides wholly costs the host more than our launches do.
        return "torch is faster for many short sequences" if _is_short(call) and _fills(call, card) else None
    # So short a call is over before the host has made the next, and a launch of ours costs the host less than torch's.
    if work(call) <= _LEAST_WORK // 2 and call.keys <= _LONGEST_HOST_BOUND and not cuda.is_decoding(call):
        return None
    large = work(call) >= _LEAST_WORK and min(lengths(call)) >= _SHORTEST_ON_HOPPER
    if large and call.head_dim == call.head_dim_v and gain_on_hopper(call, card, "exact") >= lookup.LEAST_GAIN:
        return None
    return "torch's kernel is as fast"


def _torch_leads_in_fp32(call: Call, card: Card) -> bool:
    """Its kernel gives a block all of a head's keys, and puts tokens before heads. Any other order costs a copy."""
    if cuda.is_decoding(call):
        return call.keys < 1024 or 2 * call.batch * call.heads > card.multiprocessors
    in_its_order = call.heads == 1 or call.output.strides[1] < call.output.strides[2]
    return work(call) < _LEAST_WORK // 32 and (in_its_order or not card.measured)


def _quantized(call: Call, card: Card, precision: str, fused: bool) -> str | None:
    """The 8-bit precision, no coarser than the one asked for, that pays for its passes, if one does."""
    allowed = PRECISIONS[PRECISIONS.index("int8") : PRECISIONS.index(precision) + 1]
    if not allowed or cuda.is_decoding(call):
        return None
    if not card.measured:
        return precision if reuse(call) >= _LEAST_REUSE_ELSEWHERE and work(call) >= _LEAST_WORK // 4 else None
    if work(call) < _LEAST_WORK:
        return None
    gains = {each: gain_on_hopper(call, card, each) for each in ("exact", *allowed)}
    torch_competes = fused and call.mask is None and call.dtype != torch.float32
    best = max(allowed, key=gains.__getitem__)
    return best if gains[best] >= lookup.LEAST_GAIN * max(gains["exact"], torch_competes) else None
