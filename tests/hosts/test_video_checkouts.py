"""The real attention modules of Wan and of radial attention on the stand-ins.

`WAN_DIR` names a checkout of Wan2.1, and `RADIAL_ATTENTION_DIR` one of radial-attention.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def seen_by(driver, variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no checkout")
    done = subprocess.run(
        [sys.executable, "-m", f"support.{driver}", os.environ[variable]],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(PROJECT / "src"), str(PROJECT / "tests")])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    log, found, seen = done.stdout.partition("\nSEEN ")
    assert found, log
    return json.loads(seen.splitlines()[0])


@pytest.fixture(scope="module")
def wan():
    return seen_by("wan_driver", "WAN_DIR")


@pytest.fixture(scope="module")
def radial():
    return seen_by("radial_driver", "RADIAL_ATTENTION_DIR")


@pytest.mark.parametrize("case", ["self", "window", "text", "image", "causal"])
def test_wans_modules_give_the_references_output(wan, case):
    assert wan["versions"] == [True, False]
    assert wan[case] < 4e-3  # Wan attends in bf16.


@pytest.mark.parametrize("case", ["wan sm90", "hunyuan sm89", "dense"])
def test_radial_attention_gives_the_references_output(radial, case):
    assert radial[case]["error"] < 1e-3
    assert (radial[case]["density"] < 0.9) == (case != "dense")


@pytest.mark.parametrize("case", ["wan sm89", "hunyuan sm90"])
def test_the_masks_that_radial_attention_cuts_in_half_are_refused(radial, case):
    """It slices them as if their tiles were 128 x 128, and the original reads past the end of what is left."""
    assert "mask_id has shape (1, 2, 24, 2" in radial[case]["refusal"]
