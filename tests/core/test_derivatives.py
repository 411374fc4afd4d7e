"""Second and forward-mode derivatives: each is right or raises, and under `patch` each is what torch gives."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn._routes.fallback import dense_chunks
from anyattn.sparse import TileGrid, adaptive_attention, video_sparse_attention
from support import limits, reference, targets, watch
from support.derivatives import penalized, sdpa, tangent_of, total
from support.torch_route_cases import F64, FEATURES, attend, learning, moved

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
on_each_device = pytest.mark.parametrize("device", watch.DEVICES)

KERNELS = [
    target
    for place in (targets.EMULATED_90, targets.EMULATED_86, targets.GPU_WGMMA, targets.GPU_MMA)
    for target in place.targets("exact-bf16")
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    torch.compiler.reset()


def assert_near(got, want, limit):
    for one, other in zip(got, want, strict=True):
        assert limits.relative_error(one.detach(), other.detach().double()) < limit


def by_definition(*tensors, **keywords):
    return reference.attention(*tensors, **keywords)[0]


def through_the_op(function):
    def traced(*tensors):
        with FlopCounterMode(display=False):
            return function(*tensors)

    return traced


@pytest.mark.slow
@targets.on(KERNELS)
@pytest.mark.parametrize("way", ["eager", "op", "checkpoint"])
def test_a_gradient_penalty_through_the_kernels(target, way):
    tensors, keywords = target.inputs(70, 70, batch=1, heads=2), {"window": (20, 0)}
    ours = partial(anyattn.attention, **keywords)
    ours = {"eager": ours, "op": through_the_op(ours), "checkpoint": partial(checkpoint, ours, use_reentrant=False)}[
        way
    ]
    want = penalized(partial(by_definition, **keywords), *(tensor.double() for tensor in tensors))
    assert_near(penalized(ours, *tensors), want, 2e-2)
    assert any(program.name.startswith("backward") for program in target.programs)


@targets.on(KERNELS)
def test_recording_the_backward_pass_changes_none_of_its_bits(target):
    leaves = [tensor.requires_grad_() for tensor in target.inputs(70, 70, batch=1, heads=2)]
    output = anyattn.attention(*leaves, window=(20, 0))
    plain, recorded = (
        torch.autograd.grad(output, leaves, output.detach(), retain_graph=True, create_graph=records)
        for records in (False, True)
    )
    assert all(map(torch.equal, plain, recorded))


@pytest.mark.slow
@targets.on(KERNELS)
@pytest.mark.parametrize("way", ["is_grads_batched", "vmap", "tangent"])
def test_a_transformed_upstream_gradient_through_the_kernels(target, way):
    query, key, value = target.inputs(70, 70, batch=1, heads=2)
    output, upstream = (
        anyattn.attention(query.requires_grad_(), key, value, window=(20, 0)),
        target.randn(2, *query.shape),
    )

    def gradient(one, **keywords):
        return torch.autograd.grad(output, query, one, retain_graph=True, **keywords)[0]

    if way == "tangent":
        with forward_ad.dual_level():
            got = forward_ad.unpack_dual(gradient(forward_ad.make_dual(upstream[0], upstream[1])))
    else:
        got = torch.vmap(gradient)(upstream) if way == "vmap" else gradient(upstream, is_grads_batched=True)
    assert_near(got, map(gradient, upstream), 1e-2)


def with_blocks():
    table = torch.tensor
    blocks = partial(anyattn.Blocks, table([[0]]), table([1]))
    return FEATURES["grouped"]() | {"blocks": blocks(key_sizes=table([40]), query_sizes=table([30]))}


@pytest.mark.parametrize(
    ("device", "feature"),
    [*[("cpu", name) for name in (*FEATURES, "blocks")], pytest.param("cuda", "all", marks=pytest.mark.gpu)],
)
def test_every_feature_has_second_and_forward_mode_derivatives(monkeypatch, device, feature):
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 2000)
    # A CPU's fused kernel takes float64, and has no second derivatives. A cap keeps a call from it.
    arguments = moved({"softcap": 50.0} | FEATURES.get(feature, with_blocks)(), device, F64)
    with_lse, leaves = arguments.pop("return_lse", False), learning(arguments)[1]

    def results(module, *tensors):
        output, lse = attend(arguments | dict(zip(leaves, tensors, strict=True)), module, **keywords[module])
        return torch.cat([output.flatten(), lse.flatten()]) if with_lse else output

    def along_itself(function, *tensors):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, x.nan_to_num(neginf=0).flip(-1)) for x in tensors]
            return [forward_ad.unpack_dual(function(*duals)).tangent]

    keywords = {anyattn: {"return_lse": True}, reference: {}}
    for derivative in (penalized, along_itself):
        got, want = (derivative(partial(results, module), *leaves.values()) for module in keywords)
        assert_near(got, want, 1e-5)


def test_second_and_forward_mode_derivatives_redo_the_dropout():
    def seeded(*tensors):
        torch.manual_seed(1)
        return anyattn.attention(*tensors, dropout_p=0.3)

    leaves = [torch.randn(2, 2, 6, 4, dtype=F64, requires_grad=True) for _ in range(3)]
    assert gradcheck(seeded, leaves, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(seeded, leaves, fast_mode=True, check_fwd_over_rev=True)


def test_padding_that_holds_nan_leaves_second_derivatives_alone():
    def second(padding):
        torch.manual_seed(0)
        query, key, value = torch.randn(3, 2, 2, 20, 8)
        key[:, :, 15:] = value[:, :, 15:] = padding
        return penalized(partial(anyattn.attention, key_lengths=torch.tensor([15, 0])), query, key, value)

    assert_close(second(math.nan), second(0.0), rtol=0, atol=0)


def test_one_tensor_as_query_key_and_value():
    tokens = torch.randn(1, 2, 16, 8, dtype=F64)
    got, want = (
        penalized(lambda x, function=function: function(x, 2 * x, x, window=(3, 1)), tokens)
        for function in (anyattn.attention, by_definition)
    )
    assert_close(got, want)


def test_torch_func_grad_keeps_memory_linear_in_the_length(monkeypatch):
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 2**15)
    tokens = torch.randn(1, 1, 1536, 8)
    step = partial(torch.func.grad(lambda x: anyattn.attention(x, x, x, softcap=5.0).sum()), tokens)
    assert watch.peak_bytes(step, "cpu") < 1536**2 * 4 / 2


def test_a_call_that_torch_fuses_raises_as_in_torch():
    for function in (anyattn.attention, F.scaled_dot_product_attention):
        with pytest.raises(RuntimeError, match="not implemented"):
            penalized(function, *torch.randn(3, 1, 2, 16, 8))


def dual_tangent_of(function, *tensors):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*(forward_ad.make_dual(x, x.flip(-2)) for x in tensors))).tangent


@on_each_device
@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", [tangent_of, dual_tangent_of])
def test_a_tangent(device, backend, way):
    tensors = [torch.randn(1, 2, 16, 8, device=device) for _ in range(3)]

    def ours(*tensors):
        return way(anyattn.attention, *tensors)

    got = (torch.compile(ours, backend=backend, fullgraph=True) if backend else ours)(*tensors)
    assert_near([got], [way(by_definition, *(tensor.double() for tensor in tensors))], 1e-5)


SPARSE = {
    "adaptive": partial(adaptive_attention, tau=0.5),
    "video": lambda *tensors: video_sparse_attention(*tensors, TileGrid((4, 8, 8)), sparsity=0.5, gate=tensors[0]),
    "tile": lambda query, key, value: TileGrid((4, 8, 8)).tile(query * key * value),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPARSE)
def test_the_sparse_calls_have_the_derivatives_too(name):
    function, tensors = SPARSE[name], [torch.randn(1, 1, 256, 8, dtype=F64) for _ in range(3)]
    step, tangent = 1e-5, tangent_of(function, *tensors)
    after, before = (function(*(x + sign * step * x.flip(-2) for x in tensors)) for sign in (1, -1))
    # The LSE that joins the parts of adaptive attention is fp32.
    assert_near([tangent], [(after - before) / (2 * step)], 1e-2 if name == "adaptive" else 1e-6)
    assert_close(torch.compile(partial(tangent_of, function), backend="aot_eager")(*tensors), tangent)
    if name != "adaptive":
        with sdpa_kernel(SDPBackend.MATH):
            assert gradgradcheck(function, [tensor.requires_grad_() for tensor in tensors], fast_mode=True)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def test_an_exported_program_has_them_too():
    tensors = [torch.randn(1, 2, 16, 8) for _ in range(3)]
    exported = torch.export.export(Module(anyattn.attention), tuple(tensors)).module()
    wide = [tensor.double() for tensor in tensors]
    assert_near(penalized(exported, *tensors), penalized(by_definition, *wide), 1e-5)
    assert_near([dual_tangent_of(exported, *tensors)], [tangent_of(by_definition, *wide)], 1e-5)


@pytest.mark.parametrize("function", [anyattn.qat_attention, SPARSE["adaptive"]], ids=["qat", "adaptive"])
def test_an_exported_operator_without_a_tangent_raises(function):
    tensors = [torch.randn(1, 1, 64, 32) for _ in range(3)]
    with pytest.raises(RuntimeError, match=r"forward.mode|forward AD"):
        dual_tangent_of(torch.export.export(Module(function), tuple(tensors)).module(), *tensors)


@pytest.mark.parametrize("way", ["eager", "op"])
def test_qat_refuses_them(way):
    function = anyattn.qat_attention if way == "eager" else through_the_op(anyattn.qat_attention)
    tensors = [torch.randn(1, 1, 64, 32) for _ in range(3)]
    with pytest.raises(RuntimeError, match="qat_attention has first derivatives only"):
        penalized(function, *tensors)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.compile(partial(tangent_of, function), backend="aot_eager")(*tensors)


def test_an_open_dual_level_leaves_a_first_derivative_alone():
    leaf = torch.randn(1, 1, 64, 32, requires_grad=True)
    loss = anyattn.qat_attention(leaf, leaf, leaf).sum()
    with forward_ad.dual_level():
        got = torch.autograd.grad(loss, leaf, retain_graph=True)
    assert_close(got, torch.autograd.grad(loss, leaf))


@pytest.mark.parametrize("keywords", [{}, {"softcap": 5.0}], ids=["fused", "chunks"])
def test_functionalize(keywords):
    function, tensors = partial(anyattn.attention, **keywords), [torch.randn(1, 2, 16, 8) for _ in range(3)]
    assert_close(torch.func.functionalize(function)(*tensors), function(*tensors))


def test_under_the_patch_the_output_of_a_math_call_may_be_changed_in_place():
    def gradient(tokens):
        return torch.autograd.grad(sdpa(tokens, tokens, tokens).mul_(2).square().sum(), tokens)

    tokens = torch.randn(1, 1, 2, 16, 8, requires_grad=True)
    want = gradient(tokens)
    with anyattn.patch():
        assert_close(gradient(tokens), want, rtol=1e-4, atol=1e-4)


def jacobian_by_batches(function, *tensors):
    return torch.autograd.functional.jacobian(function, tensors, vectorize=True)


DERIVATIVES = {
    "penalty": penalized,
    "jvp": tangent_of,
    "dual": dual_tangent_of,
    "compiled jvp": lambda f, *tensors: torch.compile(partial(tangent_of, f), backend="aot_eager")(*tensors),
    "compiled grad": lambda f, *tensors: torch.compile(torch.func.grad(total(f)), backend="aot_eager")(*tensors),
    "hessian": lambda function, *tensors: torch.func.hessian(total(function))(*tensors),
    "jacrev twice": lambda f, *tensors: torch.func.jacrev(torch.func.jacrev(total(f)))(*tensors),
    "per-sample": lambda f, *tensors: torch.vmap(torch.func.grad(total(f)))(*(torch.stack([x, -x]) for x in tensors)),
    "grad in a penalty": lambda function, *tensors: penalized(torch.func.grad(total(function)), *tensors),
    "vectorized": jacobian_by_batches,
    "vectorized twice": lambda f, *tensors: torch.autograd.functional.hessian(total(f), tensors, vectorize=True),
    "jvp of a vjp": lambda f, *tensors: tangent_of(torch.func.vjp(f, *tensors)[1], f(*tensors)),
}


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("way", ["math alone", "five dimensions", "a learnt mask"])
def test_under_the_patch_a_derivative_is_torchs(device, way, derivative):
    """torch takes its math backend in each of these ways, where anyattn would take a fused kernel or the chunks."""
    tensors = [torch.randn((1, 2, 5, 8) if way == "math alone" else (1, 1, 2, 5, 8), device=device) for _ in range(3)]
    tensors += [torch.randn(5, 5, device=device)] if way == "a learnt mask" else []
    with sdpa_kernel(SDPBackend.MATH) if way == "math alone" else contextlib.nullcontext():
        want = DERIVATIVES[derivative](sdpa, *tensors)
        with anyattn.patch():
            assert_close(DERIVATIVES[derivative](sdpa, *tensors), want, rtol=1e-3, atol=1e-3)


@on_each_device
def test_a_mask_that_learns_outside_vmap_gets_its_gradient(device):
    tensors = [*torch.randn(3, 2, 1, 2, 5, 8, device=device), torch.randn(2, 5, 5, device=device).mT.requires_grad_()]
    got, want = (
        torch.autograd.grad(total(function)(*tensors), tensors[3])
        for function in (torch.vmap(anyattn.attention), lambda *x: torch.stack(list(map(by_definition, *x))))
    )
    assert_near(got, want, 1e-5)


@on_each_device
def test_under_the_patch_dropout_has_second_derivatives(device):
    def seeded(*tensors):
        torch.manual_seed(1)
        return sdpa(*tensors, dropout_p=0.3)

    tensors = [torch.randn(1, 1, 2, 16, 8, device=device) for _ in range(3)]
    with anyattn.patch():
        first, step = partial(torch.func.grad(total(seeded))), 1e-2
        leaf = tensors[0].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(total(seeded)(leaf, *tensors[1:]), leaf, create_graph=True)
        after, before = (first(tensors[0] + sign * step * tensors[1], *tensors[1:]) for sign in (1, -1))
    assert_near(torch.autograd.grad(gradient, leaf, tensors[1]), [(after - before) / (2 * step)], 1e-2)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_under_the_patch_vmap_says_how_dropout_varies(randomness):
    tensors = [torch.randn(1, 2, 16, 8).expand(2, -1, -1, -1, -1) for _ in range(3)]
    with anyattn.patch():
        gradients = torch.vmap(torch.func.grad(total(partial(sdpa, dropout_p=0.5))), randomness=randomness)(*tensors)
    assert torch.equal(*gradients) == (randomness == "same")


def test_math_alone_is_left_to_torch_unless_that_would_break_the_call():
    tensors, mask = list(torch.randn(3, 1, 2, 5, 8)), torch.ones(5, 5, dtype=torch.bool)
    with sdpa_kernel(SDPBackend.MATH), anyattn.patch(), watch.routes() as seen:
        sdpa(*tensors)
        assert not seen.ran
        assert_close(sdpa(*tensors, mask, is_causal=True), sdpa(*tensors, is_causal=True))
        with anyattn.settings(route="mma"):
            sdpa(*tensors)
    assert len(seen.ran) == 2
