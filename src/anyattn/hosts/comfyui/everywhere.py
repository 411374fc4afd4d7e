"""The whole-process switch: `patch`, from the moment that its node runs until the end of that prompt."""

from __future__ import annotations

import logging
from contextlib import ExitStack

from anyattn import audit, patch
from anyattn.hosts import _sdpa
from anyattn.hosts._compare.options import Option
from anyattn.hosts.comfyui import host, journal

_undoing = ExitStack()


def switch_on(option: Option, audited: bool, measure_error: bool) -> None:
    switch_off()
    _undoing.enter_context(patch(precision=option.precision, tolerance=option.tolerance))
    seen = _undoing.enter_context(audit(measure_error=measure_error)) if audited else None
    journal.add(journal.Entry(False, option.name, seen))
    # Otherwise the next workflow, which may not have this node, would be lossy without a sign of it.
    until = "this run ends" if host.after_each_prompt(switch_off) else 'this node runs with the precision "off"'
    logging.info("anyattn: torch's attention is patched (%s) until %s", option.name, until)


def switch_off() -> None:
    _undoing.close()


def is_on() -> bool:
    return _sdpa.state.patched
