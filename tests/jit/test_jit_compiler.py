"""Compiling and caching a tiny kernel with real NVRTC, and the hazards Cache and Machine."""

import dataclasses
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from anyattn._jit import cache, compiler, nvrtc
from anyattn._jit.program import KernelError, OutOfMemory, Program
from support.tiny_kernel import SOURCES, TARGET, fill, fresh_cubins, run_children, write_sources

pytestmark = [pytest.mark.skipif(nvrtc.find() is None, reason="needs NVRTC"), pytest.mark.usefixtures("entries")]


@pytest.mark.parametrize("found", nvrtc.find_all(), ids=lambda found: "{}.{}".format(*found.version))
def test_each_compiler_gives_a_cubin_and_reports_spills(root, found):
    lean = compiler.compile_program(fill(root), TARGET, found)
    assert lean.cubin.startswith(b"\x7fELF")
    assert (lean.spill_bytes, lean.stack_bytes, lean.serialized) == (0, 0, False)
    heavy = compiler.compile_program(Program(root, "spill", "", 1024, 0), TARGET, found)
    assert heavy.spill_bytes > 0
    assert lean.registers < heavy.registers <= 32


@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        ({"config": ""}, TARGET, r'(?s)fill\.cu.*"VALUE" is undefined'),
        ({"name": "absent"}, TARGET, r"there is no absent\.cu"),
        ({}, "sm_999", "could not compile"),
    ],
)
def test_a_failed_compile_says_why(root, changes, target, message):
    with pytest.raises(KernelError, match=message):
        compiler.cubins([fill(root), dataclasses.replace(fill(root), **changes)], target)


@pytest.mark.parametrize(
    ("value", "target"),
    [("undefined", TARGET), ('1); asm("nonsense;"', TARGET), ("1", "sm_999")],
    ids=["source", "assembly", "flag"],
)
def test_a_rejected_kernel_is_not_compiled_again(root, compiles, value, target):
    messages = set()
    for attempt in (lambda program, target: compiler.cubins([program], target), compiler.spill_bytes) * 2:
        with pytest.raises(KernelError, match="could not compile") as caught:
            attempt(fill(root, value), target)
        assert not isinstance(caught.value, OutOfMemory)
        messages.add(str(caught.value))
    assert (len(compiles), len(messages)) == (1, 1)
    assert compiler.cubins([fill(root)], TARGET)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("status", "log", "kind"),
    [
        (1, "", OutOfMemory),
        # What NVRTC 12.8 and 13.0 say under ever looser limits on memory.
        (6, "Catastrophic error: out of memory\n", OutOfMemory),
        (6, "ptx/wgmma.cuh(66): catastrophic error: out of memory\n", OutOfMemory),
        (6, "", OutOfMemory),
        (6, "ptxas fatal   : Ptx assembly aborted due to errors\n", OutOfMemory),
        (7, "nvrtc: error: failed to open libnvrtc-builtins.so.13.0.\n", KernelError),
    ],
)
def test_a_passing_fault_is_not_remembered(root, monkeypatch, status, log, kind):
    def give_size(program, size):
        size._obj.value = len(log) + 1

    def give_log(program, buffer):
        buffer.value = log.encode()

    library = nvrtc._load(nvrtc.find())
    with monkeypatch.context() as fault:
        fault.setattr(library, "nvrtcCompileProgram", lambda *_: status)
        fault.setattr(library, "nvrtcGetProgramLogSize", give_size)
        fault.setattr(library, "nvrtcGetProgramLog", give_log)
        with pytest.raises(KernelError) as caught:
            compiler.cubins([fill(root, 1), fill(root, 2)], TARGET)
    assert type(caught.value) is kind
    assert b"".join(compiler.cubins([fill(root, 1), fill(root, 2)], TARGET)) == fresh_cubins(root)


LATE = """
import atexit, os, sys, threading
from pathlib import Path
import torch

def compile_two(when):
    from anyattn._jit import compiler
    from anyattn._jit.program import Program
    programs = [Program(Path(sys.argv[1]), "fill", f"#define VALUE {value} // {when}", 32, 0) for value in (1, 2)]
    print(when, len(set(compiler.cubins(programs, "sm_80"))), flush=True)

def serve():
    threading.main_thread().join()
    compile_two("serving")

os.cpu_count = lambda: 2
atexit.register(compile_two, "exiting")
threading.Thread(target=serve).start()
"""


@pytest.mark.slow
def test_a_cold_compile_after_the_main_thread_has_ended(root):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", LATE, root]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == ["serving 2", "exiting 2"], done.stderr


