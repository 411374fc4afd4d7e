"""Where the prompt's tokens lie in a call. Few models say so, and a wrapper around the model notes what it can see."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from anyattn.hosts import _prompt
from anyattn.hosts.comfyui import host

WRAPS = "apply_model"
"""The type of ComfyUI wrapper that surrounds one evaluation of the model on one batch of conditions."""

_SIZES = "anyattn_prompt"
"""The key of `transformer_options` that holds the prompt's length, and the latent's height and width."""


def noting(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = host.model_arguments(args, kwargs)
    latent, context, options = given.get("x"), given.get("c_crossattn"), given.get("transformer_options") or {}
    options[_SIZES] = None
    if isinstance(context, Tensor) and context.dim() == 3:
        plane = latent.shape[-2:] if isinstance(latent, Tensor) and latent.dim() > 3 else (0, 0)
        options[_SIZES] = (context.shape[1], *plane)
    return executor(*args, **kwargs)


def dense_tokens(options: dict[str, Any], query: Tensor, key: Tensor) -> _prompt.Ranges | None:
    tokens = _prompt.self_attention_tokens(query, key)
    if tokens is None:
        return None
    # In later releases, some blocks say where the image lies.
    image = options.get("img_slice")
    if isinstance(image, (tuple, list)) and len(image) == 2 and image[1] == tokens and image[0] > 0:
        return _prompt.ranges(image[0], _prompt.FIRST, tokens)
    if options.get(_SIZES) is None:
        return None
    length, height, width = options[_SIZES]
    # Wan and the UNets keep the prompt out of their self-attention, which then has whole frames and nothing else.
    if _is_whole_frames(tokens, height, width) and not _is_whole_frames(tokens - length, height, width):
        return None
    return _prompt.ranges(length, _prompt.EITHER, tokens)


def _is_whole_frames(tokens: int, height: int, width: int) -> bool:
    """With patches of 1x1 or 2x2."""
    if height * width == 0:
        return False
    return tokens % (height * width) == 0 or tokens % (((height + 1) // 2) * ((width + 1) // 2)) == 0
