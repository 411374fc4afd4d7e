"""Attention over a sequence that is split among the ranks of a `torch.distributed` group."""

from anyattn.distributed._ring import ring_attention
from anyattn.distributed._ulysses import ulysses_attention

__all__ = ["ring_attention", "ulysses_attention"]
