"""Which of torch's kernels a call would get, what follows from that, and that whatever torch fuses is fused."""

import contextlib
import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._core.api import deterministic_attention
from anyattn._core.choice import choose
from anyattn._routes.fallback import dense_chunks, sdpa, sdpa_backends, sdpa_masks, sdpa_split
from anyattn._spec.call import Tensors
from emulator import emulate
from support import limits, reference, targets, watch
from support.descriptions import call, card, hollow
from support.torch_route_cases import (
    BF16,
    F32,
    F64,
    described_for_a_gpu,
    fused_kernels,
    holey_mask,
    learning,
    moved,
    operands,
)

on_each_device = pytest.mark.parametrize("device", watch.DEVICES)
AS_ON_WINDOWS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

CALLS = {
    "Flux": call(4608, batch=1, heads=24),
    "short": call(77, batch=2, heads=12, size=64),
    "decoding": call(1, 8192, batch=1, heads=32),
    "training": call(4096, needs_grad=True),
    "masked": call(4096, mask=hollow(2, 1, 1, 4096, dtype=torch.bool)),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("capability", ["8.6", "8.9", "9.0", "10.0", "12.0"])
@pytest.mark.parametrize("name", CALLS)
def test_the_kernels_take_what_torch_would_give_its_memory_efficient_kernel(name, capability):
    def route(kernel):
        return choose(dataclasses.replace(CALLS[name], torch_kernel=kernel), card(capability), "exact", None).route

    assert route(sdpa_backends.EFFICIENT) == route(None) == ("wgmma" if capability == "9.0" else "mma")
    if capability != "9.0":
        assert route(sdpa_backends.FLASH) == route(sdpa_backends.CUDNN) == "torch"


@pytest.mark.parametrize("needs_grad", [False, True])
def test_many_short_sequences_stay_with_the_memory_efficient_kernel(needs_grad):
    windows = call(49, batch=4096, heads=4, size=32, needs_grad=needs_grad, torch_kernel=sdpa_backends.EFFICIENT)
    assert choose(windows, card("8.9"), "exact", None).route == "torch"


def test_a_plan_follows_torchs_flags():
    tensors = torch.randn(3, 1, 2, 64, 64, dtype=BF16).unbind()
    with emulate("8.9"), targets.EMULATED_89.entered() as programs:
        for flash in (True, False, True):
            programs.clear()
            with contextlib.nullcontext() if flash else sdpa_kernel(AS_ON_WINDOWS):
                for _ in range(3):
                    anyattn.attention(*tensors)
            assert len(programs) == (0 if flash else 3)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [targets.GPU_MMA, targets.POSED_89], ids=["own", "8.9"])
@pytest.mark.parametrize(("queries", "training"), [(2048, False), (2048, True), (1, False)])
def test_with_flash_and_cudnn_off_the_kernels_run(place, queries, training):
    query, key, value = (
        torch.randn(1, 16, tokens, 128, device="cuda", dtype=BF16, requires_grad=training)
        for tokens in (queries, 2048, 2048)
    )
    with place.entered(), sdpa_kernel(AS_ON_WINDOWS), anyattn.audit() as audit:
        output = anyattn.attention(query, key, value)
    assert audit.calls[0].route in ("wgmma", "mma")
    assert limits.relative_error(output.detach(), reference.attention(query, key, value)[0].detach()) < 4e-3


OPERATORS = {sdpa_backends.FLASH: "flash", sdpa_backends.CUDNN: "cudnn", sdpa_backends.EFFICIENT: "efficient"}
FUSED = {
    "plain": operands,
    "grouped": lambda: operands(key_heads=2) | {"enable_gqa": True},
    "head dim 512": lambda: operands(size=512, value_size=512),
    "odd sizes": lambda: operands(size=5, value_size=12),
    "a mask": lambda: operands() | {"attn_mask": holey_mask(2, 1, 37, 45)},
    "a mask with no key dimension": lambda: operands() | {"attn_mask": torch.arange(37)[:, None] != 3},
}
FUSED_ON_A_GPU = {
    "left padding": lambda: operands() | {"attn_mask": -1e9 * (torch.arange(45)[None] < 4), "is_causal": True},
    "a mask and causality": lambda: operands() | {"attn_mask": torch.arange(45)[None] > 1, "is_causal": True},
    "bottom right": lambda: operands() | {"is_causal": True, "align": "bottom_right"},
    "bottom right, grouped": lambda: FUSED["grouped"]() | {"is_causal": True, "align": "bottom_right"},
    "bottom right, masked": lambda: FUSED["a mask"]() | {"is_causal": True, "align": "bottom_right"},
    "a learnt bias": lambda: operands() | {"attn_mask": torch.randn(1, 4, 37, 45).to(BF16)},
    "a learnt bias with an empty row": lambda: (
        operands(keys=48) | {"attn_mask": holey_mask(1, 4, 37, 48).to(BF16).log()}
    ),
    "a learnt fp32 bias of keys": lambda: operands() | {"attn_mask": torch.randn(2, 1, 1, 45)},
    "a learnt bias and causality": lambda: FUSED_ON_A_GPU["a learnt bias"]() | {"is_causal": True},
}
EVERY_FUSED = [
    *[("cpu", name) for name in FUSED],
    *[pytest.param("cuda", name, marks=pytest.mark.gpu) for name in FUSED | FUSED_ON_A_GPU],
]


