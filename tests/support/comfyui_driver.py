"""Starts the ComfyUI in the current folder headless, uses the nodes as a workflow would, and prints what it saw.

It runs in ComfyUI's own environment, which may have neither pytest nor anyattn. Its arguments are ComfyUI's.
"""

# ruff: noqa: E402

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

import nodes
import server
from comfy.ldm.modules import attention as host
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_config.config_parser import extract_node_configuration

import anyattn
from anyattn._core import runner_cache
from anyattn._core.ops import attention

STEPS = 5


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


def load():
    """The small UNet of `comfyui_tiny.py`, its text encoder and its VAE."""
    return nodes.CheckpointLoaderSimple().load_checkpoint(ckpt_name="any")


def patch(model, *inputs):
    return nodes.NODE_CLASS_MAPPINGS["AnyattnPatch"]().patch(model, *inputs)[0]


def masks():
    """ComfyUI's module with and without the node, against its own torch attention."""
    torch.manual_seed(0)
    module = host.CrossAttention(32, heads=2, dim_head=16, operations=torch.nn)
    x, seen = torch.randn(2, 12, 32), {}
    with_node = patch(load()[0], "int8").model_options["transformer_options"]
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
    model, encoder, _ = load()
    text, latent = nodes.CLIPTextEncode().encode(encoder, "a cliff")[0], {"samples": torch.zeros(1, 4, 64, 64)}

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


def main():
    server.PromptServer.instance.last_prompt_id = None  # The worker that would set it is not started.
    folder = Path(anyattn.__file__).parents[2]
    seen = {"folder": str(folder), "name": extract_node_configuration(folder).tool_comfy.display_name}
    with torch.inference_mode():
        seen |= {"masks": masks(), "sampling": sampling()}
    print(f"\nSEEN {json.dumps(seen)}", flush=True)


main()
