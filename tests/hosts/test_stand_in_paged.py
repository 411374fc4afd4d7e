"""Paged caches through the stand-ins for flash_attn and xformers."""

import itertools
import math
import pkgutil

import pytest
import torch

from support import limits, paging, reference, standing_in, targets, watch
from support.standing_in import assert_close, expected, inputs, offsets
from support.targets import on

TABLE_NAMES = {"flash_attn": "block_table", "flash_attn_interface": "page_table"}
CAUSAL = {"is_causal": True, "align": "bottom_right"}
each_version = pytest.mark.parametrize("version", TABLE_NAMES)


@pytest.fixture(autouse=True)
def _stand_ins():
    with standing_in.all_of_them():
        yield


def with_kvcache(version, *arguments, table, **keywords):
    function = pkgutil.resolve_name(f"{version}:flash_attn_with_kvcache")
    return function(*arguments, **{TABLE_NAMES[version]: table}, **keywords)


def in_pages(keys, values, page_size=4):
    """From an unpaged cache."""
    ends = torch.arange(len(keys) + 1, device=keys.device) * keys.shape[1]
    return paging.paged(keys.flatten(0, 1), values.flatten(0, 1), ends, page_size)


@each_version
@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("extras", [(), ("cache_batch_idx",), ("cache_leftpad", "cache_batch_idx")], ids=len)
def test_a_paged_cache_acts_as_the_unpaged_one(version, device, causal, extras):
    query, key, value = inputs(3, 2, key_heads=2, device=device)
    _, *unpaged = inputs(keys=12, batch=3, key_heads=2, device=device)
    cache, angles = in_pages(*unpaged), torch.randn(12, 4, device=device)
    tables = {"cache_seqlens": offsets(3, 9), "cache_batch_idx": offsets(2, 0), "cache_leftpad": offsets(0, 5)}
    options = {name: tables[name].to(device) for name in ("cache_seqlens", *extras)}
    options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "causal": causal, "return_softmax_lse": True}
    want = with_kvcache(version, query, *unpaged, key, value, table=None, **options)
    got = with_kvcache(version, query, *cache[:2], key, value, table=cache.table, **options)
    for pair in zip(got, want, strict=True):
        assert pair[0].is_contiguous()
        assert_close(*pair)
    torch.testing.assert_close(cache[:2], in_pages(*unpaged)[:2], equal_nan=True)
    assert options["cache_seqlens"].tolist() == [3, 9]


@each_version
def test_lengths_may_be_an_integer_or_left_out(version):
    query, keys, values = inputs(keys=12)
    cache = in_pages(keys, values)
    assert_close(with_kvcache(version, query, *cache[:2], table=cache.table), expected(query, keys, values)[0])
    got = with_kvcache(version, query, *cache[:2], table=cache.table, cache_seqlens=5)
    assert_close(got, expected(query, keys[:, :5], values[:, :5])[0])


