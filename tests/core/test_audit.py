"""`audit`: what it records, and that it changes nothing."""

import inspect
import json
import math
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anyattn
from anyattn._core import choice, dispatch
from anyattn._core.audit import measure
from anyattn._jit.program import KernelError
from anyattn._routes import cuda
from emulator import emulate
from support import watch

on_each_device = pytest.mark.parametrize("device", watch.DEVICES)


def operands(tokens=40, device="cpu", dtype=torch.float32, heads=2):
    torch.manual_seed(0)
    return torch.randn(3, 1, heads, tokens, 64, device=device, dtype=dtype).unbind()


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1} in "


def exported(audit):
    return json.loads(audit.to_json())


@on_each_device
def test_calls_are_counted_by_caller_and_shape(device):
    short, long = operands(8, device), operands(40, device)
    anyattn.attention(*short)  # A plan from before the audit must not hide the call.
    with anyattn.audit() as audit:
        for given in (short, short, long):
            first = next_line()
            anyattn.attention(*given)
        second = next_line()
        anyattn.attention(*short, is_causal=True)
    anyattn.attention(*short)

    assert [(entry.query[2], entry.features, entry.count) for entry in audit.calls] == [
        (8, (), 2),
        (40, (), 1),
        (8, ("causal",), 1),
    ]
    assert audit.calls[0].caller.startswith(first)
    assert audit.calls[2].caller.startswith(second)
    assert all(entry.seconds > 0 and entry.error is None for entry in audit.calls)
    assert audit.calls[0].reason == anyattn.explain(*short).reason
    assert [entry["count"] for entry in exported(audit)["calls"]] == [2, 1, 1]
    assert exported(audit)["first_not_finite"] is None
    assert "1x2x40x64" in str(audit)
    assert f"] {audit.calls[0].reason}" in str(audit)


def test_a_call_outside_an_audit_is_not_measured():
    given = operands()
    with anyattn.audit():
        anyattn.attention(*given)
    with mock.patch.object(measure.Measurement, "run", side_effect=AssertionError):
        anyattn.attention(*given)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_softmax_listener_is_removed_unless_another_thread_may_be_in_it(threads):
    with mock.patch("sys._current_frames", return_value=dict.fromkeys(range(threads))), anyattn.audit() as audit:
        pass
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::_softmax", "BackendSelect") == (threads > 1)
    assert_close(torch.zeros(64, 64).softmax(1), torch.full((64, 64), 1 / 64))
    assert exported(audit)["score_matrices"] == []


def test_a_kernel_is_named_and_its_error_measured():
    given = operands(200, dtype=torch.bfloat16)
    with emulate("9.0"), anyattn.settings(route="wgmma"), anyattn.audit(measure_error=True) as audit:
        output = anyattn.attention(*given, precision="fp8")
    exact = torch.nn.functional.scaled_dot_product_attention(*(operand.double() for operand in given))
    (entry,) = audit.calls
    assert (entry.route, entry.precision) == ("wgmma", "fp8")
    assert entry.error == pytest.approx(((output - exact).norm() / exact.norm()).item(), rel=0.15)
    assert f"{100 * entry.error:.2g}%" in str(audit)


@on_each_device
def test_the_sampled_reference_knows_every_feature(device):
    query, (key, value, _) = operands(100, device, heads=12)[0], operands(120, device, heads=3)
    tables = {"alibi_slopes": torch.rand(12, device=device), "sinks": torch.randn(12, device=device)}
    keywords = {"window": (30, 2), "align": "bottom_right", "softcap": 2.0, "enable_gqa": True, **tables}
    offsets = torch.tensor([0, 33, 100], device=device)
    with anyattn.audit(measure_error=True) as audit:
        mask, lengths = torch.randn(100, 120, device=device), torch.tensor([110], device=device)
        anyattn.attention(query, key, value, mask, key_lengths=lengths, **keywords)
        packed = (operand[0].transpose(0, 1) for operand in (query, key, value))
        anyattn.varlen_attention(*packed, offsets, offsets, 67, 67, **keywords)
        anyattn.attention(query, query, query, dropout_p=0.5)
    assert [0 < entry.error < 1e-5 for entry in audit.calls[:2]] == [True, True]
    assert audit.calls[2].error is None


def test_a_fall_back_is_reported_as_what_ran():
    given = operands(64, dtype=torch.bfloat16)
    with (
        emulate("9.0"),
        mock.patch.object(choice, "_fastest", return_value=choice.Decision("wgmma", "fp8", "it is the fastest")),
        mock.patch.object(cuda.Plan, "load", side_effect=KernelError("it did not compile")),
        mock.patch.object(dispatch, "_warned", set()),
        pytest.warns(RuntimeWarning, match="did not compile"),
        anyattn.audit() as audit,
    ):
        anyattn.attention(*given, precision="fp8")
    assert [(entry.route, entry.precision, entry.reason) for entry in audit.calls] == [
        ("torch", "exact", "it did not compile; it runs in torch's fused kernel (FlashAttention)")
    ]


@on_each_device
@pytest.mark.parametrize("culprit", ["query", "key", "value", "attn_mask", None])
def test_the_first_output_that_is_not_finite(device, culprit):
    names = ("query", "key", "value", "attn_mask")
    mask = torch.zeros(40, 40, device=device).fill_diagonal_(-math.inf)
    good = dict(zip(names, (*operands(device=device), mask), strict=True))
    bad = {name: tensor.clone() for name, tensor in good.items()}
    if culprit is None:
        bad["key_lengths"] = torch.tensor([41], device=device)
    else:
        bad[culprit][..., 3, 5] = math.nan
    with anyattn.settings(route="torch"), anyattn.audit(measure_error=True) as audit:
        for given in (good, bad, good, bad):
            anyattn.attention(**given, softcap=30.0)
    first = exported(audit)["first_not_finite"]
    assert (first["number"], first["inputs_not_finite"]) == (2, [culprit] if culprit else [])
    assert (f"not finite: {culprit}" if culprit else "inputs were finite") in str(audit)


