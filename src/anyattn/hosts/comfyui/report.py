"""What the report node says: `anyattn info`, the last tolerances, and the audits of the last prompt that had any."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable
from typing import Any

import torch

from anyattn import audit
from anyattn._core.args.scalars import tolerance_in_effect
from anyattn._spec import settings
from anyattn.hosts import stand_ins

CommandLine = Callable[[list[str]], object]

WRAPS = "outer_sample"
"""The type of ComfyUI wrapper that surrounds one whole run of a sampler."""

_audits: list[tuple[str | None, object]] = []
"""The prompt and the audit of each sampler's run."""
_tolerances: list[tuple[str | None, float]] = []
"""Likewise for the tolerance, whether or not the run was audited."""


def recording(precision: str, tolerance: float | None, audited: bool, measure_error: bool) -> Callable[..., Any]:
    def wrapper(executor: Any, *args: Any, **kwargs: Any) -> Any:
        _add(_tolerances, tolerance_in_effect(tolerance, precision, settings.read()))
        if not audited:
            return executor(*args, **kwargs)
        with audit(measure_error=measure_error) as seen:
            # Stored before the run, so that a run that fails can still be reported.
            _add(_audits, seen)
            return executor(*args, **kwargs)

    return wrapper


def _add(records: list[tuple[str | None, Any]], record: object) -> None:
    """Drops the records of earlier prompts."""
    prompt = _running_prompt()
    records[:] = [*(kept for kept in records if prompt is not None and kept[0] == prompt), (prompt, record)]


def text(command_line: CommandLine) -> str:
    parts = [_info(command_line), f"Stand-ins: {', '.join(stand_ins.enabled()) or 'none'}"]
    if any(tolerance for _, tolerance in _tolerances):
        shown = ", ".join(f"{tolerance:g}" if tolerance else "off" for _, tolerance in _tolerances)
        parts.append(f"Tolerance of each sampler in the last run: {shown}")
    parts += [f"Sampler {number} of the last audited run\n{seen}" for number, (_, seen) in enumerate(_audits, 1)]
    if not _audits:
        parts.append("No run has been audited. Set `audit` in the anyattn node, and connect `samples` to the sampler.")
    return "\n\n".join(part.rstrip() for part in parts)


def _running_prompt() -> str | None:
    executing = sys.modules.get("comfy_execution.utils")
    context = executing and executing.get_executing_context()
    return context.prompt_id if context else None


def _info(command_line: CommandLine) -> str:
    # `anyattn info` makes its device current, and ComfyUI computes on the current device, so it must not change.
    device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            command_line(["info", "--device", device])
        except ModuleNotFoundError as error:
            # ComfyUI does not require rich, and the facts that matter most are printed before the table.
            if (error.name or "").partition(".")[0] != "rich":
                raise
            print("\nThe table of routes is left out, as it needs the package rich.")
    return printed.getvalue()
