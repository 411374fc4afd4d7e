"""`anyattn run`, in real processes."""

import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import anyattn

VIT = Path(__file__).parents[1] / "examples/xformers_vit.py"
RUN = (sys.executable, "-m", "anyattn", "run")


@pytest.fixture
def folder(tmp_path):
    """It is the working folder, and its `packages` are on the path."""
    (tmp_path / "a földer/packages").mkdir(parents=True)
    return tmp_path / "a földer"


def options(folder, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ANYATTN_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(anyattn.__file__).parents[1]), str(folder / "packages")])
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
    ],
)
def test_wrong_usage(folder, arguments, message):
    done = finish(folder, *RUN, *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_users_own_sitecustomize_and_settings_are_kept(folder):
    write(folder / "packages/sitecustomize.py", "mark = 'theirs'")
    write(folder / "shows.py", "import sys; print(sys.modules['sitecustomize'].mark)")
    done = finish(folder, *RUN, "shows.py", ANYATTN_PRECISION="int8", ANYATTN_ROUTE="torch")
    assert done.stdout == "theirs\n"
    assert done.stderr.endswith("precision int8, route torch\n")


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
    assert done.stdout.startswith("xFormers 0.0.32.post2+anyattn")


@pytest.mark.skipif(sys.platform == "win32", reason="its interpreters are not links")
def test_a_child_whose_python_lacks_anyattn_runs_and_says_so(folder):
    venv.create(folder / "bare", symlinks=True)
    child = "subprocess.run(['bare/bin/python', '-c', 'print(6 * 7)'], env={'PYTHONPATH': site})"
    write(folder / "parent.py", f"import os, subprocess\nsite = os.environ['PYTHONPATH'].split(':')[0]\n{child}")
    done = finish(folder, *RUN, "parent.py")
    assert done.stdout == "42\n"
    assert done.stderr.endswith("which runs without it\n")
