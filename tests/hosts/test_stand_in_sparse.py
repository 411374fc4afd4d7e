"""The stand-ins for SpargeAttn and Block-Sparse-Attention, against masks that are written out token by token."""

import importlib
import itertools
import math

import pytest
import torch

from support import reference, standing_in, watch
from support.standing_in import assert_close, assert_same_gradients, offsets


@pytest.fixture
def sparge():
    with standing_in.all_of_them():
        yield importlib.import_module("spas_sage_attn")


@pytest.fixture
def packed():
    with standing_in.all_of_them():
        yield importlib.import_module("block_sparse_attn")


def heads_first(queries=300, keys=420, **options):
    return [tensor.transpose(1, 2) for tensor in standing_in.inputs(queries, keys, key_heads=2, **options)]


def by_token(tiles, tile_shape, queries, keys):
    return tiles[..., torch.arange(queries) // tile_shape[0], :][..., torch.arange(keys) // tile_shape[1]].bool()


def masked(query, key, value, tiles, tile_shape=(128, 64), **keywords):
    mask = by_token(tiles, tile_shape, query.shape[2], key.shape[2])
    return reference.attention(query, key, value, mask, enable_gqa=True, **keywords)[0]


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize(("tile_shape", "tiles"), [((128, 64), (3, 7)), ((64, 128), (5, 4))])
def test_a_block_mask_in_either_tiling(sparge, tile_shape, tiles, layout):
    tensors, mask = heads_first(), (torch.rand(2, 4, *tiles) < 0.5).to(torch.int8)
    swap = (lambda x: x) if layout == "HND" else (lambda x: x.transpose(1, 2))
    options = {"scale": 0.3, "tensor_layout": layout, "output_dtype": torch.float32, "return_sparsity": True}
    got, sparsity = sparge.block_sparse_sage2_attn_cuda(*map(swap, tensors), mask, **options)
    assert_close(swap(got), masked(*tensors, mask, tile_shape, scale=0.3))
    assert got.is_contiguous()
    assert sparsity == pytest.approx((mask == 0).sum().item() / mask.numel())


def test_the_sink_keeps_the_first_tile_and_the_callers_mask(sparge):
    tensors, mask = heads_first(), torch.zeros(2, 4, 3, 7, dtype=torch.bool)
    got = sparge.block_sparse_sage2_attn_cuda(*tensors, mask, attention_sink=True, output_dtype=torch.float32)
    assert_close(got, masked(*tensors, (torch.arange(7) == 0).expand(3, 7)))
    assert not mask.any()


@pytest.mark.parametrize(
    ("given", "returned"), [(torch.float32, torch.float16), (torch.float16,) * 2, (torch.bfloat16,) * 2]
)
def test_the_dtype_is_the_originals(sparge, given, returned):
    query, key, value = heads_first(128, 64, dtype=given)
    assert sparge.block_sparse_sage2_attn_cuda(query, key, value.half(), torch.ones(2, 4, 1, 1)).dtype == returned


def test_each_function_asks_for_its_originals_precision(sparge):
    tensors = heads_first(128, 64)
    with watch.routes() as seen:
        for version, form in itertools.product(("", "2"), ("", "_topk")):
            getattr(sparge, f"spas_sage{version}_attn_meansim{form}_cuda")(*tensors)
        sparge.block_sparse_sage2_attn_cuda(*tensors, torch.ones(2, 4, 1, 1))
    assert [each.precision for each in seen.ran] == ["int8", "int8", "fp8", "fp8", "fp8"]


def clustered():
    """Tiles of like tokens, but for one of queries and one of keys. The keys share an offset, as real ones do."""
    query, key, value = heads_first(400, 420)
    for tensor, size in ((query, 128), (key, 64)):
        centres = 3 * torch.randn_like(tensor[:, :, :7])
        centres[:, :, 1] = 0
        tensor.add_(centres[:, :, torch.arange(tensor.shape[2]) // size])
    return query, key + 9, value


def chosen(query, key, similarity, mass=None, share=None, causal=False, centred=True, scale=0.05):
    """The paper's rule, tile by tile."""

    def is_alike(tile):
        return torch.cosine_similarity(tile[:, None], tile[None], dim=2).mean() > similarity

    kept = torch.zeros(2, 4, 4, 7, dtype=torch.bool)
    for batch, head in itertools.product(range(2), range(4)):
        keys = key[batch, head // 2]
        tiles = (keys - keys.mean(0) if centred else keys).split(64)
        alike = [is_alike(tile) for tile in tiles]
        for row, queries in enumerate(query[batch, head].split(128)):
            seen = [index for index in range(7) if not causal or index * 64 < (row + 1) * 128]
            ranked = [index for index in seen if alike[index]]
            weights = torch.tensor([scale * queries.mean(0) @ tiles[index].mean(0) for index in ranked]).softmax(0)
            weights, order = weights.sort(descending=True)
            count = int(share[head] * 7) if mass is None else int((weights.cumsum(0) <= mass).sum())
            best = [ranked[place] for place in order[: max(count, 1)]] + [2 * row] * causal
            for index in seen:
                kept[batch, head, row, index] = index in best or not alike[index] or not is_alike(queries)
    return kept


@pytest.mark.parametrize(("causal", "centred"), [(False, True), (True, True), (False, False)])
@pytest.mark.parametrize("rule", ["mass", "share"])
def test_tiles_are_chosen_by_the_papers_rule(sparge, rule, causal, centred):
    query, key, value = clustered()
    options = {"is_causal": causal, "scale": 0.05, "smooth_k": centred, "simthreshd1": 0.7}
    options |= {"output_dtype": torch.float32, "return_sparsity": True}
    if rule == "mass":
        kept = chosen(query, key, 0.7, mass=0.9, causal=causal, centred=centred)
        got, sparsity = sparge.spas_sage2_attn_meansim_cuda(query, key, value, cdfthreshd=0.9, **options)
    else:
        share = torch.tensor([0.0, 0.3, 0.5, 1.0])
        kept = chosen(query, key, 0.7, share=share, causal=causal, centred=centred)
        got, sparsity = sparge.spas_sage_attn_meansim_topk_cuda(query, key, value, topk=share, **options)
    assert_close(got, masked(query, key, value, kept, scale=0.05, is_causal=causal))
    assert sparsity == pytest.approx(1 - kept.sum().item() / (8 * (19 if causal else 28)), abs=1e-6)
    assert sparsity > 0.05


def test_the_sink_joins_the_chosen_tiles(sparge):
    query, key, value = clustered()
    kept = chosen(query, key, 0.7, share=[0] * 4, scale=0.25) | (torch.arange(7) == 0)
    options = {"simthreshd1": 0.7, "topk": 0, "attention_sink": True, "output_dtype": torch.float32}
    assert_close(
        sparge.spas_sage2_attn_meansim_topk_cuda(query, key, value, **options), masked(query, key, value, kept)
    )


def test_a_mask_is_applied_to_dense_attention(sparge):
    tensors, mask = clustered(), torch.rand(400, 420) < 0.1
    got = sparge.spas_sage2_attn_meansim_topk_cuda(*tensors, mask, output_dtype=torch.float32)
    assert_close(got, masked(*tensors, mask, (1, 1)))


def test_a_nan_in_a_key_is_not_skipped(sparge):
    query, key, value = clustered()
    key[0, 0, 200] = math.nan
    got = sparge.spas_sage2_attn_meansim_topk_cuda(query, key, value, topk=0, smooth_k=False)
    assert got[0, :2].isnan().all()
    assert got[0, 2:].isfinite().all()


@pytest.mark.parametrize(
    ("name", "keywords", "error", "message"),
    [
        ("block_sparse_sage2_attn_cuda", {}, TypeError, "mask_id is None"),
        # Radial attention's Wan path cuts its mask to this shape, except on Hopper.
        ("block_sparse_sage2_attn_cuda", {"mask_id": torch.ones(2, 4, 3, 4)}, ValueError, r"\(3, 7\) .* \(5, 4\)"),
        ("spas_sage2_attn_meansim_cuda", {"tensor_layout": "BHD"}, ValueError, "tensor_layout"),
        ("spas_sage2_attn_meansim_cuda", {"cdfthreshd": torch.ones(3)}, ValueError, "cdfthreshd has shape"),
        ("spas_sage2_attn_meansim_topk_cuda", {"cdfthreshd": 0.9}, ValueError, "exactly one"),
    ],
)
def test_sparge_refuses(sparge, name, keywords, error, message):
    with pytest.raises(error, match=message):
        getattr(sparge, name)(*heads_first(), **keywords)


QUERIES, KEYS = offsets(2, 302, 302, 700), offsets(0, 520, 600, 740)
STREAMS = offsets(0, 0, 1, 2, 0, 0, 0, 0, 0, 1, 0, 0)


def packed_call(**changes):
    q, k, v = (x[0].requires_grad_() for x in standing_in.inputs(710, 740, batch=1, heads=6, key_heads=3))
    call = {"q": q, "k": k, "v": v, "cu_seqlens_q": QUERIES, "cu_seqlens_k": KEYS, "max_seqlen_q_": 398}
    call |= {"head_mask_type": offsets(1, -1, 0, 1, -1, 1), "streaming_info": STREAMS, "max_seqlen_k_": 520}
    return call | {"base_blockmask": torch.rand(3, 3, 4, 5) < 0.5, "p_dropout": 0.0} | changes


def streaming(head, queries, keys, causal):
    first, latest = STREAMS[2 * head : 2 * head + 2].tolist()
    tiles = torch.zeros(4, 5, dtype=torch.bool)
    for row in range(4):
        last = (row * 128 + 127 + keys - queries if causal else keys - 1) // 128
        tiles[row, :first] = tiles[row, max(last + 1 - latest, 0) : max(last + 1, 0)] = True
    return tiles


@pytest.mark.parametrize(("causal", "deterministic"), [(False, False), (True, True)])
def test_dense_sparse_and_streaming_heads_in_packed_sequences(packed, causal, deterministic):
    call = packed_call(is_causal=causal, deterministic=deterministic, softmax_scale=0.3, return_attn_probs=True)
    got, lse, _ = packed.block_sparse_attn_func(**call)
    want, want_lse = torch.zeros(710, 6, 16, dtype=torch.float64), torch.full((3, 6, 398), math.inf)
    for index in (0, 2):
        rows, columns = slice(*QUERIES[index : index + 2].tolist()), slice(*KEYS[index : index + 2].tolist())
        sizes, given = (rows.stop - rows.start, columns.stop - columns.start), call["base_blockmask"][index]
        streams = [streaming(head, *sizes, causal) for head in (1, 4)]
        tiles = torch.stack([given[0], streams[0], torch.ones_like(given[0]), given[1], streams[1], given[2]])
        tensors = call["q"][None, rows], call["k"][None, columns], call["v"][None, columns]
        options = {"is_causal": causal, "align": "bottom_right", "scale": 0.3}
        output, own = standing_in.expected(*tensors, by_token(tiles, (128, 128), *sizes), **options)
        want[rows], want_lse[index, :, : sizes[0]] = output[0], own[0].detach().nan_to_num(neginf=math.inf)
    assert_close(got, want)
    torch.testing.assert_close(lse, want_lse)
    assert_same_gradients(got, want, [call[name] for name in "qkv"])


def test_one_sequence_of_sparse_heads_runs_as_blocks(packed):
    """FlashVSR's call."""
    q, k, v = standing_in.inputs(256, 384, batch=1, requires_grad=True)
    mask, ends = torch.rand(1, 4, 2, 3) < 0.5, (offsets(0, 256), offsets(0, 384))
    with watch.routes() as seen:
        options = {"p_dropout": 0.0, "deterministic": True}
        got = packed.block_sparse_attn_func(q[0], k[0], v[0], *ends, offsets(*[1] * 4), None, mask, 256, 384, **options)
    assert_close(got[None], standing_in.expected(q, k, v, by_token(mask, (128, 128), 256, 384))[0])
    assert [("blocks" in each.call.features, each.call.deterministic) for each in seen.ran] == [(True, True)]


def test_the_streaming_functions_are_causal(packed):
    call = packed_call(head_mask_type=offsets(0, -1, 0, 0, -1, 0))
    del call["base_blockmask"]
    want = packed.block_sparse_attn_func(**call, base_blockmask=None, is_causal=True)
    assert torch.equal(packed.block_streaming_attn_func(**call), want)
    del call["p_dropout"]
    with pytest.raises(ValueError, match=r"exact_streaming is True.*block_streaming_attn_func"):
        packed.token_streaming_attn_func(**call)
    dense = packed.token_streaming_attn_func(**call | {"head_mask_type": offsets(*[0] * 6)})
    assert_close(dense[:, 0], want[:, 0])


@pytest.mark.parametrize("device", watch.DEVICES)
def test_both_in_16_bits_on_each_device(sparge, packed, device):
    tensors = [tensor.to(device, torch.bfloat16) for tensor in heads_first(1000, 1100, batch=1, head_dim=128)]
    mask = torch.rand(1, 4, 8, 9, device=device) < 0.5
    want = masked(*tensors, mask, (128, 128))
    assert_close(sparge.block_sparse_sage2_attn_cuda(*tensors, mask.repeat_interleave(2, 3)), want, 0.05)
    # Gaussian tiles are not alike, so all are kept.
    assert_close(sparge.spas_sage2_attn_meansim_cuda(*tensors), masked(*tensors, mask | True, (128, 128)), 0.05)
    q, k, v = (tensor[0].transpose(0, 1).requires_grad_() for tensor in tensors)
    tables = [each.to(device) for each in (offsets(0, 1000), offsets(0, 1100), offsets(1, 1, 1, 1))]
    got = packed.block_sparse_attn_func(q, k, v, *tables, None, mask, 1000, 1100, 0.0, deterministic=True)
    assert_close(got.transpose(0, 1)[None], want, 0.005)


def test_dropout_is_applied(sparge, packed):
    assert not packed.block_sparse_attn_func(**packed_call(p_dropout=1.0)).any()
    assert not sparge.spas_sage2_attn_meansim_cuda(*heads_first(), dropout_p=1.0).any()
    assert not sparge.block_sparse_sage2_attn_cuda(*heads_first(), torch.ones(2, 4, 3, 7), dropout_p=1.0).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.zeros(1, 710, 6, 16)}, "q has shape"),
        ({"v": torch.zeros(800, 3, 16)}, "as many tokens"),
        ({"cu_seqlens_q": offsets(0, 700)}, "as many sequences"),
        ({"cu_seqlens_k": offsets(0, 520, 600, 741)}, "cu_seqlens_k is"),
        ({"cu_seqlens_k": offsets(0, 520, 500, 740)}, "cu_seqlens_k is"),
        ({"head_mask_type": offsets(1, 2, 3, 0, 0, 0)}, "head_mask_type is"),
        ({"head_mask_type": offsets(1, 1, 1)}, "head_mask_type is"),
        ({"streaming_info": None}, "streaming_info is None"),
        ({"base_blockmask": None}, r"shape is None; it must be \(3, 3, 4, 5\)"),
        ({"base_blockmask": torch.ones(3, 3, 7, 9)}, r"it must be \(3, 3, 4, 5\)"),
        ({"max_seqlen_k_": 513}, "at least 520"),
        ({"p_dropout": 0.1, "return_attn_probs": True}, "p_dropout is 0.1"),
    ],
)
def test_block_sparse_attn_refuses(packed, changes, message):
    with pytest.raises(ValueError, match=message):
        packed.block_sparse_attn_func(**packed_call(**changes))
