"""The repository as a node of a real ComfyUI, started once headless with `--use-sage-attention`, and once as a server.

`COMFYUI_DIR` names the checkout, and `COMFYUI_PYTHON` a Python that has its requirements, rich and timm, if this one
does not.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support.comfyui_server import PROJECT, SUPPORT, install, serving, start

EXAMPLES = PROJECT / "example_workflows"
SMALL = {"width": 128, "height": 128}
NO_CALL = "saw no attention call"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("COMFYUI_DIR"), reason="COMFYUI_DIR names no ComfyUI checkout"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    node, flags = install(base), ["--quick-test-for-ci", "--use-sage-attention"]
    with start(SUPPORT / "comfyui_driver.py", base, flags, subprocess.PIPE, ANYATTN_STAND_IN="sageattn3") as process:
        log, found, seen = process.communicate()[0].partition("\nSEEN ")
    assert found, log
    return {**json.loads(seen.splitlines()[0]), "log": log, "node": node}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("comfyui"), "--use-pytorch-cross-attention") as server:
        yield server


def report(outputs):
    return outputs["AnyattnReport"]["text"][0]


def calls(text, caller):
    return sum(map(int, re.findall(rf"in {caller}\.forward .* float32 +torch exact \S+ +(\d+)", text)))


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


def test_the_image_workflow_runs_and_its_report_never_repeats_a_run(server):
    prompt = server.load(EXAMPLES / "text_to_image.json")
    prompt["EmptyLatentImage"] |= SMALL
    outputs = server.run(prompt)
    assert len(outputs["SaveImage"]["images"]) == 1
    assert calls(report(outputs), "CrossAttention") == 2 * 20
    for part in ("Sampler 1: fp8", "Worst blocks by error: middle", "Worst steps by error", "NVRTC", "Stand-ins: none"):
        assert part in report(outputs)
    assert NO_CALL not in report(outputs)

    assert report(server.run(prompt)).startswith("Nothing has run")

    prompt["KSampler"]["steps"] = 3
    prompt["KSampler 2"] = prompt["KSampler"] | {"latent_image": ["KSampler", 0]}
    prompt["AnyattnReport"]["samples"] = ["KSampler 2", 0]
    text = report(server.run(prompt))
    assert re.findall(r"Sampler (\d)", text) == ["1", "2"]
    assert calls(text, "CrossAttention") == 2 * 2 * 3


def test_the_video_workflow_runs(server):
    prompt = server.load(EXAMPLES / "text_to_video.json")
    prompt["EmptyHunyuanLatentVideo"] |= SMALL | {"length": 5}
    outputs = server.run(prompt)
    assert outputs["SaveAnimatedWEBP"]["animated"] == [True]
    assert report(outputs).startswith("Sampler 1: fp8, tolerance 0.05")
    assert calls(report(outputs), "WanSelfAttention") == 2 * 30


def test_the_compare_workflow_gives_a_row_and_a_picture_for_torch_and_each_option(server):
    prompt = server.load(EXAMPLES / "compare.json")
    prompt["EmptyLatentImage"] |= SMALL
    prompt["AnyattnCompare"] |= {"steps": 2, "options": "int8\nfp8 0.05"}
    outputs = server.run(prompt)
    rows = re.findall(r"^(\w.*?)(?: \[1\])?  .*\dx .* 0% +inf", outputs["AnyattnCompare"]["text"][0], re.MULTILINE)
    assert rows == ["torch", "int8", "fp8, tolerance 0.05"]
    assert len(outputs["PreviewImage"]["images"]) == 3


def test_compared_videos_follow_one_another(server):
    prompt = server.load(EXAMPLES / "text_to_video.json")
    prompt["EmptyHunyuanLatentVideo"] |= SMALL | {"length": 5}
    prompt["AnyattnCompare"] = prompt.pop("KSampler") | {"steps": 2, "options": "int8"}
    prompt["VAEDecode"]["samples"] = prompt["AnyattnReport"]["samples"] = ["AnyattnCompare", 0]
    prompt["PreviewImage"] = {"images": ["VAEDecode", 0]}
    assert len(server.run(prompt)["PreviewImage"]["images"]) == 2 * 5


def test_a_workflow_of_an_earlier_release_keeps_its_values_and_runs(server):
    prompt = server.load(SUPPORT / "comfyui_saved_by_2f78fd5.json")
    saved = {"precision": "fp8", "exact_first_steps": 1, "exact_last_steps": 1, "audit": "calls"}
    assert prompt["AnyattnPatch"] == {"model": ["CheckpointLoaderSimple", 0], **saved}
    prompt["EmptyLatentImage"] |= SMALL
    outputs = server.run(prompt)
    assert calls(report(outputs), "CrossAttention") == 2 * 20
    assert outputs["PreviewAny"]["text"] == [report(outputs)]


def test_the_switch_reaches_a_vit_in_each_run(server):
    prompt = {
        "EmptyImage": SMALL | {"batch_size": 1, "color": 0},
        "AnyattnEverywhere": {"precision": "fp16", "tolerance": 0, "audit": "calls", "value": ["EmptyImage", 0]},
        "TinyViT": {"image": ["AnyattnEverywhere", 0]},
        "AnyattnReport": {"after": ["TinyViT", 0]},
    }
    for _ in range(2):
        before = len(server.log())
        text = report(server.run(prompt))
        assert "patched (fp16) until this run ends" in server.log()[before:]
        assert text.startswith("Whole process: fp16")
        assert calls(text, "Attention") == 2


def test_a_model_that_bypasses_the_override_gets_a_warning_whose_remedy_lasts_for_one_run(server):
    prompt = server.load(EXAMPLES / "text_to_image.json")
    prompt = {"TinyHunyuan3D": {}} | {name: prompt[name] for name in ("AnyattnPatch", "KSampler", "AnyattnReport")}
    prompt["AnyattnPatch"]["model"] = ["TinyHunyuan3D", 0]
    condition, latent = ["TinyHunyuan3D", 1], ["TinyHunyuan3D", 2]
    prompt["KSampler"] |= {"positive": condition, "negative": condition, "latent_image": latent, "steps": 2}

    text = report(server.run(prompt | {"AnyattnEverywhere": {"precision": "int8", "tolerance": 0, "audit": "calls"}}))
    assert "node is on" in " ".join(text.split())
    assert re.match(r"Whole process: int8.*2x2x33x32.*Sampler 1", text, re.DOTALL)

    prompt["KSampler"]["seed"], before = 1, len(server.log())
    text = report(server.run(prompt))
    assert 'Add the "anyattn everywhere" node' in " ".join(text.split())
    assert "No call reached anyattn" in text
    assert "--use-pytorch-cross-attention" not in text
    assert f"anyattn: The anyattn node {NO_CALL}" in server.log()[before:]


def test_the_command_node_runs_each_time(server):
    for _ in range(2):
        before = len(server.log())
        text = server.run({"AnyattnCommand": {"command": "verify"}})["AnyattnCommand"]["text"][0]
        assert "exit status" not in text
        assert "checks passed" in text
        assert "checks passed" in server.log()[before:]
