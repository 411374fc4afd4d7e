"""The `torch` route: its gradients, its memory, when it is torch's fused call, and the faults that it mends."""

import dataclasses
import functools
import math

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn._core import runner_cache
from anyattn._routes import fallback
from anyattn._routes.fallback import dense_chunks, sdpa, sdpa_masks
from anyattn._spec.call import Tensors
from support import limits, reference, watch
from support.torch_route_cases import (
    BF16,
    F32,
    F64,
    FEATURES,
    attend,
    described_for_a_gpu,
    fused_kernels,
    holey_mask,
    integers,
    learning,
    moved,
    operands,
)

on_each_device = pytest.mark.parametrize("device", watch.DEVICES)


@pytest.fixture(autouse=True)
def _torch_route():
    torch.manual_seed(0)
    anyattn.settings(route="torch", strict=True)
    runner_cache.clear()


@pytest.fixture
def small_chunks(monkeypatch):
    """Small inputs then take several bands of rows and several groups of heads."""
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 600)
    monkeypatch.setattr(sdpa_masks, "_MIN_BAND_ROWS", 16)


@on_each_device
@pytest.mark.parametrize(("dtype", "limit"), [(F32, 1e-5), (BF16, 1e-2)], ids=["f32", "bf16"])
@pytest.mark.parametrize("feature", FEATURES)
def test_gradients_against_float64(small_chunks, device, dtype, limit, feature):
    arguments = moved(FEATURES[feature](), device, dtype)
    with_lse = arguments.pop("return_lse", False)
    (arguments, leaves), (wide_arguments, wide_leaves) = learning(arguments), learning(arguments, F64)
    got = attend(arguments, return_lse=True) if with_lse else (attend(arguments),)
    want = attend(wide_arguments, reference)[: len(got)]
    upstream = [torch.randn_like(result) for result in got]
    torch.autograd.backward(got, upstream)
    torch.autograd.backward(want, [gradient.double() for gradient in upstream])

    assert limits.relative_error(got[0].detach(), want[0].detach()) < limit
    for name, leaf in leaves.items():
        assert limits.relative_error(leaf.grad, wide_leaves[name].grad) < limit, name
    if feature == "packed":
        assert not any(leaf.grad[-2:].any() for leaf in leaves.values())


def test_backward_redoes_the_same_dropout(small_chunks):
    def seeded(*tensors):
        torch.manual_seed(1)
        return anyattn.attention(*tensors, dropout_p=0.3, is_causal=True, enable_gqa=True)

    _, leaves = learning(operands(key_heads=2), F64)
    assert torch.autograd.gradcheck(seeded, tuple(leaves.values()), fast_mode=True)


@on_each_device
def test_padding_that_holds_nan_leaves_the_gradients_alone(device):
    def gradients(padding):
        torch.manual_seed(0)
        arguments = operands() | {"key_lengths": integers(30, 30), "softcap": 3.0}
        arguments["key"][:, :, 30:] = arguments["value"][:, :, 30:] = padding
        arguments, leaves = learning(moved(arguments, device, F32))
        return torch.autograd.grad(attend(arguments).square().sum(), list(leaves.values()))

    assert_close(gradients(math.nan), gradients(0.0), rtol=0, atol=0)


def long_call(kind, tokens):
    arguments = operands(tokens, tokens, heads=1, key_heads=1, size=8, value_size=8, batch=1)
    if kind == "packed":
        offsets = integers(0, tokens // 2, tokens)
        tensors = {name: tensor[0].transpose(0, 1) for name, tensor in arguments.items()}
        return tensors | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    return (
        arguments
        | {
            "plain": {},
            "sizes differ": {"value": torch.randn(1, 1, tokens, 20)},
            "three dimensions": {name: tensor[0] for name, tensor in arguments.items()},
            "last stride 2": {"key": torch.randn(1, 1, tokens, 16)[..., ::2]},
            "dropout": {"dropout_p": 0.1},
            "bool mask": {"attn_mask": torch.ones(tokens, tokens, dtype=torch.bool)},
            "bias of keys": {"attn_mask": torch.randn(1, tokens)},
            "mask and causal": {"attn_mask": torch.ones(1, tokens, dtype=torch.bool), "is_causal": True},
            "softcap": {"softcap": 5.0},
        }[kind]
    )


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize(
    "kind",
    [
        *("plain", "sizes differ", "three dimensions", "last stride 2", "dropout"),
        *("bool mask", "bias of keys", "mask and causal", "softcap", "packed"),
    ],
)
def test_memory_is_linear_in_the_length(monkeypatch, device, kind):
    # With chunks of the real size, a length that tells the two apart would take a minute.
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 2**15)

    def peak(tokens):
        arguments, leaves = learning(moved(long_call(kind, tokens), device, F32))

        def step():
            return torch.autograd.grad(attend(arguments).sum(), list(leaves.values()))

        # cuBLAS keeps the workspace of its first use. That step's gradients are held, since autograd's thread may
        # otherwise be the last to let go of them, during the measurement, which would lower it by their size.
        _held = step() if device == "cuda" else None
        return watch.peak_bytes(step, device)

    short, long = peak(768), peak(1536)
    assert long < 2.2 * short
    assert long < 1536**2 * 4 / 2


