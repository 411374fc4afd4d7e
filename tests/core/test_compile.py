"""The calls under torch.compile and torch.export, and the custom ops that stand for them there."""

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import anyattn
import anyattn.sparse  # for its ops
from anyattn import attention, varlen_attention
from anyattn._routes.fallback import sdpa_traced_dropout
from support import watch
from support.compiling import compiled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
on_each_device = pytest.mark.parametrize("device", watch.DEVICES)
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def operands(queries=9, keys=11, device="cpu", key_heads=4, **options):
    shapes = [(2, queries, 4, 16), (2, keys, key_heads, 16), (2, keys, key_heads, 16)]
    return [torch.randn(shape, device=device, **options).transpose(1, 2) for shape in shapes]


def plain(query, key, value):
    return attention(query, key, value)


def with_everything(query, key, value, mask, key_lengths, slopes, sinks):
    tables = {"key_lengths": key_lengths, "alibi_slopes": slopes, "sinks": sinks}
    keywords = {"window": (5, None), "align": "bottom_right", "softcap": 3.0, "enable_gqa": True, "return_lse": True}
    return attention(query, key, value, mask, is_causal=True, scale=query.shape[-1] ** -0.4, **tables, **keywords)


def everything(queries, keys, device="cpu", **options):
    floats = [torch.randn(shape, device=device, **options) for shape in ((queries, keys), (4,), (4,))]
    lengths = torch.tensor([keys, keys - 3], device=device)
    return [*operands(queries, keys, device, key_heads=2, **options), floats[0], lengths, *floats[1:]]


def packed(query, key, value, offsets):
    return varlen_attention(query, key, value, offsets, offsets, len(query), len(key), is_causal=True)


def packed_inputs(tokens, _keys, device="cpu", **options):
    offsets = torch.tensor([0, 3, tokens], dtype=torch.int32, device=device)
    return [*(torch.randn(tokens, 4, 16, device=device, **options) for _ in range(3)), offsets]


def in_five_dimensions(query, key, value):
    return attention(query[:, :, None].expand(-1, -1, 3, -1, -1), key[:, :, None], value[:, :, None])


CALLS = {
    "plain": (plain, operands),
    "everything": (with_everything, everything),
    "packed": (packed, packed_inputs),
    "five dimensions": (in_five_dimensions, operands),
}


