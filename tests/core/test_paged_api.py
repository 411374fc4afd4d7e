"""`page_table` outside the kernels: its checks, its routes, tracing and the audit."""

import dataclasses
import io
import json
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn._core import choice
from anyattn._routes import cuda
from anyattn._spec.call import Layout
from support import descriptions, limits, paging, reference, watch
from support.standing_in import assert_close, offsets

CAUSAL = {"is_causal": True, "align": "bottom_right", "enable_gqa": True}


def case(queries=(0, 1, 4), keys=(0, 9, 22)):
    """The keywords of a paged call, and its result."""
    torch.manual_seed(0)
    query, (key, value) = torch.randn(queries[-1], 4, 8), torch.randn(2, keys[-1], 2, 8)
    packed = (query, key, value, offsets(*queries), offsets(*keys), 0, 0)
    cache = paging.in_pages(packed, 4)
    given = {"query": query, "key": cache.key, "value": cache.value, "cu_seqlens_q": packed[3]}
    given |= {"key_lengths": cache.lengths, "page_table": cache.table}
    return given, reference.varlen_attention(*packed, **CAUSAL)[0]


def attend(**given):
    return anyattn.varlen_attention(**{"cu_seqlens_k": None, "max_seqlen_q": 3, "max_seqlen_k": 13, **CAUSAL, **given})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"page_table": [[0], [1]]}, TypeError, "page_table is a list"),
        ({"page_table": torch.zeros(2, 4)}, TypeError, "page_table has dtype"),
        ({"page_table": offsets(0, 1)}, ValueError, "page_table has shape"),
        ({"page_table": offsets(0, 1, 2)[:, None]}, ValueError, "a row for each sequence"),
        ({"page_table": offsets(0, 1)[:, None].to("meta")}, ValueError, "page_table is on meta"),
        ({"page_table": None}, TypeError, "cu_seqlens_k is a NoneType"),
        ({"key_lengths": None}, ValueError, "key_lengths and cu_seqlens_k are None"),
        ({"key_lengths": offsets(1)}, ValueError, "key_lengths has shape"),
        ({"key": torch.ones(22, 2, 8)}, ValueError, "key has shape .* page size"),
        ({"value": torch.ones(9, 5, 2, 8)}, ValueError, "value has 9 pages of 5"),
        ({"value": torch.ones(8, 4, 2, 8)}, ValueError, "value has 8 pages of 4"),
        ({"enable_gqa": False}, ValueError, "enable_gqa=True"),
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
        ({"query": torch.ones(4, 4, 8, requires_grad=True)}, ValueError, "no gradients"),
    ],
)
def test_refusals(change, error, message):
    given, _ = case()
    attend(**given)
    with pytest.raises(error, match=message):
        attend(**given | change)


def test_it_refuses_derivatives_by_torch_func_and_runs_without_gradients():
    given, want = case()
    query = given.pop("query").requires_grad_()
    with pytest.raises(ValueError, match="no gradients"):
        torch.func.jvp(lambda query: attend(query=query, **given), (query.detach(),), (query.detach(),))
    with torch.no_grad():
        assert_close(attend(query=query, **given), want)


def test_key_lengths_outrank_the_offsets_of_the_keys():
    given, want = case()
    assert_close(attend(**given, cu_seqlens_k=offsets(0, 1, 2)), want)


def test_empty_calls():
    given, want = case()
    none = given | {"key_lengths": offsets(0, 0)}
    no_pages = {name: given[name][:0] for name in ("key", "value")}
    no_sequences = {"cu_seqlens_q": offsets(0), "key_lengths": offsets(), "page_table": given["page_table"][:0]}
    for empty in (none | no_pages, none | {"page_table": given["page_table"][:, :0]}, given | no_sequences):
        output, lse = attend(**empty, return_lse=True)
        assert (output.shape, bool(output.any()), set(lse.flatten().tolist())) == (want.shape, False, {-math.inf})
    assert attend(**given | no_pages).isnan().all()
    assert attend(**given | {"query": given["query"][:0], "cu_seqlens_q": offsets(0, 0, 0)}).shape == (0, 4, 8)


