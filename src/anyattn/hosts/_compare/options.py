"""The options that are compared: their checks, their names, and those that a GPU gets by default."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anyattn._core.audit.ledger import Calls
from anyattn._jit import devices
from anyattn._spec import precisions, settings
from anyattn._spec.precisions import PRECISIONS
from anyattn.hosts._adaptive import check_tau

_TOLERANCES = (0.05, 0.1)
_KEYWORDS = ("precision", "tolerance", "tau")
_EXAMPLE = '[{"precision": "fp8"}, {"precision": "fp8", "tolerance": 0.05}]'


@dataclass(frozen=True)
class Option:
    """Each field has a value, so that no row inherits from the settings or from an enclosing patch."""

    precision: str = "exact"
    tolerance: float = 0.0
    tau: float = -math.inf

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that are on."""
        named: dict[str, Any] = {"precision": self.precision}
        named |= {"tolerance": self.tolerance} if self.tolerance else {}
        return named | ({} if self.tau == -math.inf else {"tau": self.tau})

    @property
    def name(self) -> str:
        _, *numbers = self.keywords.items()
        return ", ".join([self.precision, *(f"{name} {number:g}" for name, number in numbers)])


def check_options(options: object) -> list[Option] | None:
    """All of them before the first run, which may take minutes."""
    if options is None:
        return None
    if not isinstance(options, Iterable) or isinstance(options, (str, Mapping)):
        raise TypeError(f"options is {options!r}; it must be a list of patch's keywords, such as {_EXAMPLE}")
    return [_check_option(f"options[{index}]", option) for index, option in enumerate(options)]


def _check_option(name: str, option: object) -> Option:
    if not isinstance(option, Mapping):
        raise TypeError(f"{name} is {option!r}; it must be a dict of patch's keywords, as in {_EXAMPLE}")
    for keyword in option:
        if keyword not in _KEYWORDS:
            raise TypeError(f"{name} has the keyword {keyword!r}; patch takes {', '.join(_KEYWORDS)}")
    given = {keyword: value for keyword, value in option.items() if value is not None}
    precision = given.get("precision", "exact")
    settings.check_one_of(f"the precision of {name}", precision, PRECISIONS)
    tolerance = settings.check_tolerance(given.get("tolerance", 0), f"the tolerance of {name}")
    tau = check_tau(given.get("tau"))
    return Option(precision, tolerance, -math.inf if tau is None else tau)


def default_options(calls: Sequence[Calls]) -> list[Option]:
    """Each precision that has an arithmetic of its own for these calls, and tolerances on the coarsest of 8 bits."""
    widest = max((getattr(torch, call.dtype).itemsize for call in calls), default=2)
    names = [name for name in PRECISIONS if precisions.in_effect(name, widest) == name]
    found = (devices.device_for(torch.device(call.device)) for call in calls)
    card = next((device.card for device in found if device and device.card.supported), None)
    if card is None:
        names = [name for name in names if PRECISIONS[name].substitute is None]
    else:
        flags = card.has | {card.arch.routes[0]}
        names = [name for name in names if PRECISIONS[name].arithmetic(flags)]
        names = [name for name in names if precisions.finest_alike(name, flags) == name]
    coarsest = [name for name in names if PRECISIONS[name].bits >= 8][-1]
    return [*map(Option, names), *(Option(coarsest, tolerance) for tolerance in _TOLERANCES)]
