"""Puts software_blackwell.cuh in the place of the instructions that only 12.x has, so that Hopper can run them."""

import dataclasses
import functools
import shutil
import tempfile
import threading
from pathlib import Path

REPLACED = "ptx/blackwell.cuh"
BODY = Path(__file__).with_suffix(".cuh")
# A second copy made at the same time would be removed under its user.
_copying = threading.Lock()


def edit(path, text):
    """For the emulator."""
    return BODY.read_text() if path == REPLACED else text


def in_software(program):
    with _copying:
        return dataclasses.replace(program, root=Path(_copy_of(program.root).name))


class SoftwareDevice:
    """A real card, with the software in each of its programs."""

    def __init__(self, real):
        self.real = real

    def prepare(self, launches):
        return self.real.prepare([dataclasses.replace(each, program=in_software(each.program)) for each in launches])

    def __getattr__(self, name):
        return getattr(self.real, name)


@functools.cache
def _copy_of(root):
    copy = tempfile.TemporaryDirectory(prefix="anyattn-software-blackwell-")
    shutil.copytree(root, copy.name, dirs_exist_ok=True)
    shutil.copy(BODY, Path(copy.name, REPLACED))
    return copy
