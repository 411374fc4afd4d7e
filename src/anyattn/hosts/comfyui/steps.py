"""Which steps of a sampler run exact and dense. It is decided once a step, outside the compiled model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from anyattn.hosts.comfyui.override import PRECISION, TAU, TOLERANCE

WRAPS = "calc_cond_batch"
"""The type of ComfyUI wrapper that surrounds one evaluation of the model on all conditions, ControlNets included."""

# A relative tolerance: samplers recompute a step's sigma, so it may differ slightly from the schedule's.
_ROUNDING = 1e-5
_EXACT = ("exact", None, None)


def keeping_exact(
    first: int, last: int, precision: str, tau: float | None, tolerance: float | None
) -> Callable[..., Any]:
    def wrapper(executor: Any, model: Any, conds: Any, x: Any, sigma: Tensor, model_options: Any) -> Any:
        # This is the sampler's own copy of the options.
        options = model_options["transformer_options"]
        schedule = options.get("sample_sigmas")
        # Without a schedule the step is unknown, so it runs exact.
        lossy = schedule is not None and first <= _step_at(sigma, schedule) < len(schedule) - 1 - last
        options[PRECISION], options[TAU], options[TOLERANCE] = (precision, tau, tolerance) if lossy else _EXACT
        return executor(model, conds, x, sigma, model_options)

    return wrapper


def _step_at(sigma: Tensor, schedule: Tensor) -> int:
    """A step covers its own sigma up to, but not including, the next one. Schedules that add noise are increasing."""
    now, sigmas = float(sigma.flatten()[0]), schedule.tolist()
    direction = 1 if sigmas[0] >= sigmas[-1] else -1
    return sum(direction * (start - now) >= -_ROUNDING * now for start in sigmas[1:-1])
