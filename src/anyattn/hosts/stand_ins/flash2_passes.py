"""FlashAttention 2's private forward and backward passes, which context parallelism calls outside autograd."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._compat import forward_grad_mode
from anyattn.hosts.stand_ins import replay
from anyattn.hosts.stand_ins.calls import refuse
from anyattn.hosts.stand_ins.flash2 import lse_as_v2
from anyattn.hosts.stand_ins.flash_calls import attend, keywords

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

_NO_REPLAY = "anyattn cannot repeat a dropout pattern here, so use flash_attn_func and autograd"


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    options = keywords(softmax_scale, causal, (window_size_left, window_size_right), softcap, True)
    return _forward((q, k, v), (), dropout_p, {**options, "alibi_slopes": alibi_slopes})


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:
    refuse("_flash_attn_varlen_forward", "leave the padding out of k and v", leftpad_k=leftpad_k)
    options = keywords(softmax_scale, causal, (window_size_left, window_size_right), softcap, True)
    varlen_args = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = {**options, "alibi_slopes": alibi_slopes, "key_lengths": seqused_k}
    if block_table is not None:
        q, k, v, options = q.detach(), k.detach(), v.detach(), {**options, "page_table": block_table}
    output, lse, *placeholders = _forward((q, k, v), varlen_args, dropout_p, options)
    if zero_tensors:
        # The original clears the LSE to -inf, which stays in the rows outside every sequence.
        places = torch.arange(q.shape[0], device=q.device)
        lse = lse.masked_fill((places < cu_seqlens_q[0]) | (places >= cu_seqlens_q[-1]), -math.inf)
    return output, lse, *placeholders


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    options = keywords(softmax_scale, causal, (window_size_left, window_size_right), softcap, True, deterministic)
    return _backward((q, k, v), (), dropout_p, alibi_slopes, options, (dout, out, softmax_lse), (dq, dk, dv))


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    options = keywords(softmax_scale, causal, (window_size_left, window_size_right), softcap, True, deterministic)
    varlen_args = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _backward((q, k, v), varlen_args, dropout_p, alibi_slopes, options, (dout, out, softmax_lse), (dq, dk, dv))


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _forward(
    tensors: Sequence[Tensor], varlen_args: Sequence[Any], dropout_p: float, options: dict[str, Any]
) -> tuple[Tensor, ...]:
    """The output, the LSE, and placeholders for the dropout's pattern and state."""
    refuse("flash_attn's private passes", _NO_REPLAY, dropout_p=dropout_p or None)
    # As inside an autograd function, so that the output suits a backward pass.
    with contextlib.nullcontext() if torch.compiler.is_compiling() else forward_grad_mode(False):
        output, lse = attend(tensors, varlen_args, options)
    return output, lse_as_v2(lse), output.new_empty(0), output.new_zeros(2, dtype=torch.int64)


def _backward(
    tensors: Sequence[Tensor],
    varlen_args: Sequence[Any],
    dropout_p: float,
    slopes: Tensor | None,
    options: dict[str, Any],
    saved: tuple[Tensor, Tensor, Tensor],
    destinations: Sequence[Tensor | None],
) -> Tensor:
    """Fills the destinations, and returns each row's dot product of the output and its gradient."""
    refuse("flash_attn's private passes", _NO_REPLAY, dropout_p=dropout_p or None)
    options = {**options, "alibi_slopes": slopes, "precision": "exact"}
    token_axis = 0 if varlen_args else 1
    gradients = replay.gradients(lambda *leaves: attend(leaves, varlen_args, options), tensors, *saved, token_axis)
    with torch.no_grad():
        for destination, gradient in zip(destinations, gradients, strict=True):
            if destination is not None:
                destination.copy_(gradient)
        return (saved[0].float() * saved[1].float()).sum(-1).movedim(token_axis, -1)
