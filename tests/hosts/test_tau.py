"""`tau` in `patch` and in the hook for diffusers: which calls become adaptive, and for how long."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import anyattn
from anyattn.hosts import _adaptive
from anyattn.hosts.diffusers import apply
from anyattn.sparse import adaptive_attention
from support import limits, watch

TOKENS = 640


@pytest.fixture
def short(monkeypatch):
    """Inputs that count as long. Dense attention at the real threshold takes seconds."""
    monkeypatch.setattr(_adaptive, "LEAST_TOKENS", TOKENS)
    torch.manual_seed(0)
    torch.compiler.reset()
    return list(torch.randn(3, 2, 2, TOKENS, 8))


class Layer(nn.Module):
    def forward(self, *tensors):
        return F.scaled_dot_product_attention(*tensors)


def tau_of(output, tensors):
    """The one that gives this output, or None for dense."""
    results = {tau: adaptive_attention(*tensors, tau=tau) for tau in (0.0, 0.5, 2.0)}
    results[None] = anyattn.attention(*tensors)
    (tau,) = [tau for tau, result in results.items() if torch.allclose(output, result, atol=1e-5)]
    return tau


@pytest.mark.parametrize(("tokens", "tau", "adaptive"), [(12288, 1.3, True), (12287, 1.3, False), (12288, None, False)])
def test_it_starts_at_12288_tokens_and_only_when_asked(monkeypatch, tokens, tau, adaptive):
    monkeypatch.setattr(_adaptive, "adaptive_attention", lambda *_, **__: True)
    monkeypatch.setattr(_adaptive, "attention", lambda *_, **__: False)
    with anyattn.patch(tau=tau):
        assert F.scaled_dot_product_attention(*torch.empty(3, 1, 1, tokens, 8)) is adaptive


def test_the_scale_the_precision_and_shared_heads_are_passed_on(short):
    tensors = torch.randn(2, 4, TOKENS, 8), *short[1:]
    with anyattn.patch(precision="int8", tau=0.5), watch.routes() as seen:
        output = F.scaled_dot_product_attention(*tensors, scale=0.9, enable_gqa=True)
        with pytest.raises(ValueError, match="enable_gqa"):
            F.scaled_dot_product_attention(*tensors)
    torch.testing.assert_close(output, adaptive_attention(*tensors, tau=0.5, scale=0.9))
    assert "int8" in [request.precision for request in seen.ran]


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q, k, v, torch.arange(TOKENS)[None] > 9),
        lambda q, k, v: (q, k, v, causal_lower_right(TOKENS, TOKENS)),
        lambda q, k, v: (q, k, v, None, 0.5),
        lambda q, k, v: (q, k, v, None, 0.0, True),
        lambda q, k, v: (q, k, v.requires_grad_()),
        lambda q, k, v: (q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1)),
        lambda q, k, v: (q, k[:1], v[:1]),
        lambda q, k, v: (q, k, v[:, :1]),
        lambda q, k, v: (q[0], k[0], v[0]),
    ],
    ids=["mask", "bias", "dropout", "causal", "gradients", "cross", "one batch", "one value head", "3-D"],
)
def test_what_it_cannot_honour_stays_dense(short, change):
    arguments, outputs = change(*short), []
    for tau in (None, 2.0):
        torch.manual_seed(0)
        with anyattn.patch(tau=tau):
            outputs.append(F.scaled_dot_product_attention(*arguments))
    assert torch.equal(*outputs)


def test_patches_nest_and_undo_in_any_order(short):
    def now():
        return tau_of(Layer()(*short), short)

    with anyattn.patch(), anyattn.patch(tau=0.5) as first, anyattn.patch(tau=0) as second, anyattn.patch():
        assert now() == 0
        with anyattn.patch(tau=-math.inf):
            assert torch.equal(Layer()(*short), anyattn.attention(*short))
        with anyattn.patch(tau=2):
            second.undo()
            assert now() == 2
        assert now() == 0.5
        first.undo()
        assert now() is None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Layer(), Layer()

    def forward(self, *tensors):
        return self.first(*tensors), self.second(*tensors)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_models_tau_outranks_a_patch_and_its_parts_outrank_it(short, compiled):
    model = Model()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model

    def now():
        return [tau_of(output, short) for output in run(*short)]

    handles = [apply(model, tau=0.5), apply(model.first)]
    try:
        assert (now(), tau_of(Layer()(*short), short)) == ([None, 0.5], None)
        for tau in (2.0, 0.0, -math.inf):
            with anyattn.patch(tau=tau):
                assert now() == [None if tau == -math.inf else tau, 0.5]
    finally:
        for handle in handles:
            handle.undo()
    assert now() == [None, None]


@pytest.mark.slow
def test_a_compiled_model_with_dynamic_lengths_crosses_the_threshold(short):
    run = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    with anyattn.patch(tau=0.5):
        for tokens, tau in ((TOKENS - 1, None), (TOKENS, 0.5), (TOKENS + 70, 0.5)):
            tensors = [torch.randn(2, 2, tokens, 8) for _ in range(3)]
            assert tau_of(run(*tensors), tensors) == tau


@pytest.mark.parametrize(("tau", "error"), [(math.nan, ValueError), ("1.3", TypeError), (True, TypeError)])
def test_a_bad_tau_changes_nothing(tau, error):
    before = F.scaled_dot_product_attention
    with pytest.raises(error, match=r"^tau is"):
        anyattn.patch(precision="fp8", tau=tau)
    with pytest.raises(error, match=r"^tau is"):
        apply(Layer(), tau=tau)
    assert (F.scaled_dot_product_attention, anyattn.settings().__enter__().precision) == (before, "exact")


@pytest.mark.gpu
def test_on_a_gpu_at_the_real_threshold():
    tensors = torch.randn(3, 1, 2, 12288, 128, device="cuda", dtype=torch.bfloat16).unbind()
    with anyattn.settings(strict=True), anyattn.patch(tau=1.3):
        for run in (Layer(), torch.compile(Layer(), fullgraph=True, backend="aot_eager")):
            assert torch.equal(run(*tensors), adaptive_attention(*tensors, tau=1.3))


@pytest.mark.slow
@pytest.mark.parametrize("device", watch.DEVICES)
def test_an_audit_measures_the_whole_call_against_dense_attention(device):
    torch.manual_seed(0)
    tensors = torch.randn(3, 1, 1, 12288, 64, device=device).unbind()
    with anyattn.patch(tau=1.3), anyattn.audit(measure_error=True) as audit:
        output = F.scaled_dot_product_attention(*tensors)
    (entry,) = audit.calls
    assert (entry.query, entry.count, entry.features) == ((1, 1, 12288, 64), 1, ("blocks", "adaptive"))
    assert entry.error == pytest.approx(
        limits.relative_error(output, F.scaled_dot_product_attention(*tensors)), rel=0.1
    )
    # A tenth of Gaussian scores lie over 1.3 deviations, and each tile keeps itself and two neighbours of 192.
    assert entry.tiles_kept == pytest.approx(0.11, abs=0.01)
    assert f"{100 * entry.tiles_kept:.3g}%" in str(audit)
    assert json.loads(audit.to_json())["calls"][0]["tiles_kept"] == entry.tiles_kept


def test_an_audit_sees_a_compiled_call_whole_too(short):
    with anyattn.patch(tau=0.5), anyattn.audit(measure_error=True) as audit:
        for run in (Layer(), torch.compile(Layer(), fullgraph=True, backend="aot_eager")):
            run(*short)
    assert {(entry.features, entry.error > 0.1) for entry in audit.calls} == {(("blocks", "adaptive"), True)}
    assert sum(entry.count for entry in audit.calls) == 2
