"""The installed module that a stand-in hides, as a source of the names that the stand-in lacks."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from anyattn.hosts.stand_ins import adapters

# These take `flash_attn_gpu` as proof of its kernels, and would send their attention there. Without the name their
# attention fails to import, which programs expect and fall back from.
_GET_NO_SPARES = ("xformers", "mslk")


class Original:
    """The original is often broken, so it is imported only to look up a name that its source mentions."""

    def __init__(self, spec: ModuleSpec | None, imported: ModuleType | None) -> None:
        self.folders = list(spec.submodule_search_locations or ()) if spec else []
        self.spec = spec
        self._module = imported
        self._failure: Exception | None = None

    def install_as_fallback(self, stand_in: ModuleType, spares: Mapping[str, str]) -> None:
        """`spares` has the adapters of the names that are served if the original cannot give them."""
        own = set(vars(stand_in))

        def look_up(name: str) -> Any:
            if self._module is None and not name.startswith("__") and self._may_define(name):
                self._run(stand_in, own)
            if self._failure is None and not name.startswith("__") and name in getattr(self._module, "__dict__", ()):
                return getattr(self._module, name)
            if name in spares and _calling_package() not in _GET_NO_SPARES:
                return adapters.names_from([f"{spares[name]}:{name}"])[name]
            why = "" if self._failure is None else f", and the installed original fails to import: {self._failure!r}"
            raise AttributeError(f"anyattn's stand-in for {stand_in.__name__} has no {name!r}{why}") from self._failure

        vars(stand_in)["__getattr__"] = look_up

    def _may_define(self, name: str) -> bool:
        if self.spec is None or self.spec.loader is None:
            return False
        read = getattr(self.spec.loader, "get_source", None)
        source = read(self.spec.name) if read else None
        return source is None or re.search(rf"\b{re.escape(name)}\b|\bimport \*", source) is not None

    def _run(self, stand_in: ModuleType, own: set[str]) -> None:
        """Executes the original without adding it to `sys.modules`, so that its own imports get the stand-in too."""
        assert self.spec is not None
        assert self.spec.loader is not None
        try:
            self._module = importlib.util.module_from_spec(self.spec)
            self.spec.loader.exec_module(self._module)
        except Exception as error:
            self._failure = error
            return
        # `from .name import name` has just bound the submodule in the stand-in, where it would hide the function.
        for name, value in vars(self._module).items():
            if name not in own and isinstance(vars(stand_in).get(name), ModuleType):
                setattr(stand_in, name, value)


def _calling_package() -> str:
    """The package whose code looked a name up."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
