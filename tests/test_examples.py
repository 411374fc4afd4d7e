"""The examples run, and show what they claim to. That of xformers is in the tests of `anyattn run`."""

import runpy
from pathlib import Path

import pytest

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
