"""Small kernels that test the PTX layer and its emulator, and the means to run them on either."""

from __future__ import annotations

import functools
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import anyattn
from anyattn._jit.launch import Address, Device
from anyattn._jit.program import Program
from anyattn._jit.structs import make_launch, structures
from emulator import EmulatedDevice

HERE = Path(__file__).parent
LIBRARY = Path(anyattn.__file__).parent / "_kernels"


@dataclass(frozen=True)
class SmallKernel:
    """A file of this folder. Its argument is the struct of that name in arguments.cuh."""

    name: str
    threads: int
    shared_bytes: int = 0
    config: str = ""

    @property
    def program(self) -> Program:
        return Program(Path(_root().name), self.name, self.config, self.threads, self.shared_bytes)

    @property
    def operations(self) -> list[str]:
        """The members of the file's `enum Operation`."""
        members = re.search(r"enum Operation \{(.*?)\}", (HERE / f"{self.name}.cu").read_text(), re.DOTALL)
        return re.findall(r"\w+", members[1].lower())

    def run(self, device: Device, *, blocks: int = 1, **fields) -> torch.Tensor:
        """What becomes of a copy of the field `out`. Tensors take their slots in the order of the fields."""
        place = "cpu" if isinstance(device, EmulatedDevice) else "cuda"
        tensors = {name: x.to(place, copy=True) for name, x in fields.items() if isinstance(x, torch.Tensor)}
        assert all(tensor.is_contiguous() for tensor in tensors.values())
        fields |= {name: Address(slot) for slot, name in enumerate(tensors)}
        if "operation" in fields:
            fields["operation"] = self.operations.index(fields["operation"])
        structure = structures(HERE / "arguments.cuh")[self.name.title().replace("_", "")]
        device.prepare([make_launch(self.program, blocks, structure, **fields)])(list(tensors.values()))
        return tensors["out"].cpu()


@functools.cache
def _root() -> tempfile.TemporaryDirectory:
    """A program has one folder, so these sources are copied beside the library's PTX layer."""
    root = tempfile.TemporaryDirectory(prefix="anyattn-small-kernels-")
    shutil.copytree(LIBRARY / "ptx", Path(root.name, "ptx"))
    for source in (LIBRARY / "types.cuh", *HERE.glob("*.cu*")):
        shutil.copy(source, root.name)
    return root
