"""`flash_attn.layers.rotary`: the rotary embedding for packed projections, and as a module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn.hosts.stand_ins import calls
from anyattn.hosts.stand_ins.flash_rotary import apply_rotary, rotate, tables_for

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    axis = -1 if interleaved else -2
    real, imaginary = torch.unflatten(x, -1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-imaginary, real], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Its tables have a row for each token, and may have a batch. It computes in the arguments' dtypes."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cos has shape {tuple(cos.shape)}; it must have at most {x.shape[-1] // 2} pairs")
    cos, sin = (torch.stack([each, each], -1 if interleaved else -2).flatten(-2)[..., None, :] for each in (cos, sin))
    turning, rest = x.split_with_sizes([width, x.shape[-1] - width], -1)
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    keys_start, keys_stop = _keys_in(qkv, num_heads_q)
    for_queries = tables_for(qkv, cos, sin, seqlen_offsets)
    if cos_k is None and sin_k is None:
        return rotate(qkv, *for_queries, bool(interleaved), True, (0, keys_stop))
    for_keys = tables_for(qkv, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, seqlen_offsets)
    qkv = rotate(qkv, *for_queries, bool(interleaved), True, (0, keys_start))
    return rotate(qkv, *for_keys, bool(interleaved), True, (keys_start, keys_stop))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}; it must be (batch, tokens, 2, heads, size)")
    return rotate(kv, *tables_for(kv, cos, sin, seqlen_offsets), bool(interleaved), True, (0, 1))


def _keys_in(qkv: Tensor, heads: int | None) -> tuple[int, int]:
    """Where the keys start and stop in dimension 2."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        return 1, 2
    if qkv.dim() == 4 and heads is not None and 0 <= heads <= qkv.shape[2] and (qkv.shape[2] - heads) % 2 == 0:
        return heads, (qkv.shape[2] + heads) // 2
    raise ValueError(
        f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {heads}; it must be (batch, tokens, 3, heads, size) or "
        "(batch, tokens, num_heads_q + 2 x key heads, size)"
    )


class RotaryEmbedding(torch.nn.Module):
    """With `scale_base` it is xPos. The private names are the original's too, since models' subclasses use them."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,  # Models that were written for older releases pass it.
    ) -> None:
        super().__init__()
        if not pos_idx_in_fp32:
            calls.refuse("RotaryEmbedding", "its positions are always fp32", pos_idx_in_fp32=False)
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = True
        decay = None if scale_base is None else (self._channels(device) / dim + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates in place. With `kv`, `qkv` holds only the queries."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        if self._cos_cached is None:
            raise ValueError("max_seqlen is None; with a tensor as seqlen_offset it must say how far positions go")
        for_queries = self._cos_cached, self._sin_cached
        cos_k, sin_k = (None, None) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_queries, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        for_keys = for_queries if cos_k is None or sin_k is None else (cos_k, sin_k)
        query = apply_rotary_emb(qkv, *for_queries, self.interleaved, True, seqlen_offset)
        return query, apply_rotary_emb_kv_(kv, *for_keys, self.interleaved, seqlen_offset)

    def _channels(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._channels(device) / self.dim).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        kept = self._cos_cached
        fits = kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype)
        # Autograd cannot save a table that was made in inference mode.
        if fits and (torch.compiler.is_compiling() or not (torch.is_grad_enabled() and kept.is_inference())):
            return
        # Casting the model to 16 bits rounds the buffer, and that error would grow with the position.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)
            cos, sin = cos * decay, sin * decay
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)
