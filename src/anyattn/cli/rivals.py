"""Other attention libraries, each behind one call on (batch, heads, tokens, head dim)."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import _anyattn_site
from anyattn.cli.inputs import Inputs


def torch_attention(inputs: Inputs, causal: bool) -> torch.Tensor:
    query, key, value = inputs
    return scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=query.shape[1] != key.shape[1])


def torch_flash_attention(inputs: Inputs, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return torch_attention(inputs, causal)


def _sage(library: ModuleType, inputs: Inputs, causal: bool) -> torch.Tensor:
    output: torch.Tensor = library.sageattn(*inputs, tensor_layout="HND", is_causal=causal)
    return output


def _flash(library: ModuleType, inputs: Inputs, causal: bool) -> torch.Tensor:
    if causal and inputs[0].shape[2] != inputs[1].shape[2]:
        raise NotImplementedError("its causal diagonal starts at the bottom right, and torch's at the top left")
    result = library.flash_attn_func(*(tensor.transpose(1, 2) for tensor in inputs), causal=causal)
    # Early builds of version 3 always add the LSE.
    output: torch.Tensor = result[0] if isinstance(result, tuple) else result
    return output.transpose(1, 2)


def _xformers(library: ModuleType, inputs: Inputs, causal: bool) -> torch.Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
    key_heads, group = key.shape[2], query.shape[2] // key.shape[2]
    if group > 1:
        query = query.unflatten(2, (key_heads, group))
        key, value = (tensor.unsqueeze(3).expand(-1, -1, -1, group, -1) for tensor in (key, value))
    bias = library.LowerTriangularMask() if causal else None
    output: torch.Tensor = library.memory_efficient_attention(query, key, value, attn_bias=bias)
    return output.flatten(2, -2).transpose(1, 2)


def _comfy_kitchen(library: ModuleType, inputs: Inputs, causal: bool) -> torch.Tensor:
    if causal:
        raise NotImplementedError("it has no causal option")
    output: torch.Tensor = library.int8_attention(*inputs)
    return output


class _Library(NamedTuple):
    module: str
    attend: Callable[[ModuleType, Inputs, bool], torch.Tensor]


LIBRARIES = {
    "sageattention": _Library("sageattention", _sage),
    "flash-attn": _Library("flash_attn", _flash),
    "flash-attn-3": _Library("flash_attn_interface", _flash),
    "xformers": _Library("xformers.ops", _xformers),
    "comfy-kitchen": _Library("comfy_kitchen", _comfy_kitchen),
}

Attend = Callable[[Inputs, bool], torch.Tensor]


def load(name: str) -> Attend | None:
    """A rival's call, or None if it is not installed. One that is installed but broken raises."""
    if name == "torch-flash":
        return torch_flash_attention
    # A lasting stand-in would be timed under its original's name.
    for hook in _anyattn_site.hooks():
        sys.meta_path.remove(hook)
    module, attend = LIBRARIES[name]
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name == package:
            return None
        raise
    library = importlib.import_module(module)
    return lambda inputs, causal: attend(library, inputs, causal)
