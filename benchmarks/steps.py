"""What a whole denoising step gains, in diffusers' Wan, CogVideoX and Flux at their real sizes, with random weights.

    python benchmarks/steps.py                    needs diffusers, and an NVIDIA GPU with room for 14B weights in bf16
    python benchmarks/steps.py wan-1.3b --json    one model, as JSON
    python benchmarks/steps.py --tiny             the same code at a toy size, on any device; its times mean nothing

A step is one evaluation of the transformer, on one prompt. Random weights spread attention evenly, so the errors say
nothing of a trained model's, and there is no row for a tolerance, whose gain depends on what can be skipped.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed

import anyattn
from anyattn._spec.precisions import PRECISIONS

Step = tuple[torch.nn.Module, dict[str, Any]]
"""A transformer and its inputs."""

TEXT_DIM = 4096
TINY_BLOCKS = {"num_attention_heads": 2, "num_layers": 1}
TINY_LATENT = (2, 8, 8)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def in_bf16(kind: type, sizes: dict[str, Any]) -> torch.nn.Module:
    """Built in bf16, since the largest model would not fit in fp32 first."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        return kind(**sizes).eval()
    finally:
        torch.set_default_dtype(before)


def wan(heads: int, ffn_dim: int, layers: int, latent: tuple[int, int, int], tiny: bool) -> Step:
    sizes = {"num_attention_heads": heads, "ffn_dim": ffn_dim, "num_layers": layers}
    model = in_bf16(diffusers.WanTransformer3DModel, sizes | (TINY_BLOCKS if tiny else {}))
    return model, {
        "hidden_states": noise(1, 16, *(TINY_LATENT if tiny else latent)),
        "encoder_hidden_states": noise(1, 512, TEXT_DIM),
        "timestep": torch.tensor([500]),
    }


def cogvideox(tiny: bool) -> Step:
    sizes = {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True}
    model = in_bf16(diffusers.CogVideoXTransformer3DModel, sizes | (TINY_BLOCKS if tiny else {}))
    frames, height, width = TINY_LATENT if tiny else (13, 60, 90)
    grid = (height // 2, width // 2)
    return model, {
        "hidden_states": noise(1, frames, 16, height, width),
        "encoder_hidden_states": noise(1, 226, TEXT_DIM),
        "timestep": torch.tensor([500]),
        "image_rotary_emb": get_3d_rotary_pos_embed(64, ((0, 0), grid), grid, frames),
    }


def flux(tiny: bool) -> Step:
    sizes = {"guidance_embeds": True} | ({**TINY_BLOCKS, "num_single_layers": 1} if tiny else {})
    side = torch.arange(4.0 if tiny else 64.0)
    return in_bf16(diffusers.FluxTransformer2DModel, sizes), {
        "hidden_states": noise(1, len(side) ** 2, 64),
        "encoder_hidden_states": noise(1, 512, TEXT_DIM),
        "pooled_projections": noise(1, 768),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), side, side),
        "txt_ids": torch.zeros(512, 3),
    }


MODELS: dict[str, tuple[str, Callable[[bool], Step]]] = {
    "wan-1.3b": ("Wan 2.1 1.3B, 81 frames of 832x480", partial(wan, 12, 8960, 30, (21, 60, 104))),
    "wan-14b": ("Wan 2.1 14B, 81 frames of 1280x720", partial(wan, 40, 13824, 40, (21, 90, 160))),
    "cogvideox": ("CogVideoX 5B, 49 frames of 720x480", cogvideox),
    "flux": ("FLUX.1 dev, 1024x1024", flux),
}


def measure(name: str, precisions: list[str], device: str, tiny: bool) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = MODELS[name][1](tiny)
    with torch.inference_mode():
        return anyattn.compare(lambda: model(**inputs), [{"precision": precision} for precision in precisions])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--precision", nargs="+", choices=tuple(PRECISIONS), default=["exact", "int8", "fp8"])
    parser.add_argument("--tiny", action="store_true", help="two heads, one block of each kind and a small latent")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each model")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    if not (torch.cuda.is_available() or arguments.tiny):
        parser.error("the real sizes need an NVIDIA GPU; --tiny runs anywhere")

    device, device_name = ("cuda", torch.cuda.get_device_name()) if torch.cuda.is_available() else ("cpu", "CPU")
    versions = {module.__name__: module.__version__ for module in (anyattn, torch, diffusers)}
    for name in arguments.models or MODELS:
        comparison = measure(name, arguments.precision, device, arguments.tiny)
        title = f"{name} at a toy size" if arguments.tiny else MODELS[name][0]
        if arguments.json:
            facts = {"model": title, "device_name": device_name, "versions": versions}
            print(json.dumps(facts | json.loads(comparison.to_json())), flush=True)
        else:
            software = ", ".join(f"{package} {version}" for package, version in versions.items())
            print(f"\n{title}, on {device_name} with {software}\n{comparison}", flush=True)


if __name__ == "__main__":
    main()
