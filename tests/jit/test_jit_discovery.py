"""Finding NVRTC in mock installations, made of empty files with the real names."""

import os

import pytest
import torch

from anyattn._jit import discovery, nvrtc

LINUX_12 = ("libnvrtc.so.12", "libnvrtc-builtins.so.12.8")
LINUX_13 = ("libnvrtc.so.13", "libnvrtc-builtins.so.13.0")
WINDOWS_12 = ("nvrtc64_120_0.dll", "nvrtc-builtins64_128.dll")
WINDOWS_13 = ("nvrtc64_130_0.dll", "nvrtc-builtins64_130.dll")
VERSIONS = {LINUX_12: (12, 8), LINUX_13: (13, 0), WINDOWS_12: (12, 8), WINDOWS_13: (13, 0)}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "Zoë's [new] PC"


def install(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()


def search(root, windows=False, torch_major=None, **environment):
    machine = discovery.Machine(windows, [root / "site"], [root / "env"], environment, [root / "usr"])
    return list(discovery.search(machine, torch_major))


@pytest.mark.parametrize(
    ("folder", "names", "origin"),
    [
        ("site/nvidia/cuda_nvrtc/lib", LINUX_12, "wheel"),
        ("site/nvidia/cu13/lib", LINUX_13, "wheel"),
        ("env/lib", LINUX_12, "conda"),
        ("env/targets/x86_64-linux/lib", LINUX_13, "conda"),
        ("env/targets/sbsa-linux/lib", LINUX_13, "conda"),
        ("usr", LINUX_12, "system"),
        ("site/torch/lib", WINDOWS_12, "torch"),
        ("site/torch/lib", WINDOWS_13, "torch"),
        ("site/nvidia/cuda_nvrtc/bin", WINDOWS_12, "wheel"),
        ("site/nvidia/cu13/bin/x86_64", WINDOWS_13, "wheel"),
        ("env/Library/bin", WINDOWS_12, "conda"),
        ("env/Library/bin/x64", WINDOWS_13, "conda"),
    ],
)
def test_each_kind_of_installation_is_found(root, folder, names, origin):
    install(root / folder, names)
    install(root / "env/conda-meta", ["history"])
    windows = names[0].endswith(".dll")
    assert search(root, windows) == [
        discovery.Nvrtc(VERSIONS[names], *(root / folder / name for name in names), origin)
    ]
    assert search(root, not windows) == []


@pytest.mark.parametrize(
    ("variable", "inner", "names"),
    [
        ("CONDA_PREFIX", "lib", LINUX_12),
        ("CUDA_HOME", "lib64", LINUX_13),
        ("LD_LIBRARY_PATH", "", LINUX_12),
        ("CONDA_PREFIX", "Library/bin", WINDOWS_12),
        ("CUDA_PATH", "bin", WINDOWS_12),
        ("CUDA_PATH", "bin/x64", WINDOWS_13),
        ("PATH", "", WINDOWS_13),
    ],
)
def test_the_environment_leads_to_other_copies(root, variable, inner, names):
    install(root / "elsewhere" / inner, names)
    windows = names[0].endswith(".dll")
    assert search(root, windows) == []
    (found,) = search(root, windows, **{variable: os.pathsep.join([str(root / "gone"), str(root / "elsewhere")])})
    assert found.library == root / "elsewhere" / inner / names[0]


def test_an_empty_variable_does_not_mean_the_working_folder(root, monkeypatch):
    install(root / "downloads", LINUX_12)
    monkeypatch.chdir(root / "downloads")
    assert search(root, LD_LIBRARY_PATH=os.pathsep) == []


@pytest.mark.parametrize(("torch_major", "order"), [(12, [12, 13]), (13, [13, 12]), (None, [13, 12])])
def test_the_major_version_of_torch_comes_first(root, torch_major, order):
    install(root / "site/nvidia/cuda_nvrtc/lib", LINUX_12)
    install(root / "site/nvidia/cu13/lib", LINUX_13)
    assert [found.version[0] for found in search(root, torch_major=torch_major)] == order


def test_the_copy_that_came_with_torch_precedes_a_newer_toolkit(root):
    install(root / "site/torch/lib", WINDOWS_12)
    install(root / "toolkit/bin", ["nvrtc64_120_0.dll", "nvrtc-builtins64_129.dll"])
    found = search(root, windows=True, torch_major=12, CUDA_PATH=str(root / "toolkit"))
    assert [(each.origin, each.version) for each in found] == [("torch", (12, 8)), ("system", (12, 9))]


@pytest.mark.parametrize(
    "names",
    [
        ["libnvrtc.so.12"],
        ["libnvrtc-builtins.so.12.8"],
        ["libnvrtc.so.12", "libnvrtc-builtins.so.13.0"],
        ["libnvrtc.alt.so.12", "libcaffe2_nvrtc.so", "libnvrtc-builtins.so.12.8"],
        ["libnvrtc.so.12", "libnvrtc-builtins.alt.so.12.8"],
        ["libnvrtc.so.11", "libnvrtc.so.11.2", "libnvrtc-builtins.so.11.8"],
        ["nvrtc64_120_0.alt.dll", "caffe2_nvrtc.dll", "nvrtc-builtins64_128.dll"],
        ["nvrtc64_112_0.dll", "nvrtc-builtins64_118.dll"],
    ],
    ids=" ".join,
)
def test_halves_lookalikes_and_old_versions_are_passed_over(root, names):
    install(root / "site/torch/lib", names)
    assert search(root, windows=names[0].endswith(".dll")) == []


def test_a_companion_left_by_an_upgrade_does_not_set_the_version(root):
    install(root / "site/torch/lib", ["nvrtc64_130_0.dll", "nvrtc-builtins64_139.dll", "nvrtc-builtins64_1310.dll"])
    assert [found.version for found in search(root, windows=True)] == [(13, 10)]


@pytest.mark.skipif(os.name == "nt", reason="makes symbolic links")
def test_the_links_of_conda_count_once_and_a_dangling_one_not_at_all(root):
    real, links = root / "env/targets/x86_64-linux/lib", root / "env/lib"
    install(real, LINUX_12)
    install(links, [])
    for name in (*LINUX_12, *LINUX_13):
        (links / name).symlink_to(real / name)
    assert [found.library for found in search(root)] == [links / LINUX_12[0]]


@pytest.mark.parametrize(("platform", "names"), [("linux", LINUX_13), ("win32", WINDOWS_13)])
def test_this_machine_looks_beside_torch_first(root, monkeypatch, platform, names):
    for packages in ("site", "other"):
        install(root / packages / "torch/lib", names)
    monkeypatch.syspath_prepend(root / "other")
    with monkeypatch.context() as pretence:
        pretence.setattr("sys.platform", platform)
        machine = discovery.this_machine(root / "site/torch")
    folders = [found.library.parent for found in discovery.search(machine, 13)]
    assert folders[:2] == [root / "site/torch/lib", root / "other/torch/lib"]


@pytest.mark.parametrize(
    ("cuda", "package"),
    [("11.8", "nvidia-cuda-nvrtc-cu12"), ("12.8", "nvidia-cuda-nvrtc-cu12"), ("13.0", "nvidia-cuda-nvrtc")],
)
def test_the_remedy_names_the_package_that_suits_torch(monkeypatch, cuda, package):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert f"`pip install {package}`" in nvrtc.remedy()