@on_each_device
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_score_matrices_are_named(device, mode):
    layer = nn.MultiheadAttention(16, 2, device=device)
    tokens, scores = torch.randn(64, 1, 16, device=device), torch.randn(3, 128, 128, device=device)
    expected = scores.softmax(-1)
    with mode(), anyattn.audit() as audit:
        with_weights = next_line()
        layer(tokens, tokens[:50], tokens[:50])
        by_hand = next_line()
        found = torch.softmax(scores, -1)
        torch.randn(2, 64, 1000, device=device).softmax(-1)
        scores.softmax(0)
    assert torch.equal(found, expected)
    first, second = exported(audit)["score_matrices"]
    assert (first["cause"], first["shape"], first["bytes"]) == ("need_weights=True", [2, 64, 50], 25600)
    assert (second["cause"], second["bytes"]) == ("softmax", scores.nbytes)
    assert first["caller"].startswith(with_weights)
    assert second["caller"].startswith(by_hand)
    assert "need_weights=True" in str(audit)


@torch.no_grad()
def test_torchs_masked_fast_path_stays_on_and_is_named():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    with anyattn.audit() as audit:
        layer(torch.randn(1, 64, 16), src_key_padding_mask=torch.arange(64)[None] > 50)
    assert [entry["cause"] for entry in exported(audit)["score_matrices"]] == ["torch's fast path"]


def test_results_gradients_and_random_numbers_are_unchanged():
    def step():
        given = [operand.clone().requires_grad_() for operand in operands()]
        output = anyattn.attention(*given, dropout_p=0.1) + anyattn.attention(*given).softmax(-1)
        batched = torch.vmap(anyattn.attention)(*(operand.detach()[None] for operand in given))
        empty = anyattn.attention(given[0][:, :, :0], *given[1:])
        return output, batched, empty, torch.autograd.grad(output.square().sum(), given), torch.rand(1)

    with anyattn.audit(measure_error=True) as audit:
        audited = step()
    assert_close(audited, step(), rtol=0, atol=0)
    assert len(audit.calls) == 4


def test_no_tensor_is_kept_alive():
    with anyattn.audit(measure_error=True):
        query = torch.randn(1, 2, 8, 16)
        references = weakref.ref(query), weakref.ref(anyattn.attention(query, query, query))
        del query
        assert [reference() for reference in references] == [None, None]


def test_audits_nest_and_see_other_threads():
    given = operands()
    with anyattn.audit() as outer:
        with anyattn.audit(measure_error=True) as inner:
            thread = threading.Thread(target=anyattn.attention, args=given)
            thread.start()
            thread.join()
        anyattn.attention(*given)
        with pytest.raises(RuntimeError, match="already on"), outer:
            pass
    assert [entry.error is None for entry in inner.calls] == [False]
    assert [entry.error is None for entry in outer.calls] == [True, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_compiled_model_is_audited_without_recompiling():
    def model(query, key, value):
        return anyattn.attention(query, key, value) + (query @ key.mT).softmax(-1) @ value

    torch.compiler.reset()
    compiled, given = torch.compile(model, backend="aot_eager", fullgraph=True), operands()
    with anyattn.audit() as while_compiling:
        compiled(*given)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(*given)
        with anyattn.audit() as warm:
            compiled(*given)
    for audit in (while_compiling, warm):
        assert [(entry.count, entry.caller.endswith("model")) for entry in audit.calls] == [(1, True)]
        assert [entry["count"] for entry in exported(audit)["score_matrices"]] == [1]


def test_a_long_table_is_cut_and_an_empty_one_says_so():
    with anyattn.audit() as audit:
        assert str(audit) == "No call reached anyattn."
        for tokens in range(1, 36):
            anyattn.attention(*operands(tokens))
    assert "and 5 smaller rows" in str(audit)
    assert len(exported(audit)["calls"]) == 35


def test_measure_error_is_checked():
    with pytest.raises(TypeError, match="measure_error is 'yes'"):
        anyattn.audit(measure_error="yes")


@pytest.mark.gpu
def test_a_captured_call_is_counted_but_not_timed():
    given = operands(256, "cuda", torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with anyattn.audit(measure_error=True) as audit:
        expected = anyattn.attention(*given)
        with torch.cuda.graph(graph):
            output = anyattn.attention(*given)
        graph.replay()
    assert torch.equal(output, expected)
    assert [(entry.count, entry.seconds is None) for entry in audit.calls] == [(1, False), (1, True)]


@pytest.mark.parametrize(
    ("function", "is_named"), [("attention_pytorch", False), ("wrapper", False), ("forward", True)]
)
def test_the_functions_that_all_of_comfyuis_models_call_through_are_not_the_caller(function, is_named):
    module = {"__name__": "comfy.ldm.modules.attention", "anyattn": anyattn}
    exec(f"def {function}(x): return anyattn.attention(x, x, x)", module)
    with anyattn.audit() as audit:
        module[function](torch.ones(1, 1, 4, 8))
    assert audit.calls[0].caller.endswith(f" in {function}") == is_named
    assert (__file__ in audit.calls[0].caller) != is_named
