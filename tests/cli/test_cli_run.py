"""`anyattn run`, in real processes."""

import json
import os
import py_compile
import shutil
import signal
import subprocess
import sys
import venv
import zipapp
from pathlib import Path

import pytest

import anyattn

VIT = Path(__file__).parents[2] / "examples/xformers_vit.py"
SOURCES = Path(anyattn.__file__).parents[1]
RUN = (sys.executable, "-m", "anyattn", "run")


@pytest.fixture
def folder(tmp_path):
    """It is the working folder, and its `packages` are on the path."""
    (tmp_path / "a földer/packages").mkdir(parents=True)
    return tmp_path / "a földer"


def options(folder, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ANYATTN_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(SOURCES), str(folder / "packages")])
    return {"cwd": folder, "env": environment | variables, "text": True}


def finish(folder, *command, stdin="", **variables):
    return subprocess.run(command, input=stdin, capture_output=True, check=False, **options(folder, **variables))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


SEES = """
import json, sys
print(json.dumps([__name__, sys.argv, sys.path, input(), "torch" in sys.modules]))
sys.exit(7)
"""


@pytest.mark.parametrize("program", [["sees.py"], ["-m", "sees"]])
@pytest.mark.parametrize("arguments", [["--audit", "-m", "a b", "--", "--help", ""], ["--", "--precision", "x"]])
def test_the_program_sees_what_python_would_show_it(folder, program, arguments):
    write(folder / "sees.py", SEES)
    plain = finish(folder, sys.executable, *program, *arguments, stdin="typed")
    done = finish(folder, *RUN, "--precision", "fp8", "--stand-in", "sageattn3", *program, *arguments, stdin="typed")
    assert (done.returncode, json.loads(done.stdout)) == (7, json.loads(plain.stdout))
    assert done.stderr == f"anyattn {anyattn.__version__}: torch patched, precision fp8, standing in for sageattn3\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize(("sent", "status"), [("SIGTERM", 9), ("SIGINT", -2), ("SIGHUP", -1)])
def test_signals_reach_the_program(folder, sent, status):
    handlers = "signal(SIGTERM, lambda *_: exit(9)); signal(SIGINT, default_int_handler); signal(SIGHUP, SIG_DFL)"
    write(folder / "waits.py", f"from signal import *\nimport time\n{handlers}\nprint(flush=True)\ntime.sleep(30)")
    with subprocess.Popen([*RUN, "waits.py"], stdout=subprocess.PIPE, **options(folder)) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, sent))
        assert process.wait() == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--stand-in", "sage", "x.py"], "sageattention"),
        (["--tau", "nan", "x.py"], "'nan' is not a number"),
        (["--tolerance", "1", "x.py"], "tolerance is 1.0; it must be"),
        (["python", "a.py"], "leave out 'python'"),
        (["Python3.12.exe", "-m", "a"], "`Python3.12.exe -m anyattn run`"),
        (["--audit", sys.executable, "a.py"], "takes the place of `python`"),
        (["torchrun", "a.py"], "use `-m torch.distributed.run`"),
    ],
)
def test_wrong_usage(folder, arguments, message):
    for name in ("torchrun", "torchrun.exe"):
        write(folder / "bin" / name, "")
        (folder / "bin" / name).chmod(0o755)
    done = finish(folder, *RUN, *arguments, PATH=os.pathsep.join([str(folder / "bin"), os.environ["PATH"]]))
    assert done.returncode == 2
    assert message in done.stderr
    assert "patched" not in done.stderr


@pytest.mark.parametrize("file", ["python", "python/__main__.py"])
def test_a_program_may_be_called_python(folder, file):
    write(folder / file, "print('ran')")
    assert finish(folder, *RUN, "python").stdout == "ran\n"


@pytest.mark.parametrize("value", ["", ":", ":{}", "{}:", "{}::packages"])
def test_empty_entries_of_pythonpath_keep_their_meaning(folder, value):
    write(folder / "scripts/shows.py", "import sys; print(ascii(sys.path))")
    value = value.replace(":", os.pathsep).format(SOURCES)
    plain = finish(folder, sys.executable, "scripts/shows.py", PYTHONPATH=value)
    assert finish(folder, *RUN, "scripts/shows.py", PYTHONPATH=value).stdout == plain.stdout != ""


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere a status has 8 bits")
@pytest.mark.parametrize("status", [0xC0000005, 0x80000000, 0xFFFFFFFF, 256])
def test_all_32_bits_of_an_exit_status_come_through(folder, status):
    write(folder / "dies.py", f"import ctypes; ctypes.windll.kernel32.ExitProcess(ctypes.c_uint({status}))")
    assert finish(folder, *RUN, "dies.py").returncode == status


@pytest.mark.slow
def test_the_program_prints_its_audit_even_if_it_made_no_call(folder):
    write(folder / "idle.py", "import os, torch; print(os.getpid())")
    done = finish(folder, *RUN, "--audit", "idle.py")
    assert f"audit of process {done.stdout}" in done.stderr


