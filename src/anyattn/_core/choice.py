"""Which route and precision a call gets. That depends on its description, the GPU and the tuning table alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from anyattn._core.estimates import fixed_max_gain, lengths, reuse, shorter_tiles, speedup, work
from anyattn._core.tuned import lookup
from anyattn._core.tuned.table import Case, Table
from anyattn._jit import nvrtc
from anyattn._routes import cuda, fallback
from anyattn._routes.cuda.tiles import Tiles
from anyattn._routes.cuda.tolerance import Tolerance
from anyattn._routes.fallback.sdpa_backends import EFFICIENT
from anyattn._spec import precisions
from anyattn._spec.archs import ARCHS, Card, dotted
from anyattn._spec.call import Call
from anyattn._spec.choice import Choice
from anyattn._spec.precisions import PRECISIONS

# Below so many multiply-adds a call is over before further launches could pay for themselves.
_LEAST_WORK = 2**33
_LEAST_WORK_IN_TRAINING = 2**35
_LEAST_REUSE_UNTIMED = 512
_SHORTEST_LARGE, _LONGEST_HOST_BOUND = 1024, 512
_SHORT_QUERIES = 64
_FASTEST = "it is the fastest within the precision"
_TUNED = "`anyattn tune` found it the fastest within the precision"


@dataclass(frozen=True)
class Decision:
    """A `Choice`, with the facts behind its reason that code acts on. The reason is for people only."""

    route: str
    precision: str
    reason: str
    tuned: bool = False
    """Whether the tuning table decided."""
    tiles: Tiles | None = None
    """Those that `anyattn tune` found or that suit the call's size, or None for the first that fit."""
    warnings: tuple[str, ...] = ()
    """What to tell the user if the call runs, and is not merely explained."""
    tolerance: Tolerance | None = None
    """Set if each head's method is chosen on the device. `precision` is then the coarsest."""

    @property
    def choice(self) -> Choice:
        return Choice(self.route, self.precision, self.reason)


def to_torch(reason: str, precision: str = "exact") -> Decision:
    return Decision("torch", precision, reason)


def why_no_kernels(card: Card | None) -> str | None:
    """Why no kernel can run here, with the remedy if there is one."""
    if card is None:
        return "the kernels need an NVIDIA card, and the tensors are not on one"
    if card.rocm:
        return f"the kernels need an NVIDIA card, and {card.name} runs on ROCm"
    if card.lacks_tensor_cores:
        return f"the kernels need tensor cores, and {card.name} has none"
    if not card.supported:
        needed, found = dotted(min(ARCHS)), dotted(card.capability)
        return f"the kernels need compute capability {needed} or later, and {card.name} has {found}"
    if card.nvrtc is None:
        return f"NVRTC was not found: {nvrtc.remedy()}"
    if card.target is None:
        return f"NVRTC {dotted(card.nvrtc)} cannot compile for {card.name}: install a newer torch and anyattn"
    return None


def kernels_unless(
    refusal: str | None, card: Card | None, forced: str | None, precision: str, reason: str = _FASTEST
) -> Decision:
    """The forced route, or else the GPU's best, unless there is a `refusal` or no kernel can run at all.

    Raises ValueError if a forced route cannot take the call.
    """
    if forced == "torch":
        return to_torch('the settings say route="torch"', precision)
    if why := why_no_kernels(card) or refusal:
        if forced is not None:
            raise ValueError(f'route is "{forced}", which cannot take this call: {why}. route="auto" can')
        lacks_compiler = card is not None and card.supported and card.target is None
        return Decision(
            "torch", precision, why, warnings=(f"{why}. Calls run through torch",) if lacks_compiler else ()
        )
    assert card is not None
    return Decision(
        forced or card.arch.routes[0], precision, f'the settings say route="{forced}"' if forced else reason
    )


