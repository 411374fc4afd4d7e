"""FlexAttention, torch's own block-sparse attention, as a rival."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from anyattn._spec.blocks import Blocks
from anyattn.cli import machine, timing
from anyattn.cli.inputs import Inputs, tile_mask

_SMALL_TILES = {"BLOCK_M": 64, "BLOCK_N": 64}
_BEST_ON_HOPPER = _SMALL_TILES | {"num_warps": 4, "num_stages": 3}


def rival(inputs: Inputs, blocks: Blocks) -> Callable[[], torch.Tensor]:
    """FlexAttention on the same tiles. Every block list must be full, and the lengths must be whole tiles.

    It compiles at its first call, so that a failure is reported for that call. The backward pass, if there is one,
    keeps torch's default tile sizes.
    """
    prepare = cache(partial(_fastest, inputs, blocks))

    def attend() -> torch.Tensor:
        return prepare()()

    return attend


def _fastest(inputs: Inputs, blocks: Blocks) -> Callable[[], torch.Tensor]:
    # Imported late, since it loads torch's compiler, which takes seconds.
    from torch.nn.attention.flex_attention import flex_attention

    query, key, _ = inputs
    attend: Any = torch.compile(flex_attention, dynamic=False) if query.is_cuda else flex_attention
    keywords = {"block_mask": _block_mask(inputs, blocks), "enable_gqa": query.shape[1] != key.shape[1]}
    choices = _options(query.device, blocks.size)
    if query.requires_grad:
        choices = [options and {f"fwd_{name}": value for name, value in options.items()} for options in choices]
    calls = {str(options): partial(attend, *inputs, kernel_options=options, **keywords) for options in choices}
    with warnings.catch_warnings():
        # On the CPU it runs uncompiled: compiling there is slow, and the times only show that the command works.
        warnings.filterwarnings("ignore", "flex_attention called without")
        for call in calls.values():
            call()
    times = timing.interleaved_ms(calls, query.device, rounds=3)
    return calls[min(times, key=times.__getitem__)]


def _options(device: torch.device, size: int) -> list[dict[str, int] | None]:
    """The `kernel_options` to try, with None for the defaults, whose tiles are too large for blocks of 64."""
    card = machine.card_of(device)
    if card is not None and "wgmma" in card.arch.routes:
        return [_BEST_ON_HOPPER] if size == 64 else [_BEST_ON_HOPPER, None]
    return [_SMALL_TILES if size == 64 else None]


def _block_mask(inputs: Inputs, blocks: Blocks) -> Any:
    """Lists every kept tile as a full block, so that FlexAttention evaluates no mask inside it."""
    from torch.nn.attention.flex_attention import BlockMask

    query, key, _ = inputs
    size, key_tiles = blocks.size, key.shape[2] // blocks.size
    indices = torch.nn.functional.pad(blocks.indices, (0, key_tiles - blocks.indices.shape[3]))
    kept = tile_mask(blocks, key_tiles)

    def is_kept(batch: torch.Tensor, head: torch.Tensor, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        return kept[batch, head, row // size, column // size]

    return BlockMask.from_kv_blocks(
        torch.zeros_like(blocks.counts),
        torch.zeros_like(indices),
        blocks.counts,
        indices,
        BLOCK_SIZE=size,
        # Uncompiled FlexAttention ignores the block lists and evaluates `mask_mod`.
        mask_mod=None if query.is_cuda else is_kept,
        seq_lengths=(query.shape[2], key.shape[2]),
    )
