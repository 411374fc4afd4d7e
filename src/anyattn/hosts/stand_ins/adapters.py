"""Loads the adapters that the catalogue names."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any


def names_from(sources: Iterable[str]) -> dict[str, Any]:
    """The sources are written as in `Entry.modules`."""
    names = {}
    for source in sources:
        adapter_name, _, one = source.partition(":")
        adapter = importlib.import_module(f"{__package__}.{adapter_name}")
        names.update({each: getattr(adapter, each) for each in ([one] if one else adapter.__all__)})
    return names