def choose(call: Call, card: Card | None, precision: str, route: str | None, table: Table = ()) -> Decision:
    """`route` is the forced one, or None. Raises ValueError if it cannot take the call."""
    if call.dropout_p and route is None:
        # torch's fused kernels drop other weights than ours, and both passes of a reentrant checkpoint must drop alike.
        call = replace(call, needs_grad=True)
    precision, case = precisions.in_effect(precision, call.dtype.itemsize), lookup.case_for(call, table)
    if route == "torch" or card is None or not card.supported:
        return kernels_unless(None, card, route, "exact")
    if route is not None:
        found = kernels_unless(cuda.refusal(call, card, route, precision), card, route, precision)
    else:
        found = _fastest(call, card, "exact" if call.needs_grad or call.page_table else precision, case)
        if found.route != "torch" and card.target is None:
            return kernels_unless(None, card, None, "exact")
    if (timed := lookup.timed(case, call, card, found.route, found.precision)) is None:
        # A small call on a forced route is likely a test of the usual kernel.
        fitted = found.route == card.arch.routes[0] and (route is None or work(call) >= _LEAST_WORK)
        return replace(found, tiles=shorter_tiles(call, card, found.precision)) if fitted else found
    remark = "" if found.tuned else "; the tiles are those that `anyattn tune` found"
    return replace(found, reason=found.reason + remark, tiles=timed.tiles)


def _fastest(call: Call, card: Card, precision: str, case: Case | None) -> Decision:
    if substitute := PRECISIONS[precision].substitute:
        return _own_or_substitute(call, card, precision, substitute, case)
    route = card.arch.routes[0]
    precision = precisions.finest_alike(precision, card.has | {route})
    if why := cuda.refusal(call, card, route, precision):
        return to_torch(why)
    if call.page_table is not None:
        return Decision(cuda.route_for_pages(call, card), precision, "it is the fastest for pages of this size")
    # torch's memory-efficient kernel takes about twice as long as its others, and is all that it has on Windows.
    outpaced = call.torch_kernel == EFFICIENT and call.dtype.itemsize == 2 and _outpaces_efficient(call, card)
    direct = fallback.is_fused(call)
    fused = direct and not outpaced
    # A case that lacks the likeliest winner would send the call to a slower one.
    if case and lookup.timed(case, call, card, route, precision):
        return _fastest_timed(call, card, precision, case, fused)
    if fused and "tcgen05" in card.has:
        return to_torch("torch has kernels for this card's own tensor cores")
    if fused and call.needs_grad and (call.mask is None or call.dropout_p or call.mask_needs_grad):
        if _leads_in_training(call, card):
            return Decision(route, "exact", "it is faster than torch's kernel")
        return to_torch("torch's backward kernel is as fast")
    if quantized := _quantized(call, card, precision, fused):
        return Decision(route, quantized, _FASTEST)
    if call.dtype == torch.float32:
        if fused and _torch_leads_in_fp32(call, card):
            return to_torch("torch is faster for so small a call")
        return Decision(route, "exact" if precision == "exact" else "fp16", "it is the fastest for fp32 inputs")
    preface = "" if precision == "exact" else "quantizing would not pay, and "
    if fused and (why := _why_torch_leads(call, card)):
        return to_torch(preface + why)
    reason = "it is faster than torch's kernel" if direct else "no fused kernel of torch's takes this call as it is"
    return Decision(route, "exact", preface + reason)


def _own_or_substitute(call: Call, card: Card, precision: str, substitute: str, case: Case | None) -> Decision:
    """For a precision that only some GPUs and head dims have. It pays wherever its substitute does."""
    route, least = card.arch.routes[0], PRECISIONS[precision].min_head_dim
    why_not = cuda.refusal(call, card, route, precision)
    if why_not is None and call.head_dim < least:
        why_not = f"{precision} keeps its error limit from head size {least} on"
    if why_not is None and _quantized(call, card, substitute, fused=False):
        return Decision(route, precision, _FASTEST)
    finer = _fastest(call, card, substitute, case)
    if why_not and PRECISIONS[finer.precision].bits == 8:
        return replace(finer, reason=f"{why_not}, so the card's best 8-bit kernel stands in: {finer.reason}")
    return finer


def _fastest_timed(call: Call, card: Card, precision: str, case: Case, fused: bool) -> Decision:
    """Each contender, from the finest, must be clearly faster than the best before it."""
    best, least = ("torch", "exact"), case.torch_milliseconds if fused else math.inf
    for allowed in precisions.up_to(precision):
        for route in card.arch.routes:
            timed = lookup.timed(case, call, card, route, allowed.name)
            if timed is None:
                continue
            in_bf16 = replace(cuda.variant_for(call, card, route, allowed.name), tiles=timed.tiles, may_fix_max=True)
            timed_in_bf16 = allowed.name == "exact" and "bf16_mma" not in card.arch.lacks
            is_slower = call.dtype == torch.float16 and timed_in_bf16 and in_bf16.fixed_max
            milliseconds = timed.milliseconds * (fixed_max_gain(call) if is_slower else 1)
            if milliseconds * lookup.LEAST_GAIN < least:
                best, least = (route, allowed.name), milliseconds
    return Decision(*best, _TUNED, tuned=True)


