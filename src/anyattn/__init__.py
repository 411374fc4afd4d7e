"""Fast attention on every NVIDIA card, from a pure-Python wheel.

Importing this package does not import torch: each name is loaded at its first use.
"""

from typing import TYPE_CHECKING

from anyattn._spec.choice import Choice
from anyattn._spec.settings import settings

__version__ = "0.1.0"
__all__ = ["Choice", "attention", "explain", "settings", "varlen_attention"]

if TYPE_CHECKING:
    from anyattn._core.api import attention, explain, varlen_attention
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'anyattn' has no attribute {name!r}")
        from anyattn._core import api

        # Stored, since coming here would cost each `anyattn.attention` a microsecond.
        globals()[name] = getattr(api, name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
