"""`sparse.sliding_tile_blocks` against the definition, token by token."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn.sparse import TileGrid, sliding_tile_blocks
from support import watch


def sees(query, key, tiles, window):
    for own, other, count, extent in zip(query, key, tiles, window, strict=True):
        half = extent // 2
        if extent < count and abs(min(max(own, half), count - 1 - half) - other) > half:
            return False
    return True


def raster_mask(shape, tile, window, text):
    """(tokens, tokens), in raster order with the text last."""
    tiles = [math.ceil(length / step) for length, step in zip(shape, tile, strict=True)]
    places = list(itertools.product(*map(range, tiles)))
    by_tile = torch.tensor([[sees(query, key, tiles, window) for key in places] for query in places])
    tokens = itertools.product(*map(range, shape))
    owner = [places.index(tuple(at // step for at, step in zip(token, tile, strict=True))) for token in tokens]
    return torch.nn.functional.pad(by_tile[owner][:, owner], (0, text, 0, text), value=True)


@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize(
    ("shape", "tile", "windows", "text", "size"),
    [
        ((5, 8, 17), (4, 4, 4), [(1, 1, 3), (2, 9, 1), (1, 1, 3)], 0, 64),
        ((6, 8, 32), (6, 8, 8), [(1, 1, 1), (3, 1, 2), (1, 1, 4)], 150, 128),
        ((5, 8, 26), (4, 8, 8), (1, 1, 3), 7, 256),
        ((3, 9, 30), (3, 8, 8), (10**30, 1, 3), 64, 64),
    ],
    ids=str,
)
def test_it_is_the_definition(device, shape, tile, windows, text, size):
    torch.manual_seed(0)
    grid, video = TileGrid(shape, tile), math.prod(shape)
    inputs = [torch.randn(1, 3, video + text, 8, device=device, dtype=torch.float64) for _ in range(3)]
    blocks = sliding_tile_blocks(grid, windows, text_tokens=text, device=device)
    assert blocks.size == size

    tiled = [torch.cat([grid.tile(x[:, :, :video]), x[:, :, video:]], 2) for x in inputs]
    output = anyattn.attention(*tiled, blocks=blocks)
    slots = output.shape[2] - text
    got = torch.cat([grid.untile(output[:, :, :slots]), output[:, :, slots:]], 2)
    each_head = windows if isinstance(windows, list) else [windows]
    mask = torch.stack([raster_mask(shape, tile, window, text) for window in each_head]).to(device)
    assert_close(got, torch.nn.functional.scaled_dot_product_attention(*inputs, mask))


def test_without_text_the_lists_are_as_wide_as_the_widest_window():
    blocks = sliding_tile_blocks(TileGrid((18, 48, 80), (6, 8, 8)), [(3, 3, 3), (1, 4, 20)])
    assert blocks.indices.shape == (2, 540, 150)
    assert [counts.unique().tolist() for counts in blocks.counts] == [[81], [150]]
    assert blocks.key_sizes is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grid": (4, 4, 4)}, TypeError, "grid is a tuple; it must be a TileGrid"),
        ({"grid": TileGrid((4, 4, 4), (2, 4, 4))}, ValueError, "tiles of 32 slots; .* multiple of 64"),
        ({"grid": TileGrid.from_slots(torch.arange(64), torch.tensor([64]), 64)}, ValueError, "has no axes"),
        ({"windows": 3}, TypeError, "windows is 3; .* three integers"),
        ({"windows": []}, ValueError, r"windows has \[\]"),
        ({"windows": [(1, 1, 1), (1, 1)]}, ValueError, r"windows has \(1, 1\)"),
        ({"windows": (1, 0, 1)}, ValueError, r"windows has \(1, 0, 1\); .* above 0"),
        ({"text_tokens": -1}, ValueError, "text_tokens is -1"),
        ({"text_tokens": 2.0}, TypeError, "text_tokens is 2.0"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        sliding_tile_blocks(**{"grid": TileGrid((8, 8, 8)), "windows": (1, 1, 1)} | change)


@pytest.mark.slow
def test_the_package_is_loaded_at_its_first_use():
    code = "import sys, anyattn; print('torch' in sys.modules, anyattn.sparse.sliding_tile_blocks.__name__)"
    assert watch.fresh_python(code).stdout.split() == ["False", "sliding_tile_blocks"]
