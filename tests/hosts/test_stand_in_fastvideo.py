"""The stand-in for fastvideo_kernel, against the definitions in float64."""

import math
import pkgutil

import pytest
import torch

import anyattn
from support import fastvideo_reference as reference
from support import nvfp4_reference, standing_in, targets, watch
from support.standing_in import assert_close, assert_same_gradients


@pytest.fixture(autouse=True)
def _standing_in():
    with standing_in.all_of_them():
        yield


def entry(name):
    """`module:function` within the package. A bare name has a module of that name."""
    module, _, function = name.partition(":") if ":" in name else (name, "", name)
    return pkgutil.resolve_name(f"fastvideo_kernel{'.' if module else ''}{module}:{function}")


def padded(tiles, head_size=8, dtype=torch.float32):
    tensor = torch.randn(2, 3, len(tiles), head_size, dtype=dtype)
    return tensor.masked_fill((tiles < 0)[:, None], math.nan)


def block_case(size):
    """The first tile is empty. One query tile lists only that, and another lists nothing."""
    sizes = [0, size, 5, size - 1, 33]
    tiles = reference.tile_of_slots(sizes, size)
    block_map = torch.rand(2, 3, 3, 5) < 0.6
    block_map[0, 0, :2] = torch.tensor([[True, False, False, False, False], [False] * 5])
    tensors = [tensor.requires_grad_() for tensor in (torch.randn(2, 3, 3 * size, 8), padded(tiles), padded(tiles))]
    visible = block_map.repeat_interleave(size, 2)[..., tiles] & (tiles >= 0)
    return tensors, block_map, torch.tensor(sizes), visible


def in_layout(name, function, tensors, *arguments, **keywords):
    if not name.endswith("bshd"):
        return function(*tensors, *arguments, **keywords)
    result = function(*(tensor.transpose(1, 2).contiguous() for tensor in tensors), *arguments, **keywords)
    output = result[0] if isinstance(result, tuple) else result
    assert output.is_contiguous()  # FastVideo takes views of it.
    return (output.transpose(1, 2), result[1]) if isinstance(result, tuple) else output.transpose(1, 2)


BLOCK_SPARSE = [
    (":block_sparse_attn", 64, "map", True),
    (":block_sparse_attn_from_indices", 64, "lists", True),
    ("block_sparse_attn_256:block_sparse_attn_128", 128, "map", True),
    ("block_sparse_attn_256:block_sparse_attn_128_bshd", 128, "map", True),
    ("block_sparse_attn_256", 256, "map", True),
    ("block_sparse_attn_256:block_sparse_attn_256_bshd", 256, "map", True),
    ("block_sparse_attn_sm100a", 64, "lists", True),
    ("block_sparse_attn_ptx_blackwell", 128, "lists", True),
    ("block_sparse_attn:block_sparse_attn_ptx_blackwell_op", 128, "lists", True),
    ("block_sparse_attn_ptx_blackwell:block_sparse_attn_ptx_blackwell_from_mask", 128, "map", False),
    ("block_sparse_attn_sm121", 128, "lists", False),
]


@pytest.mark.parametrize(("name", "size", "form", "has_lse"), BLOCK_SPARSE)
def test_block_sparse_with_its_lse_to_base_2_and_its_gradients(name, size, form, has_lse):
    tensors, block_map, sizes, visible = block_case(size)
    pattern = [block_map] if form == "map" else entry("triton_kernels.index:map_to_index")(block_map)
    output, lse = in_layout(name, entry(name), tensors, *pattern, sizes)
    want, want_lse = reference.masked(*tensors, visible)
    assert_close(output, want)
    assert not output[0, 0, : 2 * size].any()
    assert_same_gradients(output, want, tensors)
    torch.testing.assert_close(lse, want_lse.float() if has_lse else None)


def test_a_map_may_lack_the_batch_and_the_precision_is_the_setting():
    tensors, block_map, sizes, visible = block_case(64)
    with torch.no_grad(), watch.routes() as seen, anyattn.settings(precision="int8"), torch.autocast("cpu"):
        output, _ = entry(":block_sparse_attn")(*tensors, block_map[1], sizes)
    assert_close(output, reference.masked(*tensors, visible[1])[0])
    assert [call.precision for call in seen.ran] == ["int8"]


