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

from anyattn._compat import dispatch_keys_after, find, hide_from_compiler
from anyattn._core.audit.callers import caller
from anyattn._core.audit.ledger import ScoreMatrices
from anyattn._core.dispatch import warn_once
from anyattn._spec import settings

_FEWEST_TOKENS = 32
_PLACE_OF_DIM = {"_softmax.default": 0, "_softmax.out": 0, "_masked_softmax.default": 1}
# The one key that every call passes, under `inference_mode` too, and that these operators leave free.
_KEY = "BackendSelect"


class Listener:
    def __init__(self) -> None:
        self.note: Callable[[ScoreMatrices], None] | None = None
        self._library: torch.library.Library | None = None

    def start(self, note: Callable[[ScoreMatrices], None]) -> None:
        if self._library is None:
            operators = {find(f"ops.aten.{name}"): dim_at for name, dim_at in _PLACE_OF_DIM.items()}
            try:
                kernels = {operator: _kernel(operator, at, self) for operator, at in operators.items() if operator}
            except AttributeError as error:
                warn_once(f"an audit cannot find score matrices with this torch: {error}", settings.read())
                return
            self._library = torch.library.Library("aten", "IMPL")
            for operator, kernel in kernels.items():
                self._library.impl(operator, kernel, _KEY, with_keyset=True)
        self.note = note

    def stop(self) -> None:
        self.note = None
        # torch frees a kernel even while another thread is entering it. So with other threads it stays, and is silent.
        if self._library is not None and len(sys._current_frames()) == 1 and hasattr(self._library, "_destroy"):
            self._library._destroy()
            self._library = None


def _kernel(operator: Any, dim_at: int, listener: Listener) -> Callable[..., Any]:
    """Raises AttributeError if torch lacks one of the private names that it needs."""
    after_key = dispatch_keys_after(_KEY)

    def softmax(keys: Any, scores: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        note, dim = listener.note, arguments[dim_at] if len(arguments) > dim_at else None
        if note and _could_be_scores(scores, dim) and (cause := _cause(scores, sys._getframe().f_back)):
            note(ScoreMatrices(caller(), cause, tuple(scores.shape), scores.nbytes))
        return operator.redispatch(keys & after_key, scores, *arguments, **keywords)

    # Between the graphs of a compiled model, the compiler would take this for more of the model.
    hide_from_compiler(softmax)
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
