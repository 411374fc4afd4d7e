"""The recipe for a precision in `docs/architecture.md`: one row of `PRECISIONS`, and nothing else."""

import pytest
import torch

import anyattn
from anyattn._core.choice import choose
from anyattn._spec import precisions
from anyattn._spec.precisions import PRECISIONS, Arithmetic, Precision
from emulator import emulate
from support import descriptions, limits, reference

# No real precision keeps Q and K in f16 while P and V have 8 bits.
TOY = Precision(
    "pv8",
    bits=8,
    error_limit=0.04,
    formats=(({"wgmma"}, Arithmetic("f16", "e4m3", "float")), ({"fp8_mma"}, Arithmetic("f16", "e4m3", "f16"))),
    max_head_dim=128,
)


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    monkeypatch.setitem(PRECISIONS, TOY.name, TOY)


def inputs(head_dim=64):
    return torch.randn(3, 2, 3, 210, head_dim, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize(("capability", "route", "pv"), [("9.0", "wgmma", "e4m3"), ("8.9", "mma", "e4m3")])
def test_it_runs_in_its_own_arithmetic_within_its_limit(capability, route, pv):
    with emulate(capability) as device, anyattn.settings(route=route, precision="pv8", strict=True):
        assert anyattn.explain(*inputs(), is_causal=True).precision == "pv8"
        output = anyattn.attention(*inputs(), is_causal=True)
    limits.assert_output_within(output, reference.attention(*inputs(), is_causal=True)[0], TOY.error_limit)
    loop = device.launched[-1]
    assert loop.name == f"forward_{route}"
    assert f"using ElementQK = f16;\nusing ElementV = {pv};" in loop.config


@pytest.mark.parametrize(
    ("capability", "head_dim", "why"),
    [("8.0", 64, r"pv8 needs compute capability 8\.9 or 9\.0"), ("8.9", 160, "pv8 takes head sizes up to 128")],
)
def test_its_row_says_what_it_refuses(capability, head_dim, why):
    with emulate(capability), anyattn.settings(route="mma"), pytest.raises(ValueError, match=why):
        anyattn.attention(*inputs(head_dim), precision="pv8")


def test_torch_serves_it_exactly_where_there_are_no_kernels():
    assert torch.equal(anyattn.attention(*inputs(), precision="pv8"), anyattn.attention(*inputs()))


def test_a_row_that_a_gpu_cannot_run_leaves_the_coarser_ones_alone(monkeypatch):
    call, card = descriptions.call(), descriptions.card("9.0")
    before = choose(call, card, "fp8", None)
    rows = list(PRECISIONS.values())
    rows.insert(2, Precision("elsewhere", bits=8, error_limit=0.01, formats=TOY.formats[1:]))
    monkeypatch.setattr(precisions, "up_to", lambda name: rows[: [row.name for row in rows].index(name) + 1])
    monkeypatch.setitem(PRECISIONS, "elsewhere", rows[2])
    assert choose(call, card, "fp8", None) == before
    assert before.precision == "fp8"