DIRECT = {
    "plain": operands,
    "causal": FEATURES["causal"],
    "grouped": FEATURES["grouped"],
    "one query at the end": lambda: operands(1) | {"is_causal": True, "align": "bottom_right"},
    "a window that hides nothing": lambda: operands(45) | {"window": (44, None)},
    "the head size of a VAE": lambda: operands(64, 64, 1, 1, 512, 512, batch=1),
}


@on_each_device
@pytest.mark.parametrize("kind", DIRECT)
def test_it_is_the_fused_call_where_that_does_the_job(device, kind):
    arguments = moved(DIRECT[kind](), device, BF16)
    as_torch = {name: value for name, value in arguments.items() if name not in ("window", "align")}
    as_torch["is_causal"] = kind == "causal"
    with watch.routes() as seen:
        got = attend(arguments)
        names = watch.operators(lambda: attend(arguments))
    assert fallback.is_fused(seen.planned[0].call)
    assert len(fused_kernels(names)) == 1
    # On grouped heads, older releases of torch take their quadratic kernel, which rounds otherwise.
    slack = 0.02 if kind == "grouped" else 0
    assert_close(got, torch.nn.functional.scaled_dot_product_attention(**as_torch), rtol=0, atol=slack)


@on_each_device
@pytest.mark.parametrize("feature", ["odd sizes", "negative scale", "bool mask", "bias"])
def test_a_call_is_fitted_to_the_fused_kernels(device, feature):
    arguments = moved(FEATURES[feature](), device, BF16)
    assert len(fused_kernels(watch.operators(lambda: attend(arguments)))) == 1


@pytest.mark.parametrize("feature", ["odd sizes", "window", "key_lengths", "softcap", "alibi", "sinks", "packed"])
def test_what_needs_copies_or_chunks_is_not_called_fused(feature):
    with watch.routes() as seen:
        attend(FEATURES[feature]())
    assert not fallback.is_fused(seen.planned[0].call)


def test_a_patched_torch_is_not_called(monkeypatch):
    arguments = operands()
    want = torch.nn.functional.scaled_dot_product_attention(**arguments)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", anyattn.attention)
    assert torch.equal(attend(arguments), want)


def test_without_a_fused_kernel_it_runs_in_chunks_until_there_is_one():
    arguments = operands()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert not [name for name in watch.operators(lambda: attend(arguments)) if "scaled_dot_product" in name]
    assert fused_kernels(watch.operators(lambda: attend(arguments)))


@pytest.mark.gpu
def test_tf32_does_not_coarsen_the_chunks():
    arguments = moved(operands(256, 256, size=64) | {"softcap": 30.0}, "cuda", F32)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        got = attend(arguments)
    finally:
        torch.set_float32_matmul_precision(before)
    assert limits.relative_error(got, attend(arguments, reference)[0]) < 3e-6


