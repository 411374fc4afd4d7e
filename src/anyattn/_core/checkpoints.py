"""Warns when a reentrant checkpoint's first pass was lossy and its second was not.

The first pass runs without gradients, so it looks like inference. The second needs them, and runs exact and dense.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from anyattn._compat import is_forward_grad_enabled

Warn = Callable[[str], None]

# For each checkpoint that awaits its backward pass: the lossy calls of its first pass, less those of its second.
_unrepeated: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()


def note(loss: str, warn: Warn) -> None:
    """To be called with each lossy call. `loss` names the argument that made it so."""
    # An autograd function's forward pass switches forward gradients off, so other calls need not search the stack.
    if torch.is_inference_mode_enabled() or (is_forward_grad_enabled() and not _unrepeated):
        return
    checkpoint, phase = _innermost_checkpoint()
    if phase == "forward":
        if checkpoint not in _unrepeated:
            _unrepeated[checkpoint] = Counter()
            checkpoint.register_hook(partial(_after_backward, _unrepeated[checkpoint], warn))
        _unrepeated[checkpoint][loss] += 1
    elif phase == "backward" and checkpoint in _unrepeated:
        _unrepeated[checkpoint][loss] -= 1


def _innermost_checkpoint() -> tuple[Any, str | None]:
    """Its node, and which of its methods is running. Those of DeepSpeed, Megatron and others are named like torch's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("forward", "backward") and code.co_argcount and code.co_varnames[0] != "self":
            node = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, FunctionCtx) and "checkpoint" in type(node).__name__.lower():
                return node, code.co_name
        frame = frame.f_back
    return None, None


def _after_backward(unrepeated: Counter[str], warn: Warn, *gradients: object) -> None:
    if losses := " and ".join(sorted(+unrepeated)):
        warn(
            f"the first pass of a reentrant checkpoint ran with {losses}, and differed from its second pass, which "
            "needs gradients and ran exact. So the gradients are not those of the loss: pass use_reentrant=False"
        )