@on(
    [
        *targets.CPU_TORCH.targets("exact-bf16"),
        *targets.EMULATED_90.targets("exact-bf16"),
        *targets.GPU_AUTOMATIC.targets("exact-bf16"),
    ]
)
@each_version
def test_decoding_with_padding_rows_and_pools_that_overlap(target, version):
    """As transformers calls it, and on a GPU in a graph. The real sequences have the first and the last page."""
    memory, tokens = target.randn(8, 16, 2, 64), [target.randn(4, 3, heads, 64) for heads in (4, 2, 2)]
    table, lengths = target.integers([[6, 2], [-1, -1], [0, -1], [-1, -1]]), target.integers([15, -1, 0, -1])
    want_memory, new = memory.clone(), [x[:, :1].clone() for x in tokens]

    def step():
        options = {"table": table, "cache_seqlens": lengths, "causal": True}
        return with_kvcache(version, new[0], memory[:-1], memory[1:], *new[1:], **options)

    if target.place.on_gpu:
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = step()
    for index in range(3):
        for held, x in zip(new, tokens, strict=True):
            held.copy_(x[:, index : index + 1])
        if target.place.on_gpu:
            graph.replay()
        else:
            output = step()
        for row in (0, 2):
            pages, length = table[row].long().clamp(min=0), int(lengths[row])
            page = int(pages[length // 16])
            want_memory[page : page + 2, length % 16] = torch.cat([new[1][row], new[2][row]])
            seen = (want_memory[pages + shift].flatten(0, 1)[None, : length + 1] for shift in (0, 1))
            assert_close(output[row], expected(new[0][row, None], *seen)[0][0], 4e-3)
            lengths[row] += 1
        assert not output[1::2].any()
        limits.assert_same_bits(memory, want_memory)


@each_version
def test_a_sequence_with_no_room_or_no_row_is_nan_and_writes_to_no_other(version):
    query, key, value = inputs(2, 2, batch=3)
    pools, table = torch.zeros(2, 6, 2, 4, 16), offsets(0, 1, 2, 3, 4, 5).view(3, 2)
    options = {"cache_seqlens": offsets(4, 0, 0), "cache_batch_idx": offsets(0, 1, -1)}
    got = with_kvcache(version, query, *pools, key, value, table=table, **options)
    assert got[[0, 2]].isnan().all()
    assert_close(got[1], expected(query, key, value)[0][1])
    assert pools.flatten(2).any(2).tolist() == [[False, False, True, False, False, False]] * 2


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_version_3_packs_queries_and_new_tokens(paged, causal):
    from flash_attn_interface import flash_attn_with_kvcache

    query, key, value = (tensor[0] for tensor in inputs(20, 19, key_heads=2))  # Most are in no sequence.
    _, *unpaged = inputs(keys=12, batch=3, key_heads=2)
    cache, angles, lengths = in_pages(*unpaged), torch.randn(12, 4), offsets(3, 7, 9)
    given = cache[:2] if paged else [tensor.clone() for tensor in unpaged]
    query_ends, key_ends = offsets(0, 4, 5, 7), offsets(0, 4, 4, 7)
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "causal": causal, "return_softmax_lse": True}
    packing = {"cu_seqlens_q": query_ends, "cu_seqlens_k_new": key_ends, "max_seqlen_q": 4}
    output, lse = flash_attn_with_kvcache(
        query,
        *given,
        key,
        value,
        cache_seqlens=lengths,
        page_table=cache.table if paged else None,
        **packing,
        **options,
    )
    for row in range(3):
        rows, new = slice(*query_ends[row : row + 2]), slice(*key_ends[row : row + 2])
        own = (query[None, rows], *(x[row, None] for x in unpaged), key[None, new], value[None, new])
        want = flash_attn_with_kvcache(*own, cache_seqlens=lengths[row, None], **options)
        assert_close(output[rows], want[0][0])
        assert_close(lse[:, rows], want[1][0])
    torch.testing.assert_close(given, in_pages(*unpaged)[:2] if paged else unpaged, equal_nan=True)


def test_version_2_prefills_from_pages():
    from flash_attn import flash_attn_varlen_func

    packed = (*(tensor[0] for tensor in inputs(key_heads=2)), offsets(0, 3, 9), offsets(0, 5, 13), 6, 8)
    cache, slopes = paging.in_pages(packed, 4), torch.rand(2, 4)
    options = {"causal": True, "alibi_slopes": slopes, "deterministic": True, "block_table": cache.table}
    want = reference.varlen_attention(*packed, **CAUSAL, alibi_slopes=slopes, enable_gqa=True)[0]
    assert_close(flash_attn_varlen_func(packed[0], *cache[:2], *packed[3:], **options), want)
    output, _, _ = flash_attn_varlen_func(
        packed[0].requires_grad_(), *cache[:2], *packed[3:], **options, return_attn_probs=True
    )
    assert_close(output, want)
    with pytest.raises(RuntimeError, match="block_table has no gradients"):
        output.sum().backward()


def test_the_private_forward_pass_reads_pages():
    from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

    packed = (*(tensor[0] for tensor in inputs(key_heads=2)), offsets(0, 3, 9), offsets(0, 5, 13), 6, 8)
    cache, rest = paging.in_pages(packed, 4), (*packed[3:], 0.0, None, True)
    for used in (None, offsets(4, 7)):
        want = _flash_attn_varlen_forward(*packed[:3], *rest, seqused_k=used)
        query = packed[0].clone().requires_grad_()
        got = _flash_attn_varlen_forward(query, *cache[:2], *rest, block_table=cache.table, seqused_k=used)
        torch.testing.assert_close(got, want)


@each_version
@pytest.mark.parametrize("paged", [False, True])
def test_a_position_outside_the_rotary_tables_spoils_only_its_own_sequence(version, paged):
    """Indexing with it would assert on a GPU, which ends the process. The last row is padding."""
    query, key, value = inputs(1, 1, batch=3)
    pools, angles = torch.zeros(2, 3, 8, 4, 16), torch.randn(4, 8)
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    options["table"] = offsets(0, 1, -1)[:, None] if paged else None
    with pytest.raises(ValueError, match="rotary_cos has 4 positions"):
        with_kvcache(version, query, *pools, key, value, cache_seqlens=4, **options)
    assert not pools.any()
    got = with_kvcache(version, query, *pools, key, value, cache_seqlens=offsets(0, 4, -1), **options)
    assert_close(got[0], value[0])
    assert got[1].isnan().all()
    assert not got[2].any()


@pytest.mark.parametrize("paged", [False, True])
def test_a_rotated_e4m3_key_saturates(paged):
    token, pools = torch.full((1, 1, 1, 16), 448).to(torch.float8_e4m3fn), torch.zeros(2, 1, 4, 1, 16)
    pools, angles = pools.to(token.dtype), torch.full((4, 8), math.pi / 4)
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "table": offsets(0)[None] if paged else None}
    got = with_kvcache("flash_attn_interface", token, *pools, token, token, cache_seqlens=0, **options)
    assert pools[0, 0, 0, 0].float().tolist() == [0, 448] * 8
    assert_close(got, token.bfloat16())


