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


def check_generate_batch(*arguments):
    paths = [str(Path(anyattn.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", driver.__name__, *arguments]
    tests = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True, check=False, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]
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
