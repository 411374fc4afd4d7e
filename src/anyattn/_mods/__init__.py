"""Score functions and dropout. Each is one file, with its torch form and its CUDA."""

from anyattn._mods.alibi import Alibi
from anyattn._mods.base import Mod, cuda_source
from anyattn._mods.dropout import Dropout
from anyattn._mods.softcap import Softcap

__all__ = ["Alibi", "Dropout", "Mod", "Softcap", "cuda_source"]
