"""The precision, tau and tolerance of the running step. They lie in `transformer_options`.

A compiled model is guarded on these values, which change only a few times in a run. Passing the step's number or sigma
instead would recompile it at each step.
"""

from __future__ import annotations

import threading
from typing import Any

from torch.compiler import is_compiling

from anyattn.hosts.comfyui import host

Values = tuple[str | None, float | None, float | None]
"""A precision or tolerance of None follows the setting, and a tau of None is dense."""

EXACT: Values = ("exact", None, None)
_KEYS = ("anyattn_precision", "anyattn_tau", "anyattn_tolerance")


class _Copy(threading.local):
    def __init__(self) -> None:
        self.values: Values | None = None


_copy = _Copy()


def write(transformer_options: dict[str, Any], values: Values) -> None:
    transformer_options.update(zip(_KEYS, values, strict=True))


def read(options: dict[str, Any]) -> Values:
    if is_compiling() and _copy.values is not None:
        return _copy.values
    return options.get(_KEYS[0]), options.get(_KEYS[1]), options.get(_KEYS[2])


def around_model(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Copies the values for compiled code.

    `TorchCompileModel` drops every guard on `transformer_options`, so a graph that read them there would keep its first
    step's values for good.
    """
    options = host.model_arguments(args, kwargs).get("transformer_options")
    before, _copy.values = _copy.values, read(options) if options else None
    try:
        return executor(*args, **kwargs)
    finally:
        _copy.values = before
