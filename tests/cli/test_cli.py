"""The command line itself, and `anyattn info`."""

import contextlib
import io
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import anyattn
from anyattn._core.choice import why_no_kernels
from anyattn._jit import cache, devices, nvrtc
from anyattn._jit.discovery import Nvrtc
from anyattn._spec.archs import Card
from anyattn._spec.precisions import PRECISIONS
from anyattn.cli import main
from anyattn.cli.arguments import make_parser

H100 = Card("Mock H100", (9, 0), 132, (13, 0))
RTX_4090 = Card("Mock RTX 4090", (8, 9), 128, (12, 8))
GTX_1660 = Card("Mock GTX 1660", (7, 5), 22, (12, 8))
T4 = Card("Mock T4", (7, 5), 40, (12, 8))


@pytest.fixture
def install(monkeypatch):
    """Makes the machine seem to have these GPUs."""

    def install(*cards):
        def device_for(device):
            return SimpleNamespace(card=cards[device.index], driver_version=13010) if device.type == "cuda" else None

        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)  # So torch is not asked about them.
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(devices, "device_for", device_for)

    return install


@pytest.fixture
def info(capsys):
    def info(*flags):
        """The text and the JSON."""
        assert main(["info", *flags]) == 0
        text = capsys.readouterr().out
        assert main(["info", "--json", *flags]) == 0
        return text, json.loads(capsys.readouterr().out)

    return info


def test_help_imports_neither_torch_nor_rich():
    command = [sys.executable, "-X", "importtime", "-m", "anyattn", "bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--shape" in done.stdout
    assert "anyattn.cli.arguments" in imported
    assert not imported & {"torch", "rich"}


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"anyattn {anyattn.__version__}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("bench --shape 2x24x4096", "batch x heads"),
        ("bench --shape 2x0x64x64", "positive"),
        ("bench --rounds -1", "positive"),
        ("bench --shape 1x6x64x64 --key-heads 4", "does not divide"),
        ("bench --prec int8", "unrecognized"),
        ("info --device cuda:99", "choose from"),
        ("verify --device cpu --route wgmma", "wgmma cannot be verified"),
        ("verify --device cpu --precision exact fp8", "fp8 cannot be verified"),
    ],
)
def test_wrong_usage_is_explained(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "run --precision FP8 --stand-in xFormers a.py",
        "verify --precision Exact INT8 --route MMA --dtype BF16",
        "bench --precision FP4 --route WGMMA --dtype FP16 --preset SDXL --rival SageAttention",
        "tune --dtype FP32",
    ],
)
def test_names_are_taken_in_any_case(line):
    assert make_parser().parse_args(line.split()) == make_parser().parse_args(line.lower().split())


def test_info_without_a_gpu_or_a_compiler(install, info, monkeypatch):
    install()
    monkeypatch.setattr(nvrtc, "find", lambda: None)
    text, facts = info()
    assert (facts["device"], facts["cards"], facts["nvrtc"]) == ("cpu", [], None)
    assert facts["versions"]["torch"] == torch.__version__
    assert {cell["route"] for row in facts["features"].values() for cell in row.values()} == {"torch"}
    assert nvrtc.remedy() in text
    assert text.isascii()


@pytest.mark.parametrize(
    ("cuda", "cards", "remedy"),
    [(None, [], "install a CUDA build"), ("12.8", [], "the driver runs CUDA 12.8"), ("12.8", [H100], "--device cpu")],
)
def test_info_on_the_cpu_says_how_to_get_a_gpu(install, info, monkeypatch, cuda, cards, remedy):
    install(*cards)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    text, facts = info("--device", "cpu")
    assert remedy in facts["no_kernels"]
    assert f"[1] {facts['no_kernels']}" in text


def test_info_says_where_the_compiler_is(info, monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "find", lambda: Nvrtc((12, 8), tmp_path / "compiler", tmp_path / "builtins", "conda"))
    text, facts = info()
    assert facts["nvrtc"] == {"version": "12.8", "library": str(tmp_path / "compiler"), "origin": "conda"}
    assert f"12.8 at {tmp_path / 'compiler'} (conda)" in text


