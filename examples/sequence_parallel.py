"""Trains one causal attention layer on a sequence that is split among the ranks, with each method in turn.

    torchrun --standalone --nproc-per-node=2 examples/sequence_parallel.py

With a GPU for each process it uses NCCL, and otherwise the CPU and gloo.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

from anyattn.distributed import ring_attention, ulysses_attention

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

# The ranks need not divide the length or the heads.
length, heads, head_dim = 32_761 if on_gpus else 251, 3, 64

for attention in (ulysses_attention, ring_attention):
    torch.manual_seed(0)
    projection = nn.Linear(heads * head_dim, 3 * heads * head_dim).to(device)
    tokens = (
        torch.randn(1, length, heads * head_dim).tensor_split(dist.get_world_size(), dim=1)[dist.get_rank()].to(device)
    )

    losses = []
    for _ in range(4):
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpus):
            query, key, value = projection(tokens).unflatten(2, (3, heads, head_dim)).permute(2, 0, 3, 1, 4)
            output = attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        # This rank's part of the mean over the whole sequence. The parts, and so their gradients, add up.
        loss = (output - tokens).square().sum() / (length * heads * head_dim)
        gradients = torch.autograd.grad(loss, list(projection.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(projection.parameters(), gradients, strict=True):
                dist.all_reduce(gradient)
                parameter.sub_(gradient, alpha=20)
            dist.all_reduce(loss)
        losses.append(f"{loss.item():.4f}")

    if dist.get_rank() == 0:
        print(f"{attention.__name__} losses:", *losses)

dist.destroy_process_group()