def embed(folder, *lines):
    """A Python whose path is fixed by a `._pth` file, as in ComfyUI's portable build."""
    home, real = folder / "embedded", Path(sys._base_executable).resolve()
    home.mkdir()
    if sys.platform == "win32":
        python = Path(shutil.copy(real, home / "python.exe"))
        for library in (*real.parent.glob("*.dll"), *real.parent.glob("Library/bin/*.dll")):  # the second is conda's
            shutil.copy(library, home)
    elif sys.version_info >= (3, 11):
        python = home / "python"
        python.symlink_to(real)
    else:
        pytest.skip("before Python 3.11, only Windows reads a ._pth file")
    write(home / "python._pth", "\n".join([str(SOURCES), *filter(None, sys.path[1:]), *lines]))
    return [python, "-s"]


def hide_our_sitecustomize(folder):
    """A Python whose `.pth` file imports a sitecustomize of its own."""
    venv.create(folder / "other", symlinks=sys.platform != "win32")
    (packages,) = (folder / "other").glob("[Ll]ib/**/site-packages")
    write(packages / "own/sitecustomize.py", "")
    write(packages / "own.pth", f"import sys; sys.path.insert(0, {str(packages / 'own')!a})")
    return [folder / "other" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")]


WITHOUT_OUR_SITECUSTOMIZE = {
    "embedded": embed,
    "embedded with site": lambda folder: embed(folder, "import site"),
    "another comes first": hide_our_sitecustomize,
}
SEES_MORE = """
names = sorted(globals())
import atexit, json, sys
main = lambda: vars(sys.modules["__main__"]) is globals()
file, spec, loader = __file__, __spec__ and __spec__.name, type(__loader__).__name__
atexit.register(lambda: print(json.dumps([names, file, spec, loader, main(), sys.argv, sys.path, sys.flags])))
sys.exit(int(input()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", WITHOUT_OUR_SITECUSTOMIZE)
def test_without_our_sitecustomize_the_program_still_sees_what_python_would_show_it(folder, kind):
    python = WITHOUT_OUR_SITECUSTOMIZE[kind](folder)
    write(folder / "app/__main__.py", SEES_MORE)
    zipapp.create_archive(folder / "app", folder / "app.pyz")
    py_compile.compile(folder / "app/__main__.py", folder / "compiled.pyc")
    for program in (["app/__main__.py"], ["app"], ["app.pyz"], ["compiled.pyc"], ["-m", "app"], ["absent.py"]):
        plain = finish(folder, *python, *program, "--", "a b", stdin="7")
        done = finish(folder, *python, *RUN[1:], *program, "--", "a b", stdin="7")
        assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout), done.stderr
        assert done.returncode == 7 or program == ["absent.py"] or "No module named app" in plain.stderr
        assert "only those of `multiprocessing` are patched" in done.stderr


FAMILY = """
import multiprocessing, anyattn, sageattention, torch
from torch.nn.functional import scaled_dot_product_attention

def work():
    scaled_dot_product_attention(*torch.randn(3, 1, 2, 11, 8))
    print(anyattn.settings().__enter__().precision, sageattention.__version__.split("+")[1], flush=True)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
    work()
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["embedded", "-I"])
def test_a_python_that_ignores_pythonpath_is_patched_and_so_are_its_workers(folder, kind):
    write(folder / "family.py", FAMILY)
    python = embed(folder) if kind == "embedded" else [sys.executable, kind]
    done = finish(folder, *python, *RUN[1:], "--precision=INT8", "--stand-in=SageAttention", "--audit", "family.py")
    assert done.stdout.splitlines() == ["int8 anyattn"] * 2, done.stderr
    assert [line.split()[3] for line in done.stderr.splitlines() if " in work " in line] == ["1x2x11x8"] * 2


def test_where_the_program_could_not_import_anyattn_it_is_not_run(folder):
    venv.create(folder / "bare", symlinks=sys.platform != "win32")
    python = folder / "bare" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    write(folder / "program.py", "print('ran')")
    done = finish(SOURCES, python, *RUN[1:], folder / "program.py", PYTHONPATH="")
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot import anyattn" in done.stderr
    assert "patched" not in done.stderr


def test_the_users_own_sitecustomize_and_settings_are_kept(folder):
    write(folder / "packages/sitecustomize.py", "mark = 'theirs'")
    write(folder / "shows.py", "import sys; print(sys.modules['sitecustomize'].mark)")
    done = finish(folder, *RUN, "shows.py", ANYATTN_PRECISION="int8", ANYATTN_ROUTE="torch")
    assert done.stdout == "theirs\n"
    assert done.stderr.endswith("precision int8, route torch\n")