def _quantized(call: Call, card: Card, precision: str, fused: bool) -> str | None:
    """The 8-bit precision, no coarser than the one asked for, that pays for its quantization, if one does."""
    allowed = [each.name for each in precisions.up_to(precision) if each.bits == 8]
    if not allowed or cuda.is_decoding(call):
        return None
    if card.arch.speedups is None:
        return precision if reuse(call) >= _LEAST_REUSE_UNTIMED and work(call) >= _LEAST_WORK // 4 else None
    if work(call) < _LEAST_WORK:
        return None
    gains = {each: speedup(call, card, each) for each in ("exact", *allowed)}
    torch_competes = fused and call.mask is None and call.dtype != torch.float32
    best = max(allowed, key=gains.__getitem__)
    return best if gains[best] >= lookup.LEAST_GAIN * max(gains["exact"], torch_competes) else None


def _why_torch_leads(call: Call, card: Card) -> str | None:
    """For a 16-bit exact call that torch has a fused kernel for."""
    if card.arch.speedups is None:
        return "torch's exact kernel is the known quantity on this card"
    if call.mask is not None:
        # torch must convert a bool mask, which costs it more than it gains in a forward pass alone.
        costly = call.mask.shape[2] > 1 and (call.needs_grad or call.mask.dtype != torch.bool)
        if costly and call.widest_head_dim <= 96 and work(call) >= _LEAST_WORK:
            return "torch is faster where reading the mask is most of the work"
        # In a small call, the fix-up of fully masked rows after torch's kernel costs the host more than our launches.
        return "torch is faster for many short sequences" if _is_short(call) and _fills(call, card) else None
    # So short a call is bound by the host, and a launch of ours costs the host less than torch's.
    if work(call) <= _LEAST_WORK // 2 and call.keys <= _LONGEST_HOST_BOUND and not cuda.is_decoding(call):
        return None
    queries, keys = lengths(call)
    large = work(call) >= _LEAST_WORK // 2 and queries >= _SHORTEST_LARGE and keys >= _SHORTEST_LARGE // 2
    if large and call.head_dim == call.head_dim_v and speedup(call, card, "exact") >= lookup.LEAST_GAIN:
        return None
    return "torch's kernel is as fast"


def _leads_in_training(call: Call, card: Card) -> bool:
    """A step of ours costs the host more than torch's, and a CTA of our backward pass takes 128 keys for a group."""
    if card.arch.speedups is None or call.head_dim != call.head_dim_v or work(call) < _LEAST_WORK_IN_TRAINING:
        return False
    shortest = _SHORTEST_LARGE // 2 if call.dropout_p or call.mask is not None else 2 * _SHORTEST_LARGE
    key_tiles = call.batch * call.key_heads * call.keys / 128
    return min(call.queries, call.keys) >= shortest and key_tiles >= 1.9 * card.multiprocessors


def _torch_leads_in_fp32(call: Call, card: Card) -> bool:
    """Its kernel does not split keys among CTAs, and writes tokens outside heads. Any other order costs it a copy."""
    if cuda.is_decoding(call):
        return call.keys < 1024 or 2 * call.batch * call.heads > card.multiprocessors
    in_its_order = call.heads == 1 or call.output.strides[1] < call.output.strides[2]
    return work(call) < _LEAST_WORK // 32 and (in_its_order or card.arch.speedups is None)


def _outpaces_efficient(call: Call, card: Card) -> bool:
    """Whether the kernels beat the `torch` route when that runs torch's memory-efficient kernel in 16 bits."""
    if "cp_async" in card.arch.lacks:
        # That loop is untimed on its own GPU, so it takes only grouped heads, whose K and V torch would repeat.
        return call.heads != call.key_heads
    if call.dropout_p or call.mask_needs_grad:
        return work(call) >= _LEAST_WORK // 2 and not _is_short(call)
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
