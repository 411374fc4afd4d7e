"""The error of the lossy precisions on what real models hand to attention.

    python benchmarks/activations.py capture dinov2 dinov2.pt     needs transformers and scikit-image
    python benchmarks/activations.py capture gpt2 gpt2.pt
    python benchmarks/activations.py capture pythia pythia.pt
    python benchmarks/activations.py dinov2.pt gpt2.pt pythia.pt

A file is a list with one (query, key, value, causal, scale) for each layer; the tensors are bf16 in (batch, heads,
tokens, size). The error is relative L2 against float64 on the last 256 queries. A file named after its model is held
to that model's limits, and the exit status is 1 if it misses one. Without a GPU the torch route runs, which is exact.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional

import anyattn
from anyattn._spec.choice import ROUTES
from anyattn.cli import accuracy, coverage, machine

Layer = tuple[torch.Tensor, torch.Tensor, torch.Tensor, bool, "float | None"]

CHECKPOINTS = {"dinov2": "facebook/dinov2-small", "gpt2": "openai-community/gpt2", "pythia": "EleutherAI/pythia-14m"}
MEAN_LIMITS = {"dinov2": {"int8": 0.0068, "fp8": 0.015}, "gpt2": {"int8": 0.0165, "fp8": 0.026}}
WORST_LIMITS = {"pythia": {"int8": 0.07}}


def photograph() -> dict[str, torch.Tensor]:
    """46 by 46 patches and a class token: 2,117 tokens."""
    from skimage.data import astronaut

    pixels = torch.from_numpy(astronaut()).movedim(-1, 0).unsqueeze(0) / 255
    resized = functional.interpolate(pixels, size=644, mode="bicubic")
    return {"pixel_values": (resized - 0.45) / 0.225}


def prose(checkpoint: str) -> dict[str, torch.Tensor]:
    """1,024 tokens of Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    words = [word for topic in ("objects", "execmodel", "types") for word in topics[topic].split()]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    return {"input_ids": tokenizer(" ".join(words), truncation=True, max_length=1024, return_tensors="pt").input_ids}


def record(model: torch.nn.Module, model_inputs: dict[str, torch.Tensor]) -> list[Layer]:
    name = "scaled_dot_product_attention"
    with torch.no_grad(), mock.patch.object(functional, name, wraps=getattr(functional, name)) as attention:
        model(**model_inputs)
    return [
        (*(tensor.bfloat16() for tensor in given[:3]), bool(keywords.get("is_causal")), keywords.get("scale"))
        for given, keywords in attention.call_args_list
    ]


def capture(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="activations.py capture")
    parser.add_argument("model", choices=CHECKPOINTS)
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args(argv)
    from transformers import AutoModel

    model = AutoModel.from_pretrained(CHECKPOINTS[arguments.model], attn_implementation="sdpa").float()
    layers = record(model, photograph() if arguments.model == "dinov2" else prose(CHECKPOINTS[arguments.model]))
    torch.save(layers, arguments.file)
    print(f"{arguments.file}: {len(layers)} layers of {tuple(layers[0][0].shape)}")
    return 0


def layer_error(layer: Layer, precision: str, device: torch.device) -> float:
    query, key, value = (tensor.to(device) for tensor in layer[:3])
    causal, scale = layer[3:]
    output = anyattn.attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=True, precision=precision)
    expected = accuracy.sampled_reference((query, key, value), causal, scale)
    return accuracy.Errors.of(accuracy.sample(output), expected).relative_l2


def measure(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--route", action="append", help="force this route; repeatable (default: the card's fastest)")
    arguments = parser.parse_args(argv)
    device = machine.select_device(None)
    print(machine.headline(device))
    missed = False
    for file in arguments.files:
        layers = torch.load(file, map_location="cpu", weights_only=True)
        for route in arguments.route or [fastest_route(device)]:
            for precision in ("int8", "fp8"):
                with anyattn.settings(route=route, strict=True):
                    errors = [layer_error(layer, precision, device) for layer in layers]
                mean, worst = statistics.fmean(errors), max(errors)
                line = f"{file.name:<12} {route:<6}{precision:<5} mean {mean:.3%}"
                line += f"  worst {worst:.3%} (layer {errors.index(worst)} of 0 to {len(errors) - 1})"
                for name, limits, error in (("mean", MEAN_LIMITS, mean), ("worst", WORST_LIMITS, worst)):
                    if limit := limits.get(file.stem, {}).get(precision):
                        met = error <= limit
                        line += f"  limit of the {name} {limit:.2%} {'ok' if met else 'MISSED'}"
                        missed |= not met
                print(line, flush=True)
    return int(missed)


def fastest_route(device: torch.device) -> str:
    card = machine.card_of(device)
    return next((route for route in ROUTES if coverage.typical_refusal(device, card, route, "fp8") is None), "torch")


def main(argv: Sequence[str]) -> int:
    return capture(argv[1:]) if argv and argv[0] == "capture" else measure(argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