def faulty_kernel(query, key, value, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """torch's call on the CPU, with the faults of its GPU kernels."""
    assert mask is None or mask.dtype in (torch.bool, query.dtype)
    if mask is not None:
        hidden = ~mask if mask.dtype == torch.bool else mask == -math.inf
        mask = mask.masked_fill(hidden.all(-1, keepdim=True), mask.dtype == torch.bool)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return output if scale is None or scale > 0 else output * math.nan


def run_as_on_a_gpu(query, key, value, attn_mask=None, **keywords):
    call = described_for_a_gpu(query, key, value, attn_mask, **keywords)
    return sdpa.plan(call, fallback=None)(Tensors(query, key, value, attn_mask))[0]


FAULTS = {
    "a row all False": lambda: {"attn_mask": holey_mask(2, 1, 37, 48)},
    "a row all -inf": lambda: {"attn_mask": holey_mask(1, 1, 37, 48).to(BF16).log()},
    "an fp32 bias": lambda: {"attn_mask": 200 + torch.randn(1, 4, 37, 48)},
    "a scale of 0": lambda: {"scale": 0.0},
    "a negative scale": lambda: {"scale": -0.1},
}


@pytest.mark.parametrize("place", ["imitated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_faults_of_gpu_kernels_are_mended(monkeypatch, small_chunks, place, training, fault):
    run = anyattn.attention
    if place == "imitated":
        run = run_as_on_a_gpu
        monkeypatch.setattr(sdpa, "_attention", faulty_kernel)
    device = "cuda" if place == "cuda" else "cpu"
    tensors, extra = moved(operands(keys=48), device, BF16), moved(FAULTS[fault](), device, BF16)
    untouched = {name: value.clone() for name, value in extra.items() if isinstance(value, torch.Tensor)}
    (narrow, leaves), (wide, wide_leaves) = learning(tensors), learning(tensors, F64)

    got, (want, _) = run(**(narrow if training else tensors), **extra), reference.attention(**wide, **extra)
    assert limits.relative_error(got.detach(), want.detach()) < 1e-2
    assert not got[(want == 0).all(-1)].any()
    assert all(torch.equal(extra[name], value) for name, value in untouched.items())
    if training:
        upstream = torch.randn_like(got)
        torch.autograd.backward((got, want), (upstream, upstream.double()))
        for name, leaf in leaves.items():
            assert limits.relative_error(leaf.grad, wide_leaves[name].grad) < 2e-2, name


def test_an_upstream_gradient_of_a_wide_span_reaches_the_kernel_compact():
    arguments, _ = learning(operands())
    output, arrived = run_as_on_a_gpu(**arguments), []
    kernel = output.grad_fn
    while "ScaledDotProduct" not in kernel.name():
        kernel = kernel.next_functions[0][0]
    kernel.register_prehook(lambda gradients: arrived.append(gradients[0].untyped_storage().nbytes()))
    output.backward(torch.randn(2, 4, 37, 64)[..., :16])
    assert arrived == [output.nbytes]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_an_upstream_gradient_without_gaps_reaches_the_kernel_uncopied(order):
    arguments, _ = learning(operands())
    output, arrived = run_as_on_a_gpu(**arguments), []
    upstream = torch.empty_permuted(output.shape, order).normal_()
    output.grad_fn.register_prehook(lambda gradients: arrived.append(gradients[0].data_ptr()))
    output.backward(upstream)
    assert arrived == [upstream.data_ptr()]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_batch_of_upstream_gradients_with_gaps():
    (arguments, _), upstream = learning(operands()), torch.randn(3, 2, 4, 37, 64)[..., :16]
    got, want = (
        torch.autograd.grad(function(**arguments), arguments["query"], upstream, is_grads_batched=True)
        for function in (run_as_on_a_gpu, torch.nn.functional.scaled_dot_product_attention)
    )
    assert_close(got, want)


@pytest.mark.parametrize(
    ("shape", "dtype", "needs_grad", "want"),
    [
        ((1, 1, 16384, 512), BF16, False, True),
        ((1, 1, 16384, 512), F32, False, True),
        ((1, 40, 2**19, 128), BF16, False, True),
        ((1, 40, 2**19, 128), BF16, True, False),  # an upstream gradient of 5 GiB
        ((70000, 1, 16, 64), BF16, False, False),
        ((1, 8, 128, 5), BF16, False, False),
        ((1, 8, 128, 64), F64, False, False),
    ],
)
def test_which_calls_are_fused_on_a_gpu(shape, dtype, needs_grad, want):
    tensor = functools.partial(torch.empty, shape, dtype=dtype, device="meta")
    call = dataclasses.replace(described_for_a_gpu(tensor(), tensor(), tensor()), needs_grad=needs_grad)
    assert fallback.is_fused(call) == want