def test_map_to_index_ascends_and_ends_in_minus_one():
    indices, counts = entry("triton_kernels.index:map_to_index")(torch.tensor([[[[0, 1, 0, 1], [0] * 4, [1] * 4]]]) > 0)
    assert (indices.tolist(), counts.tolist()) == ([[[[1, 3, -1, -1], [-1] * 4, [0, 1, 2, 3]]]], [[[2, 0, 4]]])
    assert indices.dtype == counts.dtype == torch.int32


def test_the_support_checks_read_no_contents():
    is_supported = entry("block_sparse_attn_sm121:is_supported")
    with torch.device("meta"):
        query, sizes = torch.empty(1, 2, 384, 128), torch.empty(6, dtype=torch.int32)
    assert [is_supported(query, sizes[:tiles]) for tiles in (6, 3, 4, 0)] == [True, True, False, False]
    assert not is_supported(query, sizes.float())
    assert not is_supported(query[0], sizes)


def video_case(size, query_sizes=(64, 3, 40), key_sizes=(64, 17, 1, 60, 32), **options):
    query_tiles, key_tiles = (reference.tile_of_slots(sizes, size) for sizes in (query_sizes, key_sizes))
    tensors = [padded(tiles, **options) for tiles in (query_tiles, key_tiles, key_tiles, query_tiles)]
    return tensors, (torch.tensor(key_sizes), torch.tensor(query_sizes).int()), (query_tiles, key_tiles)


@pytest.mark.parametrize(
    ("name", "tile", "topk", "gated"),
    [
        (":video_sparse_attn", (4, 4, 4), 2, True),
        (":video_sparse_attn", 4, 9, False),
        (":video_sparse_attn", (4, 4, 8), 1, False),
        (":video_sparse_attn_bshd", (4, 8, 8), 3, True),
    ],
)
def test_vsa_and_its_gradients(name, tile, topk, gated):
    tensors, sizes, tiles = video_case(64 if tile == 4 else math.prod(tile))
    leaves = [tensor.requires_grad_() for tensor in tensors[: 3 + gated]]

    def call(query, key, value, gate=None):
        return entry(name)(query, key, value, *sizes, topk, block_size=tile, compress_attn_weight=gate)

    output = in_layout(name, call, leaves)
    want = reference.video_sparse(*leaves[:3], leaves[3] if gated else torch.ones(()), *tiles, min(topk, 5))
    assert_close(output, want)
    assert_same_gradients(output, want, leaves)


def test_an_empty_tile_changes_nothing_in_vsa():
    (query, key, value, gate), (key_sizes, query_sizes), _ = video_case(64, key_sizes=(0, 17, 1, 60, 32))
    outputs = [
        entry(":video_sparse_attn")(
            query, key[:, :, 64 * first :], value[:, :, 64 * first :], key_sizes[first:], query_sizes, 3, 4, gate
        )
        for first in (0, 1)
    ]
    assert_close(*outputs)


KERNELS = [*targets.EMULATED_121.targets("exact-bf16"), *targets.GPU_WGMMA.targets("exact-bf16")]


@targets.on([*KERNELS, *targets.GPU_MMA.targets("exact-bf16")])
def test_vsa_and_the_layout_on_the_kernels(target):
    tensors, sizes, tiles = video_case(128, head_size=128, dtype=torch.bfloat16)
    query, key, value, gate, *sizes = (tensor.to(target.device) for tensor in (*tensors, *sizes))
    output = entry(":video_sparse_attn")(query, key, value, *sizes, 2, (4, 4, 8), gate)
    assert_close(output.cpu(), reference.video_sparse(*tensors, *tiles, 2), 0.006)
    check_tile_to_bhsd(entry("triton_kernels.vsa_tile_layout:tile_to_bhsd"), 128, target.device, torch.bfloat16)


def check_tile_to_bhsd(tile_to_bhsd, slots, device="cpu", dtype=torch.float32):
    x = torch.randn(2, 50, 3, 128, device=device, dtype=dtype)[:, :40]
    sources = (torch.randperm(slots, device=device) - (slots - 40)).clamp(min=-1)
    out = x.new_full((2, 3, slots, 128), math.nan)
    assert tile_to_bhsd(x, sources, out, 40, slots, 3, 128) is out
    assert torch.equal(out, torch.cat([x, 0 * x[:, :1]], 1)[:, sources].transpose(1, 2))


