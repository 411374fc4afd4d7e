"""Blocks on the torch route: gradients, dropout, memory and work."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn import Blocks, attention
from anyattn._routes import fallback
from anyattn._routes.fallback import dense_chunks
from anyattn._routes.fallback.block_lists import BlockLists
from support import reference, watch

on_each_device = pytest.mark.parametrize("device", watch.DEVICES)
QUERIES, KEYS = 183, 297


@pytest.fixture(autouse=True)
def _on_the_torch_route():
    torch.manual_seed(0)
    anyattn.settings(route="torch")


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def operands(device):
    return leaves(device, (2, 4, QUERIES, 8), (2, 2, KEYS, 8), (2, 1, KEYS, 5))


def uneven_blocks(device):
    """With repeats, junk past the counts, and counts from 0 to all."""
    counts = torch.arange(12, device=device).view(4, 3) % 7
    indices = torch.randint(5, (4, 3, 6), device=device).where(torch.arange(6, device=device) < counts[..., None], 99)
    key_sizes, query_sizes = (torch.tensor(sizes, device=device) for sizes in ([0, 64, 1, 63, 64], [63, 1, 64]))
    return Blocks(indices, counts, key_sizes=key_sizes, query_sizes=query_sizes)


def with_gradients(result, inputs):
    generator = torch.Generator(result[0].device).manual_seed(1)
    output, lse = result[0], result[1].float()
    upstream = [torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype) for x in (output, lse)]
    return output, lse, torch.autograd.grad((output, lse), inputs, upstream)


@on_each_device
@pytest.mark.parametrize("mask_shape", [(QUERIES, KEYS), (2, 4, 1, KEYS), (4, QUERIES, 1)], ids=str)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_gradients_with_every_keyword(device, mask_shape, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(BlockLists, "trimmed", lambda self, tiles: tiles)
        monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 2**16)
    inputs = [*operands(device), *leaves(device, mask_shape), *leaves(device, (2, 4), (4,), dtype=torch.float32)]
    keywords = {"window": (170, 40), "align": "bottom_right", "softcap": 3.0, "enable_gqa": True, "sinks": inputs[5]}
    keywords |= {"key_lengths": torch.tensor([KEYS, 200], device=device), "blocks": uneven_blocks(device)}
    got = attention(*inputs[:4], alibi_slopes=inputs[4] / 100, return_lse=True, **keywords)
    want = reference.attention(*inputs[:4], alibi_slopes=inputs[4] / 100, **keywords)
    assert_close(with_gradients(got, inputs), with_gradients(want, inputs), rtol=1e-5, atol=1e-5)


@on_each_device
@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_padding_reaches_no_gradient(device, filler):
    inputs, blocks = operands(device), uneven_blocks(device)
    sizes = (blocks.query_sizes, blocks.key_sizes, blocks.key_sizes)
    valid = [reference.valid_tokens(x.shape[2], 64, own, device)[:, None] for x, own in zip(inputs, sizes, strict=True)]
    upstream = torch.randn(2, 4, QUERIES, 5, device=device, dtype=torch.float64)

    def gradients(filler):
        padded = [x.detach().where(own, filler).requires_grad_() for x, own in zip(inputs, valid, strict=True)]
        output = attention(*padded, blocks=blocks, enable_gqa=True, softcap=5.0)
        return torch.autograd.grad(output, padded, upstream.where(valid[0], filler))

    got = gradients(filler)
    assert_close(got, gradients(0), rtol=0, atol=1e-12)
    assert all(gradient.any() and not (gradient * ~own).any() for gradient, own in zip(got, valid, strict=True))


@on_each_device
def test_a_bad_list_spoils_only_its_own_queries_gradients(device):
    inputs, blocks = operands(device), uneven_blocks(device)
    blocks.indices[1, 2, 0] = 5
    query, key, value = torch.autograd.grad(attention(*inputs, blocks=blocks, enable_gqa=True).sum(), inputs)
    spoiled = torch.zeros_like(query, dtype=torch.bool)
    spoiled[:, 1, 128:] = True
    assert torch.equal(query.isnan(), spoiled)
    assert key.isfinite().all()
    assert value.isfinite().all()


@on_each_device
def test_dropout_drops_what_it_drops_under_the_same_mask(device):
    inputs, tiles = operands(device), torch.rand(4, 3, 5, device=device) < 0.6
    mask = tiles.repeat_interleave(64, 1).repeat_interleave(64, 2)[:, :QUERIES, :KEYS]

    def dropped(**pattern):
        torch.manual_seed(2)
        return with_gradients(attention(*inputs, dropout_p=0.3, enable_gqa=True, return_lse=True, **pattern), inputs)

    assert_close(dropped(blocks=Blocks.from_mask(tiles)), dropped(attn_mask=mask))


@pytest.mark.gpu
def test_nothing_waits_for_the_device():
    inputs, tiles = operands("cuda"), torch.rand(4, 3, 5, device="cuda") < 0.6
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = attention(*inputs, blocks=Blocks.from_mask(tiles), enable_gqa=True)
        torch.autograd.grad(output.sum(), inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def two_tiles_each(tokens):
    diagonal = torch.eye(tokens // 64, dtype=torch.bool)
    return Blocks.from_mask(diagonal | diagonal.roll(5, 1))


def test_the_work_follows_the_kept_tiles():
    inputs = [torch.randn(1, 2, 2048, 8) for _ in range(3)]
    with watch.routes() as seen:
        attention(*inputs, blocks=two_tiles_each(2048))
    with FlopCounterMode(display=False) as counter:
        fallback.plan(seen.ran[0].call)(seen.ran[0].tensors)
    assert counter.get_total_flops() == 4 * 8 * 2 * 2048 * 128


@pytest.mark.slow
def test_memory_is_linear_when_every_tile_is_kept(monkeypatch):
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 2**16)
    tokens = 4096
    inputs = leaves("cpu", *[(1, 1, tokens, 8)] * 3, dtype=torch.float32)
    blocks = Blocks.from_mask(torch.ones(64, 64, dtype=torch.bool))
    peak = watch.peak_bytes(lambda: attention(*inputs, blocks=blocks).sum().backward(), "cpu")
    assert peak < tokens * tokens / 2
