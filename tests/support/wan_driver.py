"""Runs the attention modules of Wan's repository on the `flash_attn_2` stand-in, and prints their errors."""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

import anyattn
from support import reference
from support.limits import relative_error


class OnGpu(torch.Tensor):
    """Wan asserts that its query is on a GPU. Operations on this class give plain CPU tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("cuda")


def load(checkout):
    # The packages' own `__init__.py` import the pipelines, which need a GPU.
    for name in ("wan", "wan.modules"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(Path(checkout, *name.split(".")))]
    return importlib.import_module("wan.modules.attention"), importlib.import_module("wan.modules.model")


def by_reference(q, k, v, k_lens=None, window_size=(-1, -1), causal=False, softmax_scale=None):
    tensors = (tensor.bfloat16().transpose(1, 2) for tensor in (q, k, v))
    options = {"window": None if window_size == (-1, -1) else window_size, "align": "bottom_right"}
    output = reference.attention(*tensors, None, causal, key_lengths=k_lens, scale=softmax_scale, **options)[0]
    return output.transpose(1, 2).to(q.dtype)


def main(checkout):
    anyattn.stand_in("flash_attn_2")
    attention, model = load(checkout)
    torch.manual_seed(0)

    def by_wan(q, k, v, **keywords):
        return attention.flash_attention(q.as_subclass(OnGpu), k, v, **keywords)

    def error(module, *arguments):
        outputs = []
        for function in (by_wan, by_reference):
            with mock.patch.object(model, "flash_attention", function), torch.no_grad():
                outputs.append(module(*arguments))
        return relative_error(*outputs)

    x, context, lengths = torch.randn(2, 60, 128), torch.randn(2, 512 + 257, 128), torch.tensor([60, 40])
    frequencies = torch.cat([model.rope_params(1024, size) for size in (24, 20, 20)], 1)
    video = (x, lengths, torch.tensor([[3, 4, 5], [2, 4, 5]]), frequencies)
    q, k, v = torch.randn(3, 2, 60, 2, 64)
    options = {"causal": True, "softmax_scale": 0.3}
    seen = {
        "self": error(model.WanSelfAttention(128, 2), *video),
        "window": error(model.WanSelfAttention(128, 2, window_size=(25, 5)), *video),
        "text": error(model.WanT2VCrossAttention(128, 2), x, context, lengths),
        "image": error(model.WanI2VCrossAttention(128, 2), x, context, None),
        "causal": relative_error(
            attention.attention(q.as_subclass(OnGpu), k, v, **options), by_reference(q, k, v, **options)
        ),
        "versions": [attention.FLASH_ATTN_2_AVAILABLE, attention.FLASH_ATTN_3_AVAILABLE],
    }
    print("\nSEEN", json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
