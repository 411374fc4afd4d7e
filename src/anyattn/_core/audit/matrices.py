"""Finds the score matrices that other code builds, by the softmax over them.

It listens in torch's dispatcher. A function mode or a patched `softmax` would change what is being audited: the first
switches torch's fast paths off, and both make compiled models recompile.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from anyattn._core.audit.callers import caller
from anyattn._core.audit.ledger import ScoreMatrices

_FEWEST_TOKENS = 32
# The one key that every call passes, under `inference_mode` too, and that these operators leave free.
_KEY = "BackendSelect"
_AFTER_KEY = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_frames = torch._C._dynamo.eval_frame


def listen(note: Callable[[ScoreMatrices], None]) -> Callable[[], None]:
    """Gives the function that ends it."""
    library = torch.library.Library("aten", "IMPL")
    aten = torch.ops.aten
    for operator, dim_at in ((aten._softmax.default, 0), (aten._softmax.out, 0), (aten._masked_softmax.default, 1)):
        library.impl(operator, _listener(operator, dim_at, note), _KEY, with_keyset=True)
    return library._destroy


def _listener(operator: Any, dim_at: int, note: Callable[[ScoreMatrices], None]) -> Callable[..., Any]:
    def softmax(keys: Any, scores: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        dim = arguments[dim_at] if len(arguments) > dim_at else None
        if _could_be_scores(scores, dim) and (cause := _cause(scores, sys._getframe().f_back)):
            note(ScoreMatrices(caller(), cause, tuple(scores.shape), scores.nbytes))
        return operator.redispatch(keys & _AFTER_KEY, scores, *arguments, **keywords)

    # Between the graphs of a compiled model, the compiler would take this for more of the model.
    # `torch.compiler.disable` says the same, but imports the compiler, which takes seconds.
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(softmax.__code__, _frames._FrameExecStrategy(skip, skip))
    return softmax


def _could_be_scores(scores: torch.Tensor, dim: int | None) -> bool:
    if scores.is_nested or scores.is_meta or scores.dim() < 2 or dim not in (None, -1, scores.dim() - 1):
        return False
    return min(scores.shape[-2:]) >= _FEWEST_TOKENS


def _cause(scores: torch.Tensor, frame: FrameType | None) -> str | None:
    if frame is not None:
        if frame.f_globals.get("__name__") in ("torch.nn.modules.activation", "torch.nn.modules.transformer"):
            return "torch's fast path"
        if frame.f_back is not None and frame.f_back.f_code.co_name == "multi_head_attention_forward":
            return "need_weights=True"
    # With fewer dimensions and unequal sides, it is more likely to be over a vocabulary.
    return "softmax" if scores.dim() >= 4 or scores.shape[-2] == scores.shape[-1] else None
