"""What the report node says: this run's samplers and their audits, and then the machine."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import textwrap
from collections.abc import Callable, Iterator

from anyattn._core.audit import Audit
from anyattn._core.audit.timeline import Timeline
from anyattn.hosts import stand_ins
from anyattn.hosts._compare.table import percent
from anyattn.hosts.comfyui import commands, journal

CommandLine = Callable[[list[str]], object]

_WORST, _WIDTH = 5, 120
_NOTHING = (
    "Nothing has run through an anyattn node in this run. Connect `samples` to the last sampler. If ComfyUI reused "
    "that sampler's earlier result, change its seed."
)


def text(command_line: CommandLine) -> str:
    numbers = itertools.count(1)
    parts = [section(f"Sampler {next(numbers)}" if e.is_sampler else "Whole process", e) for e in journal.take()]
    parts = parts or [textwrap.fill(_NOTHING, _WIDTH)]
    parts += [_info(command_line), f"Stand-ins: {', '.join(stand_ins.enabled()) or 'none'}"]
    parts += ['The "anyattn command" node times, checks and tunes anyattn on this GPU.']
    return "\n\n".join(part.rstrip() for part in parts)


def section(title: str, entry: journal.Entry) -> str:
    lines = [f"{title}: {entry.option}", *entry.notices]
    if entry.audit is None:
        lines.append("Set `audit` in its anyattn node to see its time in attention, and its errors.")
    else:
        lines += [*_time(entry.audit, entry.seconds), *_errors(entry.audit)]
    summary = "\n".join(textwrap.fill(line, _WIDTH) for line in lines)
    return summary if entry.audit is None else f"{summary}\n\n{entry.audit}"


def _time(audit: Audit, whole: float | None) -> Iterator[str]:
    if seconds := sum(call.seconds or 0 for call in audit.calls):
        share = f", which is {seconds / whole:.0%} of the {whole:.3g} s of sampling" if whole else ""
        yield f"Attention took {seconds:.3g} s{share}."


def _errors(audit: Audit) -> Iterator[str]:
    if not isinstance(audit, Timeline) or not (events := audit.events):
        return
    if any(event.found.error is not None for event in events):
        kind, errors = "error", [event.found.error for event in events]
    elif any(event.found.estimated_error is not None for event in events):
        kind, errors = "estimated error", [event.found.estimated_error for event in events]
    else:
        yield "Set `audit` to `calls and error` to see the worst blocks and steps."
        return
    known = [(event.place, error) for event, error in zip(events, errors, strict=True) if error is not None]
    known.sort(key=lambda pair: -math.inf if math.isnan(pair[1]) else -pair[1])
    blocks = [(place.block, error) for place, error in known]
    steps = [(f"step {place.step}", error) for place, error in known if place.step is not None]
    for name, pairs in (("blocks", blocks), ("steps", steps)):
        worst: dict[str, float] = {}
        for label, error in pairs:
            worst.setdefault(label, error)
        if shown := [f"{label} ({percent(error)})" for label, error in worst.items()][:_WORST]:
            yield f"Worst {name} by {kind}: {', '.join(shown)}"


def _info(command_line: CommandLine) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            # `anyattn info` makes its device current, and ComfyUI computes on the current one, which must not change.
            command_line(["info", "--device", commands.device()])
        except ModuleNotFoundError as error:
            # ComfyUI does not require rich, and the facts that matter most are printed before the table.
            if (error.name or "").partition(".")[0] != "rich":
                raise
            print("\nThe table of routes is left out, as it needs the package rich.")
    return printed.getvalue()
