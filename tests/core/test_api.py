"""The public calls: what they refuse, that they mean what torch's call means, and the plans that they reuse."""

import functools
import inspect
import itertools
import math
import re
import weakref

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_attention
from torch.testing import assert_close

import anyattn
from anyattn._core import runner_cache
from anyattn._spec.call import Layout
from support import watch

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
randn, ones = torch.randn, torch.ones
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def seen():
    with watch.routes() as seen:
        yield seen


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def batched(**changes):
    return {"query": randn(2, 4, 5, 8), "key": randn(2, 4, 7, 8), "value": randn(2, 4, 7, 8)} | changes


def packed(**changes):
    tensors = {"query": randn(5, 4, 8), "key": randn(7, 4, 8), "value": randn(7, 4, 8)}
    offsets = {"cu_seqlens_q": integers(0, 2, 5), "cu_seqlens_k": integers(0, 3, 7)}
    return tensors | offsets | {"max_seqlen_q": 3, "max_seqlen_k": 4} | changes


def jagged(*lengths, device="cpu"):
    parts = [randn(length, 2, 8, device=device) for length in lengths]
    return torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)


def test_importing_imports_no_torch():
    code = "import sys, anyattn; anyattn.settings(precision='fp8'); print('torch' in sys.modules, *dir(anyattn))"
    process = watch.fresh_python(code)
    loaded, *names = process.stdout.split()
    assert (loaded, process.stderr) == ("False", "")
    assert set(anyattn.__all__) <= set(names)
    assert not hasattr(anyattn, "atention")


def test_explain_takes_the_arguments_of_attention_and_runs_nothing(seen):
    assert inspect.signature(anyattn.explain).parameters == inspect.signature(anyattn.attention).parameters
    choice = anyattn.explain(**batched(precision="fp8", attn_mask=causal_lower_right(5, 7)))
    assert (choice.route, choice.precision, seen.planned) == ("torch", "exact", [])