def arguments_for(name, device, dtype):
    arguments = moved((FUSED | FUSED_ON_A_GPU)[name](), device, dtype)
    if (mask := arguments.get("attn_mask")) is not None and mask.dtype == BF16:
        arguments["attn_mask"] = mask.to(dtype)
    return arguments


def check_gradients(function, arguments, limit, judged=None):
    """Gives the operators of both passes."""
    (narrow, leaves), (wide, wide_leaves) = learning(arguments), learning(arguments, F64)
    want, got = reference.attention(**wide)[0], []
    upstream = torch.randn_like(want).to(arguments["query"].dtype)
    want.backward(upstream.double())

    def step():
        got.append(function(**narrow))
        got[0].backward(upstream)

    names = watch.operators(step)
    assert limits.relative_error(got[0].detach(), want.detach()) < limit
    for name in judged or leaves:
        assert limits.relative_error(leaves[name].grad, wide_leaves[name].grad) < limit, name
    return names


@pytest.mark.parametrize("bands", [False, True], ids=["whole", "bands"])
@pytest.mark.parametrize(("dtype", "limit"), [(F32, 1e-5), (BF16, 1e-2)], ids=["f32", "bf16"])
@pytest.mark.parametrize(("device", "name"), EVERY_FUSED)
def test_it_runs_in_the_fused_kernel_that_explain_names(monkeypatch, device, name, dtype, limit, bands):
    if bands:
        monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 100)
        monkeypatch.setattr(sdpa_masks, "_MIN_BAND_ROWS", 16)
    arguments = arguments_for(name, device, dtype)
    with anyattn.settings(route="torch", strict=True), anyattn.audit() as audit:
        names = check_gradients(anyattn.attention, arguments, limit)
        reason = anyattn.explain(**learning(arguments)[0]).reason
    assert audit.calls[0].reason == reason
    (kernel,) = [word for kernel, word in OPERATORS.items() if f"it runs in torch's fused kernel ({kernel})" in reason]
    assert any(kernel in name and "attention" in name and "backward" in name for name in names)
    assert not any("math" in name for name in names)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", FUSED | FUSED_ON_A_GPU)
def test_with_dropout_too(name, compiled):
    """So little is dropped that the result is known."""
    torch.compiler.reset()
    function = partial(anyattn.attention, dropout_p=1e-9)
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    with anyattn.settings(route="torch", strict=True):
        names = check_gradients(function, arguments_for(name, "cuda", BF16), 1e-2)
    assert any("attention" in name and "backward" in name and name.startswith("aten") for name in names)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("dropout_p", [0.0, 1e-9])
def test_a_bias_that_learns_alone(compiled, dropout_p):
    torch.compiler.reset()
    arguments = arguments_for("a learnt bias", "cuda", BF16)
    bias, function = arguments.pop("attn_mask").requires_grad_(), partial(anyattn.attention, dropout_p=dropout_p)
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    wide, got = bias.detach().double().requires_grad_(), []
    names = watch.operators(lambda: got.extend(torch.autograd.grad(function(**arguments, attn_mask=bias).sum(), bias)))
    (want,) = torch.autograd.grad(reference.attention(**arguments, attn_mask=wide)[0].sum(), wide)
    assert limits.relative_error(got[0], want) < 1e-2
    assert fused_kernels(names)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "a mask"])
def test_upstream_gradients_of_several_layouts_at_one_shape(name):
    arguments = arguments_for(name, "cuda", BF16)
    (narrow, leaves), (wide, wide_leaves) = learning(arguments), learning(arguments, F64)
    upstream = torch.randn_like(arguments["query"])
    want = torch.autograd.grad(reference.attention(**wide)[0], list(wide_leaves.values()), upstream.double())
    for order in ((0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)):
        laid_out = torch.empty_permuted(upstream.shape, order, dtype=BF16, device="cuda").copy_(upstream)
        with anyattn.settings(route="torch"):
            got = torch.autograd.grad(anyattn.attention(**narrow), list(leaves.values()), laid_out)
        assert max(map(limits.relative_error, got, want)) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("hidden", ["-inf", "finfo.min"])
def test_a_learnt_bias_that_hides_a_row_wholly(dtype, hidden):
    arguments = moved(operands(keys=48), "cuda", dtype) | {"attn_mask": torch.randn(1, 4, 37, 48).to("cuda", dtype)}
    arguments["attn_mask"][:, :, 3] = -torch.inf if hidden == "-inf" else torch.finfo(dtype).min
    arguments, leaves = learning(arguments)
    output = anyattn.attention(**arguments)
    gradients = torch.autograd.grad(output.sum(), list(leaves.values()))
    assert all(tensor.isfinite().all() for tensor in (output, *gradients))
    assert hidden == "finfo.min" or not any(tensor[:, :, 3].any() for tensor in (output, gradients[0], gradients[3]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "grouped", "a learnt bias"])
