"""The import hook of one stand-in."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from _anyattn_site import is_installed
from anyattn.hosts.stand_ins import adapters
from anyattn.hosts.stand_ins.catalogue import Entry
from anyattn.hosts.stand_ins.original import Original
from anyattn.hosts.stand_ins.spares import SpareModule


class Finder:
    """Finds, loads and lists the modules of an entry. Any other submodule is found in the original's folder."""

    is_stand_in = True

    def __init__(self, name: str, entry: Entry) -> None:
        self.name = name
        self.entry = entry
        self._displaced: dict[str, ModuleType | None] = {}

    def install(self) -> None:
        self._displaced = {name: sys.modules.pop(name, None) for name in (*self.entry.modules, *self.entry.programs)}
        sys.meta_path.insert(0, self)
        self.mend_imported_hosts()

    def mend_imported_hosts(self) -> None:
        for name, adapter in self.entry.mends.items():
            if host := sys.modules.get(name):
                adapters.names_from([f"{adapter}:mend"])["mend"](host)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self.entry.programs:
            return importlib.util.spec_from_file_location(
                name, Path(__file__).with_name(f"{self.entry.programs[name]}.py")
            )
        if name in self.entry.spare_modules:
            is_package = any(module.startswith(f"{name}.") for module in self.entry.spare_modules)
            return SpareModule(self.entry.spare_modules[name], self._original_spec(name, path)).spec(name, is_package)
        if name in self.entry.mends:
            return self._mended_after_import(self._original_spec(name, path))
        if name not in self.entry.modules:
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
        names.update(adapters.names_from(self.entry.modules[name]))
        names["__version__"] = self.entry.packages[name.partition(".")[0]].version
        original: Original = module.__spec__.loader_state
        original.install_as_fallback(module, self.entry.spare_names.get(name, {}))
        if name in self.entry.packages and is_installed(original.spec):
            # Imported late, since it imports torch.
            from anyattn.hosts.stand_ins.faster_original import warn_on_its_gpus

            warn_on_its_gpus(self.entry.packages[name].name)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        # Imported late: `importlib.metadata` takes longer to load than everything else that a stand-in needs.
        from _anyattn_site.metadata import distributions

        return distributions(self.entry.projects, getattr(context, "name", None))

    def _mended_after_import(self, spec: ModuleSpec | None) -> ModuleSpec | None:
        if spec is not None and isinstance(loader := spec.loader, SourceFileLoader):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.mend_imported_hosts()

            vars(loader)["exec_module"] = exec_module
        return spec

    def _children(self, name: str) -> list[str]:
        return [module for module in self.entry.modules if module.rpartition(".")[0] == name]

    def _original_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        # Ask only the finders after this one. An earlier one may have called this one, and would recurse.
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in behind if hasattr(finder, "find_spec"))
        return next(filter(None, specs), None)
