"""This repository as a ComfyUI node. ComfyUI loads this file by its path; it is no part of the wheel."""

import sys
from pathlib import Path

# Imported by its absolute name, so that these nodes, the stand-ins and other nodes share one anyattn and its settings.
_SOURCES = str(Path(__file__).resolve().parent / "src")
if _SOURCES not in sys.path:
    sys.path.insert(0, _SOURCES)

from anyattn.cli import main  # noqa: E402
from anyattn.hosts.comfyui import nodes  # noqa: E402

NODE_CLASS_MAPPINGS = nodes.classes(command_line=main)
NODE_DISPLAY_NAME_MAPPINGS = nodes.DISPLAY_NAMES