@pytest.mark.parametrize("slots", [64, 45])
def test_tile_to_bhsd_writes_every_slot(slots):
    check_tile_to_bhsd(entry("triton_kernels.vsa_tile_layout:tile_to_bhsd"), slots)


def test_the_metadata_is_that_of_the_tiles():
    found = entry(":build_vsa_metadata")((5, 6, 9), (4, 4, 8), "cpu")
    tiles = reference.tile_of_tokens((5, 6, 9), (4, 4, 8))
    order = tiles.argsort(stable=True)
    assert (found.pop("num_tiles"), found.pop("max_block_size")) == ((2, 2, 2), 128)
    want = {
        "tile_partition_indices": order,
        "reverse_tile_partition_indices": order.argsort(),
        "variable_block_sizes": tiles.bincount().int(),
        "non_pad_index": (reference.tile_of_slots(tiles.bincount(), 128) >= 0).nonzero().flatten(),
    }
    torch.testing.assert_close(found, want)


@pytest.mark.parametrize(("slots", "text"), [(0, 0), (150, 21)])
def test_sliding_tiles(slots, text):
    tensors = torch.randn(3, 1, 2, 8 * 384 + slots, 8)
    tensors[1:, :, :, 8 * 384 + text :] = math.nan
    output = entry(":sliding_tile_attention")(*tensors, [(1, 1, 3), (3, 1, 1)], text, slots > 0, "12x8x32")
    # Two frames of four tiles, and then the text. At the border, the window of three slides inward.
    along_a_row = torch.tensor([[1, 1, 1, 0]] * 2 + [[0, 1, 1, 1]] * 2)
    seen = torch.stack([torch.block_diag(along_a_row, along_a_row), torch.eye(4).repeat(2, 2)]) > 0
    tokens = torch.arange(8 * 384 + slots)
    rows, tiles = tokens[::7], tokens // 384
    visible = torch.nn.functional.pad(seen, (0, 1, 0, 1), value=True)[:, tiles[rows]][..., tiles]
    want = reference.masked(tensors[0][:, :, rows], *tensors[1:], visible & (tokens < 8 * 384 + text))[0]
    assert_close(output[:, :, rows], want)


@pytest.mark.slow
def test_every_entry_compiles_whole():
    tensors, block_map, sizes, _ = block_case(128)
    (*video, gate), video_sizes, _ = video_case(64)
    leaves = [*tensors, *(tensor.requires_grad_() for tensor in (*video, gate))]
    tokens, to_index = torch.randn(3, 1, 1, 2 * 384 + 9, 8), entry("triton_kernels.index:map_to_index")
    by_map, by_lists = entry("block_sparse_attn_256:block_sparse_attn_128"), entry("block_sparse_attn_sm100a")
    vsa, sliding = entry(":video_sparse_attn"), entry(":sliding_tile_attention")
    tile_to_bhsd = entry("triton_kernels.vsa_tile_layout:tile_to_bhsd")
    qat, flags = entry(QAT_TRAIN), tuple(QAT_FLAGS.values())

    def model():
        return (
            by_map(*tensors, block_map, sizes)[0],
            vsa(*video, *video_sizes, 2, (4, 4, 4), gate),
            *by_lists(*tensors, *to_index(block_map), sizes),
            qat(*tokens, False, 0.3, *flags),
            sliding(*tokens, [(1, 1, 1)], 5, True, "6x8x16"),
            tile_to_bhsd(tokens[0], torch.arange(-1, 1), torch.empty(1, 777, 2, 8), 1, 2, 777, 8),
        )

    torch.compiler.reset()
    got, want = torch.compile(model, fullgraph=True, backend="aot_eager")(), model()
    torch.testing.assert_close(got, want)
    assert_same_gradients(*(torch.cat(outputs[:2], 2) for outputs in (got, want)), leaves)


QAT_TRAIN = "triton_kernels.attn_qat_train:attention"
QAT_FLAGS = {
    "use_qat_qkv_backward": True,
    "smooth_k": False,
    "warp_specialize": True,
    "IS_QAT": True,
    "two_level_quant_P": False,
    "fake_quant_P": True,
    "use_high_prec_o": True,
    "smooth_q": False,
    "use_global_sf_P": False,
    "use_global_sf_QKV": False,
}
"""As FastVideo passes them."""