@pytest.mark.parametrize("finalizing", [False, True])
def test_a_cold_compile_where_no_thread_can_start(root, monkeypatch, finalizing):
    def refuse(thread):
        assert not finalizing, "this would hang"
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(sys, "is_finalizing", lambda: finalizing)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert b"".join(compiler.cubins([fill(root, 1), fill(root, 2)], TARGET)) == fresh_cubins(root)


def test_the_kernels_of_one_call_compile_at_once(root, monkeypatch):
    both, compile_program = threading.Barrier(2, timeout=20), compiler.compile_program

    def meet_and_compile(*given):
        both.wait()
        return compile_program(*given)

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(compiler, "compile_program", meet_and_compile)
    assert len(set(compiler.cubins([fill(root, 1), fill(root, 2)], TARGET))) == 2


def test_a_compiler_that_does_not_load_is_a_kernel_error(root, tmp_path):
    (tmp_path / "cut short").write_bytes(b"\x7fELF")
    with pytest.raises(KernelError, match="cut short could not be loaded"):
        compiler.compile_program(fill(root), TARGET, dataclasses.replace(nvrtc.find(), library=tmp_path / "cut short"))


def test_a_kernel_is_compiled_once(root, compiles, entries):
    one, two, one_again = compiler.cubins([fill(root, 1), fill(root, 2), fill(root, 1)], TARGET)
    assert one == one_again != two
    assert compiler.cubins([fill(root, 2), fill(root, 1)], TARGET) == [two, one]
    assert (len(compiles), len(entries())) == (2, 2)


def test_threads_that_want_one_kernel_compile_it_once(root, compiles):
    everyone = threading.Barrier(4, timeout=60)

    def work(_):
        everyone.wait()
        return compiler.cubins([fill(root)], TARGET)[0]

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(work, range(4)))) == 1
    assert compiles == ["fill.cu"]


def test_the_key_follows_all_that_a_cubin_depends_on(root, tmp_path, monkeypatch):
    def key(program=None, target=TARGET, **changes):
        return compiler.fingerprint(program or fill(root), target, dataclasses.replace(nvrtc.find(), **changes))

    monkeypatch.setenv("_ANYATTN_BOUNDED_WAITS", "1")
    assert key() == key(fill(write_sources(tmp_path / "moved")))
    keys = [
        key(),
        key(fill(root, 2)),
        key(fill(write_sources(tmp_path / "source", **{"fill.cu": "// edited"}))),
        key(fill(write_sources(tmp_path / "header", **{"parts/twice.cuh": "// edited"}))),
        key(target="sm_86"),
        key(version=(12, 1)),
        key(version=(12, 2)),
        key(library=nvrtc.find().builtins),  # stands for a patch release: the same version in another file
    ]
    monkeypatch.delenv("_ANYATTN_BOUNDED_WAITS")
    assert len({*keys, key()}) == len(keys) + 1


INCLUDES = {
    "fill.cu": SOURCES["fill.cu"] + "\n#if 0\n  #  include <parts/unused_branch.cuh>\n#include <absent.cuh>\n#endif",
    "parts/twice.cuh": "#pragma once\r\n#include <parts/deep/sum.cuh>\r\nint twice(int x) { return sum(x, x); }",
    "parts/deep/sum.cuh": "#pragma once\n#include <parts/twice.cuh>\nint sum(int a, int b) { return a + b; }",
    "parts/unused_branch.cuh": "",
    "parts/value.cuh": '#include "one.cuh"\n#define VALUE ONE',
    "one.cuh": "#define ONE 1",
    "parts/unrelated.cuh": "",
}


@pytest.mark.parametrize("edited", [*INCLUDES, "spill.cu", "parts/new.cuh"])
def test_an_edit_recompiles_only_the_kernels_that_include_the_file(tmp_path, compiles, edited):
    def build(folder, files):
        root = write_sources(tmp_path / folder, **files)
        programs = [Program(root, "fill", "#include <parts/value.cuh>", 32, 0), Program(root, "spill", "", 1024, 0)]
        compiles.clear()
        compiler.cubins(programs, TARGET)
        return sorted(compiles)

    assert build("before", INCLUDES) == ["fill.cu", "spill.cu"]
    expected = {"spill.cu": ["spill.cu"], "parts/unrelated.cuh": [], "parts/new.cuh": []}.get(edited, ["fill.cu"])
    assert build("after", INCLUDES | {edited: (SOURCES | INCLUDES).get(edited, "") + "\n// edited"}) == expected


