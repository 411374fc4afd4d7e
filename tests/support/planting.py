"""Changes to the kernels' sources that make them wrong on purpose."""

import dataclasses

import pytest


@dataclasses.dataclass
class Fault:
    """An `edit` for the emulator. It fails the test unless `old` occurs exactly once in its file."""

    path: str
    old: str
    new: str
    planted: bool = dataclasses.field(default=False, init=False)

    def __call__(self, path, text):
        if path != self.path:
            return text
        if text.count(self.old) != 1:
            pytest.fail(f"{path} has {self.old!r} {text.count(self.old)} times, so the fault needs a new place")
        self.planted = True
        return text.replace(self.old, self.new)
