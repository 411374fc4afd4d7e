"""Fast attention on every NVIDIA GPU, from a pure-Python wheel.

Importing this package does not import torch: each name is loaded at its first use.
"""

from typing import TYPE_CHECKING

from anyattn import hosts
from anyattn._spec.choice import Choice
from anyattn._spec.settings import settings

__version__ = "0.1.0"
__all__ = [
    "Blocks",
    "Choice",
    "attention",
    "audit",
    "compare",
    "distributed",
    "explain",
    "hosts",
    "patch",
    "qat_attention",
    "settings",
    "sparse",
    "stand_in",
    "varlen_attention",
]

if TYPE_CHECKING:
    from anyattn import distributed, sparse
    from anyattn._core.api import attention, explain, qat_attention, varlen_attention
    from anyattn._core.audit import audit
    from anyattn._spec.blocks import Blocks
    from anyattn.hosts._compare import compare
    from anyattn.hosts._patch import patch
    from anyattn.hosts.stand_ins import stand_in
else:
    _HOMES = {
        "Blocks": "_spec.blocks",
        "attention": "_core.api",
        "audit": "_core.audit",
        "compare": "hosts._compare",
        "explain": "_core.api",
        "patch": "hosts._patch",
        "qat_attention": "_core.api",
        "stand_in": "hosts.stand_ins",
        "varlen_attention": "_core.api",
    }

    def __getattr__(name):
        if name == "sparse":
            return __import__("anyattn.sparse").sparse
        if name == "distributed":
            return __import__("anyattn.distributed").distributed
        if name not in _HOMES:
            raise AttributeError(f"module 'anyattn' has no attribute {name!r}")
        # Stored, since coming here would cost each `anyattn.attention` a microsecond.
        globals()[name] = getattr(__import__(f"anyattn.{_HOMES[name]}", fromlist=[name]), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
