"""`ANYATTN_JIT_DUMP`, with real NVRTC."""

import os
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import anyattn
from anyattn._jit import compiler, dump, nvrtc
from anyattn._jit.program import KernelError, OutOfMemory
from anyattn._routes.cuda.steps import clear
from support.tiny_kernel import SOURCES, TARGET, fill, fresh_cubins, run_children, write_sources

pytestmark = [
    pytest.mark.skipif(not nvrtc.find(), reason="needs NVRTC"),
    pytest.mark.usefixtures("entries"),
    pytest.mark.filterwarnings("error:anyattn"),
]

FILES = {"fill.cu", "parts/twice.cuh", "config.cuh", "flags.txt", "ptxas.log", "fill.cubin"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "not yet there" / "Zoë's dump"
    monkeypatch.setenv("ANYATTN_JIT_DUMP", str(folder))
    monkeypatch.setattr(dump, "_warned", set())
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cache_without_a_dump(monkeypatch, programs):
    with monkeypatch.context() as unset:
        unset.delenv("ANYATTN_JIT_DUMP")
        return compiler.cubins(programs, TARGET)


def assert_two_whole_dumps(folder, root):
    dumps = sorted(map(files_in, folder.iterdir()), key=lambda files: files["config.cuh"])
    assert [set(files) for files in dumps] == [FILES] * 2
    assert b"".join(files["fill.cubin"] for files in dumps) == fresh_cubins(root)
    assert all(b"registers" in files["ptxas.log"] for files in dumps)


@pytest.mark.parametrize("cached", [False, True], ids=["cold", "cached"])
def test_what_is_dumped(tmp_path, monkeypatch, folder, compiles, cached):
    program = fill(write_sources(tmp_path / "kernels", **{"parts/unrelated.cuh": ""}))
    if cached:
        cache_without_a_dump(monkeypatch, [program])
        compiles.clear()
    (cubin,) = compiler.cubins([program], TARGET)
    (own,) = folder.iterdir()
    assert own.name == f"fill-sm_80-{compiler.fingerprint(program, TARGET)[:12]}"
    files = files_in(own)
    assert set(files) == FILES
    assert all(files[name] == (program.root / name).read_bytes() for name in SOURCES.keys() & FILES)
    assert (files["config.cuh"], files["fill.cubin"]) == (b"#define VALUE 1", cubin)
    assert re.search(rb"Used \d+ registers", files["ptxas.log"])
    assert compiles == ["fill.cu"]


@pytest.mark.parametrize("kernel", ["tiny", "the library's"])
def test_the_dumped_sources_compile_to_the_dumped_cubin(root, folder, kernel):
    program = fill(root) if kernel == "tiny" else clear.PROGRAM
    compiler.cubins([program], TARGET)
    (files,) = map(files_in, folder.iterdir())
    headers = {name: text for name, text in files.items() if name.endswith(".cuh")}
    flags = files["flags.txt"].decode().splitlines()
    cubin, _ = nvrtc.compile_source(nvrtc.find(), f"{program.name}.cu", files[program.path], headers, flags)
    assert cubin == files[f"{program.name}.cubin"]


def test_each_configuration_and_target_has_its_own_folder(root, folder):
    for target in ("sm_80", "sm_90a"):
        compiler.cubins([fill(root, 1), fill(root, 2), fill(root, 1)], target)
    assert sorted(own.name.split("-")[1] for own in folder.iterdir()) == ["sm_80", "sm_80", "sm_90a", "sm_90a"]


def test_a_second_dump_compiles_nothing_and_replaces_only_what_is_missing(root, folder, compiles):
    compiler.cubins([fill(root)], TARGET)
    (own,) = folder.iterdir()
    (own / "fill.cu").write_bytes(b"// annotated")
    before = files_in(own)
    (own / "parts/twice.cuh").unlink()
    compiler.cubins([fill(root)], TARGET)
    assert (files_in(own), compiles) == (before, ["fill.cu"])


@pytest.mark.parametrize("value", [None, ""])
def test_unset_it_does_nothing(root, monkeypatch, compiles, value):
    monkeypatch.delenv("ANYATTN_JIT_DUMP", raising=False)
    if value is not None:
        monkeypatch.setenv("ANYATTN_JIT_DUMP", value)
    monkeypatch.setattr(dump, "write", lambda *_: pytest.fail("dumped"))
    assert compiler.cubins([fill(root)], TARGET) == compiler.cubins([fill(root)], TARGET)
    assert compiles == ["fill.cu"]


@pytest.mark.parametrize("given", ["here/dump", "~/here/dump"])
def test_relative_paths_and_the_home_folder(root, tmp_path, monkeypatch, given):
    monkeypatch.chdir(root if given.startswith("~") else tmp_path)
    for name, value in (("ANYATTN_JIT_DUMP", given), ("HOME", tmp_path), ("USERPROFILE", tmp_path)):
        monkeypatch.setenv(name, str(value))
    compiler.cubins([fill(root, 1), fill(root, 2)], TARGET)
    assert_two_whole_dumps(tmp_path / "here/dump", root)


def test_threads_dump_at_once(root, folder):
    everyone = threading.Barrier(4, timeout=60)

    def work(_):
        everyone.wait()
        return b"".join(compiler.cubins([fill(root, 1), fill(root, 2)], TARGET))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(4))) == {fresh_cubins(root)}
    assert_two_whole_dumps(folder, root)