def test_info_counts_the_cache(info, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "new"))
    assert info()[1]["cache"] == {"folder": str(tmp_path / "new"), "writable": True, "entries": 0, "bytes": 0}
    cache.write("kernel", bytes(1000))
    stored = info()[1]["cache"]
    assert stored["entries"] == 1
    assert stored["bytes"] >= 1000


def test_info_prints_a_path_that_the_code_page_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "Łukasz"))
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as file:
        assert main(["info"]) == 0
    assert rb"\u0141ukasz" in file.buffer.getvalue()


def test_info_reports_a_cache_that_cannot_be_written(info, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    text, facts = info()
    assert not facts["cache"]["writable"]
    assert "cannot be written" in text


@pytest.mark.parametrize(("device", "route"), [("cuda", "wgmma"), ("cuda:1", "mma")])
def test_info_tabulates_the_chosen_card(install, info, device, route):
    install(H100, RTX_4090)
    text, facts = info("--device", device)
    assert [(card["target"], card["driver_cuda"]) for card in facts["cards"]] == [("sm_90a", "13.1"), ("sm_89", "13.1")]
    assert facts["no_kernels"] is None
    assert tuple(facts["features"]["bool mask"]) == tuple(PRECISIONS)
    assert facts["features"]["bool mask"]["fp8"] == {"route": route, "precision": "fp8", "gap": None}
    assert "dropout_p=0" in facts["features"]["dropout"]["int8"]["gap"]["remedy"]
    for row in ("paged", "dropout", "gradients", "gradients of a mask", "gradients, size 256"):
        assert facts["features"][row]["int8"]["gap"]["reason"].endswith("in exact precision")
    assert facts["features"]["paged"]["exact"] == {"route": route, "precision": "exact", "gap": None}
    for gap in filter(None, (cell["gap"] for row in facts["features"].values() for cell in row.values())):
        assert f"{gap['reason']}\n    Remedy: {gap['remedy']}" in text


def test_info_says_which_cards_have_fp4(install, info):
    install(Card("Mock RTX 5090", (12, 0), 170, (12, 8)), RTX_4090)
    features = info()[1]["features"]
    for row in ("bf16 inputs", "fp32 inputs", "bool mask", "blocks", "packed", "head size 64"):
        assert features[row]["fp4"] == {"route": "mma", "precision": "fp4", "gap": None}
    older = info("--device", "cuda:1")[1]["features"]
    for cell, why in ((features["head size 256"]["fp4"], "up to 128"), (older["bf16 inputs"]["fp4"], "12.0 or 12.1")):
        assert cell["precision"] == "fp8"
        assert why in cell["gap"]["reason"]


def test_info_says_what_turing_lacks(install, info):
    install(T4)
    text, facts = info()
    assert "kernels for sm_75" in text
    assert facts["features"]["window"]["int8"] == {"route": "mma", "precision": "int8", "gap": None}
    assert "do not compute gradients" in facts["features"]["gradients, window"]["exact"]["gap"]["reason"]


def test_info_says_how_to_force_a_kernel_that_is_not_chosen(install, info):
    install(RTX_4090)
    cell = info()[1]["features"]["bf16 inputs"]["exact"]
    assert cell["route"] == "torch"
    assert "ANYATTN_ROUTE=mma" in cell["gap"]["remedy"]


@pytest.mark.parametrize(
    "card", [GTX_1660, Card("Mock H100", (9, 0), 132, None), Card("Mock MI300", (9, 4), 304, None, rocm=True)]
)
def test_info_says_why_a_card_gets_no_kernels(install, info, card):
    install(card)
    text, facts = info()
    assert {cell["gap"]["reason"] for row in facts["features"].values() for cell in row.values()} == {
        why_no_kernels(card)
    }
    assert f"no kernels: {why_no_kernels(card)}" in text
