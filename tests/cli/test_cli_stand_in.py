"""`anyattn stand-in`, in a virtual environment of each test's own."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import _anyattn_site
from _anyattn_site.projects import PROJECTS
from anyattn.cli import lasting, main, rivals
from anyattn.hosts.stand_ins import NAMES, enabled
from support import standing_in

SOURCES = Path(_anyattn_site.__file__).parents[1]
WHO_SERVES = """
import importlib.util, sys
specs = [importlib.util.find_spec(name) for name in sys.argv[1:]]
print(*("none" if spec is None else "ours" if hasattr(spec.loader, "is_stand_in") else "theirs" for spec in specs))
"""
# Users have files of this form, so each release must go on running and reading it.
KEPT_FILE = r"""# Stand-ins of anyattn. Change them with `anyattn stand-in`, or delete this file.
import sys; exec("try: import _anyattn_site\nexcept ImportError: pass\nelse: _anyattn_site.enable('flash_attn_2', force=False)")
import sys; exec("try: import _anyattn_site\nexcept ImportError: pass\nelse: _anyattn_site.enable('xformers', force=True)")
"""  # noqa: E501


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.site = next(folder.glob("[Ll]ib/**/site-packages"))
        self.file = self.site / "anyattn-stand-ins.pth"

    def python(self, *arguments, **variables):
        python = self.folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        clean = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "ANYATTN_"))}
        command = [python, *arguments]
        return subprocess.run(command, env=clean | variables, capture_output=True, text=True, check=False)

    def output(self, *arguments, **variables):
        done = self.python(*arguments, **variables)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    def command(self, *flags, **variables):
        return self.output("-m", "anyattn", "stand-in", *flags, **variables)

    def who_serves(self, *packages):
        return self.output("-I", "-c", WHO_SERVES, *packages)

    def install_original(self, package):
        (self.site / package).mkdir()
        (self.site / package / "__init__.py").touch()


@pytest.fixture
def environment(tmp_path):
    """anyattn is in it as an editable install is. It has no torch."""
    venv.create(tmp_path / "venv", symlinks=sys.platform != "win32")
    made = Environment(tmp_path / "venv")
    (made.site / "__editable__.anyattn.pth").write_text(str(SOURCES))
    return made


def test_every_stand_in_can_last():
    assert tuple(PROJECTS) == NAMES


def test_install_list_and_remove(environment):
    assert environment.command().startswith("No stand-in is installed")
    environment.command("--install", "XFormers", "--force")
    listed = environment.command("--install", "flash_attn_2").splitlines()
    assert [line.split() for line in listed[1:]] == [["flash_attn_2", "on"], ["xformers", "on", "(--force)"]]
    assert environment.file.read_text() == KEPT_FILE
    asked = ("flash_attn_2_cuda", "flash_attn", "flash_attn_interface", "xformers", "sageattention")
    assert environment.who_serves(*asked) == "ours ours none ours none"

    environment.command("--remove", "xformers")
    assert environment.who_serves("flash_attn", "xformers") == "ours none"
    assert (
        "xformers was not installed" in environment.python("-m", "anyattn", "stand-in", "--remove", "xformers").stderr
    )
    environment.command("--remove")
    assert [path.name for path in environment.site.iterdir()] == ["__editable__.anyattn.pth"]


def test_it_yields_to_an_original_that_comes_later_unless_forced(environment):
    environment.file.write_text(KEPT_FILE)
    (environment.site / "flash_attn/cute").mkdir(parents=True)  # FlashAttention 4 has no `flash_attn/__init__.py`.
    assert environment.who_serves("flash_attn") == "ours"
    (environment.site / "flash_attn/__init__.py").touch()
    environment.install_original("xformers")
    assert environment.who_serves("flash_attn", "flash_attn_2_cuda", "xformers") == "theirs none ours"
    versions = "import importlib.metadata as m; print([d.name for d in m.distributions() if '+' in d.version])"
    assert environment.output("-c", versions) == "['xformers']"
    states = [each["state"] for each in json.loads(environment.command("--json"))["stand_ins"]]
    assert states == ["off, since an original is installed", "on, in place of the installed original"]
    asked = "import anyattn; anyattn.stand_in('flash_attn_2')\n" + WHO_SERVES
    assert environment.output("-c", asked, "flash_attn") == "ours"


def test_the_flash_stand_ins_replace_each_other_and_yield_whole(environment):
    environment.command("--install", "flash_attn_2")
    assert "flash_attn_2" not in environment.command("--install", "flash_attn")
    assert environment.who_serves("flash_attn_interface", "flash_attn") == "ours ours"
    environment.install_original("flash_attn")
    assert environment.who_serves("flash_attn_interface", "flash_attn") == "none theirs"


def test_other_programs_load_next_to_nothing_and_installers_see_nothing(environment):
    loaded = "import sys; print(*sys.modules)"
    before = set(environment.output("-c", loaded).split())
    environment.file.write_text(KEPT_FILE)
    assert set(environment.output("-c", loaded).split()) - before <= {
        "__future__",
        "_anyattn_site",
        "_anyattn_site.projects",
    }
    listing = f"""
