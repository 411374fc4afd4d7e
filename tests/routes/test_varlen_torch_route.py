"""Packed calls and their kin on the `torch` route: they are right, and cost what their scores cost."""

import dataclasses
import itertools
import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn import _compat
from anyattn._core import runner_cache
from anyattn._core.api import deterministic_attention
from anyattn._routes.fallback import (
    chunked,
    dense_chunks,
    key_range,
    packed_tiles,
    sdpa_varlen,
    shifted_windows,
    sorted_sequences,
)
from anyattn._spec.call import Tensors
from support import limits, reference, watch
from support.derivatives import penalized, tangent_of
from support.torch_route_cases import BF16, F32, F64, attend, described_for_a_gpu, integers, learning, moved, operands
from support.varlen_kernel import VarlenKernel

FUSED = "it runs in torch's fused kernel (memory-efficient)"


@pytest.fixture(autouse=True)
def _torch_route():
    torch.manual_seed(0)
    anyattn.settings(route="torch", strict=True)
    runner_cache.clear()
    yield
    runner_cache.clear()


@pytest.fixture
def model(monkeypatch):
    return VarlenKernel(monkeypatch)


@pytest.fixture(params=watch.DEVICES)
def device(request):
    """On the CPU a model stands in for the kernel."""
    if request.param == "cpu":
        request.getfixturevalue("model")
    return request.param


def offsets_of(lengths, start=0):
    return integers(*itertools.accumulate(lengths, initial=start))


def packed(queries, keys=None, heads=4, key_heads=4, size=16, value_size=16, spare=0):
    """`spare` tokens lie before the first sequence, and as many after the last."""
    cu_q, cu_k = offsets_of(queries, spare), offsets_of(keys or queries, spare)
    tokens_q, tokens_k = int(cu_q[-1]) + spare, int(cu_k[-1]) + spare
    tensors = {"query": torch.randn(tokens_q, heads, size), "key": torch.randn(tokens_k, key_heads, size)}
    tensors["value"] = torch.randn(tokens_k, key_heads, value_size)
    return tensors | {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "enable_gqa": True}


def sharing_offsets(arguments):
    return arguments | {"cu_seqlens_k": arguments["cu_seqlens_q"]}


# More than eight sequences, so two runs. Some have no queries or no keys, and the longest span several tiles.
QUERIES = (3, 0, 200, 17, 1, 40, 0, 64, 9, 130, 5, 2, 31)
KEYS = (9, 4, 270, 0, 1, 12, 0, 64, 150, 70, 5, 1, 33)
ragged = partial(packed, QUERIES, KEYS, spare=3)
CAUSAL, BOTTOM_RIGHT = {"is_causal": True}, {"is_causal": True, "align": "bottom_right"}
CASES = {
    "plain": ragged,
    "causal": lambda: ragged() | CAUSAL,
    "bottom right": lambda: ragged() | BOTTOM_RIGHT,
    "window": lambda: ragged() | {"window": (20, 0), "align": "top_left"},
    "a window of one key": lambda: ragged() | {"window": (0, 0), "align": "top_left", "sinks": torch.randn(4)},
    "two sides": lambda: ragged() | {"window": (20, 7), "align": "top_left", "return_lse": True},
    "two sides, bottom right": lambda: ragged() | {"window": (7, 20), "align": "bottom_right", "sinks": torch.randn(4)},
    "two wide sides": lambda: sharing_offsets(packed(QUERIES)) | {"window": (100, 100)},
    "the right side alone": lambda: ragged() | {"window": (None, 5), "align": "bottom_right"},
    "a window from the bottom right": lambda: ragged() | {"window": (20, 0), "align": "bottom_right"},
    "key_lengths": lambda: ragged() | BOTTOM_RIGHT | {"key_lengths": integers(*KEYS) * 2 // 3},
    "grouped": lambda: ragged(heads=6, key_heads=2) | CAUSAL,
    "one head of odd sizes": lambda: ragged(heads=1, key_heads=1, size=5, value_size=12),
    "head dim 512": lambda: ragged(heads=1, key_heads=1, size=512, value_size=512) | CAUSAL,
    "a window at head dim 256": lambda: packed((300, 7), size=256, value_size=256) | {"window": (70, 0)},
    "lse": lambda: ragged() | CAUSAL | {"return_lse": True},
    "sinks and lse": lambda: ragged() | BOTTOM_RIGHT | {"sinks": torch.randn(4), "return_lse": True},
    "three runs": lambda: packed([1 + index % 3 for index in range(90)] + [70]) | CAUSAL | {"return_lse": True},
    "more sequences than queries": lambda: packed([0] * 20 + [2, 0, 1], [1] * 20 + [9, 9, 9]),
    "a batch with key_lengths": lambda: operands(batch=3) | BOTTOM_RIGHT | {"key_lengths": integers(20, 0, 45)},
    "a batch with a window": lambda: operands(150, 150, key_heads=1) | {"window": (9, 0), "enable_gqa": True},
    "a square batch, bottom right": lambda: operands(45) | BOTTOM_RIGHT | {"window": (9, 0)},
    "a batch with sinks": lambda: operands() | {"sinks": torch.tensor([0.5, -math.inf, 3.0, -1.0]), "scale": 0.4},
}


def results_and_gradients(function, arguments, dtype=None):
    arguments, leaves = learning(arguments, dtype)
    results = function(arguments)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).to(BF16).to(x) for x in results]
    return [x.detach() for x in (*results, *torch.autograd.grad(results, list(leaves.values()), upstream))]