# Each message has the argument, its value and what would do. Three dots stand for anything.
REFUSALS = [
    ({"query": [1.0]}, TypeError, "query is a list; it must be a torch.Tensor"),
    ({"value": None}, TypeError, "value is a NoneType; it must be a torch.Tensor"),
    ({"sinks": [0.5] * 4}, TypeError, "sinks is a list; it must be a torch.Tensor"),
    ({"key": randn(7, 8).to_sparse()}, TypeError, "key has layout torch.sparse_coo; ... dense"),
    ({"key": randn(2, 4, 7, 8, device="meta")}, ValueError, "key is on meta; ... cpu"),
    ({"key_lengths": integers(1, 2).to("meta")}, ValueError, "key_lengths is on meta; ... cpu"),
    ({"query": ones(2, 4, 5, 8).int()}, TypeError, "query has dtype torch.int32; ... bfloat16"),
    ({"value": randn(2, 4, 7, 8).half()}, TypeError, "value has dtype torch.float16; ... torch.float32"),
    ({"query": randn(8)}, ValueError, "query has shape (8,); ... at least two dimensions"),
    ({"key": randn(2, 4, 7, 9)}, ValueError, "key has head size 9; ... 8"),
    ({"value": randn(2, 4, 6, 8)}, ValueError, "value has 6 tokens; ... 7"),
    ({"key": randn(3, 4, 7, 8)}, ValueError, "key has batch dimensions (3,); ... (2,)"),
    ({"key": randn(2, 2, 7, 8)}, ValueError, "key has 2 heads for 4 query heads; pass enable_gqa=True"),
    ({"value": randn(2, 3, 7, 8), "enable_gqa": True}, ValueError, "value has 3 heads for 4 ... divisor"),
    ({"attn_mask": ones(5, 7).long()}, TypeError, "attn_mask has dtype torch.int64; it must be bool"),
    ({"attn_mask": ones(5, 7).half()}, TypeError, "attn_mask has dtype torch.float16; ... float32"),
    ({"attn_mask": ones(7)}, ValueError, "attn_mask has shape (7,); ... two dimensions"),
    ({"attn_mask": ones(2, 5, 7)}, ValueError, "attn_mask has shape (2, 5, 7); ... (2, 4, 5, 7)"),
    ({"attn_mask": ones(1, 2, 4, 5, 7)}, ValueError, "attn_mask has shape (1, 2, 4, 5, 7); ... (2, 4, 5, 7)"),
    ({"attn_mask": causal_lower_right(5, 6)}, ValueError, "attn_mask is a CausalBias for 5 ... 6 keys; ... 5 and 7"),
    ({"attn_mask": causal_upper_left(5, 7), "is_causal": True}, ValueError, "is_causal is True ... only one"),
    ({"attn_mask": causal_lower_right(5, 7), "align": "top_left"}, ValueError, "align is 'top_left', ... pass None"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5; it must be from 0 to 1"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1; it must be from 0 to 1"),
    ({"dropout_p": True}, TypeError, "dropout_p is True; ... number"),
    ({"is_causal": 0}, TypeError, "is_causal is 0; it must be True or False"),
    ({"enable_gqa": None}, TypeError, "enable_gqa is None; it must be True or False"),
    ({"return_lse": "yes"}, TypeError, "return_lse is 'yes'; it must be True or False"),
    ({"scale": math.nan}, ValueError, "scale is nan; it must be finite"),
    ({"scale": [0.1]}, TypeError, "scale is [0.1]; ... number"),
    ({"scale": torch.nn.Parameter(ones(()))}, TypeError, "scale is Parameter ... number"),
    ({"precision": "int4"}, ValueError, "precision is 'int4'; ... 'exact', 'fp16', 'int8', 'fp8', 'fp4'"),
    ({"precision": torch.float16}, TypeError, "precision is torch.float16; ... 'fp16'"),
    ({"window": 3}, TypeError, "window is 3; it must be a pair"),
    ({"window": (1, 2, 3)}, ValueError, "window is (1, 2, 3); it must be a pair"),
    ({"window": (-1, 2)}, ValueError, "window's left side is -1; ... None for an open side"),
    ({"window": (1, 2.0)}, TypeError, "window's right side is 2.0; it must be an integer"),
    ({"window": (1, 2)}, ValueError, "align is None, ... 5 queries and 7 keys window ... 'bottom_right'"),
    ({"alibi_slopes": ones(4)}, ValueError, "align is None, ... alibi_slopes ... 'bottom_right'"),
    ({"align": "lower_right"}, ValueError, "align is 'lower_right'; ... 'top_left', 'bottom_right'"),
    ({"key_lengths": ones(2)}, TypeError, "key_lengths has dtype torch.float32; ... int32"),
    ({"key_lengths": integers(1, 2, 3)}, ValueError, "key_lengths has shape (3,); it must be (2,)"),
    ({"softcap": 0.0}, ValueError, "softcap is 0.0; it must be above 0, or None"),
    ({"softcap": math.inf}, ValueError, "softcap is inf; it must be finite"),
    ({"alibi_slopes": ones(3, 4)}, ValueError, "alibi_slopes has shape (3, 4); it must be (4,) or ... (2, 4)"),
    ({"sinks": ones(2, 4)}, ValueError, "sinks has shape (2, 4); it must be (4,)"),
    ({"sinks": ones(4).int()}, TypeError, "sinks has dtype torch.int32; ... float32"),
    ({"blocks": ones(1, 1)}, TypeError, "blocks is a Tensor; ... anyattn.Blocks"),
]
PACKED_REFUSALS = [
    ({"query": randn(1, 5, 4, 8)}, ValueError, "query has shape (1, 5, 4, 8); ... (tokens, heads, size)"),
    ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q is a NoneType; it must be a torch.Tensor"),
    ({"cu_seqlens_q": integers()}, ValueError, "cu_seqlens_q has shape (0,); it must be (sequences + 1,)"),
    ({"cu_seqlens_k": integers(0, 7)}, ValueError, "cu_seqlens_k has shape (2,); it must be (3,)"),
    ({"cu_seqlens_k": ones(3)}, TypeError, "cu_seqlens_k has dtype torch.float32; ... int32"),
    ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1; it must be an integer of 0 or more"),
    ({"max_seqlen_k": 4.0}, TypeError, "max_seqlen_k is 4.0; it must be an integer"),
    ({"key_lengths": integers(1)}, ValueError, "key_lengths has shape (1,); it must be (2,): one for each sequence"),
]


def assert_refused(function, arguments, error, message):
    with pytest.raises(error, match="(?s)" + ".*".join(map(re.escape, message.split(" ... ")))):
        function(**arguments)


@pytest.mark.parametrize(("change", "error", "message"), REFUSALS, ids=[row[2][:32] for row in REFUSALS])
def test_refusals_come_before_any_launch(seen, change, error, message):
    anyattn.attention(**batched())  # Its plan must not let the wrong call through.
    assert_refused(anyattn.attention, batched(**change), error, message)
    assert_refused(anyattn.explain, batched(**change), error, message)
    assert len(seen.planned) == len(seen.ran) == 1


