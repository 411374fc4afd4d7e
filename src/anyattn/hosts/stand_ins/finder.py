"""The import hook of one stand-in."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from anyattn.hosts.stand_ins.catalogue import Entry
from anyattn.hosts.stand_ins.original import Original


class Finder:
    """Finds, loads and lists the modules of an entry. Any other submodule is found in the original's folder."""

    def __init__(self, name: str, entry: Entry) -> None:
        self.name = name
        self._entry = entry
        self._displaced: dict[str, ModuleType | None] = {}

    def install(self) -> None:
        self._displaced = {name: sys.modules.pop(name, None) for name in (*self._entry.modules, *self._entry.programs)}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._entry.programs:
            return importlib.util.spec_from_file_location(
                name, Path(__file__).with_name(f"{self._entry.programs[name]}.py")
            )
        if name not in self._entry.modules:
            return None
        original = Original(self._original_spec(name, path), self._displaced.get(name))
        spec = ModuleSpec(name, self, origin=__file__, loader_state=original)  # type: ignore[arg-type]
        spec.has_location = True
        if self._children(name) or original.folders:
            spec.submodule_search_locations = original.folders
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        assert module.__spec__ is not None
        # Submodules come first: importing one binds its name in the package, and a function of that name must win.
        for child in self._children(name):
            importlib.import_module(child)
        names = vars(module)
        for source in self._entry.modules[name]:
            adapter_name, _, one = source.partition(":")
            adapter = importlib.import_module(f"{__package__}.{adapter_name}")
            names.update({each: getattr(adapter, each) for each in ([one] if one else adapter.__all__)})
        names["__version__"] = self._entry.packages[name.partition(".")[0]].version
        module.__spec__.loader_state.install_as_fallback(module)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        # Imported late: `importlib.metadata` takes longer to load than everything else that a stand-in needs.
        from anyattn.hosts.stand_ins.metadata import distributions

        return distributions(self._entry.projects, getattr(context, "name", None))

    def _children(self, name: str) -> list[str]:
        return [module for module in self._entry.modules if module.rpartition(".")[0] == name]

    def _original_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        # Ask only the finders after this one. An earlier one may have called this one, and would recurse.
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in behind if hasattr(finder, "find_spec"))
        return next(filter(None, specs), None)
