"""`TileGrid`, video sparse attention and adaptive attention, against their formulas in float64."""

import math

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn.sparse import TileGrid, adaptive_attention, video_sparse_attention
from support import limits, watch
from support import sparse_formulas as formulas
from support.caller import poisoned_allocations
from support.layouts import laid_out
from support.targets import (
    CPU_TORCH,
    EMULATED_75,
    EMULATED_90,
    EMULATED_121,
    GPU_AUTOMATIC,
    GPU_MMA,
    GPU_TORCH,
    GPU_WGMMA,
    POSED_75,
    gpu,
    kernels,
    on,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
on_each_device = pytest.mark.parametrize("device", watch.DEVICES)

EXACT = [
    target
    for place in (CPU_TORCH, EMULATED_90, GPU_TORCH, GPU_WGMMA, GPU_MMA, GPU_AUTOMATIC)
    for target in place.targets("exact-bf16")
]
ALL = [
    *EXACT,
    *CPU_TORCH.targets("exact-f32"),
    *EMULATED_90.targets("int8-f16", "fp8-bf16"),
    *EMULATED_121.targets("exact-f32", "fp8-bf16"),
    *GPU_WGMMA.targets("exact-f32", "int8-f16", "fp8-bf16"),
    *GPU_MMA.targets("fp8-bf16"),
    *(target for place in (EMULATED_75, POSED_75) for target in place.targets("exact-bf16")),
]
GRID = (5, 6, 9)
TILES = formulas.members(GRID, (4, 4, 4))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def operands(tiles, heads=(2, 2, 2), sizes=(64, 64, 64), dtype=torch.float32, device="cpu", batch=1):
    """Tokens of one tile have a part in common, so that its mean matters. They are in (batch, tokens, heads, size)."""
    tile_of = formulas.slots_of(tiles, 1000) // 1000

    def operand(count, size):
        x = (
            0.8 * torch.randn(batch, len(tile_of), count, size)
            + 0.6 * torch.randn(batch, len(tiles), count, size)[:, tile_of]
        )
        return x.to(device, dtype).transpose(1, 2)

    return [operand(count, size) for count, size in zip(heads, sizes, strict=True)]


def operands_for(target, tiles, **options):
    return operands(tiles, dtype=target.dtype, device=target.device, **options)


def runs_of(tokens):
    return torch.arange(tokens).split(64)


def call(target, function, *arguments, **keywords):
    if not kernels(target):
        return function(*arguments, precision=target.precision, **keywords)
    with poisoned_allocations():
        return function(*arguments, precision=target.precision, **keywords)


def judge(target, got, want):
    assert got.dtype == target.dtype
    assert got.transpose(1, 2).is_contiguous()
    # Two results are rounded before their sum is.
    limits.assert_output_within(got, want, target.limit * (1 if target.lossy else 1.5))


def names(target):
    return {program.name for program in target.programs}


@pytest.mark.parametrize(
    ("shape", "tile"), [(GRID, (4, 4, 4)), ((4, 8, 16), (4, 4, 8)), ((1, 1, 1), (4, 8, 8)), ((7, 3, 5), (3, 1, 2))]
)
@on(EXACT)
def test_a_grid_compacts_its_edge_tiles(target, shape, tile):
    grid, tiles = TileGrid(shape, tile), formulas.members(shape, tile)
    assert grid.sizes.dtype == torch.int32
    assert grid.sizes.tolist() == [len(tokens) for tokens in tiles]
    x = laid_out(target.randn(2, 2, math.prod(shape), 24), "tokens_first")
    tiled = grid.tile(x)
    limits.assert_same_bits(tiled, formulas.tiled(x, tiles, math.prod(tile)))
    assert tiled.is_contiguous()
    padding = formulas.tiled(torch.ones_like(x), tiles, math.prod(tile)) == 0
    back = grid.untile(laid_out(tiled.masked_fill(padding, math.nan), "tokens_first"))
    limits.assert_same_bits(back, x)
    assert back.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("leading", [(), (3,), (0, 2), (2, 1, 3)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float64])
def test_a_grid_takes_any_leading_dimensions_and_dtype(leading, dtype):
    grid, x = TileGrid(GRID), torch.randint(3, (*leading, 270, 2)).to(dtype)
    assert torch.equal(grid.tile(x), formulas.tiled(x, TILES, 64))
    assert torch.equal(grid.untile(grid.tile(x)), x)


def test_a_grid_first_used_in_inference_mode_has_gradients_later():
    grid, x = TileGrid(GRID), torch.randn(270, 3, requires_grad=True)
    with torch.inference_mode():
        grid.tile(torch.zeros(270, 3))
    upstream = torch.randn(270, 3)
    in_slots = formulas.tiled(upstream, TILES, 64)
    tiled = grid.tile(x)
    assert torch.equal(torch.autograd.grad(tiled, x, in_slots.masked_fill(in_slots == 0, math.nan))[0], upstream)
    assert torch.equal(torch.autograd.grad(grid.untile(tiled), tiled, upstream)[0], in_slots)


@on(EXACT, where=kernels)
def test_a_grid_first_used_under_torch_func_runs_its_kernels_later(target):
    grid, x = TileGrid(GRID), target.randn(270, 8)
    with anyattn.settings(route="auto"):
        assert torch.equal(torch.func.grad(lambda x: grid.tile(x).sum())(x), torch.ones_like(x))
    assert torch.equal(grid.tile(x), formulas.tiled(x, TILES, 64))


@on(ALL)
@pytest.mark.parametrize("gated", [False, True])
def test_video(target, gated):
    *inputs, gate = operands_for(target, TILES, heads=(2,) * 4, sizes=(64,) * 4)
    gate = gate if gated else None
    got = call(target, video_sparse_attention, *inputs, TileGrid(GRID), sparsity=0.7, gate=gate)
    judge(target, got, formulas.video(*inputs, TILES, 0.7, gate))
    assert names(target) >= {"tile_tokens", "select_top", "untile_tokens"} or not kernels(target)


@on(EXACT)
@pytest.mark.parametrize(
    ("tile", "sparsity", "scale"),
    [((4, 4, 8), 0.5, -0.1), ((4, 8, 8), 0, None), ((4, 4, 4), 1, 0.2), ((4, 4, 4), 0.5, 0)],
)
def test_video_with_grouped_heads_and_a_broadcast_gate(target, tile, sparsity, scale):
    tiles = formulas.members(GRID, tile)
    inputs = operands_for(target, tiles, heads=(4, 2, 2), sizes=(64, 64, 40), batch=2)
    gate = target.randn(4, 1, 1)
    got = call(target, video_sparse_attention, *inputs, TileGrid(GRID, tile), sparsity=sparsity, gate=gate, scale=scale)
    judge(target, got, formulas.video(*inputs, tiles, sparsity, gate, scale))


@on(EXACT)
def test_video_with_the_callers_own_tiles(target):
    sizes = [1, 64, 0, 63, 17, 0, 40]
    tiles = torch.randperm(sum(sizes)).split(sizes)
    slots = formulas.slots_of(tiles, 64).to(target.device)
    grid = TileGrid.from_slots(slots, torch.tensor(sizes), 64)
    slots.zero_()
    assert grid.sizes.tolist() == sizes
    *inputs, gate = operands_for(target, tiles, heads=(3,) * 4, sizes=(64,) * 4)
    got = call(target, video_sparse_attention, *inputs, grid, sparsity=0.3, gate=gate)
    judge(target, got, formulas.video(*inputs, tiles, 0.3, gate))


@on(ALL, where=gpu)
def test_both_on_thousands_of_tokens(target):
    shape = (9, 14, 22)
    tiles = formulas.members(shape, (4, 4, 4))
    *inputs, gate = operands_for(target, tiles, heads=(3,) * 4, sizes=(128,) * 4)
    got = call(target, video_sparse_attention, *inputs, TileGrid(shape), gate=gate)
    judge(target, got, formulas.video(*inputs, tiles, 0.8, gate))
    inputs = operands_for(target, runs_of(4500), sizes=(128,) * 3)
    judge(target, call(target, adaptive_attention, *inputs), formulas.adaptive(*inputs, 1.3)[0])


def test_video_counts_its_tiles_as_fastvideo_does():
    with watch.routes() as seen:
        x = torch.randn(1, 1, 10, 2)
        video_sparse_attention(
            x, x, x, TileGrid.from_slots(64 * torch.arange(10), torch.ones(10).int(), 64), sparsity=0.7
        )
    assert seen.ran[0].tensors.block_counts.unique().tolist() == [4]  # (1 - 0.7) * 10 is a little over 3


@on(ALL, where=lambda target: kernels(target) and target.precision == "fp8")
def test_video_in_8_bits_makes_no_16_bit_copy(target):
    inputs = operands_for(target, TILES)
    with watch.routes() as seen:
        call(target, video_sparse_attention, *inputs, TileGrid(GRID))
    assert [x.data_ptr() for x in seen.ran[0].tensors[:3]] == [x.data_ptr() for x in inputs]


@on(ALL)
def test_adaptive(target):
    inputs = operands_for(target, runs_of(521))
    want, kept = formulas.adaptive(*inputs, 0.5)
    assert 0.4 < kept.float().mean() < 0.6
    judge(target, call(target, adaptive_attention, *inputs, tau=0.5), want)
    assert names(target) >= {"tile_tokens", "select_above", "join_results"} or not kernels(target)


@on(EXACT)
@pytest.mark.parametrize(
    ("queries", "keys", "tau", "keywords"),
    [
        (449, 449, math.inf, {"dense_keys": (127, 129), "dense_queries": (448, 449)}),
        (130, 512, 1, {"dense_keys": (384, 448), "dense_queries": (5, 5), "scale": -0.1}),
        (400, 70, 1.3, {}),
    ],
)
def test_adaptive_with_grouped_heads_and_dense_ranges(target, queries, keys, tau, keywords):
    [query] = operands_for(target, runs_of(queries), heads=(4,), sizes=(64,), batch=2)
    key, value = operands_for(target, runs_of(keys), heads=(2, 2), sizes=(64, 40), batch=2)
    got = call(target, adaptive_attention, query, key, value, tau=tau, **keywords)
    judge(target, got, formulas.adaptive(query, key, value, tau, **keywords)[0])


@on(EXACT)
@pytest.mark.parametrize("keywords", [{"tau": -math.inf}, {"dense_keys": (0, 330)}, {"dense_queries": (0, 330)}])
def test_adaptive_is_dense_attention_when_nothing_is_skipped(target, keywords):
    inputs = operands_for(target, runs_of(330))
    target.judge(call(target, adaptive_attention, *inputs, **keywords), *inputs)


@on(EXACT)
@pytest.mark.parametrize("operand", range(3))
def test_adaptive_keeps_a_nan_where_dense_attention_has_it(target, operand):
    inputs = operands_for(target, runs_of(330))
    inputs[operand][0, 1, 300, 7] = math.nan
    rows = call(target, adaptive_attention, *inputs, tau=3).isnan().any(-1)
    assert rows.nonzero().tolist() == [[0, 1, row] for row in (range(330) if operand else [300])]


def video(query, key, value, gate, grid=None, **keywords):
    return video_sparse_attention(query, key, value, grid or TileGrid(GRID), sparsity=0.6, gate=gate, **keywords)


def adaptive(query, key, value, gate, **keywords):
    return gate * adaptive_attention(query, key, value, tau=0.5, dense_keys=(0, 3), **keywords)


def round_trip(query, key, value, gate):
    grid = TileGrid(GRID)
    return grid.untile(grid.tile(query) * grid.tile(key) + grid.tile(value).flip(-1)) * gate


FORMULAS = {
    video: lambda query, key, value, gate: formulas.video(query, key, value, TILES, 0.6, gate),
    adaptive: lambda query, key, value, gate: gate * formulas.adaptive(query, key, value, 0.5, (0, 3))[0],
    round_trip: lambda query, key, value, gate: (query.double() * key + value.flip(-1)) * gate,
}
each_call = pytest.mark.parametrize("function", FORMULAS, ids=lambda function: function.__name__)


def four(device="cpu", tiles=TILES, **options):
    return operands(tiles, heads=(2,) * 4, sizes=(16,) * 4, device=device, **options)


@pytest.mark.slow
@on_each_device
@each_call
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(function, device, compiled):
    inputs = [x.requires_grad_() for x in four(device)]
    got = (torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function)(*inputs)
    want, upstream = FORMULAS[function](*inputs), torch.randn_like(got)
    assert_close(got.double(), want, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(result, inputs, upstream.to(result.dtype)) for result in (got, want)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@on(EXACT)
@each_call
def test_a_compiled_call_is_the_eager_one(target, function):
    inputs = operands_for(target, TILES, heads=(2,) * 4, sizes=(64,) * 4)
    got = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs)
    assert bool(target.programs) == kernels(target)
    limits.assert_same_bits(got, function(*inputs))


def test_a_new_length_compiles_nothing():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True, dynamic=True)
    def both(query, key, value, gate, grid):
        return video(query, key, value, gate, grid) + adaptive(query, key, value, gate)

    for sizes in ([64, 5, 64, 30, 17], [9, 64, 64, 64, 20, 64, 3]):
        tiles = torch.randperm(sum(sizes)).split(sizes)
        inputs, grid = four(tiles=tiles), TileGrid.from_slots(formulas.slots_of(tiles, 64), torch.tensor(sizes), 64)
        assert torch.equal(both(*inputs, grid), video(*inputs, grid) + adaptive(*inputs))
    assert len(graphs) == 1


