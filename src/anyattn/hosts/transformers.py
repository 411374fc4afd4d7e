"""`attn_implementation="anyattn"` for transformers."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from anyattn._core.api import attention

__all__ = ["register"]

_NAME = "anyattn"


def register() -> None:
    """Make `attn_implementation="anyattn"` and `model.set_attn_implementation("anyattn")` work."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    def make_mask(*arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            _check_model(keywords.get("config"))
        return sdpa_mask(*arguments, **keywords)

    AttentionInterface.register(_NAME, _attend)
    # Without this every mask would be None, and padded batches silently wrong.
    AttentionMaskInterface.register(_NAME, make_mask)


def _check_model(config: object) -> None:
    """transformers loads any model under any registered name. One with attention of its own would misread the mask."""
    package, found, family = type(config).__module__.rpartition(".configuration_")
    code = sys.modules.get(f"{package}.modeling_{family}") if found else None
    if code is None or hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        return
    # A model that wraps others, such as a vision and a language model, has no attention at all.
    if any(name.endswith("Attention") for name in vars(code)):
        raise ValueError(
            f'attn_implementation is "{_NAME}", but {family} models do not use transformers\' attention interface; '
            "load the model without it, and use anyattn.patch()"
        )


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    block_indices: Tensor | None = None,
    **_: Any,  # Windows, packing and top-k keys are in the mask already.
) -> tuple[Tensor, None]:
    if block_indices is not None:
        raise ValueError('block_indices is a tensor, which anyattn does not take; use attn_implementation="sdpa"')
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A single query is a decoding step, which sees every key. Otherwise the diagonal is top-left, since the unused
    # slots of a static cache lie at the end. A branch, so that tracing settles a symbolic length.
    causal = False
    if is_causal and attention_mask is None and query.shape[2] > 1:
        causal = True

    given = (query, key, value, _with_bias(attention_mask, position_bias, query.dtype), dropout, causal)
    keywords: dict[str, Any] = {"scale": scaling, "enable_gqa": True, "softcap": softcap, "sinks": s_aux}
    if sinks is None:
        output = attention(*given, **keywords)
    else:
        # A sink for each query, (batch, heads, queries, 1), takes this share of the row.
        output, lse = attention(*given, **keywords, return_lse=True)
        output = (output * torch.sigmoid(lse.unsqueeze(3) - sinks)).to(output.dtype)
    return output.transpose(1, 2).contiguous(), None


def _with_bias(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None:
        mask = bias
    elif bias is not None:
        mask = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
    if mask is not None and mask.is_floating_point() and mask.dtype != dtype:
        return mask.float()
    return mask
