"""Other attention packages, served from memory by anyattn. Nothing here imports torch until one of them is imported."""

from __future__ import annotations

import sys
import warnings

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
        names: Any of "sageattention", "sageattn3", "xformers", "fastvideo_kernel", which includes `attn_qat_infer`,
            and "flash_attn", which includes `flash_attn_interface`.

    Raises:
        ValueError: A name is not one of these.
        TypeError: A name is not a string.

    Example:
        >>> import torch, anyattn
        >>> anyattn.stand_in("flash_attn")
        >>> from flash_attn import flash_attn_func
        >>> q = torch.randn(1, 128, 4, 64)
        >>> flash_attn_func(q, q, q, causal=True).shape
        torch.Size([1, 128, 4, 64])
    """
    for name in names:
        check_one_of("the stand-in's name", name, NAMES)
    for name in names:
        if name in enabled():
            continue
        entry = CATALOGUE[name]
        early = [module for module in (*entry.packages, *entry.hosts) if sys.modules.get(module) is not None]
        Finder(name, entry).install()
        children.pass_to_children()
        if early:
            warnings.warn(
                f"anyattn: the stand-in for {name} comes after the import of {' and '.join(early)}, so only later "
                "imports get it. Call stand_in first, or start the program with `anyattn run --stand-in`",
                RuntimeWarning,
                stacklevel=2,
            )


def enabled() -> list[str]:
    return sorted(finder.name for finder in sys.meta_path if isinstance(finder, Finder))