@pytest.mark.parametrize(("change", "error", "message"), PACKED_REFUSALS, ids=[row[2][:32] for row in PACKED_REFUSALS])
def test_refusals_of_packed_calls(seen, change, error, message):
    anyattn.varlen_attention(**packed())
    assert_refused(anyattn.varlen_attention, packed(**change), error, message)
    assert len(seen.planned) == len(seen.ran) == 1


@pytest.mark.parametrize(
    ("query", "key", "value", "mask"),
    [
        ((5, 8), (7, 8), (7, 3), (5, 7)),
        ((3, 5, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7)),
        ((3, 5, 8), (7, 8), (1, 7, 8), (5, 1)),
        ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 16), (3, 5, 7)),
        ((1, 3, 5, 8), (2, 1, 7, 8), (2, 3, 7, 8), (2, 1, 1, 7)),
        ((2, 1, 5, 8), (1, 3, 7, 8), (7, 8), (1, 1, 5, 7)),
        ((5, 8), (2, 3, 7, 8), (3, 7, 8), (1, 1)),
        ((2, 4, 3, 5, 8), (2, 4, 3, 7, 8), (2, 4, 3, 7, 8), (2, 4, 1, 5, 7)),
        ((2, 4, 3, 5, 8), (2, 1, 3, 7, 8), (4, 1, 7, 8), (2, 1, 1, 1, 7)),
        ((2, 4, 3, 5, 8), (2, 4, 3, 7, 8), (2, 4, 3, 7, 8), (4, 3, 5, 7)),
        ((2, 1, 3, 5, 8), (1, 4, 3, 7, 8), (3, 7, 8), (5, 7)),
        ((0, 3, 5, 8), (0, 3, 7, 8), (0, 3, 7, 8), (5, 7)),
        ((2, 3, 0, 8), (2, 3, 7, 8), (2, 3, 7, 8), (0, 7)),
        ((2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 8), (5, 0)),
    ],
    ids=str,
)
@pytest.mark.parametrize("device", watch.DEVICES)
def test_ranks_and_broadcasting_as_in_torch(device, query, key, value, mask):
    for kind in ("plain", "causal", "bool", "additive") * 2:  # The second round goes by the first one's plans.
        tensors = [randn(query), randn(key), randn(value)]
        tensors += {"bool": [randn(mask) > -0.5], "additive": [randn(mask)]}.get(kind, [])
        got = anyattn.attention(*(tensor.to(device) for tensor in tensors), is_causal=kind == "causal")
        want = torch_attention(
            *(tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors),
            is_causal=kind == "causal",
        )
        assert_close(got.cpu(), want.float(), msg=lambda text, kind=kind: f"{kind}: {text}")


@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 2, 3)], ids=str)
def test_gradients_and_the_lse_of_each_rank(leading):
    # With five dimensions, this mask makes the call run in parts.
    shapes = [(*leading, 5, 8), (*leading[1:], 7, 8), (*leading[-1:], 7, 4), (*leading[-2:], 5, 7)]
    for _ in range(2):
        query, key, _, mask = tensors = [randn(shape, requires_grad=True) for shape in shapes]
        (got, lse), want = anyattn.attention(*tensors, return_lse=True), torch_attention(*tensors)
        assert_close(lse, (query @ key.mT / 8**0.5 + mask).logsumexp(-1))
        assert_close(
            torch.autograd.grad(got.square().sum(), tensors), torch.autograd.grad(want.square().sum(), tensors)
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"key": randn(2, 2, 7, 8), "value": randn(2, 1, 7, 8), "enable_gqa": True},
        {"key": randn(2, 2, 7, 8), "value": randn(2, 4, 7, 8), "enable_gqa": True},
        {"query": randn(4, 5, 8), "key": randn(2, 7, 8), "value": randn(2, 7, 8), "enable_gqa": True},
        {"scale": 0.0},
        {"scale": 2},
        {"scale": np.float32(0.3), "dropout_p": False},
        {"scale": torch.tensor(0.3), "dropout_p": torch.tensor(0.0)},
        {"attn_mask": torch.full((5, 7), -math.inf)},
        {"attn_mask": causal_upper_left(5, 7)},
        {"attn_mask": causal_lower_right(5, 7)},
        {"attn_mask": causal_lower_right(6, 6)},
    ],
)
def test_other_arguments_as_in_torch(changes):
    arguments = batched(**changes)
    assert_close(anyattn.attention(**arguments), torch_attention(**arguments))


