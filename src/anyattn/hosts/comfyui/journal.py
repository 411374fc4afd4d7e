"""What the nodes did in the running prompt, kept for the report node."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from anyattn._core.audit import Audit
from anyattn.hosts.comfyui import host


@dataclass
class Entry:
    """One sampler's run, or the time for which the whole process was patched."""

    is_sampler: bool
    option: str
    audit: Audit | None
    notices: list[str] = field(default_factory=list)
    seconds: float | None = None


# Bounded, since without a prompt's id only a report clears it.
_entries: deque[tuple[str | None, Entry]] = deque(maxlen=64)


def add(entry: Entry) -> None:
    _drop_earlier_prompts()
    _entries.append((host.running_prompt(), entry))


def take() -> list[Entry]:
    """Every report of one prompt gets them all. Where ComfyUI names no prompt, each entry is given once."""
    _drop_earlier_prompts()
    entries = [entry for _, entry in _entries]
    if host.running_prompt() is None:
        _entries.clear()
    return entries


def _drop_earlier_prompts() -> None:
    if _entries and _entries[-1][0] != host.running_prompt():
        _entries.clear()
