"""SageAttention 2 and 3. Their tuning options are ignored: anyattn picks its scales, and always smooths K."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from anyattn._spec.blocks import tiles_in
from anyattn.hosts.stand_ins import calls

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

_TILE = 128

# The originals ignore unknown keywords. These, from other libraries, would change the result, so they are refused.
_FOREIGN = (
    *("mask", "attention_mask", "key_padding_mask", "attn_bias", "bias"),
    *("causal", "window", "window_size", "softcap", "alibi_slopes", "sinks"),
)


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    attn_mask: Tensor | None = None,  # ComfyUI passes masks only if it finds this name in the signature.
    **kwargs: Any,
) -> Any:
    return _attend("fp8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, {**kwargs, "attn_mask": attn_mask})


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return _attend("int8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, {**kwargs, "attn_mask": attn_mask})


def _cuda_function(name: str, precision: str, accumulator: str) -> Any:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tensor_layout: str = "HND",
        is_causal: bool = False,
        qk_quant_gran: str = "per_thread",
        sm_scale: float | None = None,
        pv_accum_dtype: str = accumulator,
        smooth_k: bool = True,
        smooth_v: bool = False,
        return_lse: bool = False,
        **kwargs: Any,
    ) -> Any:
        return _attend(precision, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, kwargs)

    function.__name__ = function.__qualname__ = name
    return function


sageattn_qk_int8_pv_fp16_cuda = _cuda_function("sageattn_qk_int8_pv_fp16_cuda", "int8", "fp32")
sageattn_qk_int8_pv_fp8_cuda = _cuda_function("sageattn_qk_int8_pv_fp8_cuda", "fp8", "fp32+fp16")


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return _attend("fp8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """It is `int8`, since the original multiplies P by V in 16 bits. A mask is over all the packed tokens."""
    calls.refuse("sageattn_varlen", "anyattn.varlen_attention has it", return_lse=kwargs.get("return_lse") or None)
    mask = kwargs.get("attn_mask")
    if mask is None:
        keywords = _keywords("int8", is_causal, sm_scale, kwargs)
        return calls.varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **keywords)[0]
    query_sequence, query_place = _locate(q.shape[0], cu_seqlens_q)
    key_sequence, key_place = _locate(k.shape[0], cu_seqlens_k)
    visible = (query_sequence[:, None] == key_sequence) & (key_sequence > 0) & (key_sequence < len(cu_seqlens_k))
    if is_causal:
        visible = visible & (query_place[:, None] >= key_place)
    mask = mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)
    keywords = _keywords("int8", False, sm_scale, kwargs)
    return calls.tokens_first(q[None], k[None], v[None], attn_mask=mask, **keywords)[0][0]


def sageattn3_blackwell(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    per_block_mean: bool = True,
    **kwargs: Any,
) -> Tensor:
    calls.refuse("sageattn3_blackwell", "anyattn.attention has it", return_lse=kwargs.get("return_lse") or None)
    layout, extras = kwargs.get("tensor_layout", "HND"), {**kwargs, "attn_mask": attn_mask}
    output: Tensor = _attend("fp4", q, k, v, layout, is_causal, kwargs.get("sm_scale"), False, extras, padded=True)
    return output.contiguous()


def _attend(
    precision: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: str,
    is_causal: bool,
    scale: float | None,
    return_lse: bool,
    extras: dict[str, Any],
    padded: bool = False,
) -> Any:
    if not isinstance(layout, str) or layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout is {layout!r}; it must be 'HND' or 'NHD'")
    call = calls.heads_first if layout == "HND" else calls.tokens_first
    keywords = _keywords(precision, is_causal, scale, extras)
    keywords["dense_tokens"] = calls.to_python("dense_tokens", extras.get("dense_tokens"))
    if padded and is_causal:
        keywords.update(_padded_diagonal(query, key, value, token_axis=2 if layout == "HND" else 1))
    output, lse = call(query, key, value, attn_mask=extras.get("attn_mask"), return_lse=bool(return_lse), **keywords)
    return (output, lse) if return_lse else output


def _padded_diagonal(query: Tensor, key: Tensor, value: Tensor, token_axis: int) -> dict[str, Any]:
    """SageAttention 3 pads Q and K to whole tiles, and then aligns its causal diagonal to the bottom right."""
    calls.check_ranks(query, key, value, token_axis)
    queries, keys = query.shape[token_axis], key.shape[token_axis]
    shift = (tiles_in(keys, _TILE) - tiles_in(queries, _TILE)) * _TILE
    # From head dim 256 on, the original calls torch, which is top-left.
    if shift == 0 or query.shape[3] >= 256:
        return {}
    visible_keys = max(queries + shift, 0)  # For the last query.
    if visible_keys > keys:
        return {"align": "bottom_right", "is_causal": False, "window": (None, visible_keys - keys)}
    lengths = (
        None
        if visible_keys == keys
        else torch.full((key.shape[0],), visible_keys, dtype=torch.int32, device=key.device)
    )
    return {"align": "bottom_right", "key_lengths": lengths}


def _keywords(precision: str, is_causal: bool, scale: float | None, extras: dict[str, Any]) -> dict[str, Any]:
    """Also accepts `scale` and `softmax_scale`, since many programs call Sage as they call torch or flash_attn."""
    for name in extras:
        if name in _FOREIGN and not _is_neutral(name, extras[name]):
            calls.refuse("SageAttention", "use attn_mask, is_causal or anyattn.attention", **{name: extras[name]})
    scale = calls.to_python("sm_scale", scale)
    for name in ("scale", "softmax_scale"):
        other = calls.to_python(name, extras.get(name))
        if scale is None:
            scale = other
        elif other is not None and other != scale:
            raise ValueError(f"{name} is {other}, but the scale is also given as {scale}; pass only sm_scale")
    dropout_p = calls.to_python("dropout_p", extras.get("dropout_p")) or 0.0
    return {
        "precision": precision,
        "is_causal": bool(is_causal),
        "scale": scale,
        "dropout_p": dropout_p,
        "tolerance": calls.to_python("tolerance", extras.get("tolerance")),
    }


def _is_neutral(name: str, value: Any) -> bool:
    if name in ("causal", "window", "window_size", "softcap") or not isinstance(value, Tensor):
        value = calls.to_python(name, value)
    if isinstance(value, (tuple, list)):
        return tuple(value) == (-1, -1)
    return not isinstance(value, Tensor) and not value


def _locate(tokens: int, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, counted from 1, and its place in it."""
    positions = torch.arange(tokens, device=offsets.device)
    sequence = torch.bucketize(positions, offsets.long(), right=True)
    return sequence, positions - offsets[sequence - 1]
