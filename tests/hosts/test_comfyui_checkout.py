"""The repository as a node of a real ComfyUI, started once with `--use-sage-attention`.

`COMFYUI_DIR` names the checkout, and `COMFYUI_PYTHON` a Python that has its requirements, if this one does not.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("COMFYUI_DIR"), reason="COMFYUI_DIR names no ComfyUI checkout"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    node = base / "custom_nodes/anyattn"
    for name in ("src", "example_workflows"):
        shutil.copytree(PROJECT / name, node / name, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("__init__.py", "prestartup_script.py", "pyproject.toml"):
        shutil.copy(PROJECT / name, node)
    (base / "models/checkpoints").mkdir(parents=True)
    (base / "models/checkpoints/sd_xl_base_1.0.safetensors").touch()

    python = os.environ.get("COMFYUI_PYTHON", sys.executable)
    headless = ["--cpu", "--quick-test-for-ci", "--disable-api-nodes", "--database-url", "sqlite:///:memory:"]
    done = subprocess.run(
        [
            python,
            PROJECT / "tests/support/comfyui_driver.py",
            *headless,
            "--base-directory",
            base,
            "--use-sage-attention",
        ],
        cwd=os.environ["COMFYUI_DIR"],
        env={**os.environ, "ANYATTN_STAND_IN": "sageattn3", "PYTHONPATH": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    log, found, seen = done.stdout.partition("\nSEEN ")
    assert found, log
    return {**json.loads(seen.splitlines()[0]), "log": log, "node": node}


def test_it_loads_from_the_clone_and_before_torch(run):
    assert Path(run["folder"]) == run["node"].resolve()
    assert run["name"] == "anyattn"
    assert "anyattn stands in for sageattention, sageattn3" in run["log"]
    # ComfyUI only logs these, and goes on.
    for complaint in (f"FAILED): {run['node']}", "Torch already imported", "Error running sage", "Unable to parse"):
        assert complaint not in run["log"]


@pytest.mark.parametrize("mask", ["none", "bool", "3-D", "4-D"])
@pytest.mark.parametrize(("way", "precision"), [("node", "int8"), ("flag", "fp8")])
def test_its_attention_module_calls_anyattn(run, way, precision, mask):
    seen = run["masks"][f"{way} {mask}"]
    assert seen["asked"] == [precision]
    assert seen["error"] < 1e-5


def test_a_sampler_keeps_the_chosen_steps_exact_and_compiles_once_for_each_precision(run):
    seen = run["sampling"]
    # Each step has a self-attention and a cross-attention.
    assert seen["asked"] == seen["asked compiled"] == ["exact"] * 2 + ["int8"] * 4 + ["exact"] * 4
    assert max(seen["errors"]) < 1e-4
    assert seen["graphs"] == 2


def test_the_example_workflow_is_valid_and_its_report_is_shown(run):
    seen = run["example"]
    assert (seen["valid"], seen["faults"]) == (True, {})
    for part in ("NVRTC", "Stand-ins: sageattention, sageattn3", "Sampler 1", "Sampler 2", "CrossAttention.forward"):
        assert part in seen["shown"]
