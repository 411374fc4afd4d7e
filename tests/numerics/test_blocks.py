"""Block-sparse attention on every route: the lists, the tiles' sizes, padding, bad metadata and graphs."""

import math

import pytest
import torch

from anyattn import Blocks, attention
from anyattn._core.args.scalars import Keywords, unpack_blocks
from anyattn._core.fast_path import run
from support import limits, reference, targets
from support.caller import Sweep
from support.layouts import laid_out
from support.targets import gpu, on

FAMILIES = [
    *targets.CPU_TORCH.targets("exact-f32"),
    *targets.EMULATED_90.targets("exact-bf16", "fp8-bf16"),
    *targets.EMULATED_121.targets("exact-bf16", "fp8-bf16"),
    *targets.EMULATED_120.targets("fp4-bf16"),
    *targets.EMULATED_75.targets("exact-f16"),
    *targets.GPU_TORCH.targets("exact-bf16"),
    *targets.GPU_WGMMA.targets("exact-bf16", "fp8-bf16"),
    *targets.GPU_MMA.targets("exact-bf16", "fp8-bf16"),
    *targets.POSED_120.targets("fp4-bf16"),
    *targets.POSED_75.targets("exact-f16", "fp8-bf16"),
]
"""Each family with and without quantizing. For tests that need kernels of their own."""

ARITHMETICS = [
    *FAMILIES,
    *targets.EMULATED_90.targets("exact-f32", "int8-f16"),
    *targets.EMULATED_121.targets("fp16-f32", "int8-f16"),
    *targets.EMULATED_86.targets("fp8-bf16"),
    *targets.EMULATED_75.targets("exact-bf16", "fp8-bf16"),
    *targets.GPU_WGMMA.targets("exact-f32", "fp16-f32", "int8-f16"),
    *targets.GPU_MMA.targets("exact-f32", "int8-f16"),
    *targets.GPU_AUTOMATIC.targets("fp8-bf16"),
    *targets.POSED_86.targets("fp8-bf16"),
    *targets.POSED_75.targets("exact-bf16", "exact-f32"),
]


def usual_size(target):
    return 128 if target.place.route == "mma" and target.place.card != "8.6" else 64


