"""Finds the installed copies of NVRTC by their file names, without loading any."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from anyattn._spec.archs import Version

# The file name of libnvrtc has only the major version, so the minor is read from that of nvrtc-builtins.
_LINUX_BUILTINS = re.compile(r"libnvrtc-builtins\.so\.(\d\d)\.(\d+)")
_WINDOWS_BUILTINS = re.compile(r"nvrtc-builtins64_(\d\d)(\d+)\.dll")
_OLDEST_MAJOR = 12


@dataclass(frozen=True)
class Nvrtc:
    """One installed copy of the compiler."""

    version: Version
    library: Path
    builtins: Path
    origin: str
    """What installed it: "torch", "wheel", "conda" or "system"."""


@dataclass(frozen=True)
class Machine:
    """Everything but the file system that the search depends on, so that tests can describe other machines."""

    windows: bool
    packages: Sequence[Path]
    """The folders that Python imports from."""
    prefixes: Sequence[Path]
    """The roots of the Python installation, which may be conda's."""
    environment: Mapping[str, str]
    system_folders: Sequence[Path] = ()


def this_machine(torch_folder: Path) -> Machine:
    windows = sys.platform == "win32"
    system = ("/usr/local/cuda/lib64", f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64", "/opt/cuda/lib64")
    return Machine(
        windows=windows,
        packages=[torch_folder.parent, *map(Path, sys.path)],
        prefixes=[Path(sys.prefix), Path(sys.base_prefix)],
        environment=os.environ,
        system_folders=[] if windows else list(map(Path, system)),
    )


def search(machine: Machine, torch_major: int | None) -> Iterator[Nvrtc]:
    """Every NVRTC. Those of torch's CUDA major version come first, since the driver is known to load their cubins."""
    others = []
    seen = set()
    for origin, folder in _folders(machine):
        for nvrtc in _nvrtcs_in(folder, origin, machine.windows):
            file = nvrtc.library.resolve()
            if file in seen:
                continue
            seen.add(file)
            if torch_major in (None, nvrtc.version[0]):
                yield nvrtc
            else:
                others.append(nvrtc)
    yield from others


def _folders(machine: Machine) -> Iterator[tuple[str, Path]]:
    windows, environment = machine.windows, machine.environment

    for packages in machine.packages:
        yield "torch", packages / "torch/lib"
        wheels = packages / "nvidia"
        # CUDA 13 and later share one folder for each major version.
        majors = sorted((name for name in _names_in(wheels) if re.fullmatch(r"cu\d+", name)), reverse=True)
        for wheel in (*majors, "cuda_nvrtc"):
            for inner in ("bin", "bin/x86_64") if windows else ("lib",):
                yield "wheel", wheels / wheel / inner

    conda_linux = ("lib", "targets/x86_64-linux/lib", "targets/sbsa-linux/lib")
    for prefix in (*machine.prefixes, *_paths(environment, "CONDA_PREFIX")):
        origin = "conda" if _names_in(prefix / "conda-meta") else "system"
        for inner in ("Library/bin", "Library/bin/x64", "bin") if windows else conda_linux:
            yield origin, prefix / inner

    for toolkit in (*_paths(environment, "CUDA_HOME"), *_paths(environment, "CUDA_PATH")):
        for inner in ("bin", "bin/x64") if windows else ("lib64", "lib"):
            yield "system", toolkit / inner
    for folder in (*_paths(environment, "PATH" if windows else "LD_LIBRARY_PATH"), *machine.system_folders):
        yield "system", folder


def _paths(environment: Mapping[str, str], variable: str) -> list[Path]:
    return [Path(path) for path in environment.get(variable, "").split(os.pathsep) if path]


def _names_in(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in os.scandir(folder)]
    except OSError:
        return []


def _nvrtcs_in(folder: Path, origin: str, windows: bool) -> Iterator[Nvrtc]:
    names = _names_in(folder)
    matches = filter(None, map((_WINDOWS_BUILTINS if windows else _LINUX_BUILTINS).fullmatch, names))
    builtins = {(int(match[1]), int(match[2])): match[0] for match in matches}
    for version in sorted(builtins, reverse=True):
        major = version[0]
        library = f"nvrtc64_{major}0_0.dll" if windows else f"libnvrtc.so.{major}"
        if major >= _OLDEST_MAJOR and library in names and (folder / library).is_file():
            yield Nvrtc(version, (folder / library).absolute(), (folder / builtins[version]).absolute(), origin)
