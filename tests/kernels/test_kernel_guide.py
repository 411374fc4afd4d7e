"""`_kernels/README.md` is the only declaration of the generated constants, so it must keep up with the code."""

import re

import torch

from anyattn._routes import cuda
from anyattn._routes.cuda.config import SOURCES
from tools import kernel_set

GUIDE = (SOURCES / "README.md").read_text(encoding="utf-8")


def test_it_lists_exactly_the_constants_that_are_generated():
    programs = list(kernel_set.sparse_programs(torch.bfloat16, aligned=True))
    for case in kernel_set.arithmetic_cases():
        programs += cuda.programs_of(kernel_set.plans_of(case, (13, 0)))
    declaration = re.compile(r"^(?:using|constexpr \w+) (\w+) =", re.MULTILINE)
    generated = {name for program in programs for name in declaration.findall(program.config)}
    first_cells = re.findall(r"^\| (`.*?) \|", GUIDE.partition("## Generated constants")[2], re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(first_cells))) == generated


def test_it_names_every_kernel_of_a_call_and_no_file_that_is_gone():
    named = {name.rpartition("/")[2] for name in re.findall(r"`([\w/]+\.cuh?)`", GUIDE)} - {"config.cuh"}
    assert named <= {path.name for path in SOURCES.rglob("*")}
    assert named >= {path.name for path in SOURCES.rglob("*.cu") if path.parent.name != "sparse"}
