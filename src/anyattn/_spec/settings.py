"""The settings of the whole process: one frozen object, replaced at each change."""

# ruff: noqa: PLW0603

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from types import EllipsisType

from anyattn._spec.choice import PRECISIONS, ROUTES

_ROUTE_NAMES = ("auto", *ROUTES)
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")


def check_one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


@dataclasses.dataclass(frozen=True)
class Settings:
    precision: str = "exact"
    route: str | None = None
    """The route that every call must take, or None to choose for each. "auto" is stored as None."""
    strict: bool = False

    def __post_init__(self) -> None:
        check_one_of("precision", self.precision, PRECISIONS)
        if self.route is not None:
            check_one_of("route", self.route, _ROUTE_NAMES)
        if self.route == "auto":
            object.__setattr__(self, "route", None)
        if not isinstance(self.strict, bool):
            raise TypeError(f"strict is {self.strict!r}; it must be True or False")

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Settings:
        def read(name: str, allowed: tuple[str, ...], default: str) -> str:
            value = environment.get(name, "").strip().lower() or default
            check_one_of(name, value, allowed)
            return value

        return cls(
            read("ANYATTN_PRECISION", PRECISIONS, "exact"),
            read("ANYATTN_ROUTE", _ROUTE_NAMES, "auto"),
            read("ANYATTN_STRICT", _YES + _NO, "0") in _YES,
        )


current = Settings.from_environment(os.environ)
"""Read it as an attribute of this module: a name imported from here goes stale."""


class SettingsChange:
    """A change that is already in force. A `with` block gives the new settings, and restores the old at its end."""

    def __init__(self, before: Settings, after: Settings) -> None:
        self._before = before
        self._after = after

    def __enter__(self) -> Settings:
        global current
        current = self._after
        return current

    def __exit__(self, *exception: object) -> None:
        global current
        current = self._before

    def __repr__(self) -> str:
        return repr(self._after)


def settings(
    *,
    precision: str | EllipsisType = ...,
    route: str | EllipsisType | None = ...,
    strict: bool | EllipsisType = ...,
) -> SettingsChange:
    """Change the settings of the whole process at once. As a `with` block, the change is undone at its end.

    `ANYATTN_PRECISION`, `ANYATTN_ROUTE` and `ANYATTN_STRICT` give the initial values.

    Args:
        precision: The coarsest arithmetic allowed in calls that name none: "exact", "fp16", "int8", "fp8" or "fp4".
        route: "wgmma" or "mma" forces that route or raises, "torch" runs every call exact through torch, and
            "auto" or None chooses for each call.
        strict: Raise wherever a call would warn.
    """
    global current
    before = current
    current = Settings(
        before.precision if isinstance(precision, EllipsisType) else precision,
        before.route if isinstance(route, EllipsisType) else route,
        before.strict if isinstance(strict, EllipsisType) else strict,
    )
    return SettingsChange(before, current)