def uneven(target, tile=None, leading=(2, 3), **shape):
    """Inputs and blocks with an odd number of tiles, short last ones, and tiles of 0, 1 and all but one tokens."""
    size = tile or usual_size(target)
    queries, keys = 3 * size - 9, 5 * size - 23
    sizes = {"key_sizes": [0, size, 1, size - 1, size], "query_sizes": [size - 1, size // 2 + 1, size]}
    return target.inputs(queries, keys, **shape), target.blocks(queries, keys, size, leading, **sizes)


def changed(blocks, **changes):
    fields = {name: getattr(blocks, name) for name in ("indices", "counts", "size", "key_sizes", "query_sizes")}
    return Blocks(**fields | changes)


def with_padding(inputs, blocks, filler):
    sizes = (blocks.query_sizes, blocks.key_sizes, blocks.key_sizes)
    return [
        x.where(reference.valid_tokens(x.shape[2], blocks.size, own, x.device)[:, None], filler)
        for x, own in zip(inputs, sizes, strict=True)
    ]


def assert_same_results(got, want):
    limits.assert_same_bits(got[0], want[0])
    limits.assert_same_bits(got[1], want[1], "LSE")


@on(ARITHMETICS)
def test_sparse(target):
    inputs, blocks = uneven(target)
    target.check(*inputs, blocks=blocks)
    target.check(*inputs, blocks=changed(blocks, key_sizes=None, query_sizes=None), return_lse=False)


@on(FAMILIES)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_each_tile_size_at_head_size_128(target, size):
    inputs, blocks = uneven(target, size, leading=(2,), batch=1, heads=2, size=128)
    target.check(*inputs, blocks=blocks)


@on(FAMILIES)
def test_lists_broadcast_and_follow_the_query_heads(target):
    with Sweep() as sweep:
        for leading in [(), (4,), (2, 1), (2, 4)]:
            with sweep.case(leading):
                inputs, blocks = uneven(target, leading=leading, heads=4, key_heads=2)
                target.check(*inputs, blocks=blocks, enable_gqa=True)


@on(FAMILIES)
def test_order_and_repeats_change_no_bit(target):
    inputs, _ = uneven(target)

    def attend(*tiles):
        indices = target.integers([tiles] * 3)
        blocks = Blocks(indices, target.integers([len(tiles)] * 3), size=usual_size(target))
        return target.attention(*inputs, blocks=blocks, return_lse=True)

    assert_same_results(attend(4, 0, 4, 2, 2, 0, 4), attend(0, 2, 4))


@on(FAMILIES)
def test_rows_without_keys(target):
    inputs, blocks = uneven(target)
    nothing = torch.zeros_like(blocks.counts)
    cases = {
        "no width": changed(blocks, indices=blocks.indices[..., :0], counts=nothing),
        "counts of 0": changed(blocks, counts=nothing),
        "empty key tiles": changed(blocks, key_sizes=0 * blocks.key_sizes),
        "empty query tiles": changed(blocks, query_sizes=0 * blocks.query_sizes),
    }
    sinks = target.floats(-1, 2, 3)
    for name, empty in cases.items():
        output, lse = target.attention(*inputs, blocks=empty, return_lse=True)
        assert (output == 0).all(), name
        assert (lse == -math.inf).all(), name
    output, lse = target.attention(*inputs, blocks=cases["empty query tiles"], sinks=sinks, return_lse=True)
    assert (output == 0).all()
    torch.testing.assert_close(lse, sinks[:, None].expand_as(lse))


@on(FAMILIES)
def test_few_queries_or_keys(target):
    for queries, keys in [(8, 300), (33, 1), (200, 5)]:
        heads = 8 * -(-64 // queries)
        inputs = target.inputs(queries, keys, batch=1, heads=heads, key_heads=8)
        target.check(*inputs, blocks=target.blocks(queries, keys, usual_size(target), (heads,)), enable_gqa=True)


@on(FAMILIES)
def test_with_keywords_that_are_run_time_values(target):
    inputs, blocks = uneven(target)
    keys = inputs[1].shape[2]
    lengths = target.integers([keys - 70, keys // 3])
    cases = {
        "causal": {"is_causal": True},
        "window": {"window": (90, 30), "align": "bottom_right"},
        "lengths and sinks": {"key_lengths": lengths, "sinks": target.floats(-1, 3, 3), "scale": -0.1},
        "aligned to lengths": {"key_lengths": lengths, "is_causal": True, "align": "bottom_right"},
    }
    with Sweep() as sweep:
        for name, keywords in cases.items():
            with sweep.case(name):
                target.check(*inputs, blocks=blocks, **keywords)


@on(FAMILIES)
def test_with_a_mask_a_cap_and_slopes(target):
    inputs, blocks = uneven(target)
    visible = target.chance(0.7, 2, 1, inputs[0].shape[2], inputs[1].shape[2])
    visible[0, :, :, 64:256], visible[1, :, :, 64:256] = False, True
    mask = visible if target.lossy else target.randn(*visible.shape).masked_fill(~visible, -math.inf)
    scores = {"softcap": 4.0, "alibi_slopes": target.floats(0.001, 0.02, 3), "align": "bottom_right"}
    target.check(*inputs, mask, blocks=blocks, **scores)


@on(ARITHMETICS)
def test_padding_may_hold_anything(target):
    inputs, blocks = uneven(target)
    want = target.attention(*with_padding(inputs, blocks, 0), blocks=blocks, return_lse=True)
    for filler in (math.nan, math.inf):
        got = target.attention(*with_padding(inputs, blocks, filler), blocks=blocks, return_lse=True)
        assert_same_results(got, want)


@on(ARITHMETICS)
def test_keys_that_no_query_sees_enter_no_centre_or_scale(target):
    """Tile 0 is on no list, tile 2 only past a count, and tile 4 only on the list of a tile without queries."""
    size = usual_size(target)
    query, key, value = target.inputs(3 * size, 5 * size, heads=2, key_heads=1)
    indices = target.integers([[[3, 1, 2], [1, 2, 2], [4, 1, 3]], [[1, 2, 2], [3, 2, 2], [4, 4, 4]]])
    counts = target.integers([[2, 1, 3], [1, 1, 1]])
    blocks = Blocks(indices, counts, size=size, query_sizes=target.integers([size, size, 0]))
    seen = (target.positions(5 * size) // size % 2 == 1)[:, None]
    keywords = {"blocks": blocks, "enable_gqa": True}
    want, got = (
        target.attention(query, key.where(seen, filler), value.where(seen, filler), return_lse=True, **keywords)
        for filler in (0, 1e4)
    )
    assert_same_results(got, want)
    target.judge(got, query, key, value, **keywords)


@on(FAMILIES)
def test_a_nan_reaches_the_rows_that_list_it(target):
    size = usual_size(target)
    blocks = Blocks.from_mask(target.integers([[1, 0], [0, 1]]).bool(), size=size)
    for slot in (1, 2):
        inputs = target.inputs(2 * size, 2 * size, batch=1, heads=2)
        inputs[slot][0, 0, size + 5] = math.nan
        output = target.attention(*inputs, blocks=blocks)[0]
        assert output[0, size:].isnan().all()
        assert output[1].isfinite().all()
        assert target.lossy or output[0, :size].isfinite().all()


@on(FAMILIES)
def test_bad_metadata_spoils_its_own_query_tiles(target):
    size = usual_size(target)
    inputs = target.inputs(3 * size - 9, 4 * size - 5, batch=1, heads=4)
    good = Blocks(
        target.integers([[[1, 0], [2, 1], [0, 1]]] * 4),
        target.integers([[2, 2, 2]] * 4),
        size=size,
        key_sizes=target.integers([size, size, size, size]),
        query_sizes=target.integers([size, 7, size]),
    )
    want, want_lse = reference.attention(*inputs, blocks=good)
    every_head = slice(None)
    # The table, the place in it, the wrong values, and the heads in which query tile 1 is then NaN.
    faults = [
        ("counts", (2, 1), [-1, 3, 2**31 - 1], 2),
        ("indices", (2, 1, 1), [-1, 4, 2**26, 2**32 + 1], 2),
        ("key_sizes", 2, [-1, size + 1], every_head),
        ("query_sizes", 1, [-(2**31), size + 1], every_head),
        ("key_sizes", 3, [-1], slice(0)),
    ]
    with Sweep() as sweep:
        for name, place, values, heads in faults:
            spoiled = torch.zeros_like(want_lse, dtype=torch.bool)
            spoiled[0, heads, size : 2 * size] = True
            for value in values:
                table = getattr(good, name).long()
                table[place] = value
                with sweep.case(f"{name} {value}"):
                    output, lse = target.attention(*inputs, blocks=changed(good, **{name: table}), return_lse=True)
                    limits.assert_nowhere(output.isnan() != spoiled[..., None], output, "NaN is out of place")
                    limits.assert_nowhere(lse.isnan() != spoiled, lse, "the LSE's NaN is out of place")
                    limits.assert_output_within(output[~spoiled], want[~spoiled], target.limit)


@on(FAMILIES)
def test_tokens_gathered_into_slots(target):
    """The private form that `sparse` uses to save a copy."""
    (query, key, value), size = target.inputs(200, 200), usual_size(target)
    sizes = [size, 0, 200 - size - 59, 59] if size == 128 else [64, 13, 64, 59]
    blocks = target.blocks(4 * size, 4 * size, size, key_sizes=sizes, query_sizes=sizes)
    filled = reference.valid_tokens(4 * size, size, blocks.key_sizes, target.device)
    sources = torch.full_like(filled, -1, dtype=torch.int32)
    sources[filled] = target.randn(200, dtype=torch.float32).argsort().int()
    lists, tiling = unpack_blocks(blocks)
    given = (laid_out(query, "tokens_first"), key, value, *[None] * 6, *lists, sources)
    result = run(given, Keywords(precision=target.precision, tiling=tiling, return_lse=True))
    assert result[0].transpose(1, 2).is_contiguous()
    target.judge(result, *(x[:, :, sources.long()] for x in (query, key, value)), blocks=blocks)


@on(ARITHMETICS, where=gpu)
@pytest.mark.parametrize("from_mask", [False, True])
def test_graphs(target, from_mask):
    (inputs, blocks), (new_inputs, new_blocks) = uneven(target), uneven(target)
    mask = target.chance(0.5, 2, 3, 3, 5)

    def current():
        sizes = {"size": blocks.size, "key_sizes": blocks.key_sizes, "query_sizes": blocks.query_sizes}
        return Blocks.from_mask(mask, **sizes) if from_mask else blocks

    target.attention(*inputs, blocks=current(), return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = target.attention(*inputs, blocks=current(), return_lse=True)
    graph.replay()
    target.judge(result, *inputs, blocks=current())

    for old, new in zip(inputs, new_inputs, strict=True):
        old.copy_(new)
    mask.logical_not_()
    blocks.indices.copy_(new_blocks.indices.flip(1))
    blocks.counts.copy_(new_blocks.counts.flip(1))
    blocks.key_sizes.copy_(blocks.key_sizes.roll(1))
    blocks.query_sizes.copy_(blocks.query_sizes.roll(1))
    graph.replay()
    target.judge(result, *inputs, blocks=current())


@pytest.mark.slow
@on(FAMILIES, where=lambda target: target.precision == "fp8" or target.place.route == "torch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiled(target):
    size, precision = usual_size(target), target.precision

    def attend(query, key, value, mask, key_sizes):
        blocks = Blocks.from_mask(mask, size=size, key_sizes=key_sizes)
        return attention(query, key, value, blocks=blocks, precision=precision, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs, blocks = uneven(target)
    arguments = (*inputs, target.chance(0.6, 3, 3, 5), blocks.key_sizes)
    assert_same_results(compiled(*arguments), attend(*arguments))


@on(FAMILIES, where=gpu)
def test_70000_heads(target, much_memory):
    inputs = target.inputs(70, 70, batch=1, heads=70_000)
    blocks = target.blocks(70, 70, 64, (70_000,))
    output = target.attention(*inputs, blocks=blocks)
    some = torch.cat([target.positions(8) + first for first in (0, 65_532, 69_992)])
    their_blocks = Blocks(blocks.indices[some], blocks.counts[some])
    target.judge(output[:, some], *(x[:, some] for x in inputs), blocks=their_blocks)


@on(FAMILIES, where=gpu)
def test_70000_query_tiles(target, much_memory):
    queries = 70_000 * 64
    inputs, blocks = target.inputs(queries, 192, batch=1, heads=1), target.blocks(queries, 192, 64, ())
    target.check(*inputs, blocks=blocks, rows=target.spread_rows(queries, 1024))


@on(FAMILIES, where=lambda target: gpu(target) or target.precision == "exact")
def test_many_key_tiles(target, much_memory):
    """On a GPU, 70,000. The reference gets the listed tiles alone."""
    size, tiles = usual_size(target), 70_000 if gpu(target) else 2100
    query, key, value = target.inputs(512, 6 * size, batch=1, heads=1)
    places = target.integers([0, 1023, 1024, tiles - 33, tiles - 2, tiles - 1])
    blocks = Blocks.from_mask(target.chance(0.7, 512 // size, 6), size=size)

    def spread(x):
        return x.new_ones(tiles, size, 64).index_copy_(0, places.long(), x.view(6, size, 64)).view(1, 1, -1, 64)

    far_apart = changed(blocks, indices=places[blocks.indices.long()])
    result = target.attention(query, spread(key), spread(value), blocks=far_apart, return_lse=True)
    target.judge(result, query, key, value, blocks=blocks)
