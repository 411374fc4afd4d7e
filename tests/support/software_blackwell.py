"""Puts software_blackwell.cuh in the place of the instructions that only 12.x has, so that Hopper can run them."""

from pathlib import Path

REPLACED = "ptx/blackwell.cuh"
BODY = Path(__file__).with_suffix(".cuh")


def edit(path, text):
    """For the emulator, or an `EditedDevice`."""
    return BODY.read_text() if path == REPLACED else text
