"""Where the tables lie, one file a card. They take minutes to make, so they are kept apart from the kernel cache."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from anyattn._core import runner_cache
from anyattn._core.tuned.table import Table, TableError, from_json, identity, to_json
from anyattn._spec.archs import Card


class Found(NamedTuple):
    table: Table = ()
    fault: str | None = None
    """Why a file that is there was ignored, with the remedy."""


def path_for(card: Card) -> Path | None:
    """None for a user with no home. The file need not exist."""
    try:
        chosen = os.environ.get("ANYATTN_CACHE_DIR")
        root = Path(chosen).expanduser() if chosen else _user_data(sys.platform) / "anyattn"
    except RuntimeError:
        return None
    words = re.findall(r"[a-z0-9.]+", " ".join(map(str, identity(card).values())).lower())
    return root / "tuned" / f"{'-'.join(words)}.json"


def load(card: Card) -> Found:
    """A process reads each file once, so that its results do not change while another one tunes."""
    path = path_for(card) if card.supported else None
    return Found() if path is None else _read(path, card)


def save(table: Table, card: Card, path: Path, made_with: Mapping[str, object]) -> None:
    """Writes under a private name and renames, so that no reader sees half a file. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(to_json(table, card, made_with))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    forget()


def forget() -> None:
    """Makes this process read the files again."""
    _read.cache_clear()
    runner_cache.clear()


def _user_data(platform: str) -> Path:
    if platform == "win32":
        return Path(os.environ.get("APPDATA") or Path.home() / "AppData/Roaming")
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")


@functools.cache
def _read(path: Path, card: Card) -> Found:
    try:
        return Found(from_json(path.read_bytes(), card))
    except TableError as error:
        why = str(error)
    except OSError as error:
        # A folder that is closed to this user, such as another's home in a container, holds no table of theirs.
        if not os.path.lexists(path):
            return Found()
        why = f"cannot be read ({error.strerror})"
    remedy = "`anyattn tune` replaces it, and `anyattn tune --reset` removes it"
    return Found(fault=f"the tuning table {path} is ignored, as it {why}. {remedy}")
