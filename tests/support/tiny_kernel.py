"""A tiny kernel and a cache of its own, for tests of the compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from anyattn._jit import compiler
from anyattn._jit.program import Program

TARGET = "sm_80"
SOURCES = {
    "fill.cu": """
        #include <config.cuh>
        #include <parts/twice.cuh>
        extern "C" __global__ void fill(int* out) { *out = twice(VALUE); }
    """,
    "parts/twice.cuh": "int twice(int x) { return 2 * x; }",
    "spill.cu": """
        extern "C" __global__ void __launch_bounds__(1024, 2) spill(volatile float* data) {
          float held[64];
          #pragma unroll
          for (int i = 0; i < 64; ++i) held[i] = data[i];
          #pragma unroll
          for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
        }
    """,
}
CHILD = """
import multiprocessing, sys
from pathlib import Path
import torch
from anyattn._jit import compiler, nvrtc
from anyattn._jit.program import Program

def work(root, everyone, number):
    everyone.wait()
    programs = [Program(root, "fill", f"#define VALUE {value}", 32, 0) for value in (1, 2)]
    Path(f"{number}.cubins").write_bytes(b"".join(compiler.cubins(programs, "sm_80")))

if __name__ == "__main__":
    root, count = Path(sys.argv[1]), int(sys.argv[2])
    torch.__file__ = str(Path(sys.argv[3], "__init__.py"))
    # Forked where possible, so that torch is imported once. NVRTC is not loaded yet.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    everyone = context.Barrier(count, timeout=120)
    children = [context.Process(target=work, args=(root, everyone, number)) for number in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    print(ascii(str(nvrtc.find().library)))
    sys.exit(any(child.exitcode for child in children))
"""


def write_sources(root, **changes):
    for name, text in (SOURCES | changes).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def fill(root, value=1):
    return Program(root, "fill", f"#define VALUE {value}", 32, 0)


@pytest.fixture
def root(tmp_path):
    return write_sources(tmp_path / "my kernels, déjà vu")


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Lists the files of a new cache."""
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "caché folder"))
    return lambda: sorted((tmp_path / "caché folder").iterdir())


@pytest.fixture
def compiles(monkeypatch):
    """The name of each file that reaches NVRTC."""
    names, compile_source = [], compiler.compile_source
    monkeypatch.setattr(compiler, "_rejections", {})

    def spy(found, name, *rest):
        names.append(name)
        return compile_source(found, name, *rest)

    monkeypatch.setattr(compiler, "compile_source", spy)
    return names


def run_children(folder, root, count, environment, torch_folder=None):
    """Gives what each process compiled, and the NVRTC that they found by looking beside `torch_folder` first."""
    (folder / "child.py").write_text(CHILD)
    environment = environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "child.py", root, str(count), torch_folder or Path(torch.__file__).parent]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [(folder / f"{number}.cubins").read_bytes() for number in range(count)], done.stdout.strip()


def fresh_cubins(root):
    return b"".join(compiler.compile_program(fill(root, value), TARGET).cubin for value in (1, 2))
