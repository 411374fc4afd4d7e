"""The examples run, and show what they claim to. That of xformers is in the tests of `anyattn run`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend

from anyattn.cli.shapes import Shape
from anyattn.hosts._compare import trials
from emulator import CARDS, EmulatedDevice
from support.pretrained import load

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed_by(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_patch_and_audit(printed_by):
    printed = printed_by("patch_and_audit.py")
    assert "float32 mask" in printed
    assert "need_weights=True" in printed


@pytest.mark.slow
def test_transformers_generate(printed_by):
    transformers = pytest.importorskip("transformers")
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        load(kind, "openai-community/gpt2")
    printed = printed_by("transformers_generate.py")
    assert "three, four" in printed
    assert "Tuesday, Wednesday" in printed
    assert "modeling_gpt2.py" in printed


def test_qat(printed_by):
    first, *_, served = (float(line.split()[-1]) for line in printed_by("qat.py").splitlines())
    assert served < 0.7 * first


def test_diffusers_apply(printed_by):
    pytest.importorskip("diffusers")
    assert "transformer_wan.py" in printed_by("diffusers_apply.py")


@pytest.mark.slow
def test_compare(printed_by, monkeypatch, tmp_path):
    pipeline = pytest.importorskip("diffusers").DDIMPipeline
    load(pipeline, "google/ddpm-cifar10-32")
    sample = pipeline.__call__
    # One step and no repeats, which is all that the test can afford.
    monkeypatch.setattr(pipeline, "__call__", lambda pipe, **_: sample(pipe, num_inference_steps=1))
    monkeypatch.setattr(trials, "_SHORT_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    printed = printed_by("compare.py")
    assert "tolerance 0.05" in printed
    for complaint in ("failed", "differ", "no attention reached"):
        assert complaint not in printed
    assert (tmp_path / "compare.png").stat().st_size > 0


@pytest.mark.slow
def test_the_benchmark_of_paged_calls_at_a_toy_size():
    script = Path(__file__).parents[1] / "benchmarks/paged.py"
    done = subprocess.run([sys.executable, script, "--cpu", "--rounds=1"], capture_output=True, text=True, check=False)
    assert "0 of 6 failed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_the_benchmark_of_turings_tiles_at_a_toy_size(capsys):
    benchmark = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/turing.py"))
    shape, device = Shape.of(1, 2, 130, 128, "fp16"), EmulatedDevice(CARDS["7.5"])
    status = benchmark["report"](shape, torch.device("cpu"), device, SDPBackend.MATH)
    printed = capsys.readouterr().out
    assert "128x64, 8 warps" in printed
    assert "Every result is right" in printed
    assert status == 1, "the emulator cannot reach the floor"


@pytest.mark.slow
def test_the_benchmark_of_whole_steps_at_a_toy_size(printed_by, monkeypatch):
    pytest.importorskip("diffusers")
    monkeypatch.setattr(sys, "argv", ["steps.py", "--tiny", "--json", "--precision", "fp8"])
    reports = [json.loads(line) for line in printed_by("../benchmarks/steps.py").splitlines()]
    assert [report["model"].split()[0] for report in reports] == ["wan-1.3b", "wan-14b", "cogvideox", "flux"]
    for report in reports:
        assert report["rows"][1]["attention_share"] > 0
        assert report["rows"][1]["error"] < 0.05
