"""Runs FastVideo's sparse and Attn-QAT backends in a spawned worker, as FastVideo does, and prints their errors."""

import json
import math
import multiprocessing
import os
from types import SimpleNamespace
from unittest import mock

import torch

import anyattn
from support import fastvideo_reference as reference
from support import nvfp4_reference
from support.limits import relative_error

GRID, HEADS, SIZE, CPU = (5, 10, 13), 2, 64, torch.device("cpu")


def through(backend, inputs, **options):
    """As FastVideo's attention layer does, on one rank. Query, key, value and gate come stacked on the batch."""
    metadata = backend.get_builder_cls()().build(0, GRID, (1, 1, 1), 0.7, device=CPU, **options)
    layer = backend.get_impl_cls()(HEADS, SIZE, causal=False, softmax_scale=SIZE**-0.5)
    tiled = layer.preprocess_qkv(inputs.transpose(1, 2), metadata)
    return layer.postprocess_output(layer.forward(*tiled.chunk(4), metadata), metadata).transpose(1, 2)


def errors(got, want, inputs):
    """Of the output, and of the gradient of each input."""
    upstream = torch.randn_like(got)
    ours, theirs = (torch.autograd.grad((output * upstream).sum(), inputs)[0] for output in (got, want))
    return [relative_error(*pair) for pair in [(got.detach(), want.detach()), *zip(ours, theirs, strict=True)]]


def vsa(tile, dtype):
    from fastvideo.attention.backends import video_sparse_attn as module

    inputs = torch.randn(4, HEADS, math.prod(GRID), SIZE, dtype=dtype, requires_grad=True)
    tiles = reference.tile_of_tokens(GRID, tile)
    with (
        mock.patch.object(module, "get_sp_group", return_value=SimpleNamespace(world_size=1)),
        mock.patch.object(module, "VSA_TILE_SIZE", tile),
        # That default is bound when the module is imported.
        mock.patch.object(module.construct_variable_block_sizes.__wrapped__, "__defaults__", (tile,)),
    ):
        got = through(module.VideoSparseAttentionBackend, inputs)
    kept = math.ceil((1 - 0.7) * (int(tiles.max()) + 1))
    return errors(got, reference.video_sparse(*inputs.chunk(4), tiles, tiles, kept), inputs)


def h3(tile, forward_only=False):
    """Twenty tokens of text, which see all and which all see, come before the video."""
    from fastvideo.attention.backends.video_sparse_attn_h3 import MiniMaxH3VSABackend

    tiles = torch.cat([torch.zeros(20, dtype=torch.int64), reference.tile_of_tokens(GRID, tile) + 1])
    inputs = torch.randn(4, HEADS, len(tiles), SIZE, requires_grad=not forward_only)
    with mock.patch.dict(os.environ, FASTVIDEO_VSA_SM100A=str(int(forward_only))):
        got = through(MiniMaxH3VSABackend, inputs, prefix_segments=(20,), tile_size=math.prod(tile))
    *operands, gate = inputs.chunk(4)
    pooled = [reference.means(tensor, tiles) for tensor in operands]
    scores = (pooled[0] @ pooled[1].mT)[:, :, 1:, 1:]
    chosen = scores >= scores.topk(math.ceil((1 - 0.7) * scores.shape[3])).values[..., -1:]
    chosen = torch.nn.functional.pad(chosen, (1, 0, 1, 0), value=True)
    fine = reference.masked(*operands, chosen[:, :, tiles][..., tiles])[0]
    want = fine + gate * reference.masked(*pooled, torch.ones_like(chosen))[0][:, :, tiles]
    return [relative_error(got, want)] if forward_only else errors(got, want, inputs)


def as_blackwell():
    """FastVideo's Attn-QAT backends ask torch which card it has."""
    return mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda: (12, 0))


def qat_train(causal):
    from fastvideo.attention.backends.attn_qat_train import AttnQatTrainBackend

    inputs = torch.randn(3, HEADS, 150, 128, requires_grad=True)
    layer = AttnQatTrainBackend.get_impl_cls()(HEADS, 128, causal=causal, softmax_scale=0.1)
    with as_blackwell():
        got = layer.forward(*inputs.transpose(1, 2).chunk(3), None).transpose(1, 2)
    want = nvfp4_reference.qat_attention(*inputs.chunk(3), is_causal=causal, scale=0.1, recipe="fastvideo")
    return errors(got, want, inputs)


def qat_infer():
    """On the CPU, `fp4` runs exact."""
    from fastvideo.attention.backends.attn_qat_infer import AttnQatInferBackend, is_attn_qat_infer_available

    inputs = torch.randn(3, HEADS, 150, 128)
    with as_blackwell():
        assert is_attn_qat_infer_available()
        layer = AttnQatInferBackend.get_impl_cls()(HEADS, 128, causal=False, softmax_scale=128**-0.5)
        got = layer.forward(*inputs.transpose(1, 2).chunk(3), None).transpose(1, 2)
    return [relative_error(got, reference.masked(*inputs.chunk(3), torch.ones(150, 150, dtype=torch.bool))[0])]


def work():
    from fastvideo.attention.backends import video_sparse_attn
    from fastvideo.utils import is_vsa_available

    torch.manual_seed(0)
    seen = {
        "available": is_vsa_available(),
        "module": video_sparse_attn.video_sparse_attn.__module__,
        "vsa 64": vsa((4, 4, 4), torch.float32),
        "vsa 256": vsa((4, 8, 8), torch.float32),
        "vsa bf16": vsa((4, 4, 4), torch.bfloat16),
        "h3 64": h3((4, 4, 4)),
        "h3 256": h3((4, 8, 8)),
        "h3 sm100a": h3((4, 4, 4), forward_only=True),
        "qat": qat_train(causal=False),
        "qat causal": qat_train(causal=True),
        "qat infer": qat_infer(),
    }
    print(f"\nSEEN {json.dumps(seen)}")


if __name__ == "__main__":
    anyattn.stand_in("fastvideo_kernel")
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
