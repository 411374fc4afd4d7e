"""`xformers._cpp_lib`, which programs import to see whether xformers was built."""

from __future__ import annotations

__all__ = ["_build_metadata", "_cpp_library_load_exception", "_register_extensions"]

_build_metadata = None
_cpp_library_load_exception = None


def _register_extensions() -> None:
    """There is no library to load. It must not raise: unsloth calls it, and uses xformers only if it returns."""