import importlib.metadata as m, importlib.util, sys
m.entry_points()
assert importlib.util.find_spec("xformers")
print(m.version("flash_attn"), sum("+anyattn" in each.version for each in m.distributions()))
print(list(m.distributions(path=[{str(environment.site)!r}])), "anyattn" in sys.modules)
"""
    assert environment.output("-c", listing).split() == ["2.8.4+anyattn", "2", "[]", "False"]


def test_it_is_harmless_without_anyattn_and_with_a_later_releases_names(environment):
    environment.file.write_text(KEPT_FILE.replace("xformers", "newer"))
    assert "unknown to this release" in environment.command("--install", "sageattn3")
    assert environment.who_serves("newer", "sageattn3") == "none ours"
    (environment.site / "__editable__.anyattn.pth").unlink()
    assert environment.who_serves("flash_attn") == "none"


def test_a_program_goes_on_if_anyattn_fails_to_import(environment):
    environment.file.write_text(KEPT_FILE)
    program = "try: import xformers\nexcept ModuleNotFoundError: print('without')"
    done = environment.python("-c", program, ANYATTN_PRECISION="fp7")
    assert done.stdout.strip() == "without"
    assert "the stand-in for xformers cannot load: ValueError" in done.stderr


def test_a_clone_that_is_not_installed_is_found_even_after_a_move(environment, tmp_path):
    (environment.site / "__editable__.anyattn.pth").unlink()
    clone = shutil.copytree(SOURCES, tmp_path / "Zoë's clone", ignore=shutil.ignore_patterns("_kernels", "_routes"))
    environment.command("--install", "sageattention", PYTHONPATH=str(clone))
    assert environment.file.read_bytes().isascii()
    (tmp_path / "moved").mkdir()
    for folder in (clone, environment.folder):
        folder.rename(tmp_path / "moved" / folder.name)
    assert Environment(tmp_path / "moved/venv").who_serves("sageattention") == "ours"


@pytest.mark.slow
def test_an_isolated_process_attends(environment):
    import torch

    (environment.site / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    environment.file.write_text(KEPT_FILE)
    program = """
import torch
from flash_attn import flash_attn_func
q, v = torch.zeros(1, 2, 1, 8), torch.tensor([1.0, 3.0]).view(1, 2, 1, 1).expand(1, 2, 1, 8)
print(flash_attn_func(q, q, v, causal=True)[0, :, 0, 0].tolist())
"""
    assert environment.output("-I", "-c", program) == "[1.0, 2.0]"


@pytest.fixture
def file(tmp_path, monkeypatch):
    """For the command in this process: a file in a folder that Python does not read."""
    monkeypatch.setattr(lasting, "path", lambda: tmp_path / "anyattn-stand-ins.pth")
    return lasting.path()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--force"], "--force goes with --install"),
        (["--install", "sage"], "invalid choice"),
        (["--install", "xformers", "--remove"], "not allowed with"),
        (["--install", "flash_attn", "flash_attn_2"], "only one of them"),
    ],
)
def test_wrong_usage(file, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["stand-in", *flags])
    assert message in capsys.readouterr().err
    assert not file.exists()


@pytest.mark.parametrize("before", [None, KEPT_FILE])
def test_a_file_that_python_would_not_run_is_taken_back(file, capsys, before):
    if before:
        file.write_text(before)
    assert main(["stand-in", "--install", "sageattn3"]) == 1
    assert "import site" in capsys.readouterr().err
    assert [path.read_text() for path in file.parent.iterdir()] == ([before] if before else [])


def test_a_folder_that_cannot_be_written_is_reported(file, capsys):
    file.parent.rmdir()
    assert main(["stand-in", "--install", "sageattn3"]) == 1
    assert str(file.parent) in capsys.readouterr().err


def test_info_lists_them(file, capsys):
    file.write_text(KEPT_FILE)
    assert main(["info", "--device", "cpu"]) == 0
    assert "\nstand-in flash_attn_2: " in capsys.readouterr().out


@pytest.mark.parametrize("first", ["flash_attn.layers.rotary", "flash_attn_2_cuda", "flash_attn_interface"])
def test_the_first_import_turns_the_whole_stand_in_on(first):
    with standing_in.undone():
        _anyattn_site.enable("flash_attn", force=True)
        assert enabled() == []
        importlib.import_module(first)
        assert (enabled(), _anyattn_site.hooks()) == (["flash_attn"], [])
        assert importlib.import_module("flash_attn.bert_padding").pad_input.__module__.startswith("anyattn.")


def test_a_program_may_load_it_by_hand():
    with standing_in.undone():
        _anyattn_site.enable("sageattention", force=True)
        spec = importlib.util.find_spec("sageattention")
        loader = spec.loader
        module = sys.modules["sageattention"] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        assert module.sageattn.__module__.startswith("anyattn.")


def test_bench_does_not_take_one_for_a_rival():
    with standing_in.undone():
        theirs = rivals.load("sageattention")
        _anyattn_site.enable("sageattention", force=True)
        assert (rivals.load("sageattention") is None) == (theirs is None)
