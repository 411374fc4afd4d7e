"""Patterns of block-sparse attention, for video models and for long sequences."""

from anyattn.sparse._adaptive import adaptive_attention
from anyattn.sparse._grid import TileGrid
from anyattn.sparse._video import video_sparse_attention
from anyattn.sparse.sliding import sliding_tile_blocks

__all__ = ["TileGrid", "adaptive_attention", "sliding_tile_blocks", "video_sparse_attention"]
