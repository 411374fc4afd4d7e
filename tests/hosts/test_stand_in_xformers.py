"""The xformers stand-in."""

import math
import pkgutil

import pytest
import torch

import anyattn
from support import standing_in, watch
from support.standing_in import assert_close, assert_same_gradients, expected, inputs


@pytest.fixture
def ops():
    with standing_in.all_of_them():
        yield pkgutil.resolve_name("xformers.ops")


def in_form(tensor, rank):
    """From (batch, tokens, 4 heads, head dim) to xformers' form of that rank."""
    return {3: tensor.transpose(1, 2).flatten(0, 1), 4: tensor, 5: tensor.unflatten(2, (2, 2))}[rank]


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_each_form_with_a_bias_is_exact_and_has_gradients(ops, rank):
    query, key, _ = inputs(requires_grad=True)
    value = torch.randn(2, 13, 4, 24, requires_grad=True)
    padded = torch.randn(2, 4, 9, 16, requires_grad=True)
    bias = padded[..., :13]
    its_bias = {3: bias.flatten(0, 1), 4: bias, 5: bias.unflatten(1, (2, 2))}[rank]
    arguments = (*(in_form(tensor, rank) for tensor in (query, key, value)), its_bias, 0.0, 0.4)
    with anyattn.settings(precision="fp8"), watch.routes() as seen:
        got = ops.memory_efficient_attention(*arguments, op=ops.MemoryEfficientAttentionFlashAttentionOp)
    want, want_lse = expected(query, key, value, bias, scale=0.4)
    assert [call.precision for call in seen.ran] == ["exact"]
    assert got.is_contiguous()
    assert_close(got, in_form(want, rank))

    assert not ops.memory_efficient_attention_forward(*arguments).requires_grad
    output, lse = ops.memory_efficient_attention_forward_requires_grad(*arguments)
    assert_close(lse, want_lse.reshape(its_bias.shape[:-1]))
    upstream = torch.randn_like(got)
    by_hand = ops.memory_efficient_attention_backward(upstream, output, lse, *arguments)
    for pair in zip(by_hand, torch.autograd.grad(got, arguments[:3], upstream, retain_graph=True), strict=True):
        assert_close(*pair)
    assert_same_gradients(got, in_form(want, rank), (query, key, value, padded))


def test_expanded_heads_are_shared_and_not_copied(ops):
    query, key, value = inputs(key_heads=2)
    shared = (tensor[:, :, :, None].expand(-1, -1, -1, 2, -1) for tensor in (key, value))
    with watch.routes() as seen:
        got = ops.memory_efficient_attention(in_form(query, 5), *shared, output_dtype=torch.float64)
    assert seen.ran[0].tensors.key.data_ptr() == key.data_ptr()
    assert got.dtype == torch.float64
    assert_close(got, in_form(expected(query, key, value)[0], 5))


def blocks(kinds):
    return kinds.BlockDiagonalMask.from_seqlens([2, 2], [3, 3])


# Each row of a picture is a query, and each x a key that it sees.
PICTURES = {
    "x..... xx.... xxx... xxxx..": lambda kinds: kinds.LowerTriangularMask(),
    "xxx... xxxx.. xxxxx. xxxxxx": lambda kinds: kinds.LowerTriangularFromBottomRightMask(),
    ".xx... ..xx.. ...xx. ....xx": lambda kinds: kinds.LowerTriangularFromBottomRightMask().make_local_attention(2),
    "xxxx.. .xxxx. ..xxxx ...xxx": lambda kinds: kinds.LocalAttentionFromBottomRightMask(2, 1),
    "xxx... xxx... ...xxx ...xxx": blocks,
    "x..... .xxxxx .xxxxx .xxxxx": lambda kinds: kinds.BlockDiagonalMask.from_seqlens([1, 3], [1, 5]),
    "x..... xx.... ...x.. ...xx.": lambda kinds: blocks(kinds).make_causal(),
    "xx.... xxx... ...xx. ...xxx": lambda kinds: blocks(kinds).make_causal_from_bottomright(),
    "x..... .x.... ...x.. ....x.": lambda kinds: blocks(kinds).make_local_attention(1),
    "xx.... .xx... ...xx. ....xx": lambda kinds: blocks(kinds).make_local_attention_from_bottomright(2),
    "xx.... xx.... ...xxx ...xxx": lambda kinds: kinds.BlockDiagonalPaddedKeysMask.from_seqlens([2, 2], 3, [2, 3]),
    "x..... xx.... ...xx. ...xxx": lambda kinds: kinds.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        [2, 2], 3, [2, 3]
    ),
}


@pytest.mark.parametrize("picture", PICTURES)
def test_each_mask_means_its_picture(ops, picture):
    visible = torch.tensor([[mark == "x" for mark in row] for row in picture.split()])
    mask = PICTURES[picture](ops.fmha.attn_bias).to("cpu")
    added = torch.zeros(3, 4, 6, dtype=torch.bfloat16).masked_fill(~visible, -math.inf)
    assert torch.equal(mask.materialize((3, 4, 6), torch.bfloat16), added)

    tensors = inputs(4, 6, batch=1, requires_grad=True)
    got, (want, want_lse) = ops.memory_efficient_attention(*tensors, mask), expected(*tensors, visible)
    assert_close(got, want)
    assert_close(ops.memory_efficient_attention_forward_requires_grad(*tensors, mask)[1], want_lse)
    assert_same_gradients(got, want, tensors)