def test_a_flag_may_come_from_numpy():
    arguments = batched()
    assert_close(anyattn.attention(**arguments, is_causal=np.True_), torch_attention(**arguments, is_causal=True))


@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_autocast_casts_operands_and_mask_but_leaves_fp64(device, dtype):
    query, key, value = (tensor.to(device) for tensor in batched().values())
    mask = (100 + randn(5, 7, device=device)).expand(2, 4, 5, 7)  # Rounding it changes the result greatly.
    want = anyattn.attention(query.to(dtype), key.half().to(dtype), value.to(dtype), mask.to(dtype), softcap=9.0)
    with torch.autocast(device, dtype):
        got = anyattn.attention(query, key.half(), value, mask, softcap=9.0)
        assert anyattn.attention(query, key, value).dtype == torch_attention(query, key, value).dtype == dtype
        assert anyattn.attention(query.double(), key.double(), value.double()).dtype == torch.float64
    assert_close(got, want)


@pytest.mark.parametrize("device", watch.DEVICES)
def test_nested_tensors(device):
    query = jagged(3, 6, device=device)
    output = anyattn.attention(query, query, query, scale=0.2)
    for got, part in zip(output.unbind(), query.unbind(), strict=True):
        assert_close(got, torch_attention(part, part, part, scale=0.2))
    assert anyattn.explain(query, query, query).route == "torch"


def test_nested_tensors_drop_no_argument():
    arguments = dict.fromkeys(("query", "key", "value"), jagged(3, 6))
    for name, value in {"window": (1, 1), "softcap": 5.0, "sinks": ones(2), "align": "bottom_right"}.items():
        assert_refused(anyattn.attention, arguments | {name: value}, ValueError, f"{name} is ... varlen_attention")
    assert_refused(anyattn.attention, batched(key=arguments["key"]), TypeError, "key is nested; ... dense")
    with anyattn.settings(route="mma"):
        assert_refused(anyattn.attention, arguments, ValueError, "route is 'mma', but only 'torch'")


@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize("keywords", [{}, {"softcap": 5.0}], ids=["as torch", "beyond torch"])
def test_dropout_drops_that_share_and_follows_the_seed(device, keywords):
    query, value = randn(2, 2, 64, 64, device=device), torch.eye(64, device=device).repeat(2, 2, 1, 1)

    @torch.no_grad()
    def weights(dropout_p):
        return anyattn.attention(query / 4, query / 4, value, dropout_p=dropout_p, **keywords)

    torch.manual_seed(1)
    first, second = weights(0.25), weights(0.25)
    torch.manual_seed(1)
    assert torch.equal(first, weights(0.25))
    dropped = first == 0
    assert_close(first, (weights(0.0) / 0.75).masked_fill(dropped, 0))
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.02)
    for other in (second == 0, *(dropped.roll(1, axis) for axis in range(4))):
        assert (dropped & other).float().mean().item() == pytest.approx(0.25**2, abs=0.015)
    assert not weights(1.0).any()


def stored_in(order, shape):
    return torch.empty_permuted(shape, order).normal_()


@pytest.mark.parametrize("keywords", [{}, {"softcap": 5.0}, {"attn_mask": ones(5, 7).bool()}], ids=list)
@pytest.mark.parametrize("value_size", [8, 16])
def test_the_output_has_the_memory_order_of_the_query(keywords, value_size):
    for leading in [(), (3,), (2, 3), (2, 4, 3)]:
        key, value = randn(*leading, 7, 8), randn(*leading, 7, value_size)
        for order in itertools.permutations(range(len(leading) + 2)):
            query = stored_in(order, (*leading, 5, 8))
            want = stored_in(order, (*leading, 5, value_size)).copy_(
                anyattn.attention(query.contiguous(), key, value, **keywords)
            )
            for _ in range(2):
                assert_close(anyattn.attention(query, key, value, **keywords), want, check_stride=True)


def test_a_view_of_a_fused_projection_gives_a_dense_output():
    query, key, value = randn(2, 5, 3, 4, 8).permute(2, 0, 3, 1, 4)
    assert anyattn.attention(query, key, value).transpose(1, 2).is_contiguous()
    arguments = packed(query=randn(5, 3, 4, 8)[:, 0])
    assert anyattn.varlen_attention(**arguments).is_contiguous()
    assert anyattn.varlen_attention(**arguments, return_lse=True)[1].shape == (4, 5)


