"""A copy of a ComfyUI model that has anyattn's override and wrappers."""

from __future__ import annotations

import functools
from typing import Any

from anyattn.hosts.comfyui import override, prompt, sampling, step_options, steps

_KEY, _PROMPT_KEY, _WATCHING_KEY = "anyattn", "anyattn prompt", "anyattn watching"
_SPARED = "anyattn_spared_steps"
"""The key of `transformer_options` by which the compare node finds the steps of an earlier anyattn node."""


def patched(
    model: Any, precision: str | None, tau: float | None, tolerance: float | None, spared: steps.Spared | None = None
) -> Any:
    """It replaces all that an earlier node did, except for its steps if `spared` is None."""
    model = model.clone()
    options = model.model_options.setdefault("transformer_options", {})
    override.install(options, precision, tau, tolerance)
    spared = steps.Spared(*options.get(_SPARED, ())) if spared is None else spared
    options[_SPARED] = tuple(spared)
    for kind in (sampling.WRAPS, steps.WRAPS, prompt.WRAPS):
        for key in (_KEY, _PROMPT_KEY, _WATCHING_KEY):
            model.remove_wrappers_with_key(kind, key)
    model.add_wrapper_with_key(prompt.WRAPS, _KEY, step_options.around_model)
    if any(spared):
        model.add_wrapper_with_key(steps.WRAPS, _KEY, steps.sparing(spared, precision, tau, tolerance))
    if tolerance != 0:
        model.add_wrapper_with_key(prompt.WRAPS, _PROMPT_KEY, prompt.noting)
    return model


def watch(model: Any, watching: sampling.Watching) -> None:
    model.add_wrapper_with_key(sampling.WRAPS, _WATCHING_KEY, functools.partial(sampling.around_sampler, watching))
    model.add_wrapper_with_key(steps.WRAPS, _WATCHING_KEY, sampling.around_step)
    model.add_wrapper_with_key(prompt.WRAPS, _WATCHING_KEY, sampling.around_model)