def test_a_causal_mask_keeps_its_added_bias(ops):
    tensors, bias = inputs(), torch.randn(2, 4, 9, 13)
    mask = ops.LowerTriangularMask().add_bias(bias).to("cpu")
    want = expected(*tensors, bias, is_causal=True)[0]
    assert_close(ops.memory_efficient_attention(*tensors, mask), want)
    assert_close(expected(*tensors, mask.materialize(bias.shape))[0], want)


@pytest.mark.parametrize("device", watch.DEVICES)
def test_crops_of_several_sizes_are_packed_and_split_again(ops, device):
    crops = [torch.randn(2, 5, 4, 16, device=device), torch.randn(3, 2, 4, 16, device=device)]
    mask, packed = ops.fmha.BlockDiagonalMask.from_tensor_list(crops)
    # As DINOv2 does it.
    by_lengths = ops.fmha.BlockDiagonalMask.from_seqlens([5, 5, 2, 2, 2])
    assert len(by_lengths.split(packed)) == 5
    by_lengths._batch_sizes = [2, 3]
    for each in (mask, by_lengths):
        outputs = each.split(ops.memory_efficient_attention(packed, packed, packed, each))
        for output, crop in zip(outputs, crops, strict=True):
            assert_close(output, expected(crop, crop, crop)[0])
    places = mask.k_seqinfo
    assert (places.seqstart.tolist(), places.max_seqlen, places.min_seqlen) == ([0, 5, 10, 12, 14, 16], 5, 2)


def test_queries_and_keys_split_apart(ops):
    queries, keys = [torch.randn(2, 3, 8), torch.randn(1, 4, 8)], [torch.randn(2, 5, 8), torch.randn(1, 1, 8)]
    mask, query, key, value = ops.fmha.BlockDiagonalMask.from_tensor_lists_qkv(queries, keys)
    assert value is None
    assert all(map(torch.equal, [*mask.split_queries(query), *mask.split_kv(key)], queries + keys))
    with pytest.raises(ValueError, match="split_queries"):
        mask.split(query)


def test_bad_calls_fail_as_in_the_original(ops):
    query, key, value = inputs()
    attend, kinds = ops.memory_efficient_attention, ops.fmha.attn_bias
    calls = {
        "key has shape": lambda: attend(query, key[:1], value[:1]),
        "value has dtype": lambda: attend(query, key, value.half()),
        "attn_bias has shape": lambda: attend(query, key, value, torch.zeros(4, 9, 13)),
        "from 0 to 1": lambda: attend(query, key, value, p=2.0),
        r"must be \(1, 9": lambda: attend(query, key, value, kinds.BlockDiagonalMask.from_seqlens([9], [13])),
        "window_size is 0": lambda: blocks(kinds).make_local_attention(0),
        "kv_padding": lambda: kinds.BlockDiagonalPaddedKeysMask.from_seqlens([1], 3, [4]),
        "p is 0.1": lambda: ops.memory_efficient_attention_forward_requires_grad(query, key, value, p=0.1),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    for unknown in (object(), ops.AttentionBias()):
        with pytest.raises(NotImplementedError, match=type(unknown).__name__):
            attend(query, key, value, unknown)


def test_dropout_applies(ops):
    assert not ops.memory_efficient_attention(*inputs(), p=1.0).any()


def test_the_indexing_functions(ops):
    target, source = torch.ones(3, 1, 2), torch.tensor([[[1.0, 2.0]]], requires_grad=True)
    assert ops.scaled_index_add(target, torch.tensor([2]), source, torch.tensor([10.0, 100.0]), 0.5) is target
    assert target.flatten().tolist() == [1, 1, 1, 1, 6, 101]
    assert torch.autograd.grad(target.sum(), source)[0].flatten().tolist() == [5, 50]
    sources, rows = [torch.arange(6).view(3, 2), torch.arange(6).view(2, 3)], [torch.tensor([2, 0]), torch.tensor([1])]
    assert ops.index_select_cat(sources, rows).tolist() == [4, 5, 0, 1, 3, 4, 5]
    assert [part.tolist() for part in ops.unbind(sources[0], 1)] == [[0, 2, 4], [1, 3, 5]]


def test_swiglu_gates_with_the_first_half(ops):
    packed, apart = ops.SwiGLU(4, 6, bias=False), ops.SwiGLU(4, 6, bias=False, _pack_weights=False)
    gate, up, down, x = torch.randn(6, 4), torch.randn(6, 4), torch.randn(4, 6), torch.randn(5, 4)
    packed.load_state_dict({"w12.weight": torch.cat([gate, up]), "w3.weight": down})
    apart.load_state_dict({"w1.weight": gate, "w2.weight": up, "w3.weight": down})
    for module in (packed, apart):
        assert_close(module(x), (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
