"""A lossy call in a reentrant checkpoint, whose first pass needs no gradients and whose second does."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._compat import forward_grad_mode
from anyattn._core import dispatch
from anyattn.hosts import _adaptive
from anyattn.hosts.stand_ins import sage
from anyattn.sparse import adaptive_attention
from emulator import emulate
from support import targets

PATTERN = "the first pass of a reentrant checkpoint"


@pytest.fixture
def tokens(monkeypatch):
    monkeypatch.setattr(_adaptive, "LEAST_TOKENS", 512)
    monkeypatch.setattr(dispatch, "_warned", set())
    torch.manual_seed(0)
    with (
        emulate("8.9"),
        targets.chosen_at_any_size(),
        mock.patch("anyattn._core.self_check.needed", return_value=False),
    ):
        yield torch.randn(1, 1, 512, 64, dtype=torch.bfloat16, requires_grad=True)


@contextlib.contextmanager
def checkpoint_warnings():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(warning.message) for warning in caught if PATTERN in str(warning.message)]


def fp8(x):
    return anyattn.attention(x, x, x, precision="fp8")


def with_tau(x):
    with anyattn.patch(tau=1.3):
        return F.scaled_dot_product_attention(x, x, x)


def frozen(x):
    with torch.no_grad():
        fixed = fp8(x)
    return fixed * x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (fp8, 'precision="fp8"'),
        (lambda x: sage.sageattn(x, x, x), 'precision="'),
        (with_tau, "tau"),
        (torch.compile(fp8, backend="aot_eager"), 'precision="fp8"'),
    ],
    ids=["fp8", "sageattn", "tau", "compiled"],
)
def test_the_second_pass_warns_once(tokens, layer, named):
    with checkpoint_warnings() as found:
        outputs = [checkpoint(layer, tokens, use_reentrant=True) for _ in range(2)]
    assert not found
    with checkpoint_warnings() as found:
        for output in outputs:
            output.sum().backward()
    assert [named in text for text in found] == [True]
    with torch.no_grad(), forward_grad_mode(False):  # As in a first pass, which keeps a running maximum in bf16.
        assert torch.equal(layer(tokens), outputs[0])
        assert not torch.equal(anyattn.attention(tokens, tokens, tokens), outputs[0])


def test_it_warns_after_the_setting_has_ended_and_raises_if_strict(tokens):
    with anyattn.settings(precision="fp8", strict=True):
        output = checkpoint(lambda x: anyattn.attention(x, x, x), tokens, use_reentrant=True)
    with pytest.raises(RuntimeError, match=PATTERN):
        output.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "reentrant"),
    [(fp8, False), (with_tau, False), (frozen, True), (lambda x: adaptive_attention(x, x, x), True)],
    ids=["not reentrant", "tau, not reentrant", "lossy in both passes", "sparse in both passes"],
)
def test_passes_that_agree_are_silent(tokens, layer, reentrant):
    with checkpoint_warnings() as found:
        with torch.no_grad():
            checkpoint(layer, tokens, use_reentrant=reentrant)
        checkpoint(layer, tokens, use_reentrant=reentrant).sum().backward()
    assert not found
