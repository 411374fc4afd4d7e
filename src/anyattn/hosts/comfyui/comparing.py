"""The compare node's work: one sampler under each option, and the latents as one batch."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor

from anyattn._spec.precisions import PRECISIONS
from anyattn._spec.settings import check_tolerance
from anyattn.hosts._compare import table, trials
from anyattn.hosts._compare.options import Option
from anyattn.hosts.comfyui import host, models

_PER_SAMPLE = ("batch_index", "noise_mask")
"""What a latent holds for each entry of its batch, and would no longer fit."""


def parse(text: str) -> list[Option] | None:
    """Each line has a precision, and perhaps a tolerance. No lines stand for the default options."""
    if not isinstance(text, str):
        raise TypeError(f"options is {text!r}; it must be text")
    return [_option(line.strip()) for line in text.splitlines() if line.strip()] or None


def _option(line: str) -> Option:
    # The table's own names, such as "fp8, tolerance 0.05", will do too.
    precision, *rest = line.lower().replace(",", " ").replace("tolerance", " ").split() or [""]
    try:
        if precision in PRECISIONS and len(rest) <= 1:
            return Option(precision, check_tolerance(float(rest[0])) if rest else 0.0)
    except ValueError:
        pass
    raise ValueError(
        f"options has the line {line!r}; each must be one of {', '.join(PRECISIONS)}, and then perhaps a tolerance "
        "from 0 to below 1, as in 'fp8 0.05'"
    )


def compare(model: Any, options: list[Option] | None, inputs: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """`inputs` are KSampler's others. Gives the latent and the table."""
    # The override follows each option's settings and keeps the prompt dense. The patch serves models that bypass it.
    model, latent = models.patched(model, None, None, None), dict[str, Any]()

    def run() -> tuple[Tensor, ...]:
        latent.update(host.sampler()().sample(model=model, **inputs)[0])
        return _streams(latent["samples"])

    def progress(text: str) -> None:
        logging.info("anyattn compare: %s", text)

    outcomes = list(trials.each(run, options, inputs["seed"], progress, host.interruptions()))
    batch = [torch.cat(stream) for stream in zip(*(result for _, result in outcomes if result), strict=True)]
    samples = batch[0] if isinstance(latent["samples"], Tensor) else type(latent["samples"])(batch)
    order = "; ".join(row.name for row, result in outcomes if result)
    text = f"{table.render([row for row, _ in outcomes])}\n\nThe error is that of the latents. Their order:\n{order}"
    return {name: value for name, value in latent.items() if name not in _PER_SAMPLE} | {"samples": samples}, text


def _streams(samples: Any) -> tuple[Tensor, ...]:
    """A video with sound is two latents, in a class of ComfyUI's."""
    return (samples,) if isinstance(samples, Tensor) else tuple(samples.unbind())
