"""A card's table, and its form as JSON.

Files outlive releases. A reader passes over fields that it does not know, so a field may be added within a version;
any other change takes a new one, and the old must still be read.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from anyattn._routes.cuda.tiles import Tiles
from anyattn._spec.archs import Card

FORMAT, VERSION = "anyattn-tuning", 1
INPUTS = {2: "16-bit", 4: "fp32"}
"""By the bytes of an element. fp16 takes the times of bf16."""

_TILE_FIELDS = {
    "rows": "block_m",
    "keys": "block_n",
    "threads": "threads",
    "stages": "stages",
    "blocks": "ctas_per_sm",
    "teams": "pipelines",
    "channels": "pv_width",
    "overlap": "overlap_pv",
    "sum_by_product": "row_sum_by_gemm",
    "fenced": "sched_barriers",
    "at_once": "kv_tiles_per_step",
    "copy_engine": "tma",
}
"""Each stored key, which never changes, and the field of `Tiles` that it holds."""

T = TypeVar("T")
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}


class TableError(ValueError):
    """The file is damaged, or not meant for this card and release. The message follows the file's name."""


@dataclass(frozen=True)
class Winner:
    """The best tiles of one route in one precision."""

    route: str
    precision: str
    tiles: Mapping[str, object]
    """As `stored_tiles` gives them."""
    milliseconds: float


@dataclass(frozen=True)
class Case:
    """One timed shape, and the calls that it speaks for."""

    inputs: str
    head_dim: int
    causal: bool
    shortest: int
    longest: int | None
    """Tokens in a sequence, inclusive. None for no limit."""
    least_rows: int
    """Queries in all heads together. Fewer would leave much of the card idle, which the timed shape did not."""
    torch_milliseconds: float
    winners: tuple[Winner, ...]

    def overlaps(self, other: Case) -> bool:
        alike = (self.inputs, self.head_dim, self.causal) == (other.inputs, other.head_dim, other.causal)
        return alike and max(self.shortest, other.shortest) <= min(self.longest or math.inf, other.longest or math.inf)


Table = tuple[Case, ...]


def identity(card: Card) -> dict[str, object]:
    """A slice of a card has the name of the whole, and fewer multiprocessors."""
    return {"name": card.name, "capability": "{}.{}".format(*card.capability), "multiprocessors": card.multiprocessors}


def stored_tiles(tiles: Tiles) -> dict[str, object]:
    return {key: getattr(tiles, field) for key, field in _TILE_FIELDS.items()}


def stored_case(case: Case) -> dict[str, Any]:
    winners = [
        {"route": each.route, "precision": each.precision, "tiles": dict(each.tiles), "milliseconds": each.milliseconds}
        for each in case.winners
    ]
    return {
        "inputs": case.inputs,
        "size": case.head_dim,
        "causal": case.causal,
        "shortest": case.shortest,
        "longest": case.longest,
        "least_rows": case.least_rows,
        "torch_milliseconds": case.torch_milliseconds,
        "winners": winners,
    }


def to_json(table: Table, card: Card, made_with: Mapping[str, object]) -> str:
    head = {"format": FORMAT, "version": VERSION, "card": identity(card), "made_with": made_with}
    return json.dumps(head | {"cases": list(map(stored_case, table))}, indent=1, allow_nan=False) + "\n"


def from_json(content: bytes, card: Card) -> Table:
    """Raises `TableError`. The content may be in UTF-8, 16 or 32, with or without a byte order mark."""
    try:
        root = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise TableError(f"is not JSON ({error})") from None
    if not isinstance(root, dict) or root.get("format") != FORMAT:
        raise TableError("is not a table of anyattn's")
    if (version := _field(root, "version", int)) != VERSION:
        raise TableError(f"has version {version}, and this release reads version {VERSION}")
    owner = _field(root, "card", dict)
    for name, ours in identity(card).items():
        if (theirs := _field(owner, name, type(ours))) != ours:
            raise TableError(f"is for another card: its {name} is {theirs!r}, not {ours!r}")
    return tuple(map(_case, _field(root, "cases", list)))


def _case(stored: Any) -> Case:
    return Case(
        _field(stored, "inputs", str),
        _field(stored, "size", int),
        _field(stored, "causal", bool),
        _field(stored, "shortest", int),
        None if stored.get("longest", "") is None else _field(stored, "longest", int),
        _field(stored, "least_rows", int),
        _time(stored, "torch_milliseconds"),
        tuple(map(_winner, _field(stored, "winners", list))),
    )


def _winner(stored: Any) -> Winner:
    tiles = _field(stored, "tiles", dict)
    # Every release's tiles have these two. The other fields come and go.
    for name in ("rows", "keys"):
        _field(tiles, name, int)
    return Winner(_field(stored, "route", str), _field(stored, "precision", str), tiles, _time(stored, "milliseconds"))


def _field(stored: Any, name: str, kind: type[T]) -> T:
    value = _present(stored, name)
    if type(value) is not kind:
        raise TableError(f'is damaged: "{name}" is {json.dumps(value)[:40]}, not {_TYPE_NAMES[kind]}')
    return value


def _time(stored: Any, name: str) -> float:
    value = _present(stored, name)
    if type(value) not in (int, float) or not 0 < value < 1e9:
        raise TableError(f'is damaged: "{name}" is {json.dumps(value)[:40]}, not a time')
    return float(value)


def _present(stored: Any, name: str) -> Any:
    if not isinstance(stored, dict) or name not in stored:
        raise TableError(f'is damaged: "{name}" is missing')
    return stored[name]
