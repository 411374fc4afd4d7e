"""A covering set of the kernels compiles for the cards that would choose them, with no spill or serialization."""

import pytest

import kernel_set
from anyattn._jit import nvrtc

CASES = list(kernel_set.covering_cases())
GROUPS = sorted({(case.card, case.route, case.precision) for case in CASES})
DONE = set()


@pytest.mark.slow
@pytest.mark.parametrize("found", nvrtc.find_all(), ids=lambda found: "nvrtc{}.{}".format(*found.version))
@pytest.mark.parametrize("group", GROUPS, ids="-".join)
def test_kernels_compile_cleanly(group, found, monkeypatch):
    monkeypatch.delenv("_ANYATTN_BOUNDED_WAITS")  # the kernels that users get
    cases = [case for case in CASES if case[:3] == group]
    if cases[0].card_with(found.version).target is None:
        pytest.skip("this NVRTC is older than the card")
    assert [fault for case in cases for fault in kernel_set.faults(case, found, DONE)] == []
