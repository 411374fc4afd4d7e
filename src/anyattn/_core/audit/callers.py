"""Which line of a model made a call."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import FrameType

import torch

_FOLDERS = (f"{Path(__file__).parents[2]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}", "<eval_with_key>")
# Every model of these hosts calls through the same few lines, which would say nothing. The first is compiled code.
_MODULES = ("torch._inductor.", "diffusers.models.attention_dispatch", "transformers.integrations.", "comfy.ops")
_COMFY_FUNCTIONS = {("comfy.ldm.modules.attention", name) for name in ("wrapper", "attention_pytorch")}


def caller() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _only_passes_calls_on(frame):
        frame = frame.f_back
    if frame is None:
        return "torch"  # One of its own threads, as in a backward pass.
    code = frame.f_code
    return f"{code.co_filename}:{frame.f_lineno} in {getattr(code, 'co_qualname', code.co_name)}"


def _only_passes_calls_on(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return (
        frame.f_code.co_filename.startswith(_FOLDERS)
        or module.startswith(_MODULES)
        or (module, frame.f_code.co_name) in _COMFY_FUNCTIONS
    )
