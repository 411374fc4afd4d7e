"""Covering sets of the kernels compile for the cards that would choose them, with no spill or serialization.

To fit CI's time, only the newest NVRTC gets the whole set. `python tests/tools/kernel_set.py covering` gives it to all.
"""

import pytest
import torch

from anyattn._routes import page_append
from tools import kernel_set

CASES = list(kernel_set.covering_cases())
# A test has a few cases only, so that no worker is left compiling alone at the end of a run.
CASES_PER_TEST = 4
GROUPS = {
    "-".join((*kind, str(start // CASES_PER_TEST))): cases[start : start + CASES_PER_TEST]
    for kind in sorted({case[:3] for case in CASES})
    for cases in [[case for case in CASES if case[:3] == kind]]
    for start in range(0, len(cases), CASES_PER_TEST)
}
FEW_CASES = list(kernel_set.arithmetic_cases())
COMPILERS = sorted(kernel_set.compilers(), key=lambda found: found.version)
OLDEST, OLDER = COMPILERS[:1], COMPILERS[:-1] or COMPILERS
DONE = set()

pytestmark = pytest.mark.slow


def name(found):
    return "nvrtc{}.{}".format(*found.version)


def assert_clean(cases, found, monkeypatch):
    monkeypatch.delenv("_ANYATTN_BOUNDED_WAITS")  # the kernels that users get
    if cases[0].card_with(found.version).target is None:
        pytest.skip("this NVRTC is older than the card")
    assert [fault for case in cases for fault in kernel_set.faults(case, found, DONE)] == []


@pytest.mark.parametrize(
    ("group", "found"),
    [
        pytest.param(group, found, id=f"{group}-{name(found)}")
        for group, cases in GROUPS.items()
        for found in (COMPILERS if cases[0][:2] == kernel_set.TURING else COMPILERS[-1:])
        if found.version >= (12, 8)
    ],
)
def test_kernels_compile_cleanly(group, found, monkeypatch):
    assert_clean(GROUPS[group], found, monkeypatch)


@pytest.mark.parametrize("found", OLDER, ids=name)
@pytest.mark.parametrize("family", sorted({case[:2] for case in FEW_CASES}), ids="-".join)
def test_each_older_nvrtc_compiles_each_arithmetic(family, found, monkeypatch):
    assert_clean([case for case in FEW_CASES if case[:2] == family], found, monkeypatch)


@pytest.mark.parametrize("found", OLDEST, ids=name)
def test_the_oldest_nvrtc_compiles_the_steps_around_sparse_and_paged_attention(found):
    for program in (*kernel_set.sparse_programs(torch.bfloat16, aligned=True), page_append.PROGRAM):
        assert kernel_set.report(program, "sm_89", found).spill_bytes == 0, program
