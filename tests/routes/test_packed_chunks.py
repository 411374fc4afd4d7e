"""Packed calls in chunks: they are right, and their work follows the scores that they need."""

import dataclasses
import itertools
import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._routes.fallback import chunked, dense_chunks, packed_chunks, packed_tiles
from anyattn._spec.call import Tensors
from support import gradients, limits, reference, watch
from support.torch_route_cases import BF16, F32, F64, attend, described_for_a_gpu, integers, learning, moved

QUERIES = (3, 0, 150, 17, 1, 40, 0, 4, 9, 30, 5, 2, 31, 3, 4, 20, 1, 7, 6, 19)
KEYS = (9, 4, 170, 0, 1, 12, 0, 11, 90, 27, 5, 1, 33, 10, 3, 22, 1, 6, 8, 20)
SHORT = (5, 8, 3, 7, 6, 8, 2, 7)
WINDOW = {"window": (6, 3), "align": "top_left"}
BOTTOM_RIGHT = {"align": "bottom_right"}


@pytest.fixture(autouse=True)
def _torch_route():
    torch.manual_seed(0)
    anyattn.settings(route="torch")


@pytest.fixture(params=["cpu", "a cpu as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Chunks are small, so that a small call takes many."""
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 2**15)
    if request.param == "a cpu as a gpu":
        as_on_a_gpu(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


def as_on_a_gpu(monkeypatch):
    """The chunks are told that the tensors are on a GPU, and so read no offsets."""

    def told(function):
        return lambda call, *rest: function(dataclasses.replace(call, device=torch.device("cuda")), *rest)

    monkeypatch.setattr(chunked, "chunks_of", told(chunked.chunks_of))
    add = packed_chunks.PackedChunk.add_to_keys
    monkeypatch.setattr(packed_chunks.PackedChunk, "add_to_keys", lambda self, *rest: told(partial(add, self))(*rest))


@pytest.fixture
def gathered(monkeypatch):
    """The chunks that were gathered."""
    chunks, real = [], packed_chunks.PackedChunk.operands
    monkeypatch.setattr(
        packed_chunks.PackedChunk, "operands", lambda self, *rest: chunks.append(self) or real(self, *rest)
    )
    return chunks


def packed(queries=QUERIES, keys=KEYS, heads=4, key_heads=4, size=8, spare=3):
    """`spare` tokens lie before the first sequence, and as many after the last."""
    cu_q, cu_k = (integers(*itertools.accumulate(lengths, initial=spare)) for lengths in (queries, keys))
    tensors = {"query": torch.randn(int(cu_q[-1]) + spare, heads, size)}
    tensors |= {name: torch.randn(int(cu_k[-1]) + spare, key_heads, size) for name in ("key", "value")}
    return tensors | {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "enable_gqa": True}


def with_everything(**shape):
    tables = {"key_lengths": integers(*KEYS) * 3 // 4, "alibi_slopes": torch.rand(len(KEYS), 4) / 4}
    options = {"sinks": torch.randn(4), "softcap": 2.0, "dropout_p": 0.25, "return_lse": True}
    return packed(key_heads=2, **shape) | WINDOW | BOTTOM_RIGHT | tables | options


def in_layout(arguments, order):
    """Query, key and value with their axes in this order in memory."""
    names = ("query", "key", "value")
    return arguments | {x: arguments[x].permute(order).contiguous().movedim((0, 1, 2), order) for x in names}


CASES = {
    "dropout": lambda: packed() | {"dropout_p": 0.3},
    "causal softcap": lambda: packed() | {"softcap": 1.5, "is_causal": True} | BOTTOM_RIGHT,
    "alibi": lambda: packed() | {"alibi_slopes": torch.rand(4), "return_lse": True} | BOTTOM_RIGHT,
    "a window to the left": lambda: packed() | {"window": (4, None), "align": "top_left"},
    "a window with dropout": lambda: packed() | WINDOW | {"dropout_p": 0.3},
    "a window of one key": lambda: packed() | {"window": (0, 0), "softcap": 3.0, "return_lse": True} | BOTTOM_RIGHT,
    "a window in decoding": lambda: packed([1] * 20) | WINDOW | BOTTOM_RIGHT | {"softcap": 3.0},
    "a window with everything": with_everything,
    "a window, heads outermost": lambda: in_layout(with_everything(), (1, 0, 2)),
    "a window, channels outermost": lambda: in_layout(with_everything(), (2, 0, 1)),
    "a window, a few heads at a time": lambda: with_everything(size=200),
}


def by_definition(arguments):
    arguments = dict(arguments)
    wants_lse = arguments.pop("return_lse", False)
    if dropout_p := arguments.pop("dropout_p", 0):
        arguments["factors"] = gradients.dropout_factors(arguments["query"], arguments["key"], dropout_p)
    results = attend(arguments, reference, arithmetic=gradients._by_definition)
    return results if wants_lse else results[0]


def step(arguments, function=attend, dtype=None):
    """The results, and the gradient of each floating-point tensor."""
    arguments, leaves = learning(arguments, dtype)
    torch.manual_seed(gradients.DROPOUT_SEED)
    results = function(arguments)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).to(BF16).to(x) for x in results]
    return [x.detach() for x in (*results, *torch.autograd.grad(results, list(leaves.values()), upstream))]


def check(got, arguments, limit):
    for index, (one, want) in enumerate(zip(got, step(arguments, by_definition, F64), strict=True)):
        empty = want == -math.inf
        assert torch.equal(one == -math.inf, empty)
        # With one key for each query, dQ and dK are 0.
        assert (one - want).masked_fill(empty, 0).norm() < limit * max(want.masked_fill(empty, 0).norm(), 1), index


@pytest.mark.parametrize(("dtype", "limit"), [(F32, 1e-5), (BF16, 1e-2)], ids=["f32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_against_float64(device, gathered, case, dtype, limit):
    arguments = moved(CASES[case](), device, dtype)
    before = {name: value.clone() for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    check(step(arguments), arguments, limit)
    assert gathered or None in arguments.get("window", [None])
    assert all(torch.equal(arguments[name], value) for name, value in before.items())


def test_a_checkpoint_and_a_second_run_give_the_same_bits(device):
    arguments = moved(with_everything(), device, F32)
    want = step(arguments)
    assert_close(step(arguments), want, rtol=0, atol=0)
    assert_close(step(arguments, partial(checkpoint, attend, use_reentrant=False)), want, rtol=0, atol=0)


def test_compiled(device):
    arguments = moved(with_everything() | {"dropout_p": 0.0}, device, F32)
    check(step(arguments, torch.compile(attend, fullgraph=True, backend="aot_eager")), arguments, 1e-5)


def test_nan_stays_in_its_sequence_and_padding_may_hold_it(device, gathered):
    arguments = moved(with_everything(), device, F32)
    want = step(arguments)
    (rows, keys), poisoned = (slice(*arguments[f"cu_seqlens_{side}"][9:11].tolist()) for side in "qk"), {}
    for name, own in (("query", rows), ("key", keys), ("value", keys)):
        tensor = poisoned[name] = arguments[name].clone()
        tensor[:3] = tensor[-3:] = tensor[own] = math.nan
    got = step(arguments | poisoned)
    assert gathered
    assert got[0][rows].isnan().any()
    for index, own in ((0, rows), (2, rows), (3, keys), (4, keys)):
        got[index][own] = want[index][own]
        assert torch.equal(got[index], want[index])


@pytest.mark.parametrize(
    ("name", "place", "wrong"),
    [
        ("cu_seqlens_q", 0, -4),
        ("cu_seqlens_q", 6, 5),
        ("cu_seqlens_q", 12, 2**31 - 1),
        ("cu_seqlens_k", 3, -(2**31)),
        ("cu_seqlens_k", 15, 10**6),
        ("key_lengths", 5, 13),
    ],
)
def test_bad_metadata_gives_the_nan_rows_of_dense_chunks(monkeypatch, device, name, place, wrong):
    arguments = with_everything()
    arguments[name][place] = wrong
    arguments = moved(arguments, device, F32)
    got = step(arguments)
    monkeypatch.setattr(packed_tiles, "tiles_of", lambda *_: None)
    assert got[0].isnan().any()
    assert_close(got, step(arguments), equal_nan=True, rtol=1e-4, atol=1e-4)


class Work(TorchDispatchMode):
    """Counts the scores of the matrix products, which have a head dim of 8, and the elements that operations write."""

    scores = elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if function is torch.ops.aten.bmm.default:
            self.scores += arguments[0].numel() * arguments[1].shape[2] // 8
        if function is torch.ops.aten.index_add_.default:
            self.elements += arguments[3].numel()
        elif function is torch.ops.aten.index_put_.default:
            self.elements += arguments[2].numel()
        elif not function.is_view:
            self.elements += sum(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def work_of(queries, keys, keywords):
    """Of both passes, which have seven products between them."""
    arguments = packed(queries, keys, heads=1, key_heads=1, spare=0) | {"align": "top_left"} | keywords
    with watch.routes() as seen:
        attend(arguments)
    call, tensors, seed = seen.ran[0].call, seen.ran[0].tensors, torch.tensor([1, 2])
    with Work() as work:
        output, _ = chunked.attend(call, tensors, seed)
        chunked.backward(call, tensors, seed, [True] * 3 + [False] * (len(tensors) - 3), output, None)
    return work.scores / 7, work.elements


def needed(queries, keys, window=(math.inf, math.inf)):
    left, right = window
    pairs = zip(queries, keys, strict=True)
    return sum(max(min(k, row + right + 1) - max(row - left, 0), 0) for q, k in pairs for row in range(q))


MIXES = {
    "short": lambda n: (SHORT * 32 * n,) * 2,
    "one long and many short": lambda n: ((*SHORT * 16 * n, round(200 * n**0.5), *SHORT * 16 * n),) * 2,
    "one query each": lambda n: ([1] * 256 * n, [8 * length for length in SHORT] * 32 * n),
}
FEATURES = [{"dropout_p": 0.1}, {"softcap": 5.0}, {"alibi_slopes": torch.ones(1)}, {"window": (40, 40)}]


@pytest.mark.parametrize("keywords", FEATURES, ids=lambda keywords: next(iter(keywords)))
@pytest.mark.parametrize("mix", MIXES)
def test_work_on_a_cpu_follows_the_needed_scores(mix, keywords):
    elements = []
    for queries, keys in map(MIXES[mix], (1, 8)):
        scores, written = work_of(queries, keys, keywords)
        least = needed(queries, keys, keywords.get("window", (math.inf, math.inf)))
        assert least <= scores <= 2 * least
        elements.append(written)
    assert elements[1] <= 9 * elements[0]


@pytest.mark.parametrize("keywords", FEATURES[:3], ids=lambda keywords: next(iter(keywords)))
@pytest.mark.parametrize("mix", MIXES)
def test_work_on_a_gpu_follows_the_window(monkeypatch, mix, keywords):
    as_on_a_gpu(monkeypatch)
    elements = []
    for queries, keys in map(MIXES[mix], (1, 8)):
        scores, written = work_of(queries, keys, keywords | {"window": (8, 8)})
        assert needed(queries, keys, (8, 8)) <= scores <= 2 * sum(queries) * 2 * 17
        elements.append(written)
    assert elements[1] <= 9 * elements[0]


def test_the_tiles_of_a_gpu_read_nothing_on_the_host(gathered):
    """A meta tensor has no values to read."""
    given = [torch.empty(1, 2, 4096, 8, device="meta") for _ in range(3)]
    call = dataclasses.replace(described_for_a_gpu(*given), window_left=5, window_right=3, sequences=64)
    offsets = torch.empty(65, dtype=torch.int32, device="meta")
    tensors = Tensors(*given, cu_seqlens_q=offsets, cu_seqlens_k=offsets.clone())
    output, _ = chunked.attend(call, tensors)
    chunked.backward(call, tensors, None, [True] * 3 + [False] * (len(tensors) - 3), output, None)
    assert gathered


def test_memory_is_linear(device):
    peaks = []
    for count in (16, 64):
        lengths = (*SHORT * count, 10 * count)
        arguments = moved(packed(lengths, lengths) | WINDOW | {"dropout_p": 0.1}, device, F32)
        peaks.append(watch.peak_bytes(partial(step, arguments), device))
    assert peaks[1] <= 4 * peaks[0]


@pytest.mark.gpu
def test_a_captured_step_follows_new_offsets(gathered):
    lengths = [40] * 100
    given = packed(lengths, lengths, key_heads=2, spare=0) | WINDOW | {"softcap": 3.0}
    arguments, leaves = learning(moved(given | {"alibi_slopes": torch.rand(100, 4)}, "cuda", F32))

    def run(arguments, leaves, function):
        output = function(arguments)
        return output.detach(), *torch.autograd.grad(output.square().sum(), list(leaves.values()))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(arguments, leaves, attend)
    with torch.cuda.graph(graph, stream=stream):
        got = run(arguments, leaves, attend)
    assert gathered
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        arguments[name].copy_(integers(*itertools.accumulate([1, 0, 3000, 3] + [9] * 96, initial=0)))
    graph.replay()
    assert max(map(limits.relative_error, got, run(*learning(arguments, F64), by_definition))) < 1e-5
