"""`patch`: torch's function and modules through anyattn, and torch as it was afterwards."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.testing import assert_close

import anyattn
from anyattn._spec import settings
from emulator import emulate
from support import watch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::UserWarning:torch.nn")
TORCHS_OWN = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def torchs_state():
    return (
        F.scaled_dot_product_attention,
        nn.MultiheadAttention.forward,
        vars(CausalBias)["__torch_function__"],
        torch.backends.mha.get_fastpath_enabled(),
        settings.current,
    )


def operands(queries=5, keys=7):
    return torch.randn(2, 2, queries, 16), *torch.randn(2, 2, 2, keys, 16)


def count(audit):
    return sum(entry.count for entry in audit.calls)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2).eval()


def test_the_function_passes_on_every_argument():
    query, key, value = torch.randn(2, 4, 5, 16), *operands()[1:]
    forms = [{"attn_mask": torch.rand(5, 7) > 0.3}, {"is_causal": True}, {"scale": 0.7}, {"dropout_p": 1.0}]
    expected = [TORCHS_OWN(query, key, value, enable_gqa=True, **form) for form in forms]
    with watch.routes() as seen, anyattn.patch(precision="int8"):
        assert_close([F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **f) for f in forms], expected)
    assert [request.precision for request in seen.ran] == ["int8"] * 4


@pytest.mark.parametrize("fast_path", [True, False])
def test_patches_nest_and_restore_everything(fast_path):
    with mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", fast_path):
        before = torchs_state()
        with anyattn.patch(precision="int8"):
            patched = torchs_state()
            with pytest.raises(KeyError), anyattn.patch(precision="fp8"):
                raise KeyError(settings.current.precision)
            assert torchs_state() == patched != before
        assert torchs_state() == before


def test_patches_are_undone_in_any_order_and_leave_other_settings_alone():
    before = torchs_state()
    first, second, third = anyattn.patch(precision="int8"), anyattn.patch(), anyattn.patch(precision="fp8")
    anyattn.settings(strict=True)
    first.undo()
    first.undo()
    assert settings.current.precision == "fp8"
    third.undo()
    assert (settings.current.precision, settings.current.strict) == ("exact", True)
    assert F.scaled_dot_product_attention is not TORCHS_OWN
    second.undo()
    assert torchs_state()[:-1] == before[:-1]
    with pytest.raises(RuntimeError, match="undone"), second:
        pass


def test_a_refused_patch_changes_nothing():
    before = torchs_state()
    with pytest.raises(ValueError, match="precision is 'fp7'"):
        anyattn.patch(precision="fp7")
    assert torchs_state() == before


def test_another_librarys_patch_outlives_ours(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", TORCHS_OWN)  # So that pytest restores it.
    with anyattn.patch():
        theirs = F.scaled_dot_product_attention = mock.Mock(wraps=F.scaled_dot_product_attention)
    given = operands()
    with anyattn.audit() as audit:
        assert_close(F.scaled_dot_product_attention(*given), TORCHS_OWN(*given))
    assert (theirs.call_count, audit.calls) == (1, [])


def test_a_causal_bias_keeps_its_meaning_also_for_an_early_import():
    given = operands()
    expected = TORCHS_OWN(*given, torch.ones(5, 7, dtype=torch.bool).tril(2))
    with anyattn.patch():
        assert_close(F.scaled_dot_product_attention(*given, causal_lower_right(5, 7)), expected)
        assert_close(TORCHS_OWN(*given, causal_lower_right(5, 7)), expected)


def random_mask(kind, *shape):
    if kind is None:
        return None
    if kind == "float":
        return torch.randn(shape)
    return (torch.rand(shape) > 0.6).index_fill(-1, torch.tensor(0), False)


@pytest.mark.parametrize("layout", ["batch_first", "tokens_first", "unbatched"])
@pytest.mark.parametrize(
    ("options", "padding", "mask", "mask_rank"),
    [
        ({}, None, None, 2),
        ({}, "bool", None, 2),
        ({"bias": False}, None, "bool", 2),
        ({"kdim": 6, "vdim": 10}, "float", "bool", 3),
        ({"add_bias_kv": True}, "bool", "float", 3),
        ({"add_zero_attn": True, "dropout": 0.5}, "float", "float", 2),
        ({"add_bias_kv": True, "add_zero_attn": True}, "bool", "bool", 2),
    ],
)
def test_multihead_attention_matches_torch_with_gradients(layout, options, padding, mask, mask_rank):
    layer = nn.MultiheadAttention(16, 4, batch_first=layout == "batch_first", **options).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    batch = () if layout == "unbatched" else (3,)
    given = [torch.randn(*batch, *shape) for shape in ((5, 16), (7, layer.kdim), (7, layer.vdim))]
    if layout == "tokens_first":
        given = [tokens.transpose(0, 1) for tokens in given]
    masks = {
        "key_padding_mask": random_mask(padding, *batch, 7),
        "attn_mask": random_mask(mask, *(4 * math.prod(batch), 5, 7)[-mask_rank:]),
    }

    def step():
        output, weights = layer(*given, need_weights=False, **masks)
        return output, output.is_contiguous() or layout == "batch_first", weights, gradients(output)

    def gradients(output):
        return torch.autograd.grad(output.square().sum(), list(layer.parameters()))

    expected = step()
    with anyattn.patch(), anyattn.audit() as audit:
        assert_close(step(), expected, rtol=1e-4, atol=1e-4)
    assert count(audit) == 1


@pytest.mark.parametrize("extra_key", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_the_causal_hint_means_what_it_does_in_torch(mode, padded, extra_key):
    layer, tokens = nn.MultiheadAttention(16, 2, add_bias_kv=extra_key), torch.randn(6, 2, 16)
    masks = (random_mask("bool", 2, 6) if padded else None, False, torch.ones(6, 6, dtype=torch.bool).triu(1))
    with mode():
        expected = layer(tokens, tokens, tokens, *masks, is_causal=True)
        with anyattn.patch():
            assert_close(layer(tokens, tokens, tokens, *masks, is_causal=True), expected)


def test_weights_dropout_and_autocast():
    layer, tokens = nn.MultiheadAttention(16, 2, dropout=1.0, add_bias_kv=True), torch.randn(6, 2, 16)
    with_weights = layer.eval()(tokens, tokens, tokens)
    with anyattn.patch():
        assert_close(layer(tokens, tokens, tokens), with_weights)
        with torch.autocast("cpu"):
            output, _ = layer(tokens, tokens, tokens, need_weights=False)
        assert_close(output, with_weights[0].bfloat16(), atol=0.02, rtol=0.02)
        assert not layer.train()(tokens, tokens, tokens, need_weights=False)[0].any()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"is_causal": True}, "Need attn_mask"),
        ({"attn_mask": torch.zeros(1, 6)}, "shape"),
        ({"attn_mask": torch.zeros(6, 6, dtype=torch.int64)}, "only bool and floating"),
        ({"key_padding_mask": torch.zeros(6, 2)}, "key_padd"),
    ],
)
def test_a_malformed_call_gets_torchs_error(keywords, message):
    tokens = torch.randn(6, 2, 16)
    with anyattn.patch(), pytest.raises((RuntimeError, AssertionError), match=message):
        nn.MultiheadAttention(16, 2)(tokens, tokens, tokens, need_weights=False, **keywords)


@torch.no_grad()
def test_the_transformer_layers_match_torch():
    model = nn.Transformer(16, 2, 2, 2, 16, batch_first=True).eval()
    source, target, padding = torch.randn(2, 9, 16), torch.randn(2, 6, 16), torch.arange(9) >= torch.tensor([[9], [4]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = model.generate_square_subsequent_mask(6)
    expected = model(source, target, **masks)
    with anyattn.patch(), anyattn.audit() as audit:
        assert_close(model(source, target, **masks), expected)
    assert count(audit) == 6


@torch.no_grad()
def test_nested_tensors_still_work():
    layer = encoder().layers[0]
    strided = torch.nested.nested_tensor([torch.randn(3, 16), torch.randn(5, 16)])
    expected = layer(strided).unbind()
    with anyattn.patch():
        assert_close(layer(strided).unbind(), expected)
        assert not torch.backends.mha.get_fastpath_enabled()


def test_a_sharded_tensor_goes_to_torch():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        given, mesh = operands(), init_device_mesh("cpu", (2,))
        sharded = [DTensor.from_local(operand, mesh, [Shard(1)]) for operand in given]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), anyattn.patch():
            assert F.scaled_dot_product_attention(*sharded).shape == (2, 4, 5, 16)
    finally:
        torch.distributed.destroy_process_group()


@torch.no_grad()
def test_a_layer_reaches_the_kernels_with_its_mask():
    layer, tokens = nn.MultiheadAttention(128, 2, batch_first=True).eval(), torch.randn(2, 70, 128)
    given = (tokens, tokens, tokens, torch.arange(70) >= torch.tensor([[70], [9]]), False)
    expected = layer(*given)
    with emulate("9.0"), anyattn.settings(route="wgmma"), anyattn.patch(), anyattn.audit() as audit:
        assert_close(layer(*given), expected)
    assert [entry.route for entry in audit.calls] == ["wgmma"]


@pytest.mark.slow
@pytest.mark.parametrize("device", watch.DEVICES)
@torch.no_grad()
def test_memory_is_linear_in_the_length_with_a_padding_mask(device):
    layer = nn.MultiheadAttention(16, 2, batch_first=True, device=device).eval()

    def peak(length):
        tokens, padding = torch.randn(1, length, 16, device=device), torch.arange(length, device=device)[None] > 999
        return watch.peak_bytes(lambda: layer(tokens, tokens, tokens, padding, need_weights=False), device)

    with anyattn.patch():
        peak(1024)  # A GPU's libraries take their workspace at the first call.
        assert peak(16384) < 16384 * 2048
    if device == "cpu":
        assert peak(2048) > 2048 * 2048 * 2 * 4


def function_model(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("kind", ["function", "encoder", "encoder without the fast path"])
@torch.no_grad()
def test_a_compiled_model_follows_each_patch_and_undo(kind, patched_first, monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", kind != "encoder without the fast path")
    model, given = (function_model, operands()) if kind == "function" else (encoder(), [torch.randn(2, 5, 16)])
    expected, compiled = model(*given), torch.compile(model, backend="aot_eager", fullgraph=True)
    for precision in [None, "fp8", None, "int8", "fp8"][patched_first:]:
        with watch.routes() as seen, anyattn.patch(precision=precision) if precision else anyattn.settings():
            assert_close(compiled(*given), expected)
        assert {request.precision for request in seen.ran} == {precision} - {None}


@pytest.mark.slow
def test_a_compiled_layer_takes_any_length_and_has_gradients():
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)

    def step(model, tokens):
        output = model(tokens, src_key_padding_mask=torch.arange(tokens.shape[1]).repeat(3, 1) > 3)
        return output, torch.autograd.grad(output[..., 0].sum(), layer.self_attn.in_proj_weight)

    for tokens, stance in ((torch.randn(3, 5, 16), "default"), (torch.randn(3, 9, 16), "fail_on_recompile")):
        expected = step(layer, tokens)
        with anyattn.patch(), torch.compiler.set_stance(stance):
            assert_close(step(compiled, tokens), expected)


SHARING_A_CACHE = """
import os, torch, anyattn
from torch._dynamo.utils import counters

