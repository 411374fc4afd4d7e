"""The modules that anyattn serves only where no installed original can."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from anyattn.hosts.stand_ins import adapters


class SpareModule:
    """Loads the original's module, or else fills the module from the adapters."""

    def __init__(self, sources: Sequence[str], original: ModuleSpec | None) -> None:
        self._sources = sources
        self._original = original

    def spec(self, name: str, is_package: bool) -> ModuleSpec:
        if is_package and self._original is not None:
            return self._original  # It holds only submodules, so it cannot fail.
        origin = self._original.origin if self._original else __file__
        spec = ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._original is not None and self._original.loader is not None:
            try:
                # An import gives whatever `sys.modules` holds at its end.
                original = sys.modules[module.__name__] = importlib.util.module_from_spec(self._original)
                self._original.loader.exec_module(original)
            except Exception:
                # It was built for another torch, or needs a Triton that this system lacks.
                sys.modules[module.__name__] = module
            else:
                return
        vars(module).update(adapters.names_from(self._sources))
