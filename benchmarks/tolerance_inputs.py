"""The real activations of `tolerance.py`: DINOv2's, on a camera move whose frames all attend to each other."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import activations
import torch
from torch.nn import functional

from anyattn.cli.inputs import Inputs

CHECKPOINT = activations.CHECKPOINTS["dinov2"]
PATCH, OBJECT_SHARE = 14, 0.005
_PICTURES = ("astronaut", "coffee", "rocket", "chelsea")
_OBJECT = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))
"""A cross of patches, which is 0.5% of a frame of 32 by 32."""


class Clip(NamedTuple):
    picture: str = "astronaut"
    frames: int = 32
    side: int = 32
    """In patches."""
    noise: float = 0.0
    has_object: bool = False


def load_pictures(file: Path | None) -> dict[str, torch.Tensor]:
    if file is not None:
        return torch.load(file, weights_only=True)
    from skimage import data

    return {name: torch.from_numpy(getattr(data, name)()) for name in _PICTURES}


def load_pythia(file: Path | None) -> list[activations.Layer]:
    if file is not None:
        return torch.load(file, weights_only=True)
    checkpoint = activations.CHECKPOINTS["pythia"]
    return activations.record(_load(checkpoint), activations.prose(checkpoint))


def load_dinov2(name: str, layers: int | None = None) -> torch.nn.Module:
    """It takes a batch of frames as one sequence, with no class tokens."""
    model = _load(name)
    model.embeddings.register_forward_hook(lambda _module, _inputs, tokens: tokens[:, 1:].flatten(0, 1)[None])
    model.encoder.layer = model.encoder.layer[:layers]
    return model


def _load(name: str) -> torch.nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained(name, attn_implementation="sdpa").float()


def save(folder: Path) -> None:
    """All that would be downloaded, in under 50 MiB."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    (model := folder / "dinov2").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(CHECKPOINT, "config.json"), model / "config.json")
    weights = load_file(hf_hub_download(CHECKPOINT, "model.safetensors"))
    save_file({name: each.half() for name, each in weights.items()}, model / "model.safetensors", {"format": "pt"})
    torch.save(load_pictures(None), folder / "pictures.pt")
    torch.save(load_pythia(None)[-1:], folder / "pythia.pt")


def frames_of(clip: Clip, picture: torch.Tensor) -> torch.Tensor:
    """A zoom with a pan, normalized as the model expects."""
    image, size = picture.movedim(-1, 0)[None] / 255, clip.side * PATCH
    views = (image[..., 2 * frame : -1 - frame, 4 * frame : -1 - 2 * frame] for frame in range(clip.frames))
    video = torch.cat([functional.interpolate(view, size=size, mode="bicubic") for view in views])
    if clip.has_object:
        covered = object_tokens(clip).to(video.device).repeat_interleave(PATCH, 1).repeat_interleave(PATCH, 2)
        stripes = torch.arange(size, device=video.device) // (PATCH // 2) % 2
        green = (stripes[:, None] != stripes).float()
        video = torch.where(covered[:, None], torch.stack([1 - green, green, 1 - green]), video)
    video = (video - 0.45) / 0.225
    if clip.noise:
        video = video.lerp(torch.randn(video.shape, generator=torch.Generator().manual_seed(0)).to(video), clip.noise)
    return video


def object_tokens(clip: Clip) -> torch.Tensor:
    """(frames, rows, columns): where a green and magenta chequer is, on its way across the frames."""
    covered = torch.zeros(clip.frames, clip.side, clip.side, dtype=torch.bool)
    for frame in range(clip.frames):
        row, column = clip.side // 4, 1 + frame * (clip.side - 2) // clip.frames
        for down, right in _OBJECT[: max(1, round(OBJECT_SHARE * clip.side**2))]:
            covered[frame, row + down, column + right] = True
    return covered


def final_features(model: torch.nn.Module, video: torch.Tensor, attend: Callable[..., torch.Tensor]) -> torch.Tensor:
    """(tokens, channels), with `attend(query, key, value)` as the model's attention."""

    def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **_: object) -> torch.Tensor:
        with mock.patch.object(functional, "scaled_dot_product_attention", original):
            return attend(query, key, value).to(query.dtype)

    original = functional.scaled_dot_product_attention
    with torch.no_grad(), mock.patch.object(functional, "scaled_dot_product_attention", attention):
        return model(pixel_values=video).last_hidden_state[0]


def all_heads(model: torch.nn.Module, video: torch.Tensor) -> Inputs:
    """The heads of every layer as one call, in bf16."""
    layers = activations.record(model, {"pixel_values": video})
    query, key, value = (torch.cat([layer[index] for layer in layers], 1) for index in range(3))
    return query, key, value


def in_pairs(inputs: Inputs) -> Inputs:
    """Half as many heads of twice the head dim."""
    query, key, value = (torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 3) for tensor in inputs)
    return query, key, value
