"""`nn.MultiheadAttention.forward` under `patch`.

torch's `multi_head_attention_forward` is one opaque node to `torch.compile`, so a compiled model would not notice a
patch or its undoing. It also turns bool masks into floats, and expands the merged masks to every head.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from anyattn.hosts import _sdpa

_torch_forward = nn.MultiheadAttention.forward


def switch_fast_path_off() -> None:
    # A layer compiled earlier has a guard on this flag, and none on `forward`. The guard tells 0 from False, so 0
    # forces a recompile even if the fast path was already off.
    torch.backends.mha.set_fastpath_enabled(0)  # type: ignore[arg-type]


def forward(
    self: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    given = (self, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
    if not _sdpa.state.patched:
        return _torch_forward(*given)
    if query.is_nested:
        # Only torch's fast path takes nested tensors.
        torch.backends.mha.set_fastpath_enabled(True)
        try:
            return _torch_forward(*given)
        finally:
            switch_fast_path_off()
    # `need_weights` asks for the whole score matrix, which torch builds. A malformed call gets torch's own error.
    if need_weights or not _is_well_formed(self, query, key, value, key_padding_mask, attn_mask, is_causal):
        return _torch_forward(*given)

    batched = query.dim() == 3
    query, key, value = [_in_heads(self, projected) for projected in _project(self, query, key, value)]
    keys = key.shape[2]
    key, value = _with_extra_token(self, key, self.bias_k), _with_extra_token(self, value, self.bias_v)
    dropout_p = self.dropout if self.training else 0.0
    if is_causal and key_padding_mask is not None:
        # With a padding mask, torch ignores the `is_causal` hint and uses `attn_mask`. The hint is kept only where
        # the two must agree (a square call) and a kernel can combine it with the padding (inference, no dropout).
        is_causal = False
        if query.shape[2] == keys == key.shape[2] and not query.requires_grad and dropout_p == 0:
            is_causal = True
    mask = _one_mask(None if is_causal else attn_mask, key_padding_mask, query, key.shape[2] - keys)

    output = _sdpa.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal)
    output = output.transpose(1, 2) if self.batch_first or not batched else output.permute(2, 0, 1, 3)
    output = functional.linear(output.flatten(2), self.out_proj.weight, self.out_proj.bias)
    return output if batched else output.squeeze(0), None


# TorchScript compiles the source of `__wrapped__`, but resolves its globals in this module, so they are copied here.
forward.__wrapped__ = _torch_forward  # type: ignore[attr-defined]
globals().update({name: item for name, item in _torch_forward.__globals__.items() if name not in globals()})


def _is_well_formed(
    layer: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
) -> bool:
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        return False
    tokens = 1 if layer.batch_first and query.dim() == 3 else 0
    queries, keys = query.shape[tokens], key.shape[tokens]
    batch = query.shape[1 - tokens] if query.dim() == 3 else 1
    if query.dim() == 3 and key.shape[1 - tokens] != batch:
        return False
    if padding is not None and not _is_mask(padding, (batch, keys) if query.dim() == 3 else (keys,)):
        return False
    if mask is None:
        return not is_causal
    return _is_mask(mask, (queries, keys) if mask.dim() == 2 else (batch * layer.num_heads, queries, keys))


def _is_mask(mask: Tensor, shape: tuple[int, ...]) -> bool:
    return tuple(mask.shape) == shape and (mask.dtype == torch.bool or mask.is_floating_point())


def _project(layer: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    weights: tuple[Tensor, ...]
    if layer.in_proj_weight is None:
        weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
    elif query is key and key is value:
        return functional.linear(query, layer.in_proj_weight, layer.in_proj_bias).chunk(3, -1)
    else:
        weights = layer.in_proj_weight.chunk(3)
    biases = (None, None, None) if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    return tuple([functional.linear(tokens, weights[at], biases[at]) for at, tokens in enumerate((query, key, value))])


def _in_heads(layer: nn.MultiheadAttention, projected: Tensor) -> Tensor:
    """Views a projection as (batch, heads, tokens, head dim)."""
    split = projected.view(*projected.shape[:-1], layer.num_heads, layer.head_dim)
    if projected.dim() == 2:
        return split.transpose(0, 1).unsqueeze(0)
    return split.transpose(1, 2) if layer.batch_first else split.permute(1, 2, 0, 3)


def _with_extra_token(layer: nn.MultiheadAttention, operand: Tensor, learnt: Tensor | None) -> Tensor:
    """Appends the learnt token of `add_bias_kv`, and then the zero token of `add_zero_attn`."""
    if learnt is not None:
        token = learnt.view(1, layer.num_heads, 1, layer.head_dim).expand(operand.shape[0], -1, -1, -1)
        operand = torch.cat([operand, token], 2)
    return functional.pad(operand, (0, 0, 0, 1)) if layer.add_zero_attn else operand


def _one_mask(mask: Tensor | None, padding: Tensor | None, query: Tensor, extra_keys: int) -> Tensor | None:
    """Merges the layer's two masks, in which True hides a key, into an `attn_mask`, in which True shows it."""
    batch, heads = query.shape[:2]
    if mask is not None and mask.dim() == 3:
        mask = mask.reshape(batch, heads, *mask.shape[1:])
    if padding is not None:
        padding = padding.reshape(batch, 1, 1, padding.shape[-1])
        mask = padding if mask is None else _both(mask, padding)
    if mask is None:
        return None
    if extra_keys:
        mask = functional.pad(mask, (0, extra_keys))
    return ~mask if mask.dtype == torch.bool else mask


def _both(one: Tensor, other: Tensor) -> Tensor:
    if one.dtype == torch.bool:
        return one | other if other.dtype == torch.bool else torch.where(one, -math.inf, other)
    return torch.where(other, -math.inf, one) if other.dtype == torch.bool else one + other