layer, tokens = torch.nn.MultiheadAttention(16, 2).eval(), torch.randn(5, 2, 16)
weights = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0, layer.out_proj.weight, layer.out_proj.bias

def as_module(x):
    return layer(x, x, x, need_weights=False)[0]

def as_function(x):
    return torch.nn.functional.multi_head_attention_forward(x, x, x, 16, 2, *weights, need_weights=False)[0]

if os.environ["PATCHED"]:
    anyattn.patch()
for model in (as_module, as_function):
    with torch.no_grad(), anyattn.audit() as audit:
        torch.compile(model, fullgraph=True)(tokens)
    print(len(audit.calls))
print(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"] > 0)
"""


@pytest.mark.slow
def test_inductors_disk_cache_serves_no_patched_graph_to_an_unpatched_process(tmp_path):
    # Without C++ kernels of its own, Inductor needs a few seconds and not half a minute.
    code = f"import torch._inductor.config as config; config.cpp.vec_isa_ok = False\n{SHARING_A_CACHE}"
    for patched, expected in (("1", ["1", "0", "False"]), ("", ["0", "0", "True"])):
        done = watch.fresh_python(code, PATCHED=patched, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert done.stdout.split() == expected, done.stderr


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(16, 2)

    def forward(self, tokens):
        mixed = self.layer(tokens, tokens, tokens, need_weights=False)[0]
        return F.scaled_dot_product_attention(mixed, tokens, tokens, scale=0.3)


def test_torchscript_and_fx_still_work():
    model, tokens = Scriptable(), torch.randn(5, 2, 16)
    expected = model(tokens)
    with anyattn.patch():
        if hasattr(torch.jit, "script"):
            assert_close(torch.jit.script(model)(tokens), expected)
        assert_close(torch.fx.symbolic_trace(model)(tokens), expected)
        assert_close(torch.export.export(model, (tokens,)).module()(tokens), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("mask_shape", [(), (1,), (7,)])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 2, 3)])
def test_a_mask_of_few_dimensions(leading, mask_shape, dtype):
    query, (key, value) = torch.randn(*leading, 5, 8), torch.randn(2, *leading, 7, 8)
    mask = (torch.arange(1, 1 + math.prod(mask_shape)) % 3).view(mask_shape).to(dtype)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = F.scaled_dot_product_attention(query, key, value, mask)
    with anyattn.patch():
        assert_close(F.scaled_dot_product_attention(query, key, value, mask), want)
    if len(leading) != 2:
        assert_close(anyattn.attention(query, key, value, mask), want)
