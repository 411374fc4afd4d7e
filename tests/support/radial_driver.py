"""Runs radial attention's SageAttention backend on the stand-ins, and prints its errors."""

import json
import sys
from unittest import mock

import torch

import anyattn
from support import reference
from support.limits import relative_error

FRAMES, VIDEO, TEXT = 8, 8 * 384, 128


def attend(query, key, value, mask=None):
    tensors = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return reference.attention(*tensors, mask)[0].transpose(1, 2)


def run(module, model, arch, sparsity="radial"):
    text = TEXT if model == "hunyuan" else 0
    query, key, value = torch.randn(3, 1, VIDEO + text, 2, 64).half()
    module.MaskMap._log_mask = None
    masks = module.MaskMap(VIDEO, FRAMES)
    prompt = torch.ones(1, VIDEO + text, dtype=torch.bool) if text else None
    # The module looks its GPU up by the query's device index, which on the CPU is None.
    with mock.patch.object(module, "get_cuda_arch_versions", return_value={None: arch}):
        try:
            got = module.RadialAttention(query, key, value, masks, sparsity, 128, 0.2, model, prompt, True)
        except ValueError as error:
            return {"refusal": str(error)}
    tiles = torch.ones(VIDEO // 128, VIDEO // 128, dtype=torch.bool) if sparsity == "dense" else masks._log_mask
    want = attend(query, key, value, tiles.repeat_interleave(128, 0).repeat_interleave(128, 1)).flatten(2)
    return {"error": relative_error(got[:, :VIDEO], want[:, :VIDEO]), "density": tiles.float().mean().item()}


def main(checkout):
    anyattn.stand_in("sageattention", "spas_sage_attn")
    # The module imports both. It never calls the second, and here calls the first only for the text's rows.
    flashinfer = mock.Mock(single_prefill_with_kv_cache=lambda q, **_: torch.zeros_like(q))
    sys.modules.update(flashinfer=flashinfer, sparse_sageattn=mock.Mock())
    sys.path.insert(0, checkout)
    from radial_attn import attn_mask

    torch.manual_seed(0)
    seen = {f"{model} {arch}": run(attn_mask, model, arch) for model in ("wan", "hunyuan") for arch in ("sm89", "sm90")}
    print("\nSEEN", json.dumps({**seen, "dense": run(attn_mask, "wan", "sm89", "dense")}))


if __name__ == "__main__":
    main(sys.argv[1])
