"""Runs kernels on a real GPU from sources with an `emulator.Edit`, so that Hopper can take another GPU's place."""

import dataclasses
import functools
import tempfile
import threading
from pathlib import Path

# A second copy made at the same time would be removed under its user.
_copying = threading.Lock()


def edited(program, edit):
    with _copying:
        return dataclasses.replace(program, root=Path(_copy_of(program.root, edit).name))


class EditedDevice:
    """A real GPU, with the edit in each of its programs."""

    def __init__(self, real, edit):
        self.real, self.edit = real, edit

    def prepare(self, launches):
        moved = [dataclasses.replace(each, program=edited(each.program, self.edit)) for each in launches]
        return self.real.prepare(moved)

    def __getattr__(self, name):
        return getattr(self.real, name)


@functools.cache
def _copy_of(root, edit):
    copy = tempfile.TemporaryDirectory(prefix="anyattn-edited-sources-")
    for source in root.rglob("*.cu*"):
        path = source.relative_to(root).as_posix()
        Path(copy.name, path).parent.mkdir(parents=True, exist_ok=True)
        Path(copy.name, path).write_text(edit(path, source.read_text(encoding="utf-8")), encoding="utf-8")
    return copy
