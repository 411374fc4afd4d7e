"""Patterns of block-sparse attention, for video models and for long sequences."""

from anyattn.sparse._adaptive import adaptive_attention
from anyattn.sparse._grid import TileGrid
from anyattn.sparse._video import video_sparse_attention

__all__ = ["TileGrid", "adaptive_attention", "video_sparse_attention"]
