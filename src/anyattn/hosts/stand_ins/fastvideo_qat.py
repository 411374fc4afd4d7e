"""FastVideo's Attn-QAT: the training entry of `fastvideo_kernel`, and `attn_qat_infer`, which comes in its wheel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from anyattn import qat_attention
from anyattn.hosts.stand_ins import calls, sage
from anyattn.sparse._operands import without_autocast


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    sm_scale: float,
    use_qat_qkv_backward: bool = True,
    smooth_k: bool = True,
    warp_specialize: bool = True,
    IS_QAT: bool = True,
    two_level_quant_P: bool = True,
    fake_quant_P: bool = True,
    use_high_prec_o: bool = False,
    smooth_q: bool = False,
    use_global_sf_P: bool = True,
    use_global_sf_QKV: bool = True,
) -> Tensor:
    """The signature has the original's defaults, but only the flags that FastVideo passes are supported with QAT."""
    sm_scale = calls.to_python("sm_scale", sm_scale)
    if not IS_QAT:
        # Nothing is rounded, so the other flags change nothing.
        return calls.heads_first(q, k, v, is_causal=bool(causal), scale=sm_scale)[0]
    for name, given, needed in (
        ("use_qat_qkv_backward", use_qat_qkv_backward, True),
        ("two_level_quant_P", two_level_quant_P, False),
        ("fake_quant_P", fake_quant_P, True),
        ("use_high_prec_o", use_high_prec_o, True),
        ("smooth_q", smooth_q, False),
        ("use_global_sf_P", use_global_sf_P, False),
        ("use_global_sf_QKV", use_global_sf_QKV, False),
    ):
        if bool(given) != needed:
            calls.refuse("attn_qat_train", f"pass {needed}, as FastVideo does", **{name: bool(given)})
    calls.check_ranks(q, k, v, token_axis=2)
    with without_autocast(q):
        if smooth_k:
            k = k - k.detach().mean((0, 1, 2), keepdim=True)
        return qat_attention(q, k, v, is_causal=bool(causal), scale=sm_scale, recipe="fastvideo")


def sageattn_blackwell(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    per_block_mean: bool = True,
    single_level_p_quant: bool = True,
    sm_scale: float | None = None,
    **kwargs: Any,
) -> Tensor:
    return sage.sageattn3_blackwell(q, k, v, attn_mask, is_causal, per_block_mean, sm_scale=sm_scale, **kwargs)
