"""Code written for SageAttention, xformers and flash_attn runs with none of them installed."""

import torch

import anyattn

# Before the imports, and before those of any model or library that looks for these packages.
anyattn.stand_in("sageattention", "xformers", "flash_attn")

from flash_attn import flash_attn_func  # noqa: E402
from sageattention import sageattn  # noqa: E402
from xformers.ops import LowerTriangularMask, memory_efficient_attention  # noqa: E402

device, dtype, tokens = ("cuda", torch.float16, 8192) if torch.cuda.is_available() else ("cpu", torch.float32, 256)
query, key, value = torch.randn(3, 1, tokens, 8, 128, device=device, dtype=dtype)

heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
exact = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2).float()

outputs = {
    "sageattention (fp8)": sageattn(query, key, value, tensor_layout="NHD", is_causal=True),
    "xformers (exact)": memory_efficient_attention(query, key, value, LowerTriangularMask()),
    "flash_attn (the setting)": flash_attn_func(query, key, value, causal=True),
}
for name, output in outputs.items():
    print(f"{name}: relative error {(output - exact).norm() / exact.norm():.5f}")
