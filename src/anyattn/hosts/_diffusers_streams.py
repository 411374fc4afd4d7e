"""Finds the image and the prompt among the arguments of a module of diffusers."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn

from anyattn.hosts._prompt import EITHER, FIRST, LAST, Streams

_IMAGE, _PROMPT = "hidden_states", "encoder_hidden_states"
_SIDES = {
    "CogVideoXAttnProcessor2_0": FIRST,
    "FluxAttnProcessor": FIRST,
    "QwenDoubleStreamAttnProcessor2_0": FIRST,
    "HunyuanVideoAttnProcessor2_0": LAST,
    "JointAttnProcessor2_0": LAST,
    "MochiAttnProcessor2_0": LAST,
}

Layout = tuple[int, int, str]
"""The positions of the image and the prompt among the arguments of `forward`, and the prompt's side."""


def layout_of(module: nn.Module) -> Layout | None:
    """None if the module does not take both."""
    try:
        names = list(inspect.signature(module.forward).parameters)
        image, prompt = names.index(_IMAGE), names.index(_PROMPT)
    except (TypeError, ValueError):
        return None
    processors = [getattr(part, "processor", None) for part in module.modules()]
    sides = {_SIDES.get(type(processor).__name__, EITHER) for processor in processors if processor is not None}
    return image, prompt, sides.pop() if len(sides) == 1 else EITHER


def find(layout: Layout, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Streams | None:
    """None unless both are sequences of tokens. A latent that has yet to be cut into patches is not."""
    image = arguments[layout[0]] if layout[0] < len(arguments) else keywords.get(_IMAGE)
    prompt = arguments[layout[1]] if layout[1] < len(arguments) else keywords.get(_PROMPT)
    if not isinstance(image, Tensor) or not isinstance(prompt, Tensor) or image.is_nested or prompt.is_nested:
        return None
    return (image, prompt, layout[2]) if image.dim() == 3 and prompt.dim() == 3 else None