@pytest.mark.parametrize("changed", [{}, {"warp_specialize": False}, {"smooth_k": True}])
def test_qat_training_follows_fastvideos_recipe(changed):
    query, key, value = leaves = [(torch.randn(2, 3, 70, 32) + 1).requires_grad_() for _ in range(3)]
    with torch.autocast("cpu"):
        got = entry(QAT_TRAIN)(*leaves, True, 0.3, *(QAT_FLAGS | changed).values())
    key = key - key.mean((0, 1, 2)) if "smooth_k" in changed else key
    want = nvfp4_reference.qat_attention(query, key, value, is_causal=True, scale=0.3, recipe="fastvideo")
    assert_close(got, want)
    assert_same_gradients(got, want, leaves)


def test_qat_training_without_qat_is_exact():
    tensors = standing_in.inputs(13, 13)
    got = entry(QAT_TRAIN)(*(x.transpose(1, 2) for x in tensors), True, 0.3, True, False, True, *[False] * 7)
    assert_close(got.transpose(1, 2), standing_in.expected(*tensors, is_causal=True, scale=0.3)[0])


@pytest.mark.parametrize("name", [name for name in QAT_FLAGS if name not in ("smooth_k", "warp_specialize", "IS_QAT")])
def test_qat_training_refuses_other_recipes(name):
    with pytest.raises(ValueError, match=f"{name} is {not QAT_FLAGS[name]}.*pass {QAT_FLAGS[name]}"):
        entry(QAT_TRAIN)(X, X, X, False, 1.0, *(QAT_FLAGS | {name: not QAT_FLAGS[name]}).values())


def test_qat_inference_asks_for_fp4():
    from attn_qat_infer import sageattn_blackwell

    tensors = standing_in.inputs(13, 13)
    with watch.routes() as seen:
        got = sageattn_blackwell(*(x.transpose(1, 2) for x in tensors), attn_mask=None, is_causal=True, sm_scale=0.3)
    assert [request.precision for request in seen.ran] == ["fp4"]
    assert_close(got.transpose(1, 2), standing_in.expected(*tensors, is_causal=True, scale=0.3)[0])


X, SIZES, MAP = torch.zeros(1, 2, 384, 8), torch.full((6,), 64), torch.ones(1, 2, 6, 6, dtype=torch.bool)
WINDOWS = [(1, 1, 1)] * 2


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (":block_sparse_attn", (X[:, :, 1:], X, X, MAP, SIZES), "q has 383 tokens"),
        (":block_sparse_attn", (X, X, X, MAP, SIZES[1:]), "key_sizes has shape"),
        ("block_sparse_attn_sm121", (X, X, X, MAP.int(), MAP.sum(3), SIZES[2:]), "4 entries of variable_block_sizes"),
        ("triton_kernels.index:map_to_index", (MAP[0],), "block_map has shape"),
        (":video_sparse_attn", (X, X, X, SIZES, SIZES, 1), "block_size is 64, which gives tiles of 262144"),
        (":video_sparse_attn", (X, X, X, SIZES, SIZES[1:], 1, 4), "q_variable_block_sizes has shape"),
        (":video_sparse_attn", (X, X[:, :, 1:], X, SIZES, SIZES, 1, 4), "k has 383 tokens"),
        (":video_sparse_attn", (X, X, X[:, :, 64:], SIZES, SIZES, 1, 4), "value has"),
        (":video_sparse_attn", (X, X, X, SIZES, SIZES, 0, 4), "topk is 0"),
        (":video_sparse_attn", (X, X, X, SIZES, SIZES, 1, 4, X.mT), "compress_attn_weight has shape"),
        (":video_sparse_attn_bshd", (X, X, X, SIZES, SIZES, 1, 4), "128 or 256"),
        (":sliding_tile_attention", (X, X, X, WINDOWS, 0), "each must have 115200"),
        (":sliding_tile_attention", (X, X, X, WINDOWS, 0, False, "6x8x9"), "seq_shape is"),
        (":sliding_tile_attention", (X, X, X, WINDOWS[1:], 0, False, "6x8x8"), "window_size has 1"),
        (":sliding_tile_attention", (X, X, X, WINDOWS, 1, True, "6x8x8"), "text_length is 1"),
        (":build_vsa_metadata", ((4, 4, 4), (2, 2, 2), "cpu"), "tile_size is"),
        ("triton_kernels.vsa_tile_layout:tile_to_bhsd", (X, SIZES, X, 2, 6, 384, 8), "out has shape"),
    ],
)
def test_what_is_refused_is_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        entry(name)(*arguments)
