"""The stand-ins that ComfyUI starts with. This must not import torch: ComfyUI has yet to set CUDA's variables."""

from __future__ import annotations

import importlib.util
import logging
import os
from argparse import Namespace

from _anyattn_site import is_installed
from anyattn._spec.settings import check_one_of
from anyattn.hosts import stand_ins

# Enabled only with ComfyUI's flag, since some nodes switch to lossy attention whenever SageAttention can be imported.
_FLAGS = {"use_sage_attention": "sageattention", "use_flash_attention": "flash_attn"}


def enable_stand_ins(arguments: Namespace) -> None:
    """`arguments` is ComfyUI's command line."""
    for flag, name in _FLAGS.items():
        if getattr(arguments, flag, False) and not is_installed(importlib.util.find_spec(name)):
            stand_ins.stand_in(name)
    for name in os.environ.get("ANYATTN_STAND_IN", "").replace(",", " ").split():
        check_one_of("a name in ANYATTN_STAND_IN", name, stand_ins.NAMES)
        stand_ins.stand_in(name)
    if names := stand_ins.enabled():
        logging.info("anyattn stands in for %s", ", ".join(names))
