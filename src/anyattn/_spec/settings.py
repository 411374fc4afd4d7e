"""The process-wide settings: one frozen object, rebuilt from a stack of changes whenever one is made or undone."""

# ruff: noqa: PLW0603

from __future__ import annotations

import dataclasses
import os
import sys
import threading
import weakref
from collections.abc import Collection, Mapping
from numbers import Real
from types import EllipsisType
from typing import Any

from anyattn._spec.choice import ROUTES
from anyattn._spec.precisions import PRECISIONS

_ROUTE_NAMES = ("auto", *ROUTES)
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")


def check_one_of(name: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


def check_tolerance(value: Any, name: str = "tolerance") -> float:
    remedy = "it must be a relative error from 0, which is off, to below 1"
    if isinstance(value, bool) or not (isinstance(value, (float, int, Real)) or type(value).__name__ == "SymFloat"):
        raise TypeError(f"{name} is {value!r}; {remedy}")
    number: Any = value
    if not 0 <= number < 1:
        raise ValueError(f"{name} is {value}; {remedy}")
    return float(number)


@dataclasses.dataclass(frozen=True)
class Settings:
    precision: str = "exact"
    route: str | None = None
    """The route that every call must take, or None to choose for each. "auto" is stored as None."""
    strict: bool = False
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        check_one_of("precision", self.precision, PRECISIONS)
        if self.route is not None:
            check_one_of("route", self.route, _ROUTE_NAMES)
        if self.route == "auto":
            object.__setattr__(self, "route", None)
        if not isinstance(self.strict, bool):
            raise TypeError(f"strict is {self.strict!r}; it must be True or False")
        check_tolerance(self.tolerance)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Settings:
        def read(name: str, allowed: Collection[str], default: str) -> str:
            value = environment.get(name, "").strip().lower() or default
            check_one_of(name, value, allowed)
            return value

        text = environment.get("ANYATTN_TOLERANCE", "").strip() or "0"
        try:
            tolerance = float(text)
        except ValueError:
            raise ValueError(f"ANYATTN_TOLERANCE is {text!r}; it must be a number, such as 0.05") from None
        return cls(
            read("ANYATTN_PRECISION", PRECISIONS, "exact"),
            read("ANYATTN_ROUTE", _ROUTE_NAMES, "auto"),
            read("ANYATTN_STRICT", _YES + _NO, "0") in _YES,
            check_tolerance(tolerance, "ANYATTN_TOLERANCE"),
        )


_initial = current = Settings.from_environment(os.environ)
"""A call gets the settings from `read`, once, so that another thread cannot change them halfway through it."""


@dataclasses.dataclass(eq=False)
class _Layer:
    """One change on the stack. Later layers override earlier ones."""

    values: dict[str, Any]
    handle: weakref.ref[SettingsChange]
    block_thread: int | None = None
    """The id of the thread that has entered it as a `with` block, if one has."""
    ends_with: _Layer | None = None
    """For a change made without `with`: the enclosing block, whose end undoes this change too."""


_layers: list[_Layer] = []
_lock = threading.RLock()
_traced: dict[str, Any] | None = None
"""The changes made in code that `torch.compile` traces. A compiled function writes the globals that it assigned when it
returns. If it assigned `current`, that would overwrite what other threads had changed in the meantime."""


def read() -> Settings:
    global _traced
    if _traced is None:
        return current
    if _is_compiling():
        return _with_changes(current, [_traced])
    # A compiled function returned with these changes still in force. Move them onto the stack.
    with _lock:
        values, _traced = _traced, None
        SettingsChange(values or {}).apply()
    return current


class SettingsChange:
    """A change that is already in force. A `with` block gives the new settings, and undoes the change at its end."""

    def __init__(self, values: dict[str, Any]) -> None:
        if isinstance(values.get("precision"), str) and values["precision"] == "exact":
            values = {"tolerance": 0.0, **values}  # Whoever asks for exact results gets them.
        self._values = values
        self._layer: _Layer | None = None
        self._is_traced = False
        self._traced_before: dict[str, Any] | None = None
        self._after = _with_changes(read(), [values])

    def apply(self, outlasts_blocks: bool = False) -> None:
        global _traced
        if _is_compiling():
            self._traced_before, _traced = _traced, {**(_traced or {}), **self._values}
            self._is_traced = True
            return
        with _lock:
            others = [layer for layer in _without_overridden(_layers) if layer is not self._layer]
            self._layer = _Layer(self._values, weakref.ref(self), None, None if outlasts_blocks else _enclosing_block())
            _replace_layers([*others, self._layer])

    def undo(self) -> None:
        global _traced
        if _is_compiling() and self._layer is None:
            _traced, self._is_traced = self._traced_before, False
            return
        read()
        with _lock:
            own, self._layer = self._layer, None
            if own is not None:
                _replace_layers([layer for layer in _layers if own is not layer and own is not layer.ends_with])

    def __enter__(self) -> Settings:
        if _is_compiling():
            if not self._is_traced:
                self.apply()
            return read()
        read()
        with _lock:
            # Entering a handle that was made earlier puts its change back on top of the stack.
            if not _layers or _layers[-1] is not self._layer:
                self.apply()
            assert self._layer is not None
            self._layer.block_thread, self._layer.ends_with = threading.get_ident(), None
            return current

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return repr(self._after)


def _is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and hasattr(torch, "compiler") and bool(torch.compiler.is_dynamo_compiling())


def _with_changes(before: Settings, changes: list[dict[str, Any]]) -> Settings:
    values: dict[str, Any] = {name: getattr(before, name) for name in ("precision", "route", "strict", "tolerance")}
    for change in changes:
        values.update(change)
    return Settings(**values)


def _replace_layers(layers: list[_Layer]) -> None:
    global current
    _layers[:] = layers
    current = _with_changes(_initial, [layer.values for layer in layers])


def _enclosing_block() -> _Layer | None:
    """This thread's innermost open block, or else any thread's empty `with settings():`, which exists to restore."""
    blocks = [layer for layer in _layers if layer.block_thread is not None]
    own = [block for block in blocks if block.block_thread == threading.get_ident()]
    return next(reversed(own or [block for block in blocks if not block.values]), None)


def _without_overridden(layers: list[_Layer]) -> list[_Layer]:
    """Drops the layers that are overridden for good, so that calling `settings` in a loop does not grow the stack."""
    kept: list[_Layer] = []
    hidden: dict[_Layer | None, set[str]] = {}
    for layer in reversed(layers):
        if layer.handle() is None:
            names = hidden.setdefault(layer.ends_with, set())
            if names.issuperset(layer.values):
                continue
            names.update(layer.values)
        kept.append(layer)
    return kept[::-1]


def settings(
    *,
    precision: str | EllipsisType = ...,
    route: str | EllipsisType | None = ...,
    strict: bool | EllipsisType = ...,
    tolerance: float | EllipsisType = ...,
) -> SettingsChange:
    """Change the settings of the whole process at once. As a `with` block, the change is undone at its end.

    Blocks may end in any order, and leave each other's changes and those of `patch` alone. A change that the same
    thread makes inside a block, without `with`, ends with that block.
    `ANYATTN_PRECISION`, `ANYATTN_ROUTE`, `ANYATTN_STRICT` and `ANYATTN_TOLERANCE` give the initial values.

    Args:
        precision: The coarsest arithmetic allowed in calls that name none: "exact", "fp16", "int8", "fp8" or "fp4".
        route: "wgmma" or "mma" forces that route or raises, "torch" runs every call exact through torch, and
            "auto" or None chooses for each call.
        strict: Raise wherever a call would warn.
        tolerance: The relative error that each head may have in calls that name none, or 0 for off. A change that
            says `precision="exact"` and names no tolerance turns it off.

    Raises:
        ValueError: `precision` or `route` is not one of these names, or `tolerance` is not from 0 to below 1.
        TypeError: An argument has the wrong type.

    Example:
        >>> import torch, anyattn
        >>> with anyattn.settings(precision="fp8", strict=True) as current:
        ...     current.precision, current.strict
        ('fp8', True)
    """
    given = {"precision": precision, "route": route, "strict": strict, "tolerance": tolerance}
    change = SettingsChange({name: value for name, value in given.items() if value is not ...})
    change.apply()
    return change
