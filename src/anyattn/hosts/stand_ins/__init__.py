"""Other attention packages, served from memory by anyattn. Nothing here imports torch until one of them is imported."""

from __future__ import annotations

import sys
import warnings
from importlib.machinery import ModuleSpec

import _anyattn_site
from anyattn._spec.settings import check_one_of
from anyattn.hosts.stand_ins import children
from anyattn.hosts.stand_ins.catalogue import CATALOGUE
from anyattn.hosts.stand_ins.finder import Finder

__all__ = ["stand_in"]

NAMES = tuple(CATALOGUE)


def stand_in(*names: str) -> None:
    """Make imports of these packages resolve to anyattn, in this process and its `multiprocessing` children.

    A stand-in wins over an installed original, and leaves to it the submodules and names that anyattn lacks. Call this
    before importing the model or its library: most look for these packages once, when they are imported.

    Args:
        names: Any of "sageattention", "sageattn3", "xformers", "spas_sage_attn", "block_sparse_attn",
            "fastvideo_kernel", which includes `attn_qat_infer`, "flash_attn_2", which is the package `flash_attn`, and
            "flash_attn", which adds version 3's `flash_attn_interface` to that.

    Raises:
        ValueError: A name is not one of these.
        TypeError: A name is not a string.

    Example:
        >>> import torch, anyattn
        >>> anyattn.stand_in("flash_attn_2")
        >>> from flash_attn import flash_attn_func
        >>> q = torch.randn(1, 128, 4, 64)
        >>> flash_attn_func(q, q, q, causal=True).shape
        torch.Size([1, 128, 4, 64])
    """
    for name in names:
        check_one_of("the stand-in's name", name, NAMES)
    for name in names:
        for hook in _anyattn_site.hooks():
            if _anyattn_site.overlap(name, hook.name):
                sys.meta_path.remove(hook)
        finders = _missing_finders(name)
        watched = [module for finder in finders for module in finder.entry.packages]
        watched += CATALOGUE[name].hosts if finders else ()
        early = [module for module in watched if sys.modules.get(module) is not None]
        for finder in finders:
            finder.install()
        children.pass_to_children()
        if early:
            warnings.warn(
                f"anyattn: the stand-in for {name} comes after the import of {' and '.join(early)}, so only later "
                "imports get it. Call stand_in first, or start the program with `anyattn run --stand-in`",
                RuntimeWarning,
                stacklevel=2,
            )


def enabled() -> list[str]:
    """Those that another includes are left out."""
    names = _names_of_finders()
    return sorted(names.difference(*(CATALOGUE[name].includes for name in names)))


def wake(hook: _anyattn_site.Hook, package: str) -> ModuleSpec:
    """Puts a lasting stand-in's finders in the place of the hook that waited for this import."""
    if hook in sys.meta_path:
        place = sys.meta_path.index(hook)
        sys.meta_path[place : place + 1] = finders = _missing_finders(hook.name)
        for finder in finders:
            finder.mend_imported_hosts()
    return next(filter(None, (each.find_spec(package, None) for each in sys.meta_path if isinstance(each, Finder))))


def _missing_finders(name: str) -> list[Finder]:
    present = _names_of_finders()
    return [Finder(each, CATALOGUE[each]) for each in (*CATALOGUE[name].includes, name) if each not in present]


def _names_of_finders() -> set[str]:
    return {finder.name for finder in sys.meta_path if isinstance(finder, Finder)}
