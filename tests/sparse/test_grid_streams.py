"""A `TileGrid` keeps its tables on each device. They must be right on every stream, and after pickling."""

import io
import pickle

import pytest
import torch

from anyattn.sparse import TileGrid, _grid, video_sparse_attention
from support import watch

SHAPE, TOKENS = (5, 9, 11), 495


def own_grid(device):
    tables = TileGrid(SHAPE)._tables(torch.device("cpu"))
    return TileGrid.from_slots(tables.slots.to(device), tables.sizes.to(device), 64)


def loaded(grid, **keywords):
    file = io.BytesIO()
    torch.save(grid, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("use", ["tile", "attention"])
def test_a_second_stream_waits_for_the_tables(use):
    x = torch.randn(1, 2, TOKENS, 64, device="cuda", dtype=torch.bfloat16)

    def run(grid):
        return grid.tile(x) if use == "tile" else video_sparse_attention(x, x, x, grid, sparsity=0.5)

    streams, want = (torch.cuda.Stream(), torch.cuda.Stream()), run(TileGrid(SHAPE))
    # Each stream gets memory of its own beforehand, since allocating it would wait for the other.
    for stream in streams:
        with torch.cuda.stream(stream):
            run(TileGrid(SHAPE, (4, 2, 8)))
    torch.cuda.synchronize()
    grid = TileGrid(SHAPE)
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(10**9)
        run(grid)
    with torch.cuda.stream(streams[1]):
        got = run(grid)
    assert not streams[0].query()
    torch.cuda.synchronize()
    assert torch.equal(got, want)


@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize("make", [lambda device: TileGrid(SHAPE), own_grid], ids=["axes", "slots"])
def test_a_grid_that_was_used_pickled_and_loaded_to_the_cpu(device, make):
    grid, x = make(device), torch.randn(1, 2, TOKENS, 8, device=device)
    want = grid.tile(x)
    assert torch.equal(loaded(grid, map_location="cpu").tile(x), want)
    assert torch.equal(pickle.loads(pickle.dumps(grid)).tile(x), want)


def test_tables_in_an_older_file_are_not_trusted(monkeypatch):
    grid, x = TileGrid(SHAPE), torch.randn(1, 2, TOKENS, 8)
    want = grid.tile(x)
    grid._kept = {x.device: TileGrid(SHAPE, (4, 2, 8))._tables(x.device)}
    with monkeypatch.context() as older:
        older.setattr(_grid.TileGrid, "__getstate__", lambda self: self.__dict__)
        stored = pickle.dumps(grid)
    assert torch.equal(pickle.loads(stored).tile(x), want)
