"""The feature table of `anyattn info`: the route that `choose` gives to a typical call with each feature."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from anyattn._core.choice import choose
from anyattn._core.tuned import store
from anyattn._mods import Alibi, Softcap
from anyattn._routes import cuda, fallback
from anyattn._spec.archs import Card
from anyattn._spec.call import BlockShape, Call, Layout
from anyattn._spec.choice import ROUTES
from anyattn._spec.precisions import PRECISIONS, in_effect
from anyattn.cli.inputs import torch_dtype
from anyattn.cli.machine import why_no_kernels
from anyattn.cli.shapes import Shape

TYPICAL = Shape.of(2, 24, 8192, 128)
_INFERENCE = "for inference, run under torch.no_grad()"
_NO_DROPOUT = "none is needed in training, which runs exact; for inference, pass dropout_p=0 or call model.eval()"
_SPARSE_BLOCKS = BlockShape(64, TYPICAL.batch, TYPICAL.heads, width=103, has_key_sizes=False, has_query_sizes=False)
"""A fifth of the tiles of 32,768 keys. That row has a long sequence, since blocks are meant for those."""
_KERNEL_ROUTES = tuple(route for route in ROUTES if route != "torch")


@dataclass(frozen=True)
class Gap:
    """Why a call gets no kernel in the precision that it asks for."""

    reason: str
    remedy: str | None
    """None where the reason includes it."""


@dataclass(frozen=True)
class Cell:
    route: str
    precision: str
    gap: Gap | None


class _Feature(NamedTuple):
    call: Call
    remedy: str = "none is needed for a right result; only the speed-up is lost"


def features_by_precision(device: torch.device, card: Card | None) -> dict[str, dict[str, Cell]]:
    return {
        name: {precision: _cell(feature, card, precision) for precision in PRECISIONS}
        for name, feature in _features(device).items()
    }


def typical_refusal(device: torch.device, card: Card | None, route: str, precision: str) -> str | None:
    """Why a route has no such precision on this GPU, or None if it has."""
    dtype = "fp32" if precision == "fp16" else "bf16"
    return _refusal(_call(device, replace(TYPICAL, dtype=dtype)), card, route, precision)


def _refusal(call: Call, card: Card | None, route: str, precision: str) -> str | None:
    if route == "torch":
        return "the torch route always runs exact" if _effective_precision(call, precision) != "exact" else None
    if card is None or card.target is None:
        return why_no_kernels(card)
    return cuda.refusal(call, card, route, _effective_precision(call, precision))


def _effective_precision(call: Call, precision: str) -> str:
    return in_effect(precision, call.dtype.itemsize)


def _cell(feature: _Feature, card: Card | None, precision: str) -> Cell:
    call = feature.call
    if call.device.type == "cuda" and torch.cuda.is_initialized():
        call = replace(call, torch_kernel=fallback.kernel_for(call))
    choice = choose(call, card, precision, None, store.load(card).table if card else ())
    if choice.route != "torch" and choice.precision == _effective_precision(feature.call, precision):
        return Cell(choice.route, choice.precision, None)
    return Cell(choice.route, choice.precision, _gap(feature, card, precision, choice.reason))


def _gap(feature: _Feature, card: Card | None, precision: str, reason: str) -> Gap:
    if why := why_no_kernels(card):
        return Gap(why, None)
    if all(refusals := [typical_refusal(feature.call.device, card, route, precision) for route in _KERNEL_ROUTES]):
        # Every supported GPU has the last route, `mma`, so its refusal is the informative one.
        return Gap(str(refusals[-1]), "none is needed for a right result; a finer precision stands in")
    for route in _KERNEL_ROUTES:
        if _refusal(feature.call, card, route, precision) is None:
            return Gap(reason, f"ANYATTN_ROUTE={route} forces the kernel; compare with `anyattn bench --route {route}`")
    # The choice's own reason may say only which route is the faster in the precision that runs instead.
    return Gap(str(_refusal(feature.call, card, _KERNEL_ROUTES[-1], precision)), feature.remedy)


def _features(device: torch.device) -> dict[str, _Feature]:
    def shaped(**changes: Any) -> Call:
        return _call(device, replace(TYPICAL, **changes))

    plain, scores = shaped(), (1, 1, TYPICAL.queries, TYPICAL.keys)
    biased = replace(plain, mask=_dense(scores, plain.dtype))
    return {
        "bf16 inputs": _Feature(plain),
        "fp16 inputs": _Feature(shaped(dtype="fp16")),
        "fp32 inputs": _Feature(shaped(dtype="fp32")),
        "causal": _Feature(replace(plain, window_right=0)),
        "bool mask": _Feature(replace(plain, mask=_dense(scores, torch.bool))),
        "additive mask": _Feature(biased),
        "window": _Feature(replace(plain, window_left=512, window_right=512)),
        "key_lengths": _Feature(replace(plain, has_key_lengths=True)),
        "softcap": _Feature(replace(plain, mods=(Softcap(30.0),))),
        "alibi_slopes": _Feature(replace(plain, mods=(Alibi(rows=1),))),
        "sinks": _Feature(replace(plain, has_sinks=True)),
        "blocks": _Feature(replace(shaped(queries=32768, keys=32768), blocks=_SPARSE_BLOCKS)),
        "return_lse": _Feature(replace(plain, return_lse=True)),
        "grouped heads": _Feature(shaped(key_heads=8)),
        "packed": _Feature(replace(shaped(batch=1, queries=16384, keys=16384), sequences=4, longest=(4096, 4096))),
        "decoding": _Feature(shaped(queries=1, keys=32768, key_heads=8)),
        "paged": _Feature(_paged(device), "none is needed for a right result; a paged call always runs exact"),
        "head size 64": _Feature(shaped(head_dim=64)),
        "head size 256": _Feature(shaped(head_dim=256)),
        "head size 512": _Feature(shaped(head_dim=512)),
        "dropout": _Feature(replace(plain, dropout_p=0.1), _NO_DROPOUT),
        "gradients": _Feature(replace(plain, needs_grad=True), _INFERENCE),
        "gradients, window": _Feature(replace(plain, needs_grad=True, window_left=512, window_right=512), _INFERENCE),
        "gradients of a mask": _Feature(replace(biased, needs_grad=True, mask_needs_grad=True), _INFERENCE),
        "gradients, size 256": _Feature(replace(shaped(head_dim=256), needs_grad=True), _INFERENCE),
    }


def _call(device: torch.device, shape: Shape) -> Call:
    dtype = torch_dtype(shape.dtype)
    query = _dense((shape.batch, shape.heads, shape.queries, shape.head_dim), dtype)
    key = _dense((shape.batch, shape.key_heads, shape.keys, shape.head_dim), dtype)
    return Call(device, query, key, key, scale=shape.head_dim**-0.5)


def _paged(device: torch.device) -> Call:
    """A decoding step of 16 sequences, with pages of 256 tokens."""
    sequences, page_size = 16, 256
    columns = TYPICAL.keys // page_size
    step = _call(device, replace(TYPICAL, batch=1, queries=sequences))
    pool = _dense((sequences * columns, 8, page_size, TYPICAL.head_dim), step.dtype)
    table = _dense((sequences, columns), torch.int32)
    return replace(step, key=pool, value=pool, page_table=table, sequences=sequences, has_key_lengths=True)


def _dense(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return Layout(shape, torch.empty(shape, device="meta").stride(), dtype, aligned=True)
