"""A model of plain torch under `patch`, with an audit of what ran where and which calls still build score matrices."""

import torch
from torch import nn

import anyattn

device = "cuda" if torch.cuda.is_available() else "cpu"
length = 8192 if device == "cuda" else 256

layer = nn.TransformerEncoderLayer(256, 2, batch_first=True, device=device)
encoder = nn.TransformerEncoder(layer, 2).eval()
pooling = nn.MultiheadAttention(256, 2, batch_first=True, device=device).eval()
tokens = torch.randn(2, length, 256, device=device)
padding = torch.arange(length, device=device) >= torch.tensor([[length], [length // 2]], device=device)

with torch.no_grad(), anyattn.patch(precision="fp8"), anyattn.audit(measure_error=True) as audit:
    features = encoder(tokens, src_key_padding_mask=padding)
    # need_weights is True unless the caller says otherwise, so this call builds the whole score matrix.
    pooling(features, features, features, padding)

print(audit)
