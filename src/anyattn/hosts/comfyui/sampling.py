"""The wrappers that watch a sampler: they audit it for the report, and warn if its model never called the override."""

from __future__ import annotations

import contextlib
import logging
import time
from typing import Any, NamedTuple

import torch

from anyattn._core.args.scalars import tolerance_in_effect
from anyattn._core.audit.timeline import Timeline
from anyattn._spec import settings
from anyattn.hosts._compare.options import Option
from anyattn.hosts.comfyui import everywhere, host, journal, position, report, steps

WRAPS = "outer_sample"
"""The type of ComfyUI wrapper that surrounds one whole run of a sampler."""

_NO_CALL = (
    "The anyattn node saw no attention call in this sampler, so it changed nothing. Either this model does not pass "
    "its attention to ComfyUI's override, or another attention node took the calls. A model that was compiled without "
    "the anyattn node needs a restart of ComfyUI."
)
_REMEDY = 'Add the "anyattn everywhere" node, which reaches such models, or remove the other node.'
_COVERED = 'The "anyattn everywhere" node is on, and its inputs apply to the calls that reach torch.'
_FLAG = "ComfyUI's own models reach the everywhere node only if you start ComfyUI with --use-pytorch-cross-attention."


class Watching(NamedTuple):
    precision: str
    tau: float | None
    tolerance: float | None
    audited: bool
    measure_error: bool
    notices: tuple[str, ...]


def around_sampler(watching: Watching, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    now = position.current
    now.start(watching.audited)
    timeline = Timeline(watching.measure_error, now.place_of_call) if watching.audited else None
    entry = journal.Entry(True, _option(watching).name, timeline, list(watching.notices))
    journal.add(entry)
    try:
        with timeline or contextlib.nullcontext():
            result = executor(*args, **kwargs)
    except Exception:
        # The report node will not run in this prompt.
        if timeline:
            logging.info("anyattn: the audit of a sampler that did not finish\n%s", report.section("Run", entry))
        raise
    if now.began is not None:
        if timeline and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        entry.seconds = time.perf_counter() - now.began
        if not now.reached:
            notices = [f"{_NO_CALL} {_COVERED if everywhere.is_on() else _REMEDY}"]
            if host.avoids_torchs_attention():
                notices.append(_FLAG)
            entry.notices += notices
            logging.warning("anyattn: %s", " ".join(notices))
    return result


def _option(watching: Watching) -> Option:
    tolerance = tolerance_in_effect(watching.tolerance, watching.precision, settings.read())
    if tolerance or watching.tau is None:
        return Option(watching.precision, tolerance)
    return Option(watching.precision, tau=watching.tau)


def around_step(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    now = position.current
    if now.began is None:
        now.began = time.perf_counter()
    now.reached |= torch.is_grad_enabled()  # With gradients on, compiled code cannot note its calls.
    if now.is_audited:  # Reading the sigma waits for the GPU.
        now.step, now.calls = _step_number(host.step_arguments(args, kwargs)), 0
    return executor(*args, **kwargs)


def _step_number(given: dict[str, Any]) -> int | None:
    sigma = given.get("timestep")
    schedule = given.get("model_options", {}).get("transformer_options", {}).get("sample_sigmas")
    return None if sigma is None or schedule is None else steps.step_at(sigma, schedule) + 1


def around_model(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A step may run the model once for each condition, and a call's number must be the same in each."""
    position.current.calls = 0
    return executor(*args, **kwargs)
