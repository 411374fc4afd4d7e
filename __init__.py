"""This repository as a ComfyUI node. ComfyUI loads this file by its path; it is no part of the wheel.

Run as a script, it is the `anyattn` command of a clone that is not installed: `python anyattn/__init__.py bench`.
"""

import sys
from pathlib import Path

# Imported by its absolute name, so that these nodes, the stand-ins and other nodes share one anyattn and its settings.
_SOURCES = str(Path(__file__).resolve().parent / "src")
if _SOURCES not in sys.path:
    sys.path.insert(0, _SOURCES)

from anyattn.cli import main  # noqa: E402

if __name__ == "__main__":
    try:
        sys.exit(main())
    except ModuleNotFoundError as error:
        # ComfyUI does not require rich, and a clone installs nothing.
        if (error.name or "").partition(".")[0] != "rich":
            raise
        sys.exit(f'anyattn: this command needs the package rich. Install it: "{sys.executable}" -m pip install rich')

from anyattn.hosts.comfyui import nodes  # noqa: E402

NODE_CLASS_MAPPINGS = nodes.classes(command_line=main, script=Path(__file__).resolve())
NODE_DISPLAY_NAME_MAPPINGS = nodes.DISPLAY_NAMES
WEB_DIRECTORY = "./src/anyattn/hosts/comfyui/web"
