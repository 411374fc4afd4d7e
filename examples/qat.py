"""Fine-tunes a layer for 4-bit attention, and then serves it. It runs on any device."""

import torch

import anyattn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class SelfAttention(torch.nn.Module):
    def __init__(self, heads=2, head_dim=64):
        super().__init__()
        self.heads = heads
        self.project = torch.nn.Linear(heads * head_dim, 3 * heads * head_dim)

    def forward(self, tokens):
        query, key, value = self.project(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.training:
            output = anyattn.qat_attention(query, key, value)
        else:
            output = anyattn.attention(query, key, value, precision="fp4")
        return output.transpose(1, 2).flatten(2)


layer, tokens = SelfAttention().to(device), torch.randn(2, 96, 128, device=device)
optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
for step in range(21):
    loss = torch.nn.functional.mse_loss(layer(tokens), tokens)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

with torch.no_grad():
    print(f"served: loss {torch.nn.functional.mse_loss(layer.eval()(tokens), tokens).item():.3f}")
