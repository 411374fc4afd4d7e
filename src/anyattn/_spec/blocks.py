"""A block-sparse pattern: for each tile of queries, the list of the key tiles that it sees."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

TILE_SIZES = (64, 128, 256)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class Blocks:
    """Which key tiles each query tile sees. Tiles are runs of `size` tokens, and the last may be short.

    The tensors hold integers and lie on the query's device. They are not copied, and each call reads them on that
    device. If a count is outside 0..width, a listed index is outside the key tiles, or a size is outside 0..`size`,
    the output of the query tiles concerned is NaN.

    Args:
        indices: (..., query tiles, width) key tiles, in any order. One that is listed twice counts once. The leading
            dimensions broadcast to the batch and the query's heads.
        counts: (..., query tiles): how many entries of each list are valid. The rest are never read.
        size: 64, 128 or 256 tokens, for queries and keys alike.
        key_sizes: (key tiles,): the valid tokens at the front of each tile. The rest are padding and may hold anything.
        query_sizes: (query tiles,): the same for queries. A padded query sees no key.

    Raises:
        TypeError: A table is not a tensor of integers, or `size` is not an integer.
        ValueError: A table has the wrong shape, or `size` is not 64, 128 or 256.

    Example:
        Query tile 0 sees key tile 0, and query tile 1 sees key tiles 0 and 1.

        >>> import torch, anyattn
        >>> blocks = anyattn.Blocks(torch.tensor([[0, 0], [0, 1]]), counts=torch.tensor([1, 2]), size=64)
        >>> query = torch.randn(1, 4, 128, 64)
        >>> anyattn.attention(query, query, query, blocks=blocks).shape
        torch.Size([1, 4, 128, 64])
    """

    def __init__(
        self,
        indices: Tensor,
        counts: Tensor,
        *,
        size: int = 64,
        key_sizes: Tensor | None = None,
        query_sizes: Tensor | None = None,
    ) -> None:
        self.indices = indices
        self.counts = counts
        self.size = check_tile_size(size)
        self.key_sizes = key_sizes
        self.query_sizes = query_sizes
        # The number of key tiles, for calls to check. Lists do not imply it, so only `from_mask` and the like set it.
        self._key_tiles: int | None = None
        check_lists(indices, counts, key_sizes, query_sizes)

    @classmethod
    def from_mask(
        cls, mask: Tensor, *, size: int = 64, key_sizes: Tensor | None = None, query_sizes: Tensor | None = None
    ) -> Blocks:
        """The lists of a bool mask of (..., query tiles, key tiles), where True lets a query tile see a key tile.

        It does not synchronize with the GPU, so each list is as wide as there are key tiles.

        Raises:
            TypeError: `mask` is not a bool tensor.
            ValueError: `mask` has fewer than two dimensions. The other arguments are checked as in `Blocks`.

        Example:
            >>> import torch, anyattn
            >>> anyattn.Blocks.from_mask(torch.ones(3, 3, dtype=torch.bool).tril()).counts.tolist()
            [1, 2, 3]
        """
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask is a {type(mask).__name__}; it must be a torch.Tensor")
        if mask.dtype != torch.bool:
            raise TypeError(f"mask has dtype {mask.dtype}; it must be bool")
        if mask.dim() < 2:
            raise ValueError(f"mask has shape {tuple(mask.shape)}; it must be (..., query tiles, key tiles)")
        kept_first = torch.argsort((~mask).contiguous().to(torch.uint8), dim=-1, stable=True).to(torch.int32)
        counts = mask.sum(-1, dtype=torch.int32)
        blocks = cls(kept_first, counts, size=size, key_sizes=key_sizes, query_sizes=query_sizes)
        blocks._key_tiles = mask.shape[-1]
        return blocks

    def __repr__(self) -> str:
        tables = {"indices": self.indices, "key_sizes": self.key_sizes, "query_sizes": self.query_sizes}
        shapes = ", ".join(f"{name}={tuple(table.shape)}" for name, table in tables.items() if table is not None)
        return f"Blocks({shapes}, size={self.size}, device={self.indices.device})"


def tiles_in(tokens: int, size: int) -> int:
    return (tokens + size - 1) // size


def check_tile_size(size: Any) -> int:
    if isinstance(size, bool) or not isinstance(size, (int, Integral, torch.SymInt)):
        raise TypeError(f"the blocks' size is {size!r}; it must be the integer 64, 128 or 256")
    # Compared one by one, so that `torch.compile` specializes a symbolic size to a constant.
    for known in TILE_SIZES:
        if size == known:
            return known
    raise ValueError(f"the blocks' size is {size}; it must be 64, 128 or 256")


def check_lists(indices: Any, counts: Any, key_sizes: Any, query_sizes: Any) -> None:
    """The checks that do not need the call's query and key."""
    _check_integers("indices", indices)
    _check_integers("counts", counts)
    if indices.dim() < 2:
        raise ValueError(f"blocks.indices has shape {tuple(indices.shape)}; it must be (..., query tiles, width)")
    lists = tuple(indices.shape[:-1])
    if counts.dim() != len(lists) or tuple(counts.shape) != lists:
        raise ValueError(f"blocks.counts has shape {tuple(counts.shape)}; it must be {lists}: one for each list")
    for name, sizes in (("key_sizes", key_sizes), ("query_sizes", query_sizes)):
        if sizes is not None:
            _check_integers(name, sizes)
            if sizes.dim() != 1:
                raise ValueError(f"blocks.{name} has shape {tuple(sizes.shape)}; it must be (tiles,)")


def _check_integers(name: str, table: Any) -> None:
    if not isinstance(table, Tensor):
        raise TypeError(f"blocks.{name} is a {type(table).__name__}; it must be a torch.Tensor")
    if table.dtype not in INTEGERS:
        remedy = "; Blocks.from_mask takes a mask" if table.dtype == torch.bool else ""
        raise TypeError(f"blocks.{name} has dtype {table.dtype}; it must have an integer type, such as int32{remedy}")
