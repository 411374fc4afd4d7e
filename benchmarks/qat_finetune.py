"""Does fine-tuning with `qat_attention` lower a model's loss under FP4 attention?

A byte-level language model is pretrained with exact attention on the source of Python's standard library. Two copies
are fine-tuned on the same batches, one with exact attention and one with `qat_attention`. Each is then evaluated on
held-out files, under exact attention and under FP4 attention.

    python benchmarks/qat_finetune.py           on a GPU
    python benchmarks/qat_finetune.py --tiny    on a CPU, where it tests this script
"""

from __future__ import annotations

import argparse
import copy
import math
import sysconfig
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import anyattn
from anyattn.cli import machine

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
EXACT: Attend = partial(scaled_dot_product_attention, is_causal=True)
QAT: Attend = partial(anyattn.qat_attention, is_causal=True)
HEAD_DIM, PRETRAINING_RATE, TUNING_RATE = 64, 3e-3, 5e-4


class Setting(NamedTuple):
    layers: int
    heads: int
    tokens: int
    batch: int
    pretraining_steps: int
    tuning_steps: int
    evaluation_batches: int


DEFAULT = Setting(4, 4, 512, 32, pretraining_steps=800, tuning_steps=250, evaluation_batches=24)
TINY = Setting(1, 1, 64, 4, pretraining_steps=60, tuning_steps=15, evaluation_batches=4)


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, rope: Tensor, attend: Attend) -> Tensor:
        heads = self.project(x).unflatten(2, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        query_key, value = heads.split(2)
        pairs = torch.view_as_complex(query_key.float().unflatten(4, (-1, 2)))
        query, key = torch.view_as_real(pairs * rope).flatten(4).to(value.dtype)
        x = x + self.join(attend(query, key, value.squeeze(0)).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Model(nn.Module):
    """A causal transformer with rotary positions."""

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        width = setting.heads * HEAD_DIM
        self.embed = nn.Embedding(256, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(setting.layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        angles = torch.arange(setting.tokens)[:, None] * 10000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        self.register_buffer("rope", torch.polar(torch.ones_like(angles), angles))

    def forward(self, text: Tensor, attend: Attend) -> Tensor:
        """Each sequence's loss, in nats a byte."""
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            x = self.embed(text[:, :-1])
            for layer in self.layers:
                x = layer(x, self.rope, attend)
            losses = cross_entropy(self.predict(x).flatten(0, 1).float(), text[:, 1:].flatten(), reduction="none")
        return losses.view(len(text), -1).mean(1)


def texts(device: torch.device) -> tuple[Tensor, Tensor]:
    """The training text and the held-out text, which is every tenth file."""
    parts = bytearray(), bytearray()
    for number, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        parts[number % 10 == 5].extend(path.read_bytes())
    training, held_out = (torch.frombuffer(part, dtype=torch.uint8).to(device).long() for part in parts)
    return training, held_out


def train(model: Model, text: Tensor, setting: Setting, attend: Attend, steps: int, rate: float, seed: int) -> Model:
    """A trained copy. The rate warms up for a tenth of the steps, and falls along a cosine."""
    model, windows = copy.deepcopy(model), text.unfold(0, setting.tokens + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    starts = torch.randint(len(windows), (steps, setting.batch), generator=torch.Generator().manual_seed(seed))
    for step, batch in enumerate(starts.to(text.device)):
        optimizer.param_groups[0]["lr"] = rate * min(1, 10 * (step + 1) / steps) * math.cos(math.pi / 2 * step / steps)
        optimizer.zero_grad()
        model(windows[batch], attend).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return model


@torch.no_grad()
def evaluate(model: Model, text: Tensor, setting: Setting, attend: Attend) -> Tensor:
    """The losses of windows that do not overlap, from all over the text."""
    windows = text.unfold(0, setting.tokens + 1, setting.tokens)
    count = min(len(windows), setting.evaluation_batches * setting.batch)
    chosen = windows[torch.arange(count, device=text.device) * len(windows) // count]
    return torch.cat([model(batch, attend) for batch in chosen.split(setting.batch)]).double()


def served(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with anyattn.settings(route="mma"):
        return anyattn.attention(query, key, value, is_causal=True, precision="fp4")


def fp4_attention(device: torch.device) -> tuple[str, Attend]:
    card = machine.card_of(device)
    if card is not None and "block_scaled_mma" in card.arch.has:
        return 'precision="fp4"', served
    return "the forward pass of qat_attention, as this device has no FP4 kernel", QAT


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a very small model and few steps, on the CPU")
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights and the batches")
    arguments = parser.parse_args(argv)
    setting, device = (TINY, torch.device("cpu")) if arguments.tiny else (DEFAULT, machine.select_device(None))
    start, (training, held_out), (how, fp4) = time.perf_counter(), texts(device), fp4_attention(device)
    print(machine.headline(device))
    print(f"{setting}, {len(training)} bytes to train on and {len(held_out)} held out\nFP4 attention is {how}")

    torch.manual_seed(arguments.seed)
    with anyattn.settings(strict=True):
        first, seed = Model(setting).to(device), 2 * arguments.seed
        pretrained = train(first, training, setting, EXACT, setting.pretraining_steps, PRETRAINING_RATE, seed)
        tuned = partial(train, pretrained, training, setting, steps=setting.tuning_steps, rate=TUNING_RATE)
        models = {
            "pretrained": pretrained,
            "fine-tuned exactly": tuned(EXACT, seed=seed + 1),
            "fine-tuned with QAT": tuned(QAT, seed=seed + 1),
        }
        losses = {
            name: [evaluate(model, held_out, setting, attend) for attend in (EXACT, fp4)]
            for name, model in models.items()
        }

    print(f"\n{'held-out loss, nats a byte':<28}{'under exact':>12}{'under FP4':>12}")
    for name, (exact, lossy) in losses.items():
        print(f"{name:<28}{exact.mean():>12.4f}{lossy.mean():>12.4f}")
    change = losses["fine-tuned with QAT"][1] - losses["fine-tuned exactly"][1]
    print(
        f"\nUnder FP4, QAT changes the loss by {change.mean():+.4f}, with a standard error of "
        f"{change.std() / len(change) ** 0.5:.4f} over {len(change)} windows. {time.perf_counter() - start:.1f} s"
    )


if __name__ == "__main__":
    main()
