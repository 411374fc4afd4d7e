"""A real FastVideo on the stand-in, with the checkout's own fastvideo_kernel as the installed original.

`FASTVIDEO_DIR` names the checkout, and `FASTVIDEO_PYTHON` a Python that can import it, if this one cannot.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("FASTVIDEO_DIR"), reason="FASTVIDEO_DIR names no FastVideo checkout"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    checkout = Path(os.environ["FASTVIDEO_DIR"]).resolve()
    paths = (PROJECT / "src", checkout, checkout / "fastvideo-kernel/python", PROJECT / "tests")
    python = Path(os.environ.get("FASTVIDEO_PYTHON", sys.executable)).absolute()
    done = subprocess.run(
        [python, "-m", "support.fastvideo_driver"],
        cwd=tmp_path_factory.mktemp("fastvideo"),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    log, found, seen = done.stdout.partition("\nSEEN ")
    assert found, log
    return {**json.loads(seen.splitlines()[0]), "log": log}


def test_a_spawned_worker_finds_the_stand_in(run):
    assert run["available"]
    assert run["module"].startswith("anyattn.")
    for complaint in ("comes after", "falling back to the Triton"):
        assert complaint not in run["log"]


@pytest.mark.parametrize(
    "case", ["vsa 64", "vsa 256", "vsa bf16", "h3 64", "h3 256", "h3 sm100a", "qat", "qat causal", "qat infer"]
)
def test_its_backends_give_the_references_output_and_gradients(run, case):
    assert all(error < (0.01 if "bf16" in case else 1e-5) for error in run[case]), run[case]
