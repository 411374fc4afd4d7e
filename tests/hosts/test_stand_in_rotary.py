"""flash_attn's rotary embeddings, against complex multiplication in float64."""

import importlib
import itertools

import pytest
import torch

from support import standing_in
from support.standing_in import assert_close, assert_same_gradients, offsets

ANGLES = torch.rand(20, 3, generator=torch.Generator().manual_seed(0)) * 6
COS, SIN = ANGLES.cos(), ANGLES.sin()
TURNS = torch.complex(COS, SIN)


@pytest.fixture
def rotary():
    with standing_in.all_of_them():
        yield importlib.import_module("flash_attn.layers.rotary")


def turned(x, turns, interleaved=False):
    """`turns` is complex, and has the leading dimensions of `x` up to the tokens, and then the pairs."""
    pairs = turns.shape[-1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turns = turns.reshape(*turns.shape[:-1], *[1] * (x.dim() - turns.dim()), pairs)
    product = torch.complex(x[..., first].double(), x[..., second].double()) * turns
    return x.double().index_copy(-1, first, product.real).index_copy(-1, second, product.imag)


def turns_from(starts, tokens, turns=TURNS):
    return turns[torch.as_tensor(starts).reshape(-1, 1) + torch.arange(tokens)]


@pytest.mark.parametrize("starts", [0, 7, offsets(2, 11)])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_padded_batch(rotary, interleaved, inplace, starts):
    leaf = torch.randn(2, 4, 9, 8, requires_grad=True)
    x = leaf.clone().transpose(1, 2)
    got = rotary.apply_rotary_emb(x, COS, SIN, interleaved, inplace, starts)
    want = turned(leaf.transpose(1, 2), turns_from(starts, 9), interleaved)
    assert_close(got, want)
    assert torch.equal(x, got if inplace else leaf.transpose(1, 2))
    assert_same_gradients(got, want, [leaf])


@pytest.mark.parametrize("starts", [3, offsets(1, 0, 9)])
def test_packed_sequences_start_afresh_and_other_tokens_stay(rotary, starts):
    x, ends = torch.randn(12, 2, 8, requires_grad=True), [1, 5, 5, 10]
    turns = torch.ones(12, 3, dtype=TURNS.dtype)
    for first, (start, stop) in zip(torch.as_tensor(starts).expand(3), itertools.pairwise(ends), strict=True):
        turns[start:stop] = TURNS[first : first + stop - start]
    got = rotary.apply_rotary_emb(x, COS, SIN, seqlen_offsets=starts, cu_seqlens=offsets(*ends), max_seqlen=5)
    assert_close(got, turned(x, turns))
    assert_same_gradients(got, turned(x, turns), [x])


def test_conjugate_turns_back_and_16_bits_are_rounded_once(rotary):
    x, tables = torch.randn(2, 9, 4, 6).bfloat16(), (COS.bfloat16(), SIN.bfloat16())
    got = importlib.import_module("flash_attn.ops.triton.rotary").apply_rotary(x, *tables, conjugate=True)
    turns = torch.complex(tables[0].float(), -tables[1].float())
    assert torch.equal(got, turned(x, turns[None, :9]).bfloat16())


@pytest.mark.parametrize("own_keys", [False, True])
@pytest.mark.parametrize(("shape", "heads", "parts"), [((3, 2), None, [1, 1, 1]), ((8,), 4, [4, 2, 2])])
def test_packed_projections_keep_their_values(rotary, shape, heads, parts, own_keys):
    leaf = torch.randn(2, 9, *shape, 8, requires_grad=True)
    qkv, for_keys = leaf.clone(), (COS.flip(0), SIN.flip(0)) if own_keys else (None, None)
    got = rotary.apply_rotary_emb_qkv_(qkv, COS, SIN, *for_keys, seqlen_offsets=2, num_heads_q=heads)
    q, k, v = leaf.split(parts, 2)
    key_turns = turns_from(2, 9, TURNS.flip(0) if own_keys else TURNS)
    want = torch.cat([turned(q, turns_from(2, 9)), turned(k, key_turns), v], 2)
    assert_close(got, want)
    assert torch.equal(qkv, got)
    assert_same_gradients(got, want, [leaf])


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_rotates_views_of_one_projection(rotary, scale_base):
    module = rotary.RotaryEmbedding(6, base=100, interleaved=True, scale_base=scale_base)
    with torch.inference_mode():
        module(torch.randn(1, 12, 3, 2, 8))
    leaf = torch.randn(2, 9, 3, 2, 8, requires_grad=True)
    qkv = leaf.clone()
    q, kv = module(qkv[:, :, 0], qkv[:, :, 1:], seqlen_offset=3)

    positions, channels = torch.arange(3.0, 12)[None, :, None], torch.arange(0.0, 6, 2)
    decay = ((channels + 2.4) / 8.4) ** ((positions - 6) / scale_base if scale_base else 0 * positions)
    angles = positions * 100 ** (-channels / 6)
    parts = [
        turned(leaf[:, :, index], torch.polar(size, angles), True) for index, size in enumerate([decay, 1 / decay])
    ]
    got, want = torch.cat([q[:, :, None], kv], 2), torch.stack([*parts, leaf[:, :, 2]], 2)
    assert_close(got, want)
    assert_close(module(leaf.clone(), seqlen_offset=3), want)
    assert_same_gradients(got, want, [leaf])


def test_a_module_in_16_bits_keeps_its_frequencies_and_grows_its_tables(rotary):
    module = rotary.RotaryEmbedding(8, pos_idx_in_fp32=True).bfloat16()
    qkv = torch.randn(1, 2, 3, 1, 8)
    module(qkv.clone())
    angles = torch.tensor([[3000.0], [3001.0]]) * 10000 ** (-torch.arange(4.0) / 4)
    got = module(qkv.clone(), seqlen_offset=offsets(3000), max_seqlen=4000)
    assert_close(got[:, :, :2], turned(qkv[:, :, :2], torch.polar(torch.ones(()), angles)[None]), 1e-3)
    assert not module.state_dict()


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_form_with_a_row_for_each_token(rotary, interleaved):
    x, turns = torch.randn(2, 9, 4, 8), turns_from([0, 5], 9)
    assert_close(rotary.apply_rotary_emb_torch(x, turns.real, turns.imag, interleaved), turned(x, turns, interleaved))


def test_a_position_past_the_tables_gives_nan(rotary):
    got = rotary.apply_rotary_emb(torch.randn(2, 3, 1, 6), COS, SIN, seqlen_offsets=offsets(18, -1))
    assert got.isnan().all(3).flatten().tolist() == [False, False, True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("on_a_leaf", [False, True])
def test_it_compiles_with_gradients(rotary, on_a_leaf):
    def rotate(leaf):
        qkv = leaf if on_a_leaf else leaf.clone()
        return rotary.apply_rotary_emb_qkv_(qkv, COS, SIN), qkv.detach().clone()

    leaf = torch.randn(2, 9, 3, 2, 8, requires_grad=True)
    want = torch.cat([turned(leaf[:, :, :2], turns_from(0, 9)), leaf[:, :, 2:]], 2)
    got, written = torch.compile(rotate, backend="aot_eager", fullgraph=True)(leaf)
    assert torch.equal(written, got)
    assert_close(got, want)
    assert_same_gradients(got, want, [leaf])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rotary, x: rotary.apply_rotary_emb(x[0], COS, SIN), "x has shape"),
        (lambda rotary, x: rotary.apply_rotary_emb(x[..., :4], COS, SIN), "at most 2 pairs"),
        (lambda rotary, x: rotary.apply_rotary_emb(x, COS, SIN[:9]), "cos and sin have shapes"),
        (lambda rotary, x: rotary.apply_rotary_emb(x, COS, SIN, False, True, 12), "20 positions"),
        (lambda rotary, x: rotary.apply_rotary_emb(x, COS, SIN, False, True, -1), "20 positions"),
        (lambda rotary, x: rotary.apply_rotary_emb(x, COS, SIN, False, True, offsets(1)), r"be \(2,\) integers"),
        (lambda rotary, x: rotary.apply_rotary_emb_torch(x[..., :4], COS, SIN), "at most 2 pairs"),
        (lambda rotary, x: rotary.apply_rotary_emb_qkv_(x, COS, SIN), "num_heads_q is None"),
        (lambda rotary, x: rotary.apply_rotary_emb_qkv_(x, COS, SIN, num_heads_q=1), "num_heads_q is 1"),
        (lambda rotary, x: rotary.apply_rotary_emb_qkv_(x, COS, SIN, COS[:2], num_heads_q=2), "cos and sin"),
        (lambda rotary, x: rotary.apply_rotary_emb_kv_(x, COS, SIN), "kv has shape"),
        (lambda rotary, x: rotary.RotaryEmbedding(8)(x, seqlen_offset=offsets(0, 1)), "max_seqlen is None"),
        (lambda rotary, x: rotary.RotaryEmbedding(8, pos_idx_in_fp32=False), "pos_idx_in_fp32 is False"),
    ],
)
def test_a_refused_call_writes_nothing(rotary, call, message):
    x = torch.ones(2, 9, 4, 8)
    with pytest.raises(ValueError, match=message):
        call(rotary, x)
    assert (x == 1).all()
