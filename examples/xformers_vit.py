"""An fp32 ViT that is written for xformers and knows nothing of anyattn. It needs no xformers when run like this:

anyattn run --stand-in xformers --audit examples/xformers_vit.py
"""

import torch
from torch import nn
from xformers.ops import fmha, memory_efficient_attention, unbind


class Block(nn.Module):
    def __init__(self, width=64, heads=2):
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, tokens, bias):
        query, key, value = unbind(self.to_qkv(tokens).unflatten(2, (3, self.heads, -1)), 2)
        tokens = tokens + self.mix(memory_efficient_attention(query, key, value, attn_bias=bias).flatten(2))
        return tokens + self.mlp(tokens)


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 64, 8, stride=8)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, batches):
        """Batches of images of different sizes go through together, packed end to end."""
        bias, tokens = fmha.BlockDiagonalMask.from_tensor_list([self.patches(each).flatten(2).mT for each in batches])
        for block in self.blocks:
            tokens = block(tokens, bias)
        return torch.cat([part.mean(1) for part in bias.split(tokens)])


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = ViT().to(device)
images = [torch.randn(2, 3, 64, 64, device=device), torch.randn(3, 3, 32, 32, device=device)]
loss = model(images).square().sum()
loss.backward()
print(f"loss {loss:.6f} gradient {model.blocks[0].to_qkv[1].weight.grad.norm():.6f}")
