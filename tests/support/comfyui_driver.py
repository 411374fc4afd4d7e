"""Starts the ComfyUI in the current folder headless, uses the nodes as a workflow would, and prints what it saw.

It runs in ComfyUI's own environment, which may have neither pytest nor anyattn. Its arguments are ComfyUI's.
"""

# ruff: noqa: E402

import asyncio
import contextlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

sys.path[0] = str(Path.cwd())
with contextlib.suppress(SystemExit):
    runpy.run_path("main.py", run_name="__main__")

# isort: off
import torch

import comfy.model_patcher
import comfy.supported_models
import execution
import nodes
import server
from comfy.ldm.modules import attention as host
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_config.config_parser import extract_node_configuration

import anyattn
from anyattn._core import runner_cache
from anyattn._core.ops import attention

STEPS = 5


class TinyModel:
    """Stable Diffusion's UNet with one small transformer block and random weights, and inputs for it."""

    FUNCTION = "make"
    RETURN_TYPES = ("MODEL", "CONDITIONING", "LATENT")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def make(self):
        shape = {"in_channels": 4, "out_channels": 4, "model_channels": 32, "channel_mult": [1], "num_res_blocks": [1]}
        blocks = {"transformer_depth": [0], "transformer_depth_output": [0, 0], "transformer_depth_middle": 1}
        rest = {"image_size": 8, "context_dim": 16, "use_spatial_transformer": True, "legacy": False}
        config = comfy.supported_models.SD15({**shape, **blocks, **rest, "dtype": torch.float32})
        model, cpu = config.get_model({}), torch.device("cpu")
        torch.manual_seed(0)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        latent = {"samples": torch.zeros(1, 4, 8, 8)}
        return comfy.model_patcher.ModelPatcher(model, cpu, cpu), [[torch.randn(1, 7, 16), {}]], latent


@contextlib.contextmanager
def precisions():
    """The precision that each call asks for. On the CPU they all run exact, so no result would show it."""
    asked, real = [], attention.Attention.runner_for

    def runner_for(op, call, settings):
        runner = real(op, call, settings)
        return lambda tensors: asked.append(op.precision) or runner(tensors)

    runner_cache.clear()
    with mock.patch.object(attention.Attention, "runner_for", runner_for):
        yield asked
    runner_cache.clear()


def error(got, want):
    return float((got - want).norm() / want.norm())


def patch(model, *inputs):
    return nodes.NODE_CLASS_MAPPINGS["AnyattnPatch"]().patch(model, *inputs)[0]


def masks():
    """ComfyUI's module with and without the node, against its own torch attention."""
    torch.manual_seed(0)
    module = host.CrossAttention(32, heads=2, dim_head=16, operations=torch.nn)
    x, seen = torch.randn(2, 12, 32), {}
    with_node = patch(TinyModel().make()[0], "int8").model_options["transformer_options"]
    with_torch = {
        "optimized_attention_override": lambda _, *args, **kwargs: host.attention_pytorch(*args, **kwargs),
    }
    cases = {"none": None, "bool": torch.rand(12, 12) < 0.7, "3-D": torch.randn(2, 12, 12)}
    for name, mask in {**cases, "4-D": torch.randn(1, 2, 1, 12)}.items():
        want = module(x, mask=mask, transformer_options=with_torch)
        for way, options in (("node", with_node), ("flag", {})):
            with precisions() as asked:
                got = module(x, mask=mask, transformer_options=options)
            seen[f"{way} {name}"] = {"error": error(got, want), "asked": asked}
    return seen


def sampling():
    model, text, latent = TinyModel().make()

    def sample(model):
        return nodes.KSampler().sample(model, 0, STEPS, 2.0, "euler", "normal", text, text, latent)[0]["samples"]

    want, patched, graphs = sample(model), patch(model, "int8", 1, 2), []
    with precisions() as asked:
        got = sample(patched)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    block = "diffusion_model.middle_block.1.transformer_blocks.0"
    set_torch_compile_wrapper(patched, backend, fullgraph=True, keys=[block])
    with precisions() as asked_compiled:
        compiled = sample(patched)
    errors = [error(got, want), error(compiled, want)]
    return {"asked": asked, "asked compiled": asked_compiled, "errors": errors, "graphs": len(graphs)}


def prompt_of(workflow):
    """What the browser sends for a saved workflow."""
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        inputs, values = {each["name"]: sources[each["link"]] for each in node["inputs"]}, list(node["widgets_values"])
        kinds = nodes.NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES()
        for name, kind in (kinds["required"] | kinds.get("optional", {})).items():
            if name not in inputs and (values or name in kinds["required"]):
                inputs[name] = values.pop(0)
                if kind[-1].get("control_after_generate"):
                    values.pop(0)
        assert not values
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt


def example(folder):
    """The example is validated as it is, and then run on the tiny model, with two samplers."""
    prompt = prompt_of(json.loads((folder / "example_workflows/text_to_image.json").read_text()))
    ids = {node["class_type"]: number for number, node in prompt.items()}
    valid, _, _, faults = asyncio.run(execution.validate_prompt("saved", prompt, None))

    nodes.NODE_CLASS_MAPPINGS["TinyModel"] = TinyModel
    prompt = {ids[name]: prompt[ids[name]] for name in ("AnyattnPatch", "KSampler", "AnyattnReport")}
    prompt["tiny"] = {"class_type": "TinyModel", "inputs": {}}
    prompt[ids["AnyattnPatch"]]["inputs"]["model"] = ["tiny", 0]
    sampler = prompt[ids["KSampler"]]["inputs"]
    sampler.update(positive=["tiny", 1], negative=["tiny", 1], latent_image=["first", 0], steps=STEPS)
    prompt["first"] = {"class_type": "KSampler", "inputs": {**sampler, "latent_image": ["tiny", 2]}}
    executor = execution.PromptExecutor(server.PromptServer.instance)
    executor.execute(prompt, "tiny", {}, [ids["AnyattnReport"]])
    assert executor.success, executor.status_messages
    shown = executor.history_result["outputs"][ids["AnyattnReport"]]["text"][0]
    return {"valid": valid, "faults": faults, "shown": shown}


def main():
    server.PromptServer.instance.last_prompt_id = None  # The worker that would set it is not started.
    folder = Path(anyattn.__file__).parents[2]
    seen = {"folder": str(folder), "name": extract_node_configuration(folder).tool_comfy.display_name}
    with torch.inference_mode():
        seen |= {"masks": masks(), "sampling": sampling()}
    seen["example"] = example(folder)
    print(f"\nSEEN {json.dumps(seen)}", flush=True)


main()
