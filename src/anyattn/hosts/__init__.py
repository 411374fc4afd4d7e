"""Adapters for the libraries and programs that call attention. They translate arguments and nothing else."""

from typing import TYPE_CHECKING

__all__ = ["diffusers", "transformers"]

if TYPE_CHECKING:
    import anyattn.hosts.diffusers as diffusers
    import anyattn.hosts.transformers as transformers
else:

    def __getattr__(name):
        # Loaded lazily: ComfyUI enables the stand-ins through this package before torch may be imported.
        if name not in __all__:
            raise AttributeError(f"module 'anyattn.hosts' has no attribute {name!r}")
        import importlib

        return importlib.import_module(f"{__name__}.{name}")