@pytest.mark.slow
def test_processes_dump_at_once(root, folder, tmp_path):
    run_children(tmp_path, root, 4, os.environ | {"PYTHONWARNINGS": "error:anyattn"})
    assert_two_whole_dumps(folder, root)


def test_losing_a_race_as_on_windows_is_no_failure(root, folder, monkeypatch):
    def refuse(temporary, path):
        path.write_bytes(temporary.read_bytes())
        raise PermissionError("the file is in use by another process")

    monkeypatch.setattr(Path, "replace", refuse)
    compiler.cubins([fill(root, 1), fill(root, 2)], TARGET)
    assert_two_whole_dumps(folder, root)


def test_an_unwritable_folder_warns_once_and_costs_no_compile(root, folder, monkeypatch, compiles):
    programs = [fill(root, 1), fill(root, 2)]
    expected = cache_without_a_dump(monkeypatch, programs)
    folder.parent.touch()  # Permissions do not stop root, but a file in the folder's place does.
    with warnings.catch_warnings(record=True) as caught, anyattn.settings(strict=True):
        warnings.simplefilter("always")
        assert [compiler.cubins(programs, TARGET) for _ in range(2)] == [expected] * 2
    (warning,) = caught
    assert warning.category is RuntimeWarning
    assert all(word in str(warning.message) for word in ("ANYATTN_JIT_DUMP", str(folder)))
    assert len(compiles) == 2


def test_a_cached_kernel_is_loaded_even_if_its_log_cannot_be_made(root, folder, monkeypatch):
    def fail(*_):
        raise OutOfMemory("out of memory")

    expected = cache_without_a_dump(monkeypatch, [fill(root)])
    monkeypatch.setattr(compiler, "compile_source", fail)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert compiler.cubins([fill(root)], TARGET) == expected
    assert [set(files_in(own)) for own in folder.iterdir()] == [FILES - {"ptxas.log"}]


@pytest.mark.parametrize("how", ["cubins", "spill_bytes"])
def test_a_kernel_that_does_not_compile_is_dumped_with_its_error(root, folder, compiles, how):
    program = fill(root, "undeclared")
    with pytest.raises(KernelError, match="undeclared") as caught:
        getattr(compiler, how)([program] if how == "cubins" else program, TARGET)
    (files,) = map(files_in, folder.iterdir())
    assert set(files) == FILES - {"ptxas.log", "fill.cubin"} | {"error.log"}
    assert (files["config.cuh"], files["error.log"].decode()) == (b"#define VALUE undeclared", str(caught.value))
    assert compiles == ["fill.cu"]


def test_a_later_success_replaces_the_error(root, folder, monkeypatch):
    def fail(*_):
        raise OutOfMemory("out of memory")

    with monkeypatch.context() as no_memory:
        no_memory.setattr(compiler, "compile_source", fail)
        with pytest.raises(OutOfMemory):
            compiler.cubins([fill(root, 1), fill(root, 2)], TARGET)
    assert [files_in(own)["error.log"] for own in folder.iterdir()] == [b"out of memory"] * 2
    compiler.cubins([fill(root, 1), fill(root, 2)], TARGET)
    assert_two_whole_dumps(folder, root)


def test_an_unwritable_folder_does_not_hide_the_compilers_error(root, folder, compiles):
    folder.parent.touch()
    with pytest.warns(RuntimeWarning, match="ANYATTN_JIT_DUMP"), pytest.raises(KernelError, match="undeclared"):
        compiler.cubins([fill(root, "undeclared")], TARGET)
