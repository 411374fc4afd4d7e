"""ComfyUI's attention convention, and the override that sends one model's calls to anyattn.

Overrides are plain functions, since ComfyUI deep-copies a model's options.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn.hosts import _adaptive
from anyattn.hosts.comfyui import position, prompt, step_options

SLOT = "optimized_attention_override"

Function = Callable[..., Tensor]


def install(
    transformer_options: dict[str, Any], precision: str | None, tau: float | None, tolerance: float | None
) -> None:
    earlier = transformer_options.get(SLOT)
    step_options.write(transformer_options, (precision, tau, tolerance))
    if earlier is not _override and not hasattr(earlier, "anyattn_chained"):
        transformer_options[SLOT] = _override if earlier is None else _chained(earlier)


def _override(func: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    return _attention(*args, **kwargs)


def _chained(earlier: Function) -> Function:
    """Keeps another node's override, which may change the mathematics, and gives it anyattn as the function to call."""

    def override(func: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        options = kwargs["transformer_options"]

        def built_in(*inner_args: Any, **inner_kwargs: Any) -> Tensor:
            return _attention(*inner_args, **{"transformer_options": options, **inner_kwargs})

        return earlier(built_in, *args, **kwargs)

    override.anyattn_chained = True  # type: ignore[attr-defined]
    return override


def _attention(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _shaped(*_attend(q, k, v, *args, **kwargs))


def _attention_of_containers(q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Tensor:
    # No variable holds the inputs here, so they are freed before `_shaped` copies the output into another layout.
    return _shaped(*_attend(q.take(), k.take(), v.take(), *args, **kwargs))


_override.container_function = _attention_of_containers  # type: ignore[attr-defined]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, bool]:
    """Gives (batch, heads, tokens, head dim), and whether the caller wants that shape."""
    grouped = bool(kwargs.get("enable_gqa"))
    if not skip_reshape:
        head_dim = query.shape[-1] // heads
        query = _split(query, heads, head_dim)
        key = _split(key, key.shape[-1] // head_dim if grouped else heads, head_dim)
        value = _split(value, value.shape[-1] // head_dim if grouped else heads, head_dim)
    if mask is not None:
        # In ComfyUI a 3-d mask is (batch, queries, keys). torch would take its first dimension for the heads.
        mask = mask.unsqueeze(1) if mask.dim() == 3 else mask
        if mask.is_floating_point() and mask.dtype not in (query.dtype, torch.float32):
            mask = mask.float()
    exact = attn_precision == torch.float32 or not kwargs.get("low_precision_attention", True)
    options = kwargs.get("transformer_options") or {}
    position.current.note_call(options)
    precision, tau, tolerance = step_options.EXACT if exact else step_options.read(options)
    has_tolerance = _adaptive.has_tolerance(tolerance, precision)
    output = _adaptive.attend(
        query,
        key,
        value,
        mask,
        dropout_p=0.0,
        is_causal=False,
        scale=kwargs.get("scale"),
        enable_gqa=grouped,
        precision=precision,
        tau=tau,
        tolerance=tolerance,
        dense_tokens=prompt.dense_tokens(options, query, key) if has_tolerance else None,
    )
    return output, skip_output_reshape


def _split(tensor: Tensor, heads: int, head_dim: int) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1, heads, head_dim).transpose(1, 2)


def _shaped(output: Tensor, heads_apart: bool) -> Tensor:
    return output if heads_apart else output.transpose(1, 2).flatten(2)
