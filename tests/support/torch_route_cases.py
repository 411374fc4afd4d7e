"""Small calls with each feature, for tests of the `torch` route and of its derivatives."""

import math

import torch

import anyattn
from anyattn._spec.call import Call, Layout

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def operands(queries=37, keys=45, heads=4, key_heads=4, size=16, value_size=16, batch=2):
    return {
        "query": torch.randn(batch, queries, heads, size).transpose(1, 2),
        "key": torch.randn(batch, key_heads, keys, size),
        "value": torch.randn(batch, key_heads, keys, value_size),
    }


def packed_operands(spare):
    """Three sequences, one with no queries, and `spare` tokens past the last offset."""
    tokens = {"query": (35 + spare, 4, 16), "key": (43 + spare, 2, 16), "value": (43 + spare, 2, 16)}
    offsets = {"cu_seqlens_q": integers(0, 20, 20, 35), "cu_seqlens_k": integers(0, 9, 30, 43)}
    return {name: torch.randn(shape) for name, shape in tokens.items()} | offsets | {"enable_gqa": True}


def holey_mask(*shape):
    mask = torch.rand(shape) < 0.7
    mask[..., 3, :] = False
    return mask


def moved(arguments, device, dtype):
    """Query, key and value take the dtype; biases, slopes and sinks stay fp32."""
    return {
        name: value.to(device, dtype if name in ("query", "key", "value") else value.dtype)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in arguments.items()
    }


def attend(arguments, module=anyattn, **keywords):
    if "cu_seqlens_q" not in arguments:
        return module.attention(**arguments, **keywords)
    rest = arguments | keywords
    leading = [rest.pop(name) for name in ("query", "key", "value", "cu_seqlens_q", "cu_seqlens_k")]
    return module.varlen_attention(*leading, 1, 1, **rest)


def learning(arguments, dtype=None):
    """The same arguments with new leaves for the floating-point tensors, and those leaves."""
    leaves = {
        name: value.detach().to(dtype or value.dtype).requires_grad_()
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    return arguments | leaves, leaves


FEATURES = {
    "plain": operands,
    "causal": lambda: operands() | {"is_causal": True},
    "rows before the first key": lambda: operands(45, 37) | {"is_causal": True, "align": "bottom_right"},
    "grouped": lambda: operands(key_heads=2) | {"enable_gqa": True},
    "odd sizes": lambda: operands(size=5, value_size=12),
    "negative scale": lambda: operands() | {"scale": -0.1},
    "bool mask": lambda: operands() | {"attn_mask": holey_mask(2, 1, 37, 45)},
    "bias": lambda: operands() | {"attn_mask": torch.randn(4, 37, 45).masked_fill(~holey_mask(37, 45), -math.inf)},
    "bias of keys": lambda: operands() | {"attn_mask": torch.randn(2, 1, 1, 45), "is_causal": True},
    "window": lambda: operands() | {"window": (5, 2), "align": "bottom_right"},
    "key_lengths": lambda: operands() | {"key_lengths": integers(0, 31)},
    "softcap": lambda: operands() | {"softcap": 1.5},
    "alibi": lambda: operands(45) | {"alibi_slopes": torch.rand(4)},
    "sinks": lambda: operands() | {"sinks": torch.randn(4)},
    "all": lambda: operands(key_heads=2) | beyond_torch(integers(45, 20)) | {"attn_mask": torch.randn(37, 45)},
    "packed": lambda: packed_operands(spare=2),
    "packed with all": lambda: packed_operands(spare=0) | beyond_torch(integers(7, 21, 13)),
}


def beyond_torch(key_lengths):
    tables = {"key_lengths": key_lengths, "alibi_slopes": torch.rand(len(key_lengths), 4), "sinks": torch.randn(4)}
    return tables | {"enable_gqa": True, "window": (9, 1), "align": "bottom_right", "softcap": 2.0, "return_lse": True}


def fused_kernels(names):
    return [name for name in names if name.startswith("aten::_scaled_dot_product") and "math" not in name]


def described_for_a_gpu(query, key, value, attn_mask=None, scale=0.25):
    mask = None if attn_mask is None else Layout.of(attn_mask)
    layouts = map(Layout.of, (query, key, value))
    return Call(torch.device("cuda"), *layouts, scale, mask, needs_grad=query.requires_grad)