SHOWS_TOLERANCE = """
import subprocess, sys, anyattn
print(anyattn.settings().__enter__().tolerance, flush=True)
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""


@pytest.mark.parametrize(
    ("flags", "want", "said"),
    [
        ([], 0.1, "exact, tolerance 0.1"),
        (["--precision", "exact"], 0.0, "exact"),
        (["--precision", "fp8", "--tolerance", "0"], 0.0, "fp8"),
        (["--precision", "exact", "--tolerance", "0.05"], 0.05, "exact, tolerance 0.05"),
    ],
)
def test_the_tolerance_reaches_the_program_and_its_children(folder, flags, want, said):
    write(folder / "shows.py", SHOWS_TOLERANCE)
    done = finish(folder, *RUN, *flags, "shows.py", ANYATTN_TOLERANCE="0.1")
    assert (done.stdout, done.stderr.partition("precision ")[2]) == (f"{want}\n" * 2, f"{said}\n")


LONG = """
import anyattn, torch
tensors = torch.randn(3, 1, 1, 12288, 8)
output = torch.nn.functional.scaled_dot_product_attention(*tensors)
print(torch.equal(output, anyattn.sparse.adaptive_attention(*tensors, tau=2.5)))
"""


@pytest.mark.slow
def test_tau_reaches_the_program(folder):
    write(folder / "long.py", LONG)
    done = finish(folder, *RUN, "--tau", "2.5", "long.py")
    assert (done.stdout, done.stderr.partition("exact, ")[2]) == ("True\n", "tau 2.5\n")


WORKER = """
import importlib.util, multiprocessing, os

def work(first):
    # Asking for torch does not import it, and one of anyattn's own modules may be the first that does.
    importlib.util.find_spec("torch")
    importlib.import_module(first)
    import anyattn, sageattention, torch
    from torch.nn.functional import scaled_dot_product_attention

    scaled_dot_product_attention(*torch.randn(3, 1, 2, 11, 8))
    print(first, anyattn.settings().__enter__().precision, sageattention.__version__.split("+")[1], flush=True)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work, args=("sageattention",))
    child.start()
    child.join()
    work("torch")
"""


@pytest.mark.slow
def test_the_workers_of_torchrun_and_their_children_get_the_same(folder):
    write(folder / "worker.py", WORKER)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
    done = finish(folder, *RUN, "--precision=int8", "--stand-in=sageattention", "--audit", *torchrun, "worker.py")
    assert done.stdout.splitlines() == ["sageattention int8 anyattn", "torch int8 anyattn"], done.stderr
    assert [line.split()[3] for line in done.stderr.splitlines() if " in work " in line] == ["1x2x11x8"] * 2


BY_HAND = """
import torch
unbind = torch.unbind

def memory_efficient_attention(query, key, value, attn_bias):
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[3] ** -0.5
    image = torch.arange(5).repeat_interleave(torch.tensor([64, 64, 16, 16, 16])).to(query.device)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(image != image[:, None], -1e30).softmax(3), value)

class fmha:
    class BlockDiagonalMask:
        def from_tensor_list(tensors):
            return fmha.BlockDiagonalMask, torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]

        def split(tokens):
            return tokens[0, :128].view(2, 64, -1), tokens[0, 128:].view(3, 16, -1)
"""


@pytest.mark.slow
def test_a_vit_runs_unchanged_with_a_broken_xformers_installed(folder):
    xformers = folder / "packages/xformers"
    write(xformers / "__init__.py", "")
    write(xformers / "ops/__init__.py", BY_HAND)
    expected = finish(folder, sys.executable, "-B", VIT).stdout.split()[1::2]
    write(xformers / "__init__.py", "raise OSError('_C.so: undefined symbol')")
    write(folder / "packages/xformers-0.0.22.dist-info/METADATA", "Name: xformers\nVersion: 0.0.22\n")

    done = finish(folder, *RUN, "--stand-in", "xformers", "--audit", VIT)
    assert done.returncode == 0, done.stderr
    assert list(map(float, done.stdout.split()[1::2])) == pytest.approx(list(map(float, expected)), rel=1e-4)
    assert "float32 packed gradients" in done.stderr


@pytest.mark.slow
def test_xformers_info(folder):
    done = finish(folder, *RUN, "--stand-in", "xformers", "-m", "xformers.info")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("xFormers 0.0.33.post2+anyattn")


@pytest.mark.skipif(sys.platform == "win32", reason="its interpreters are not links")
def test_a_child_whose_python_lacks_anyattn_runs_and_says_so(folder):
    venv.create(folder / "bare", symlinks=True)
    child = "subprocess.run(['bare/bin/python', '-c', 'print(6 * 7)'], env={'PYTHONPATH': site})"
    write(folder / "parent.py", f"import os, subprocess\nsite = os.environ['PYTHONPATH'].split(':')[0]\n{child}")
    done = finish(folder, *RUN, "parent.py")
    assert done.stdout == "42\n"
    assert done.stderr.endswith("which runs without it\n")
