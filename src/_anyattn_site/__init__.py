"""What the `.pth` file of `anyattn stand-in` runs at the start of every Python process.

It lies outside `anyattn`, whose import takes several times as long as Python's own start. For the same reason it
imports next to nothing, not even `typing`.
"""

from __future__ import annotations

import sys

from _anyattn_site.projects import PROJECTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def enable(name: str, force: bool = False) -> None:
    """Users' `.pth` files call this, so its name and arguments are kept for good."""
    # A later release may have written the name, and Python reads a virtual environment's files twice.
    if name in PROJECTS and not any(overlap(name, hook.name) for hook in hooks()):
        sys.meta_path.insert(0, Hook(name, force))


def hooks() -> list[Hook]:
    return [finder for finder in sys.meta_path if isinstance(finder, Hook)]


def overlap(name: str, other: str) -> bool:
    """Whether two stand-ins serve a common package."""
    return not set(PROJECTS[name]).isdisjoint(PROJECTS[other])


def has_original(name: str, finders: Iterable[Any]) -> bool:
    packages = [package for project in PROJECTS[name] for package in project.packages]
    others = [finder for finder in finders if hasattr(finder, "find_spec") and not hasattr(finder, "is_stand_in")]
    return any(is_installed(finder.find_spec(package, None)) for finder in others for package in packages)


def is_installed(spec: ModuleSpec | None) -> bool:
    # A folder with no `__init__.py` is what an uninstall leaves behind.
    return spec is not None and spec.origin is not None


class Hook:
    """Waits for the first import of a stand-in's package, and then gives its place to the stand-in's finder."""

    is_stand_in = True

    def __init__(self, name: str, force: bool) -> None:
        self.name = name
        self._force = force
        self._modules = {module for project in PROJECTS[name] for module in (*project.packages, *project.extensions)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._modules or not self._serves():
            return None
        from importlib.machinery import ModuleSpec

        # Many programs only ask whether a package is there, so anyattn is not imported before the package is.
        return ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        try:
            from anyattn.hosts.stand_ins import wake
        except Exception as error:
            import warnings

            # The program did not ask for anyattn, so it gets the error that it expects without the package.
            message = f"anyattn: the stand-in for {self.name} cannot load: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            raise ModuleNotFoundError(message, name=spec.name) from error
        # Python goes on with this very object, and so with the finder's loader.
        vars(spec).update(vars(wake(self, spec.name)))

    def exec_module(self, module: Any) -> None:
        """Reached only by a caller that took the loader from the spec before it made the module."""
        module.__spec__.loader.exec_module(module)

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        # pip searches folder by folder, and must not take a stand-in for an installed package.
        if getattr(context, "path", sys.path) != sys.path:
            return ()
        from _anyattn_site.metadata import distributions

        found = list(distributions(PROJECTS[self.name], getattr(context, "name", None)))
        return found if found and self._serves() else ()

    def _serves(self) -> bool:
        """It yields as a whole: version 3 of flash_attn beside an original version 2 would change a program's calls."""
        if self not in sys.meta_path:
            return False
        # Ask only the finders after this one. An earlier one may have called this one, and would recurse.
        return self._force or not has_original(self.name, sys.meta_path[sys.meta_path.index(self) + 1 :])