@pytest.mark.parametrize("leading", [(2,), (2, 3)], ids=str)
def test_a_mask_reaches_the_route_in_place_and_unexpanded(seen, leading):
    query, mask = randn(*leading, 4, 6, 8), randn(2, *(1,) * len(leading), 6, 6) > 0
    anyattn.attention(query, query, query, mask.expand(*leading, 4, 6, 6))
    assert {run.tensors.mask.untyped_storage().data_ptr() for run in seen.ran} == {mask.data_ptr()}
    assert {run.tensors.mask.shape[1] for run in seen.ran} == {1}


def test_a_wide_integer_out_of_range_does_not_wrap_into_it():
    output = anyattn.attention(**batched(key_lengths=integers(3, 2**32 + 3, dtype=torch.int64)))
    assert output[0].isfinite().all()
    assert output[1].isnan().all()


def test_meta_tensors_give_the_shape():
    query = torch.empty(2, 5, 4, 8, device="meta").transpose(1, 2)
    output = anyattn.attention(query, query, query[..., :4])
    assert (output.shape, output.stride(), output.is_meta) == ((2, 4, 5, 4), (80, 4, 16, 1), True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_follows_a_call():
    query, key, value = batched().values()
    masks = randn(2, 5, 7) > -0.5

    def per_sample_gradients(attend):
        return torch.vmap(torch.func.grad(lambda *sample: attend(*sample).square().sum()))(query, key, value, masks)

    assert_close(per_sample_gradients(anyattn.attention), per_sample_gradients(torch_attention))
    in_chunks = functools.partial(anyattn.attention, softcap=2.0)
    assert_close(torch.vmap(in_chunks, 1, 1)(query, key, value), in_chunks(query, key, value))


def test_a_warm_call_plans_nothing_and_uses_its_own_tensors(seen):
    for _ in range(3):
        arguments = batched(attn_mask=randn(3, 5, 7)[1].t().contiguous().t())
        assert_close(anyattn.attention(**arguments), torch_attention(**arguments))
        anyattn.attention(**batched(window=[1, 2], align="top_left"))
        anyattn.varlen_attention(**packed(max_seqlen_q=torch.tensor(3)))
    assert (len(seen.planned), len(seen.ran)) == (3, 9)


def described(run):
    layouts = [None if tensor is None else Layout.of(tensor) for tensor in run.tensors]
    assert layouts[:4] == [run.call.query, run.call.key, run.call.value, run.call.mask]
    return run.call, run.precision, run.settings, layouts


def test_no_call_gets_the_plan_of_another(seen):
    def batched_call(**changes):
        arguments = batched(**changes)
        return lambda: anyattn.attention(**arguments)

    def packed_call(**changes):
        arguments = packed(**changes)
        return lambda: anyattn.varlen_attention(**arguments)

    def inside(block, call):
        def run():
            with block():
                return call()

        return run

    plain, learning = batched_call(), batched_call(value=randn(2, 4, 7, 8, requires_grad=True))
    calls = [
        plain,
        learning,
        inside(torch.no_grad, learning),
        inside(lambda: torch.autocast("cpu", BF16), plain),
        inside(lambda: torch.autocast("cpu", torch.float16), plain),
        inside(lambda: anyattn.settings(precision="fp8"), plain),
        inside(lambda: anyattn.settings(route="mma"), plain),
        inside(lambda: anyattn.settings(strict=True), plain),
        inside(torch.autograd.forward_ad.dual_level, plain),
        batched_call(query=randn(2, 4, 6, 8)[:, :, :5]),
        batched_call(query=randn(2, 4, 6, 8)[:, :, :4]),
        batched_call(query=randn(2, 5, 4, 8).transpose(1, 2)),
        batched_call(value=randn(2, 4, 7, 16)[..., :8]),
        batched_call(value=randn(2, 4, 7, 4)),
        batched_call(query=randn(321)[1:].view(2, 4, 5, 8)),
        *(batched_call(**{name: randn(449)[1:].view(2, 4, 7, 8)}) for name in ("key", "value")),
        batched_call(**{name: tensor.double() for name, tensor in batched().items()}),
        *(batched_call(attn_mask=mask) for mask in (ones(5, 7), ones(5, 7).bool(), ones(7).expand(5, 7))),
        *(batched_call(**{name: 0.5}) for name in ("scale", "softcap", "dropout_p")),
        *(batched_call(**{name: True}) for name in ("is_causal", "return_lse")),
        *(batched_call(window=window, align="top_left") for window in ((1, 2), (2, 1), (None, 2))),
        *(batched_call(**{name: ones(4)}, align="bottom_right") for name in ("sinks", "alibi_slopes")),
        *(batched_call(key_lengths=integers(3, 4, dtype=dtype)) for dtype in (torch.int32, torch.int64)),
        batched_call(precision="int8"),
        packed_call(),
        packed_call(max_seqlen_k=5),
        packed_call(cu_seqlens_q=integers(0, 5), cu_seqlens_k=integers(0, 7)),
    ]

    def outcome(call):
        torch.manual_seed(0)
        return call(), described(seen.ran[-1])

    alone = []
    for call in calls:
        runner_cache.clear()
        alone.append(outcome(call))
    runner_cache.clear()
    for call, want in [*zip(calls, alone, strict=True)] * 3:
        got = outcome(call)
        assert got[1] == want[1]
        assert_close(got[0], want[0], rtol=0, atol=0)


def warm(**changes):
    runner_cache.clear()
    arguments = batched(**changes)
    for _ in range(2):
        anyattn.attention(**arguments)
    return arguments


def test_a_warm_plain_call_builds_no_key_and_runs_what_torch_runs(monkeypatch):
    warm(is_causal=True)
    arguments = batched(is_causal=True)
    monkeypatch.delattr(runner_cache, "key_of")
    ours, torchs = (functools.partial(function, **arguments) for function in (anyattn.attention, torch_attention))
    assert torch.equal(ours(), torchs())
    assert watch.operators(ours) == watch.operators(torchs)


def test_a_torch_without_the_compilers_guard_only_costs_time(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    arguments = warm()
    assert torch.equal(anyattn.attention(**arguments), torch_attention(**arguments))


@pytest.mark.parametrize(
    "change",
    [{"is_causal": 0}, {"enable_gqa": 0}, {"scale": True}, {"scale": ones(2)}, {"dropout_p": []}, {"value": 1}],
)
def test_a_warm_call_still_refuses_a_wrong_type(change):
    with pytest.raises(TypeError, match=next(iter(change))):
        anyattn.attention(**warm(scale=1.0) | change)


@pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state):UserWarning")
def test_a_tensor_without_strides_may_follow_a_warm_call_of_its_size():
    arguments = warm()
    nested = {name: torch.nested.as_nested_tensor(list(tensor)) for name, tensor in arguments.items()}
    assert_close(torch.stack(anyattn.attention(**nested).unbind()), torch_attention(**arguments))
    for name, tensor in arguments.items():
        for other in (nested[name], tensor.to_sparse_csr()):
            with pytest.raises((TypeError, RuntimeError), match=r"nested|sparse"):
                anyattn.attention(**arguments | {name: other})


def test_a_warm_call_is_traced_as_the_custom_op():
    *operands, scale = warm(scale=0.5).values()
    graph = make_fx(lambda *operands: anyattn.attention(*operands, scale=scale))(*operands)
    assert "anyattn.attention_v1" in graph.code


def test_a_transform_leaves_no_plan_behind(seen):
    arguments = batched()
    torch.func.vmap(lambda factor: factor * anyattn.attention(**arguments))(ones(2))
    anyattn.attention(**arguments)
    assert [run.call.needs_grad for run in seen.ran] == [True, False]


def test_an_argument_that_changes_in_place_is_read_again():
    arguments, window, scale = batched(align="top_left"), [1, 1], torch.tensor(0.5)
    for keywords in ({"window": window, "scale": 0.25}, {"window": (3, 1), "scale": scale}):
        anyattn.attention(**arguments, **keywords)
    window[0], scale[()] = 3, 0.25
    want = anyattn.attention(**arguments, window=(3, 1), scale=0.25)
    assert_close(anyattn.attention(**arguments, window=window, scale=0.25), want)
    assert_close(anyattn.attention(**arguments, window=(3, 1), scale=scale), want)


def test_plans_are_bounded_and_keep_no_tensor_alive(monkeypatch):
    runner_cache.clear()
    monkeypatch.setattr(runner_cache, "CAPACITY", 4)
    for queries in range(1, 9):
        anyattn.attention(**batched(query=randn(2, 4, queries, 8)))
    assert len(runner_cache._runners) == 4

    arguments = packed(max_seqlen_q=torch.tensor(3))
    arguments["output"] = anyattn.varlen_attention(**arguments)
    references = [weakref.ref(value) for value in arguments.values() if isinstance(value, torch.Tensor)]
    del arguments
    assert [reference() for reference in references] == [None] * 7