def by_definition(arguments):
    results = attend({name: value for name, value in arguments.items() if name != "return_lse"}, reference)
    return results if arguments.get("return_lse") else results[0]


def check(arguments, limit, function=attend):
    with anyattn.audit() as audit:
        got = results_and_gradients(function, arguments)
    assert audit.calls[0].reason.endswith(FUSED)
    for index, (one, want) in enumerate(zip(got, results_and_gradients(by_definition, arguments, F64), strict=True)):
        empty = want == -math.inf
        assert torch.equal(one == -math.inf, empty)
        assert limits.relative_error(one.masked_fill(empty, 0), want.masked_fill(empty, 0)) < limit, index


@pytest.mark.parametrize(("dtype", "limit"), [(F32, 1e-5), (BF16, 2e-2)], ids=["f32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_against_float64(device, case, dtype, limit):
    """`attend` passes a `max_seqlen` of 1."""
    check(moved(CASES[case](), device, dtype), limit)


@pytest.mark.parametrize("case", ["grouped", "sinks and lse", "two sides", "a batch with key_lengths"])
def test_in_groups_of_heads_and_short_runs(monkeypatch, device, case):
    monkeypatch.setattr(sdpa_varlen, "_WORKSPACE_ELEMENTS", 2**17)
    monkeypatch.setattr(sorted_sequences, "_MAX_RUN", 2)
    check(moved(CASES[case](), device, F32), 1e-5)


def through_the_op(arguments):
    with FlopCounterMode(display=False):
        return attend(arguments)


@pytest.mark.parametrize("way", [through_the_op, partial(checkpoint, attend, use_reentrant=False)], ids=["op", "saved"])
def test_through_the_custom_op_and_a_checkpoint(device, way):
    check(moved(CASES["sinks and lse"](), device, F32), 1e-5, way)


def test_a_batch_with_a_window_from_the_bottom_right_is_fused_only_without_gradients(device):
    arguments = moved(operands() | {"window": (20, 0), "align": "bottom_right"}, device, F32)
    want = by_definition(arguments)
    for given, way in ((arguments, FUSED), (learning(arguments)[0], "it runs in chunks")):
        with anyattn.audit() as audit:
            assert limits.relative_error(attend(given).detach(), want) < 1e-5
        assert audit.calls[0].reason.endswith(way)


@pytest.mark.parametrize(
    "keywords",
    [{"dropout_p": 0.1}, {"softcap": 5.0}, {"window": (0, 60)}, {"window": (4, None)}, {"scale": -1.0}],
    ids=str,
)
def test_what_the_kernel_lacks_runs_in_chunks(device, keywords):
    with anyattn.audit() as audit:
        attend(moved(packed((20, 30)) | keywords, device, F32))
    assert audit.calls[0].reason.endswith("it runs in chunks")


def test_higher_derivatives_and_an_output_that_is_changed_in_place(device):
    arguments = moved(packed((20, 0, 9), (11, 3, 30)) | CAUSAL, device, F32)
    tensors = [arguments.pop(name) for name in ("query", "key", "value")]

    def ours(query, key, value, function=attend):
        return function(arguments | {"query": query, "key": key, "value": value}).mul_(2)

    theirs, wide = partial(ours, function=by_definition), [tensor.double() for tensor in tensors]
    assert max(map(limits.relative_error, penalized(ours, *tensors), penalized(theirs, *wide))) < 1e-4
    assert limits.relative_error(tangent_of(ours, *tensors), tangent_of(theirs, *wide)) < 1e-4


def test_a_gradient_through_the_lse_alone(device):
    arguments = moved(packed((20, 9)) | {"return_lse": True}, device, F32)
    got, want = (results_and_gradients(lambda given, f=f: f(given)[1], arguments) for f in (attend, with_zero_output))
    assert_close(got, want, check_dtype=False, rtol=1e-4, atol=1e-5)


def with_zero_output(arguments):
    output, lse = by_definition(arguments)
    return output, lse + 0 * output.sum()


def test_padding_may_hold_nan(device):
    def run(padding):
        torch.manual_seed(0)
        arguments = packed((70, 30), spare=5) | {"key_lengths": integers(50, 30), "sinks": torch.randn(4)}
        upstream = torch.randn_like(arguments["query"])
        for tensor in (upstream, arguments["query"], arguments["key"], arguments["value"]):
            tensor[:5] = tensor[-5:] = padding
        arguments["key"][55:75] = arguments["value"][55:75] = padding
        arguments, leaves = learning(moved(arguments, device, F32))
        output = attend(arguments)
        return output, torch.autograd.grad(output, list(leaves.values()), upstream.to(device))

    assert_close(run(math.nan), run(0.0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "place", "wrong"),
    [
        ("cu_seqlens_q", 0, -4),
        ("cu_seqlens_q", 2, 5),
        ("cu_seqlens_q", 4, 2**31 - 1),
        ("cu_seqlens_k", 1, -(2**31)),
        ("cu_seqlens_k", 2, 10**6),
        ("key_lengths", 1, 21),
        ("key_lengths", 3, -1),
    ],
)
def test_bad_metadata_gives_the_nan_rows_of_the_chunks(device, name, place, wrong):
    arguments = packed([20] * 4) | {"key_lengths": integers(20, 20, 9, 20), "return_lse": True}
    arguments[name][place] = wrong
    arguments = moved(arguments, device, F32)
    got, want = results_and_gradients(attend, arguments), results_and_gradients(attend, arguments, F64)
    assert got[0].isnan().any()
    assert_close(got, want, equal_nan=True, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "offsets", [(2, 9, 9, 30), (-3, 9, 20, 32), (0, 20, 9, 25, 32), (20, 25, 3, 8), (0, 9, 40, 32, 32)], ids=str
)
@pytest.mark.parametrize("keys", [32, 24])
@pytest.mark.parametrize(
    "keywords",
    [BOTTOM_RIGHT, {"window": (3, 0), "align": "top_left"}, {"window": (3, 2), "align": "bottom_right"}],
    ids=["causal", "window", "two sides"],
)
def test_one_tensor_of_offsets_gives_what_two_give(device, offsets, keys, keywords):
    arguments = packed([32], [keys]) | keywords | {"return_lse": True}
    arguments = moved(arguments | {f"cu_seqlens_{side}": integers(*offsets) for side in "qk"}, device, F32)
    got, want = results_and_gradients(attend, sharing_offsets(arguments)), results_and_gradients(attend, arguments, F64)
    assert_close(got, want, equal_nan=True, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_results_keep_the_memory_order_of_the_operands(device):
    arguments, leaves = learning(moved(operands() | {"key_lengths": integers(20, 45)}, device, F32))
    output = attend(arguments)
    results = output, *torch.autograd.grad(output.sum(), list(leaves.values()))
    assert [x.stride() for x in results] == [arguments[name].stride() for name in ("query", "query", "key", "value")]


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += 1
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize(("is_shared", "limit"), [(True, 85), (False, 125)])
def test_a_step_asks_little_of_the_host(monkeypatch, is_shared, limit):
    """Views count too. A step of a few thousand tokens takes as long as the host needs for these."""
    monkeypatch.setattr(_compat, "efficient_forward", lambda query, *_, **__: (query, query))
    monkeypatch.setattr(_compat, "efficient_backward", lambda _, *operands, **__: operands)
    given, offsets = [torch.randn(1, 32, 4, 16).transpose(1, 2) for _ in range(3)], offsets_of([4] * 8)
    call = dataclasses.replace(described_for_a_gpu(*given), window_right=0, sequences=8, needs_grad=True)
    tensors = Tensors(*given, cu_seqlens_q=offsets, cu_seqlens_k=offsets if is_shared else offsets.clone())
    with Operations() as operations:
        sdpa_varlen.gradients(call, tensors, [True] * len(tensors), given[0], None)
    assert operations.count <= limit


def test_scores_and_workspace_are_linear_in_the_tokens(model):
    for sequences in (8, 64, 512):
        model.scores, model.workspaces = 0, []
        results_and_gradients(attend, packed([4] * sequences, heads=1, key_heads=1))
        assert model.scores == sequences * 4 * 4
        assert max(model.workspaces) <= 8 * (sequences * 4 * 16)
        assert len(model.workspaces) == round(math.log(sequences, 8))


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("window", [(0, 1), (1, 1), (2, 0), (2, 3), (5, 2), (9, 9), (None, 1), (None, 4)], ids=str)
def test_a_shifted_window_with_every_pair_of_short_lengths(device, align, window):
    queries, keys = zip(*itertools.product(range(9), repeat=2), strict=True)
    arguments = packed(queries, keys, heads=1, key_heads=1) | {"window": window, "align": align, "return_lse": True}
    check(moved(arguments, device, F32), 1e-5)


@pytest.mark.parametrize("bottom_right", [False, True])
@pytest.mark.parametrize("left", [None, 0, 1, 4, 12])
@pytest.mark.parametrize("right", [0, 1, 3, 12])
def test_the_bound_on_lead_rows_holds(bottom_right, left, right):
    """The kernel would write out of bounds otherwise."""
    window = {"window_left": left, "window_right": right, "bottom_right": bottom_right}
    for queries, keys in itertools.product(range(1, 18), repeat=2):
        given = [torch.empty(1, 1, 3 * tokens, 8) for tokens in (queries, keys, keys)]
        call = dataclasses.replace(described_for_a_gpu(*given), **window, sequences=3, needs_grad=True)
        if shifted_windows.is_shifted(call):
            tensors = Tensors(*given, cu_seqlens_q=offsets_of([queries] * 3), cu_seqlens_k=offsets_of([keys] * 3))
            leads = shifted_windows.shifted(call, *key_range.sequences_of(call, tensors)[:2])[2]
            assert 0 <= leads.sum() <= shifted_windows.most_lead_rows(call)


@pytest.mark.parametrize("side", [2, 30, 500])
@pytest.mark.parametrize("long", [0, 200])
def test_a_two_sided_window_adds_at_most_as_many_rows_as_it_has(model, side, long):
    """The model computes a sequence's whole rectangle, where the kernel leaves out the tiles beyond the window."""
    for sequences in (64, 512):
        model.scores, lengths = 0, [4] * sequences + [long]
        results_and_gradients(attend, packed(lengths, heads=1, key_heads=1) | {"window": (side, side)})
        assert 1 <= model.scores / sum(length**2 for length in lengths) <= 2


def test_deterministic_gradients(device, request):
    length = 150 if device == "cpu" else 2000
    arguments = moved(packed((length, 30)), device, F32)
    offsets = arguments["cu_seqlens_q"]

    def function(given):
        return deterministic_attention(given["query"], given["key"], given["value"], offsets, offsets, 1, 1)

    first, *others = (results_and_gradients(function, arguments) for _ in range(3))
    assert_close(others, [first] * 2, rtol=0, atol=0)
    assert device == "cuda" or request.getfixturevalue("model").splits == {1}


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("lengths", [None, integers(30, 9, 0, 40)], ids=["whole", "key_lengths"])
def test_bands_on_a_gpu_follow_the_window_when_the_offsets_are_one_tensor(monkeypatch, align, lengths):
    monkeypatch.setattr(packed_tiles, "tiles_of", lambda *_: None)
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 400)
    arguments = packed((30, 60, 0, 70), spare=2) | {"window": (5, 3), "align": align, "key_lengths": lengths}
    given = [arguments[name].transpose(0, 1)[None] for name in ("query", "key", "value")]
    options = {"window_left": 5, "window_right": 3, "bottom_right": align == "bottom_right", "sequences": 4}
    call = dataclasses.replace(described_for_a_gpu(*given), **options, has_key_lengths=lengths is not None)
    offsets, flops = arguments["cu_seqlens_q"], []
    for key_offsets in (offsets, offsets.clone()):
        tensors = Tensors(*given, key_lengths=lengths, cu_seqlens_q=offsets, cu_seqlens_k=key_offsets)
        with FlopCounterMode(display=False) as counter:
            output = chunked.attend(call, tensors)[0]
        assert limits.relative_error(output[0].transpose(0, 1), by_definition(arguments)) < 1e-5
        flops.append(counter.get_total_flops())
    assert flops[0] < flops[1] * (0.6 if call.bottom_right and call.has_key_lengths else 0.25)


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [CAUSAL, {"window": (9, 9)}], ids=["causal", "two sides"])
def test_a_captured_step_follows_new_offsets(keywords):
    arguments, leaves = learning(moved(packed([40] * 12) | keywords, "cuda", F32))

    def step():
        output = attend(arguments)
        return output.detach(), *torch.autograd.grad(output.square().sum(), list(leaves.values()))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        got = step()
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        arguments[name].copy_(offsets_of([1, 0, 400, 3] + [9] * 8))
    graph.replay()
    wide, wide_leaves = learning(arguments, F64)
    output = by_definition(wide)
    want = output.detach(), *torch.autograd.grad(output.square().sum(), list(wide_leaves.values()))
    assert max(map(limits.relative_error, got, want)) < 1e-5