def with_gradients(function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return *results, *torch.autograd.grad(sum(result.square().sum() for result in results), leaves)


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("kind", CALLS)
def test_one_graph_serves_every_length(device, kind):
    function, make = CALLS[kind]
    fast, graphs = compiled(function, dynamic=True)
    for queries, keys in ((9, 11), (33, 21), (130, 130)):
        inputs = make(queries, keys, device)
        assert_close(fast(*inputs), function(*inputs), rtol=0, atol=0, check_stride=True)
    assert len(graphs) == 1


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("kind", ["plain", "everything", "packed"])
def test_gradients_are_as_in_eager_calls(device, kind):
    function, make = CALLS[kind]
    fast, graphs = compiled(function, dynamic=True)
    for queries, keys in ((9, 11), (33, 21)):
        inputs = make(queries, keys, device, requires_grad=True)
        assert_close(with_gradients(fast, inputs), with_gradients(function, inputs))
    assert len(graphs) == 1


@pytest.mark.slow
@on_each_device
def test_inductor_gets_the_strides_that_it_was_promised(device):
    def block(query, key, value):
        return plain(query, key, value).transpose(1, 2).flatten(2)

    inputs = operands(device=device, requires_grad=True)
    with torch._inductor.config.patch(compile_threads=1, fx_graph_cache=False):
        assert_close(with_gradients(torch.compile(block, fullgraph=True), inputs), with_gradients(block, inputs))


@pytest.mark.gpu
def test_a_compiled_call_replays_as_a_cuda_graph():
    with torch._inductor.config.patch(compile_threads=1), torch.no_grad():
        fast = torch.compile(plain, fullgraph=True, mode="reduce-overhead")
        for _ in range(4):
            inputs = operands(200, 300, "cuda", dtype=BF16)
            assert torch.equal(fast(*inputs), plain(*inputs))


@on_each_device
def test_inference_mode_and_autocast(device):
    fast, _ = compiled(with_everything)
    with torch.inference_mode():
        inputs = everything(9, 11, device)
        assert_close(fast(*inputs), with_everything(*inputs), rtol=0, atol=0)
        with torch.autocast(device, BF16):
            got = fast(*inputs)
            assert_close(got, with_everything(*inputs), rtol=0, atol=0)
    assert got[0].dtype == BF16


def test_a_causal_bias_and_a_scale_from_numpy_are_traced():
    inputs, bias, scale = operands(), causal_lower_right(9, 11), 1 / np.sqrt(4)
    fast, _ = compiled(lambda *inputs: attention(*inputs, bias, scale=scale))
    assert_close(fast(*inputs), attention(*inputs, is_causal=True, align="bottom_right", scale=0.5))


@pytest.mark.slow
def test_a_refusal_reaches_the_caller():
    with pytest.raises(ValueError, match=r"softcap is -1\.0"):
        torch.compile(lambda *inputs: attention(*inputs, softcap=-1.0), backend="eager")(*operands())


def test_a_change_of_settings_is_not_lost():
    (fast, graphs), inputs = compiled(plain), operands()
    changes = [{}, {"precision": "fp8"}, {"route": "mma"}, {"strict": True}, {"precision": "exact", "route": None}]
    with watch.routes() as seen:
        for change in changes:
            with anyattn.settings(**change) as settings:
                fast(*inputs)
            assert (seen.ran[-1].precision, seen.ran[-1].settings) == (settings.precision, settings)
    assert len(graphs) < len(changes)  # The last settings equal the first.


def test_a_settings_block_inside_a_compiled_function_sets_the_precision():
    def coarse(*inputs):
        with anyattn.settings(precision="int8"):
            first = plain(*inputs)
        return plain(first, *inputs[1:])

    with watch.routes() as seen, anyattn.settings(precision="exact"):
        torch.compile(coarse, backend="aot_eager")(*operands())
    assert [run.precision for run in seen.ran] == ["int8", "exact"]


def dropped_weights(query, value, mask):
    return attention(query, query[:, :2], value, mask, dropout_p=0.5, enable_gqa=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["op", "fused", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_is_new_at_each_call_and_the_same_in_backward(monkeypatch, way):
    if way == "fused":
        monkeypatch.setattr(sdpa_traced_dropout, "FUSED_ON", ("cpu",))
    device = "cuda" if way == "cuda" else "cpu"
    query = operands(32, device=device)[0]
    value = torch.eye(32, device=device).repeat(2, 2, 1, 1).requires_grad_()
    mask = torch.ones(32, 32, dtype=torch.bool, device=device).tril(-1)
    fast, graphs = compiled(dropped_weights, dynamic=True)

    weights = fast(query, value, mask)
    assert any("attention_v1" in str(node.target) for node in graphs[0].graph.nodes) == (way == "op")
    assert weights.transpose(1, 2).is_contiguous()
    assert not weights[..., ~mask].any()
    assert (weights[..., mask] == 0).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert not torch.equal(weights, fast(query, value, mask))
    upstream = torch.randn_like(weights)
    weights.backward(upstream)
    assert_close(value.grad, (weights.mT @ upstream).unflatten(1, (2, 2)).sum(2), rtol=1e-4, atol=1e-4)


def test_torchs_traced_kernel_gets_an_upstream_gradient_in_its_outputs_layout():
    output = torch.randn(2, 9, 4, 8).transpose(1, 2).requires_grad_()
    for order in ((0, 1, 2, 3), (2, 0, 1, 3)):
        upstream = torch.empty_permuted(output.shape, order).normal_()
        (arrived,) = torch.autograd.grad(sdpa_traced_dropout._with_own_layout(output), output, upstream)
        assert torch.equal(arrived, upstream)
        assert arrived.stride() == output.stride()


class Model(torch.nn.Module):
    def forward(self, query, key, value, mask, key_lengths, slopes, sinks):
        return with_everything(query, key, value, mask, key_lengths, slopes, sinks)


def exported(device="cpu", strict=False):
    queries, keys = torch.export.Dim("queries", max=4096), torch.export.Dim("keys", max=4096)
    shapes = [{2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys}, None, None, None]
    return torch.export.export(Model(), tuple(everything(9, 11, device)), dynamic_shapes=shapes, strict=strict)


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_survives_saving(tmp_path, device, strict):
    torch.export.save(exported(device, strict), tmp_path / "model.pt2")
    model, inputs = torch.export.load(tmp_path / "model.pt2").module(), everything(40, 23, device)
    assert_close(model(*inputs), with_everything(*inputs), rtol=0, atol=0)
    inputs = everything(40, 23, device, requires_grad=True)
    assert_close(with_gradients(model, inputs), with_gradients(with_everything, inputs))


@pytest.mark.slow
def test_a_new_process_compiles_through_the_lazy_names_and_then_loads_a_program(tmp_path):
    torch.export.save(exported(), tmp_path / "model.pt2")
    process = watch.fresh_python(f"""
import torch, anyattn
x = torch.ones(1, 2, 4, 8)
print(torch.compile(lambda x: anyattn.attention(x, x, x), backend="eager", fullgraph=True)(x).mean().item())
print("anyattn.attention_v1" in str(torch.export.load({str(tmp_path / "model.pt2")!r}).graph))
""")
    assert process.stdout.split() == ["1.0", "True"], process.stderr


def op_arguments(device, beyond_torch, **options):
    query, key, value, mask, lengths, _, sinks = everything(9, 11, device, **options)
    if not beyond_torch:
        return query, key, value, *[None] * 12, None, 0, False, 0.0, None, None, None, "exact", False, None
    tables = mask.detach()[None, None].requires_grad_(mask.requires_grad), lengths.int(), None, sinks, None, None
    lists = [torch.tensor(table, dtype=torch.int32, device=device) for table in ([[[[0]]]], [[[1]]], [10], [8])]
    seed = torch.tensor([1, 2], device=device)
    return query, key, value, *tables, *lists, seed, 0.3, 5, 0, True, 0.25, 3.0, None, None, "exact", True, 64


@on_each_device
@pytest.mark.parametrize("beyond_torch", [False, True])
def test_opcheck(device, beyond_torch):
    arguments = op_arguments(device, beyond_torch, requires_grad=True)
    arguments = [
        item.detach().requires_grad_(item.requires_grad) if torch.is_tensor(item) else item for item in arguments
    ]
    torch.library.opcheck(torch.ops.anyattn.attention_v1.default, (*arguments, False, False))

    arguments = op_arguments(device, beyond_torch)
    wanted = [torch.is_tensor(item) and item.is_floating_point() for item in arguments[:13]]
    upstream = torch.randn_like(arguments[0]), torch.randn(2, 4, 9, device=device) if beyond_torch else None
    results = torch.ops.anyattn.attention_v1(*arguments, True, beyond_torch)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(
        torch.ops.anyattn.attention_backward_v1.default, (*upstream, *results, wanted, *arguments), test_utils=checks
    )


def test_the_schemas_that_exported_programs_store():
    """Saved programs outlive releases. A schema may gain a last argument with a default, and nothing else."""
    shared = (
        "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? key_lengths, Tensor? alibi_slopes, "
        "Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? block_indices, Tensor? block_counts, "
        "Tensor? key_sizes, Tensor? query_sizes, Tensor? seed, float? scale, SymInt? left, "
        "SymInt? right, bool bottom_right, float dropout_p, float? softcap, SymInt? max_seqlen_q, "
        "SymInt? max_seqlen_k, str precision, bool return_lse, int? block_size"
    )
    qat = (
        "Tensor query, Tensor key, Tensor value, Tensor? block_indices, Tensor? block_counts, Tensor? key_sizes, "
        "Tensor? query_sizes, float? scale, bool is_causal, int? block_size, str recipe) -> (Tensor, Tensor, Tensor)"
    )
    assert callable(anyattn.qat_attention)  # Its first use defines its ops.
    assert {str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("anyattn::")} == {
        (
            f"anyattn::attention_v1({shared}, bool needs_grad, bool needs_torchs_grad, bool deterministic=False, "
            "float? tolerance=None, SymInt[]? dense_tokens=None, Tensor? page_table=None) -> (Tensor, Tensor)"
        ),
        (
            "anyattn::attention_backward_v1(Tensor grad_output, Tensor? grad_lse, Tensor output, Tensor lse, "
            f"bool[] wanted, {shared}, bool deterministic=False) -> Tensor[]"
        ),
        f"anyattn::qat_attention_v1({qat}",
        f"anyattn::qat_attention_backward_v1(Tensor grad_output, Tensor smooth, Tensor lse, {qat}",
        "anyattn::tile_v1(Tensor x, Tensor sources, SymInt size) -> Tensor",
        "anyattn::untile_v1(Tensor x, Tensor slots) -> Tensor",
        (
            "anyattn::video_sparse_attention_v1(Tensor query, Tensor key, Tensor value, Tensor? gate, Tensor slots, "
            "Tensor sources, Tensor sizes, SymInt size, SymInt filled_tiles, float sparsity, float? scale, "
            "str precision) -> Tensor"
        ),
        (
            "anyattn::adaptive_attention_v1(Tensor query, Tensor key, Tensor value, float tau, SymInt[] dense_keys, "
            "SymInt[] dense_queries, float? scale, str precision) -> Tensor"
        ),
    }
