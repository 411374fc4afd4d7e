"""Which steps of a sampler run exact, and which dense. It is decided once a step, outside the compiled model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from anyattn.hosts.comfyui import step_options

WRAPS = "calc_cond_batch"
"""The type of ComfyUI wrapper that surrounds one evaluation of the model on all conditions, ControlNets included."""

# A relative tolerance: samplers recompute a step's sigma, so it may differ slightly from the schedule's.
_ROUNDING = 1e-5


class Spared(NamedTuple):
    """Numbers of steps. Both kinds of first steps are counted from the start."""

    exact_first: int = 0
    exact_last: int = 0
    dense_first: int = 0


def sparing(spared: Spared, precision: str | None, tau: float | None, tolerance: float | None) -> Callable[..., Any]:
    dense = (precision, None, 0.0)

    def choose(sigma: Tensor, schedule: Tensor | None) -> step_options.Values:
        if schedule is None:  # The step is unknown, so it may be a spared one.
            return step_options.EXACT if spared.exact_first or spared.exact_last else dense
        step = step_at(sigma, schedule)
        if not spared.exact_first <= step < len(schedule) - 1 - spared.exact_last:
            return step_options.EXACT
        return dense if step < spared.dense_first else (precision, tau, tolerance)

    def wrapper(executor: Any, model: Any, conds: Any, x: Any, sigma: Tensor, model_options: Any) -> Any:
        # This is the sampler's own copy of the options.
        options = model_options["transformer_options"]
        step_options.write(options, choose(sigma, options.get("sample_sigmas")))
        return executor(model, conds, x, sigma, model_options)

    return wrapper


def step_at(sigma: Tensor, schedule: Tensor) -> int:
    """A step covers its own sigma up to, but not including, the next one. Schedules that add noise are increasing."""
    now, sigmas = float(sigma.flatten()[0]), schedule.tolist()
    direction = 1 if sigmas[0] >= sigmas[-1] else -1
    return sum(direction * (start - now) >= -_ROUNDING * now for start in sigmas[1:-1])
