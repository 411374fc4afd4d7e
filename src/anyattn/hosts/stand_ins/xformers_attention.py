"""xformers' attention functions. They always run exact, since hosts use xformers whenever it imports, even in VAEs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn.hosts.stand_ins import calls, replay
from anyattn.hosts.stand_ins.xformers_bias import AttentionBias, LowerTriangularMaskWithTensorBias, Packed
from anyattn.hosts.stand_ins.xformers_paged import Paged

__all__ = [
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
]

Bias = Tensor | AttentionBias | None

_NO_REPLAY = "anyattn cannot repeat a dropout pattern here, so use memory_efficient_attention and autograd"


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    return _attend((query, key, value), attn_bias, p, scale, output_dtype, return_lse=False)[0]


memory_efficient_attention_forward = torch.no_grad()(memory_efficient_attention)
memory_efficient_attention_forward.__qualname__ = "memory_efficient_attention_forward"  # For pickle.


@torch.no_grad()
def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    calls.refuse("memory_efficient_attention_forward_requires_grad", _NO_REPLAY, p=p or None)
    return _attend((query, key, value), attn_bias, p, scale, output_dtype, return_lse=True)


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
) -> tuple[Tensor, ...]:
    calls.refuse("memory_efficient_attention_backward", _NO_REPLAY, p=p or None)

    def forward(*leaves: Tensor) -> calls.Result:
        return _attend(leaves, attn_bias, p, scale, None, return_lse=True)

    return replay.gradients(forward, (query, key, value), grad, output, lse, token_axis=1)


def _attend(
    tensors: tuple[Tensor, ...], bias: Bias, p: float, scale: float | None, dtype: torch.dtype | None, return_lse: bool
) -> calls.Result:
    query, key, value = tensors
    _check(query, key, value)
    heads = tuple(query.shape[2:-1])
    p, scale = calls.to_python("p", p), calls.to_python("scale", scale)
    keywords: dict[str, Any] = {"dropout_p": p, "scale": scale, "precision": "exact", "return_lse": return_lse}
    if isinstance(bias, AttentionBias):
        left, right, align = bias._band()
        keywords.update(
            window=None if left is None and right is None else calls.to_python("window", (left, right)), align=align
        )
    elif bias is not None and not isinstance(bias, Tensor):
        # The original's error for a call that it has no kernel for, which callers catch.
        raise NotImplementedError(f"attn_bias is a {type(bias).__name__}, which anyattn's stand-in does not take")
    added = bias._bias if isinstance(bias, LowerTriangularMaskWithTensorBias) else bias
    if isinstance(added, Tensor):
        keywords["attn_mask"] = _as_mask(added, (query.shape[0], *heads, query.shape[1], key.shape[1]))

    if isinstance(bias, Packed):
        output, lse = _attend_varlen(query, key, value, bias, keywords)
    elif isinstance(bias, Paged):
        if query.shape[0] != 1:
            raise ValueError(f"query has shape {tuple(query.shape)}; for a paged mask its batch must be 1")
        output, lse = bias._attend(_one_head_axis(query)[0], _shared_once(key)[0], _shared_once(value)[0], keywords)
    else:
        output, lse = calls.tokens_first(_one_head_axis(query), _shared_once(key), _shared_once(value), **keywords)
    output = output.reshape(*query.shape[:-1], value.shape[-1]).contiguous()
    if lse is not None:
        lse = lse.reshape(query.shape[0], *heads, query.shape[1])
    return (output if dtype is None else output.to(dtype)), lse


def _attend_varlen(query: Tensor, key: Tensor, value: Tensor, bias: Packed, keywords: dict[str, Any]) -> calls.Result:
    queries, keys, device = bias.q_seqinfo, bias.k_seqinfo, query.device
    queries.check("query", query)
    keys.check("key", key)
    return calls.varlen(
        _one_head_axis(query).squeeze(0),
        _shared_once(key).squeeze(0),
        _shared_once(value).squeeze(0),
        queries.seqstart.to(device),
        keys.seqstart.to(device),
        queries.max_seqlen,
        keys.max_seqlen,
        key_lengths=None if keys.seqlen is None else keys.seqlen.to(device),
        **keywords,
    )


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Nothing broadcasts in xformers, and these faults are all `ValueError`s there."""
    if not 3 <= query.dim() <= 5:
        raise ValueError(f"query has shape {tuple(query.shape)}; it must be (batch, tokens, [[groups,] heads,] size)")
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dim() != query.dim() or tensor.shape[0] != query.shape[0] or tensor.shape[2:-1] != query.shape[2:-1]:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; it must have the batch and heads of query, "
                f"{tuple(query.shape)}: expand shared heads"
            )
        if tensor.dtype != query.dtype:
            raise ValueError(f"{name} has dtype {tensor.dtype}; it must have the query's, {query.dtype}")


def _as_mask(bias: Tensor, scores: tuple[int, ...]) -> Tensor:
    if tuple(bias.shape) != scores:
        raise ValueError(f"attn_bias has shape {tuple(bias.shape)}; it must be {scores}: expand it")
    return bias.unsqueeze(1) if bias.dim() == 3 else bias.flatten(1, -3)


def _one_head_axis(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor.flatten(2, -2)


def _shared_once(tensor: Tensor) -> Tensor:
    """Undoes the `expand` that xformers' callers use for GQA, unless each repeated head needs its own gradient."""
    if tensor.dim() > 3 and tensor.stride(-2) == 0 and not (tensor.requires_grad and torch.is_grad_enabled()):
        tensor = tensor[..., :1, :]
    return _one_head_axis(tensor)
