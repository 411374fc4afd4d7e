"""FlashAttention 3's e4m3 inputs. bf16 holds them exactly, and is the dtype of the original's output.

The descales of Q and K both go to the query, and that of V to the output, so a cache is converted and not scaled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyattn.hosts.stand_ins.calls import Result, refuse
from anyattn.hosts.stand_ins.pages import sequence_of_each

E4M3 = torch.float8_e4m3fn

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of Q, K and V. Each is (sequences, key heads), or None for ones."""


def with_descales(
    attend: Callable[[Tensor], Result], tensors: Sequence[Tensor], descales: Descales, offsets: Tensor | None
) -> Result:
    """`attend` takes the query to use, and must convert K and V to its dtype. `offsets` are those of packed queries."""
    query, key, value = tensors
    named = {"q_descale": descales[0], "k_descale": descales[1], "v_descale": descales[2]}
    if not query.dtype == key.dtype == value.dtype == E4M3:
        if E4M3 in (query.dtype, key.dtype, value.dtype):
            raise TypeError(f"q, k and v are {query.dtype}, {key.dtype} and {value.dtype}; all or none must be {E4M3}")
        refuse("flash_attn_interface", "descales go with inputs of float8_e4m3fn", **named)
        return attend(query)

    shape = (query.shape[0] if offsets is None else offsets.shape[0] - 1, key.shape[-2])
    if query.dim() != (4 if offsets is None else 3) or query.shape[-2] % shape[1]:
        layout = "(batch, tokens, heads, size)" if offsets is None else "(tokens, heads, size)"
        raise ValueError(f"q has shape {tuple(query.shape)}; it must be {layout}, with a multiple of {shape[1]} heads")
    for name, descale in named.items():
        if descale is not None and tuple(descale.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(descale.shape)}; it must be {shape}: (sequences, key heads)")
    rows = (slice(None), None) if offsets is None else sequence_of_each(query, offsets)

    def scaled(tensor: Tensor, *factors: Tensor | None) -> Tensor:
        for factor in factors:
            if factor is not None:
                tensor = tensor.float() * factor.repeat_interleave(query.shape[-2] // shape[1], 1)[rows][..., None]
        return tensor.bfloat16()

    output, lse = attend(scaled(query, *descales[:2]))
    return scaled(output, descales[2]), lse


def widened(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if tensor.dtype == E4M3 else tensor
