"""ComfyUI runs this before it imports torch and picks its attention, which is when a stand-in must be in place."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))

from comfy.cli_args import args

from anyattn.hosts.comfyui.startup import enable_stand_ins

enable_stand_ins(args)
