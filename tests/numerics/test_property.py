"""Seeded draws of shapes, strides and features, each held against float64.

A target draws a variant, which fixes its kernels, and then many cases that differ only in run-time values. Set
ANYATTN_TEST_SEED for other draws, and ANYATTN_TEST_CASE, as a failure prints it, to replay one case.
"""

import hashlib
import math
import os
import random

import pytest

from support.caller import Sweep
from support.random_cases import (
    REPLAY,
    SEED,
    describe,
    draw_case,
    draw_variant,
)
from support.targets import EVERY, POSED_75, cheap_shapes, gpu_kernels, kernels, on

GPU_CASES = 64
MOST_GPU_KERNELS, MOST_TURING_KERNELS = 200, 40
"""Budgets for compile time. Turing's targets have their own, since they share no kernel with the others."""


def counts(target):
    """How many variants a target draws, and how many cases for each."""
    if gpu_kernels(target):
        return (2 if target.place.route == "wgmma" else 1), GPU_CASES
    return (1, 4) if kernels(target) else (12, 3)


@pytest.fixture(scope="session")
def gpu_kernels_used(tmp_path_factory):
    """A folder with a file for each kernel, which all of a run's workers fill."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "gpu-kernels-used"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.mark.slow
@on(EVERY, where=cheap_shapes)
def test_drawn_cases(target, gpu_kernels_used):
    variants, cases = counts(target)
    with Sweep() as sweep:
        for variant_index in range(variants):
            variant = draw_variant(random.Random(f"{SEED} {target.name} {variant_index}"), target.largest_size)
            for case_index in range(cases):
                name = f"{variant_index}.{case_index}"
                if REPLAY not in (None, name):
                    continue
                draw = random.Random(f"{SEED} {target.name} {name}")
                target.generator.manual_seed(draw.getrandbits(32))
                arguments, keywords = draw_case(draw, target, variant)
                shown = [*map(describe, arguments), *(f"{key}={describe(value)}" for key, value in keywords.items())]
                replay = f"ANYATTN_TEST_SEED={SEED} ANYATTN_TEST_CASE={name} pytest -k 'drawn and {target.name}'"
                with sweep.case(f"{replay}\n  {', '.join(shown)}\n  "):
                    target.check(*arguments, **keywords)

    if gpu_kernels(target):
        group, most = ("turing", MOST_TURING_KERNELS) if target.place is POSED_75 else ("later", MOST_GPU_KERNELS)
        for program in set(target.programs):
            (gpu_kernels_used / f"{group}-{hashlib.sha256(repr(program).encode()).hexdigest()}").touch()
        used = len(list(gpu_kernels_used.glob(f"{group}-*")))
        assert used <= most, f"{used} kernels so far, {len(set(target.programs))} of them on this target"


def test_a_gpu_gets_thousands_of_cases():
    assert sum(math.prod(counts(target)) for target in EVERY if gpu_kernels(target)) >= 2000
