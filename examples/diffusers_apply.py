"""fp8 attention for one model of diffusers. Its weights are random, so that nothing is downloaded.

With a real pipeline, the model is `pipe.transformer` or `pipe.unet`.
"""

import torch
from diffusers import WanTransformer3DModel

import anyattn

device = "cuda" if torch.cuda.is_available() else "cpu"
frames, side = (8, 64) if device == "cuda" else (2, 16)

model = WanTransformer3DModel(num_attention_heads=2, text_dim=64, ffn_dim=256, num_layers=2).to(device).eval()
latent = torch.randn(1, 16, frames, side, side, device=device)
step, prompt = torch.tensor([500], device=device), torch.randn(1, 32, 64, device=device)

with torch.no_grad():
    exact = model(latent, step, prompt).sample
    handle = anyattn.hosts.diffusers.apply(model, precision="fp8")
    with anyattn.audit() as audit:
        output = model(latent, step, prompt).sample
    handle.undo()

print(audit)
print(f"The output differs from torch's by {(output - exact).norm() / exact.norm():.3%}.")
