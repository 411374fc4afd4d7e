"""transformers' `generate_batch` on the flash_attn stand-in.

Without a network, set ANYATTN_TEST_LLAMA to a folder that holds a small pretrained Llama.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import anyattn
from support import continuous_batching_driver as driver
from support import pretrained

LLAMA = os.environ.get("ANYATTN_TEST_LLAMA", "HuggingFaceTB/SmolLM2-135M-Instruct")
NEAR_TIE = 0.1
"""In logits. Those of an fp16 model are rounded to 1/64 or 1/32."""

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def run_python(*arguments):
    paths = [str(Path(anyattn.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *arguments]
    tests = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True, check=False, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]
    return done


def check_generate_batch(*arguments):
    done = run_python("-m", driver.__name__, *arguments)
    report = json.loads(done.stdout.splitlines()[-1])

    assert [len(tokens) for tokens in report["found"]] == [driver.NEW_TOKENS] * len(driver.PROMPTS), done.stderr[-5000:]
    assert max(report["gaps"]) < NEAR_TIE
    assert sum(found == wanted for found, wanted in zip(report["found"], report["wanted"], strict=True)) >= 3
    assert report["padding_rows"] > 0
    assert report["written"] > 0
    assert report["written_elsewhere"] == 0
    return report


def test_a_tiny_llama_with_a_block_table_and_padding_rows():
    pytest.importorskip("transformers", minversion="5.27")  # Some earlier ones need psutil on the CPU.
    check_generate_batch("cpu", "flash_attention_2")


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3"])
def test_a_pretrained_llama_in_cuda_graphs(implementation):
    pretrained.load(transformers.AutoConfig, LLAMA)
    report = check_generate_batch("cuda", implementation, LLAMA)
    assert report["steps"] > report["host_steps"], "no graph was replayed"


@pytest.mark.gpu
@pytest.mark.parametrize("batching", ["async", "sync"])
def test_a_step_waits_for_the_stream_that_fills_its_inputs(batching, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Streams that share a queue cannot overtake each other.
    pretrained.load(transformers.AutoConfig, LLAMA)
    check_generate_batch("cuda", "flash_attention_2", LLAMA, batching)


IMPORT = "import transformers.generation.continuous_batching.input_outputs as host"
TURN_ON, LASTING = "anyattn.stand_in('flash_attn_2')", "_anyattn_site.enable('flash_attn', True); import flash_attn"


@pytest.mark.parametrize("steps", [(TURN_ON, IMPORT), (IMPORT, TURN_ON), (IMPORT, LASTING)])
def test_the_waits_are_added_whichever_is_imported_first(steps):
    methods = "host.ContinuousBatchingIOs.get_model_kwargs, host.ContinuousBatchingAsyncIOs.reset"
    run_python("-c", "; ".join(["import anyattn, _anyattn_site", *steps, f"[m.orders_streams for m in ({methods})]"]))