@on_each_device
def test_the_ops_describe_their_results(device):
    query, key, value, gate = four(device, dtype=torch.bfloat16)
    grid = TileGrid(GRID)
    slots, sources, sizes = grid._tables(query.device)
    cases = {
        "tile_v1": (query, sources, 64),
        "untile_v1": (laid_out(grid.tile(query), "tokens_first"), slots),
        "video_sparse_attention_v1": (query, key, value, gate, slots, sources, sizes, 64, 12, 0.5, None, "exact"),
        "adaptive_attention_v1": (query, key, value[..., :8], 1.0, [0, 1], [0, 0], 0.3, "exact"),
    }
    for name, arguments in cases.items():
        torch.library.opcheck(
            getattr(torch.ops.anyattn, name), arguments, test_utils=("test_schema", "test_faketensor")
        )


@pytest.mark.gpu
@each_call
def test_inductor(function):
    inputs = four("cuda")
    assert_close(torch.compile(function, fullgraph=True)(*inputs), function(*inputs))


@on(ALL, where=gpu)
def test_a_graph_chooses_tiles_for_its_new_inputs(target):
    def both(*inputs, grid):
        return video(*inputs, grid, precision=target.precision), adaptive(*inputs, precision=target.precision)

    inputs, fresh = (operands_for(target, TILES, heads=(2,) * 4, sizes=(64,) * 4) for _ in range(2))
    warm, unused = TileGrid(GRID), TileGrid(GRID)
    want = both(*fresh, grid=warm)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = [*both(*inputs, grid=warm), *both(*inputs, grid=unused)]
    # The tables that the capture made are not filled yet, so this call must not use them.
    eager = both(*fresh, grid=unused)
    for old, new in zip(inputs, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    for result, expected in zip([*got, *eager], 3 * want, strict=True):
        limits.assert_same_bits(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_a_warm_call_never_synchronizes(precision):
    inputs = four("cuda", dtype=torch.bfloat16)
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            video(*inputs, precision=precision)
            adaptive(*inputs, precision=precision)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@on_each_device
@pytest.mark.parametrize("function", [video, adaptive])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_the_operands_and_leaves_the_scores_alone(function, device, compiled):
    inputs = four(device)
    inputs[3] = inputs[3].bfloat16()
    with torch.autocast(device, torch.bfloat16):
        got = (torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function)(*inputs)
    limits.assert_same_bits(got, function(*(x.bfloat16() for x in inputs)))


@each_call
def test_empty_and_meta_tensors(function):
    assert function(*four(batch=0)).shape == (0, 2, 270, 16)
    assert function(*four("meta")).shape == (1, 2, 270, 16)


def test_adaptive_without_keys_is_zero():
    query, nothing = torch.ones(1, 2, 70, 8), torch.ones(1, 2, 0, 8)
    assert torch.equal(adaptive_attention(query, nothing, nothing), torch.zeros_like(query))


X = torch.zeros(2, 4, 270, 8)
ONES = torch.ones(2, dtype=torch.int32)


def refused_video(query=X, key=X, value=X, grid=None, **keywords):
    return video_sparse_attention(query, key, value, grid or TileGrid(GRID), **keywords)


@pytest.mark.parametrize(
    ("error", "message", "function"),
    [
        (TypeError, "grid is 5", lambda: TileGrid(5)),
        (ValueError, r"grid is \(4, 4\)", lambda: TileGrid((4, 4))),
        (ValueError, r"tile is \(4, 0, 4\)", lambda: TileGrid(GRID, (4, 0, 4))),
        (ValueError, "fewer than 2", lambda: TileGrid((1024, 1024, 512))),
        (ValueError, "270, size", lambda: TileGrid(GRID).tile(X[:, :, 1:])),
        (ValueError, "768, size", lambda: TileGrid(GRID).untile(X)),
        (TypeError, "x is a list", lambda: TileGrid(GRID).tile([])),
        (ValueError, "size is 0", lambda: TileGrid.from_slots(ONES, ONES, 0)),
        (TypeError, "slots has dtype", lambda: TileGrid.from_slots(ONES.float(), ONES, 4)),
        (ValueError, "from 0 to 4", lambda: TileGrid.from_slots(ONES, 5 * ONES, 4)),
        (ValueError, "sum of sizes, 4", lambda: TileGrid.from_slots(ONES, 2 * ONES, 4)),
        (ValueError, "lacks slot 4", lambda: TileGrid.from_slots(0 * ONES, ONES, 4)),
        (TypeError, "must be a TileGrid", lambda: refused_video(grid=GRID)),
        (ValueError, "tiles of 8 slots", lambda: refused_video(grid=TileGrid(GRID, (2, 2, 2)))),
        (ValueError, "key has 269 tokens", lambda: refused_video(X, X[:, :, 1:], X[:, :, 1:])),
        (ValueError, "query has shape", lambda: refused_video(X[0], X[0], X[0])),
        (ValueError, "key has a batch of 1", lambda: refused_video(key=X[:1])),
        (ValueError, "key has 3 heads", lambda: refused_video(X, X[:, :3], X[:, :3])),
        (ValueError, "value has 2 heads", lambda: refused_video(value=X[:, :2])),
        (ValueError, "sparsity is 80", lambda: refused_video(sparsity=80)),
        (ValueError, "gate has shape", lambda: refused_video(gate=X.transpose(1, 2))),
        (TypeError, "gate has dtype", lambda: refused_video(gate=X.half())),
        (TypeError, "gate is a float", lambda: refused_video(gate=1.0)),
        (ValueError, "precision is 'fp6'", lambda: refused_video(precision="fp6")),
        (ValueError, "tau is nan", lambda: adaptive_attention(X, X, X, tau=math.nan)),
        (TypeError, "tau is None", lambda: adaptive_attention(X, X, X, tau=None)),
        (ValueError, "scale is inf", lambda: adaptive_attention(X, X, X, scale=math.inf)),
        (TypeError, "dense_keys is 5", lambda: adaptive_attention(X, X, X, dense_keys=5)),
        (ValueError, "dense_keys is .* <= 270", lambda: adaptive_attention(X, X, X, dense_keys=(0, 271))),
        (ValueError, "dense_queries is", lambda: adaptive_attention(X, X, X, dense_queries=(-5, 270))),
    ],
)
def test_refusals(error, message, function):
    with pytest.raises(error, match=message):
        function()


def test_the_setting_gives_the_precision():
    with watch.routes() as seen, anyattn.settings(precision="int8"):
        video(*four())
        adaptive(*four())
    assert [request.precision for request in seen.ran] == ["int8", "exact", "fp16", "int8"]
