"""The disk cache: one file for each entry. Processes share it without a lock, and no disk error is fatal."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_unwritten: dict[tuple[Path | None, str], bytes] = {}
"""Entries that could not be written to disk, by path and key. They last as long as the process."""


def folder() -> Path | None:
    """The cache folder, which need not exist yet, or None if the user has no home folder."""
    try:
        if chosen := os.environ.get("ANYATTN_CACHE_DIR"):
            return Path(chosen).expanduser()
        return _user_cache(sys.platform) / "anyattn"
    except RuntimeError:
        return None


def read(key: str) -> bytes | None:
    """What was last written under `key`, or None if that is missing or damaged."""
    path = _path(key)
    if path is None or (path, key) in _unwritten:
        return _unwritten.get((path, key))
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(key, data) else None


def write(key: str, data: bytes) -> None:
    """Stores `data` on disk, or in memory if the disk cannot be written."""
    path = _path(key)
    if path is not None:
        with contextlib.suppress(OSError):
            write_atomically(path, _checksum(key, data) + data)
            _unwritten.pop((path, key), None)
            return
    _unwritten[path, key] = data


def write_atomically(path: Path, content: bytes) -> None:
    """Writes under a temporary name and renames, so that no reader sees half a file. Raises `OSError`."""
    temporary = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(content)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def _user_cache(platform: str) -> Path:
    if platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local")
    if platform == "darwin":
        return Path.home() / "Library/Caches"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _path(key: str) -> Path | None:
    root = folder()
    # Half the digest, to stay clear of Windows's limit on a path's length.
    return None if root is None else root / _digest(key)[:16].hex()


def _checksum(key: str, data: bytes) -> bytes:
    """Covers the key too, so that an entry overwritten by another counts as damaged."""
    return hashlib.sha256(_digest(key) + data).digest()