def described(page_size=16, queries=16, dtype=torch.bfloat16, size=128):
    pool = descriptions.hollow(999, page_size, 8, size, dtype=dtype).transpose(1, 2)
    table = Layout.dense((16, 8192 // page_size), torch.int32)
    query = descriptions.hollow(1, 32, queries, size, dtype=dtype)
    return descriptions.call_on(query, pool, pool, sequences=16, page_table=table, has_key_lengths=True)


@pytest.mark.parametrize(
    ("call", "capability", "route"),
    [
        (described(), "9.0", "wgmma"),
        (described(256, queries=32768), "9.0", "wgmma"),
        (described(8), "9.0", "wgmma"),
        (described(4), "9.0", "mma"),
        (described(8191), "9.0", "wgmma"),
        (described(), "12.0", "mma"),
        (described(dtype=torch.float32), "9.0", "torch"),
        (described(size=36), "8.9", "torch"),
    ],
)
def test_the_automatic_route_is_exact_and_reads_the_pools_in_place(call, capability, route):
    card = descriptions.card(capability)
    found = choice.choose(call, card, "fp4", None)
    assert (found.route, found.precision) == (route, "exact")
    if route == "torch":
        with pytest.raises(ValueError, match="the kernels read pages"):
            choice.choose(call, card, "exact", "mma")
    else:
        (plan,) = cuda.plans_for(call, card, cuda.variant_for(call, card, route, "exact"))
        assert plan.scratch_bytes < 4 * 2**20


def test_a_forced_route_refuses_a_lossy_precision_and_gradients():
    card = descriptions.card("9.0")
    with pytest.raises(ValueError, match="in exact precision"):
        choice.choose(described(), card, "fp8", "wgmma")
    with pytest.raises(ValueError, match="no paged"):
        choice.choose(dataclasses.replace(described(), needs_grad=True), card, "exact", "wgmma")


@pytest.mark.slow
def test_a_tolerance_leaves_it_exact():
    from emulator import emulate

    given = {name: x.bfloat16() if x.is_floating_point() else x for name, x in case()[0].items()}
    with emulate("9.0") as device:
        limits.assert_same_bits(attend(**given, precision="fp8", tolerance=0.5), attend(**given))
    assert {program.name for program in device.launched} == {"index_pages", "forward_mma", "combine_splits"}


def test_the_torch_route_holds_a_chunk_of_the_cache_at_a_time():
    pool, table = torch.randn(4, 256, 2, 64), torch.zeros(128, 8, dtype=torch.int32)
    given = {"query": torch.randn(128, 2, 64), "key": pool, "value": pool, "page_table": table}
    given |= {"cu_seqlens_q": torch.arange(129), "key_lengths": torch.full((128,), 2048)}
    gathered = 2 * table.numel() * pool[0].nbytes
    assert watch.peak_bytes(lambda: attend(**given), "cpu") < gathered / 4


class Layer(torch.nn.Module):
    def forward(self, given):
        return attend(**given)


@pytest.mark.slow
def test_one_compiled_graph_serves_other_sizes():
    torch.compiler.reset()
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    given, want = case((0, 1, 4, 6, 7, 13), (0, 9, 22, 50, 55, 60))
    assert_close(compiled(given), want)
    given, want = case((0, 1, 3, 7), (0, 9, 22, 40))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(given), want)


@pytest.mark.slow
def test_an_exported_program_keeps_the_table_and_refuses_gradients():
    given, want = case()
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (given,)), saved)
    saved.seek(0)
    loaded = torch.export.load(saved).module()
    assert_close(loaded(given), want)
    with pytest.raises(ValueError, match="no gradients"):
        loaded(given | {"query": given["query"].requires_grad_()})


def test_flops_count_the_keys_that_each_sequence_has():
    given, _ = case()
    with FlopCounterMode(display=False) as counter:
        attend(**given)
    assert counter.get_total_flops() == 2 * 4 * (1 * 9 + 3 * 13) * (8 + 8)


def test_an_audit_measures_it_and_does_not_blame_free_pages():
    given, _ = case()
    with anyattn.audit(measure_error=True) as audit:
        attend(**{name: x.bfloat16() if x.is_floating_point() else x for name, x in given.items()})
        attend(**given | {"query": given["query"] * math.nan})
    assert "paged" in audit.calls[0].features
    assert 1e-4 < audit.calls[0].error < 4e-3
    assert json.loads(audit.to_json())["first_not_finite"]["inputs_not_finite"] == ["query"]