@each_version
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("k", torch.ones(2, 1, 2, 16)),
        ("v", torch.ones(2, 1, 4, 16, dtype=torch.float16)),
        ("k_cache", torch.zeros(5, 4, 4, 16)),
        ("cache_seqlens", 8),
        ("cache_seqlens", offsets(1)),
        ("cache_seqlens", torch.ones(2)),
        ("table", offsets(0, 1)[None]),
    ],
)
def test_a_refused_call_leaves_the_pools_as_they_were(version, name, change):
    pools = torch.zeros(2, 4, 4, 4, 16)
    given = dict(zip(("q", "k", "v", "k_cache", "v_cache"), (*inputs(1, 1), *pools), strict=True))
    given |= {"cache_seqlens": 0, "table": offsets(0, 1, 2, 3).view(2, 2), name: change}
    with pytest.raises(ValueError, match=f"^{TABLE_NAMES[version] if name == 'table' else name} "):
        with_kvcache(version, **given)
    assert not pools.any()


@pytest.mark.slow
def test_a_compiled_step_appends_and_attends():
    from flash_attn_interface import flash_attn_with_kvcache

    query, key, value = inputs(1, 1)
    pools, table, lengths = torch.randn(2, 4, 4, 4, 16), offsets(3, 1, -1, -1).view(2, 2), offsets(5, -1)
    ours = [pool.clone() for pool in pools]
    options = {"cache_seqlens": lengths, "page_table": table, "causal": True}
    torch.compiler.reset()
    got = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")(
        query, *ours, key, value, **options
    )
    assert_close(got, flash_attn_with_kvcache(query, *pools, key, value, **options))
    assert torch.equal(torch.stack(ours), pools)


@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize(("gappy", "causal"), list(itertools.product([False, True], repeat=2)))
def test_xformers_paged_masks(device, gappy, causal):
    from xformers.ops import fmha

    queries, starts, lengths = [2, 1, 3], [3, 0, 5] if gappy else [0] * 3, [7, 12, 4]
    query, _, _ = inputs(6, batch=1, device=device)
    _, keys, values = inputs(keys=12, batch=3, key_heads=2, device=device)
    cache = in_pages(keys, values)
    kind = getattr(
        fmha.attn_bias, f"PagedBlockDiagonal{'CausalWithOffset' * causal}{'Gappy' if gappy else 'Padded'}KeysMask"
    )
    bias = kind.from_seqlens(queries, *[starts] * gappy, lengths, block_tables=cache.table, page_size=4)
    pools = [pool.flatten(0, 1)[None, :, :, None].expand(-1, -1, -1, 2, -1) for pool in cache[:2]]
    got = fmha.memory_efficient_attention_forward(query.unflatten(2, (2, 2)), *pools, bias).flatten(2, 3)

    for row, (own, its_got) in enumerate(zip(query.split(queries, 1), got.split(queries, 1), strict=True)):
        seen = (x[row, None, starts[row] : starts[row] + lengths[row]] for x in (keys, values))
        assert_close(its_got, expected(own, *seen, **CAUSAL if causal else {})[0])
    mask = bias.materialize((6, 3 * 12), device=device)
    dense = (pool.flatten(0, 1)[None, : mask.shape[1]].nan_to_num() for pool in cache[:2])
    assert set(mask.unique().tolist()) == {0, -math.inf}
    assert_close(got, expected(query, *dense, mask)[0])
    with pytest.raises(ValueError, match="pages of 4"):
        fmha.memory_efficient_attention_forward(query, query, query, bias)