def test_a_call_too_large_for_one_kernel_is_cut(monkeypatch, name):
    monkeypatch.setattr(sdpa_split, "_MAX_GRADIENT_BYTES", 2 * 37 * 16 * 4)
    with anyattn.settings(route="torch"):
        assert len(fused_kernels(check_gradients(anyattn.attention, arguments_for(name, "cuda", F32), 1e-5))) == 8


@pytest.mark.parametrize("bands", [False, True], ids=["whole", "bands"])
@pytest.mark.parametrize("name", ["left padding", "a mask and causality", "bottom right", "bottom right, masked"])
def test_causality_joins_the_mask_as_it_would_on_a_gpu(monkeypatch, name, bands):
    if bands:
        monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 100)
        monkeypatch.setattr(sdpa_masks, "_MIN_BAND_ROWS", 16)
    arguments = arguments_for(name, "cpu", F32)
    mask = arguments.get("attn_mask")

    def run(query, key, value, align=None, **others):
        tensors = Tensors(query, key, value, None if mask is None else mask[(None,) * (4 - mask.dim())])
        described = dataclasses.replace(described_for_a_gpu(*tensors[:4]), window_right=0, bottom_right=bool(align))
        return sdpa.plan(described, fallback=None)(tensors)[0]

    assert fused_kernels(check_gradients(run, arguments, 1e-5, ("query", "key", "value")))


def test_how_a_call_is_cut():
    first, second = sdpa_split.split(call(16, batch=70001)).calls
    assert (first.batch, second.batch, second.key.shape[0]) == (35000, 35001, 35001)
    first, second = sdpa_split.split(call(16, batch=1, heads=12, key_heads=3, mask=hollow(1, 12, 1, 16))).calls
    assert [(half.heads, half.key_heads, half.mask.shape[1]) for half in (first, second)] == [(4, 1, 4), (8, 2, 8)]
    assert sdpa_split.split(call(16, batch=1, heads=1)) is None


@on_each_device
@pytest.mark.parametrize("keywords", [{"softcap": 9.0}, {"window": (3, 0), "align": "top_left"}], ids=str)
def test_explain_and_audit_say_when_it_runs_in_chunks(device, keywords):
    arguments = moved(operands() | keywords, device, F64)
    with anyattn.audit() as audit:
        assert not fused_kernels(watch.operators(lambda: anyattn.attention(**arguments)))
    assert audit.calls[0].reason == anyattn.explain(**arguments).reason
    assert audit.calls[0].reason.endswith("it runs in chunks")


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("keywords", [{}, {"is_causal": True, "align": "bottom_right"}, {"softcap": 30.0}], ids=str)
def test_deterministic_gradients_on_the_torch_route(compiled, keywords):
    torch.compiler.reset()
    arguments = moved(operands(1500, 2048, 4, 1, 192, 192, batch=1), "cuda", BF16) | keywords | {"enable_gqa": True}

    def function(query, key, value, **rest):
        return deterministic_attention(query, key, value, **rest)

    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    with anyattn.settings(route="torch"):
        check_gradients(function, arguments, 1e-2)
        narrow, leaves = learning(arguments)
        runs = [torch.autograd.grad(function(**narrow).square().sum(), list(leaves.values())) for _ in range(5)]
    assert all(torch.equal(*pair) for run in runs[1:] for pair in zip(run, runs[0], strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", ["five dimensions", "a large bias", "a learnt bias", "an unaligned one", "deterministic"]
)
def test_both_passes_of_a_reentrant_checkpoint_drop_alike(monkeypatch, kind):
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 2**12)
    x, bias = (torch.randn(shape, device="cuda", dtype=BF16) for shape in ((2, 2, 256, 64), (2, 2, 256, 256)))
    learnt = torch.randn(1, 2, 256, 264, device="cuda", dtype=BF16, requires_grad=True)
    layers = {
        "five dimensions": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
        "a large bias": lambda x: F.scaled_dot_product_attention(x, x, x, bias, dropout_p=0.5),
        "a learnt bias": lambda x: F.scaled_dot_product_attention(x, x, x, learnt[..., :256], dropout_p=0.5),
        "an unaligned one": lambda x: F.scaled_dot_product_attention(x, x, x, learnt[..., 1:257], dropout_p=0.5),
        "deterministic": lambda x: deterministic_attention(x, x, x, dropout_p=0.5),
    }
    outputs = []

    def layer(x):
        outputs.append(layers[kind](x))
        return outputs[-1] * 1

    with anyattn.patch():
        checkpoint(layer, x.requires_grad_(), use_reentrant=True).sum().backward()
    torch.testing.assert_close(*outputs)