def test_an_include_that_the_key_misses_does_not_compile(tmp_path):
    source = SOURCES["fill.cu"].replace(
        "#include <parts/twice.cuh>", "#define HEADER <parts/twice.cuh>\n#include HEADER"
    )
    with pytest.raises(KernelError, match=r"parts/twice\.cuh"):
        compiler.cubins([fill(write_sources(tmp_path / "computed", **{"fill.cu": source}))], TARGET)


def test_the_sources_are_read_once_and_all_at_once(root, tmp_path):
    compiler.fingerprint(Program(root, "spill", "", 1024, 0), TARGET)
    write_sources(root, **{"parts/twice.cuh": "// upgraded"})
    untouched = write_sources(tmp_path / "untouched")
    assert compiler.fingerprint(fill(root), TARGET) == compiler.fingerprint(fill(untouched), TARGET)


DAMAGE = {
    "truncated": lambda entry, other: entry[:-1],
    "emptied": lambda entry, other: b"",
    "zeroed": lambda entry, other: bytes(len(entry)),
    "one bit flipped": lambda entry, other: entry[:500] + bytes([entry[500] ^ 1]) + entry[501:],
    "overwritten by another entry": lambda entry, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(root, compiles, entries, damage):
    programs = [fill(root, 1), fill(root, 2)]
    expected = compiler.cubins(programs, TARGET)
    victim, other = entries()
    whole = victim.read_bytes()
    victim.write_bytes(DAMAGE[damage](whole, other.read_bytes()))
    assert compiler.cubins(programs, TARGET) == expected
    assert (len(compiles), victim.read_bytes()) == (3, whole)


def test_an_entry_that_cannot_be_replaced_is_kept_in_memory(root, compiles, entries):
    expected = compiler.cubins([fill(root)], TARGET)
    (entry,) = entries()
    entry.unlink()
    entry.mkdir()
    assert [compiler.cubins([fill(root)], TARGET) for _ in range(2)] == [expected] * 2
    assert (len(compiles), entries()) == (2, [entry])


def test_a_user_with_no_home_compiles_once(root, compiles, monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    for name in ("ANYATTN_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Path, "home", no_home)
    monkeypatch.setattr(cache, "_unwritten", {})
    assert compiler.cubins([fill(root)], TARGET) == compiler.cubins([fill(root)], TARGET)
    assert (cache.folder(), len(compiles)) == (None, 1)


@pytest.mark.parametrize(
    ("platform", "variable", "expected"),
    [
        ("linux", None, "home/.cache/anyattn"),
        ("linux", "XDG_CACHE_HOME", "set/anyattn"),
        ("win32", None, "home/AppData/Local/anyattn"),
        ("win32", "LOCALAPPDATA", "set/anyattn"),
        ("darwin", None, "home/Library/Caches/anyattn"),
        ("win32", "ANYATTN_CACHE_DIR", "set"),
    ],
)
def test_where_the_cache_lies(monkeypatch, platform, variable, expected):
    for name in ("ANYATTN_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, "set" if name == variable else "")
    with monkeypatch.context() as pretence:
        pretence.setattr(Path, "home", lambda: Path("home"))
        pretence.setattr(sys, "platform", platform)
        folder = cache.folder()
    assert folder == Path(expected)


@pytest.mark.slow
def test_eight_processes_start_cold_at_once(root, tmp_path, compiles, entries):
    results, _ = run_children(tmp_path, root, 8, dict(os.environ))
    assert len(entries()) == 2
    assert b"".join(compiler.cubins([fill(root, 1), fill(root, 2)], TARGET)) == results[0]
    assert compiles == []
    assert results == [fresh_cubins(root)] * 8


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="lays out a Linux wheel")
def test_a_bare_machine_with_a_read_only_home_and_an_awkward_path(tmp_path, monkeypatch):
    home = tmp_path / "Zoë Müller's home"
    root = write_sources(home / "kernels à la carte")
    found, libraries = nvrtc.find(), home / "site packages/torch/lib"
    libraries.mkdir(parents=True)
    for file in (found.library, found.builtins):
        shutil.copy(file, libraries)
    (home / ".cache").touch()  # permissions do not stop root, but a file in the folder's place does
    before = sorted(home.rglob("*"))
    home.chmod(0o500)
    monkeypatch.delenv("_ANYATTN_BOUNDED_WAITS", raising=False)
    environment = {"HOME": str(home), "PATH": "", "PYTHONDONTWRITEBYTECODE": "1"}
    try:
        results, library = run_children(tmp_path, root, 1, environment, libraries.parent)
        assert sorted(home.rglob("*")) == before
    finally:
        home.chmod(0o700)
        shutil.rmtree(libraries)
    assert library == ascii(str(libraries / found.library.name))
    assert results == [fresh_cubins(root)]
