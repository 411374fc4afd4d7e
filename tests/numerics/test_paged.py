"""`varlen_attention(page_table=...)` gives what the same sequences give when they are packed."""

import math
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._core import probes, runner_cache, self_check
from support import limits, paging, targets
from support.paging import attend, in_pages
from support.targets import gpu, gpu_kernels, kernels, on

FAMILIES = [
    target
    for place in (targets.CPU_TORCH, targets.EMULATED_90, targets.EMULATED_86)
    for target in place.targets("exact-bf16")
]
ON_GPU = [
    *(target for place in (targets.GPU_TORCH, targets.GPU_WGMMA) for target in place.targets("exact-bf16")),
    *targets.GPU_MMA.targets("exact-bf16"),
    *targets.GPU_AUTOMATIC.targets("exact-f16"),
    *targets.POSED_75.targets("exact-f16", "exact-bf16"),
    *targets.POSED_89.targets("exact-f16"),
]
ALL = [*FAMILIES, *targets.EMULATED_75.targets("exact-f16"), *ON_GPU]
CAUSAL = {"is_causal": True, "align": "bottom_right", "enable_gqa": True}

# The queries and keys of each sequence. Decoding goes by the average, so one of its sequences may be long.
BATCHES = {
    "decoding": ([1, 3, 0, 1, 37, 1], [700, 129, 5, 0, 64, 1]),
    "prefill": ([130, 1, 0, 20], [333, 256, 7, 15]),
}
each_batch = pytest.mark.parametrize("batch", BATCHES)


def inputs(target, batch, **options):
    return target.packed_inputs(*BATCHES[batch], **{"heads": 8, "key_heads": 2, "spare": 2} | options)


def check(target, packed, cache, **keywords):
    result = attend(target, packed, cache, return_lse=True, **keywords)
    target.judge(result, *packed, pooled=False, **keywords)
    return result


@on(ALL)
@each_batch
def test_pages_of_16(target, batch):
    packed = inputs(target, batch)
    check(target, packed, in_pages(packed, 16), **CAUSAL)
    if kernels(target):
        launched = [program.name for program in target.programs]
        assert launched == ["index_pages", f"forward_{target.place.route}", *["combine_splits"] * (batch == "decoding")]


@pytest.mark.slow
@on(ALL)
@pytest.mark.parametrize(
    ("batch", "page_size", "size", "heads"),
    [
        ("decoding", 256, 128, 8),
        ("prefill", 256, 128, 8),
        ("decoding", 1, 64, 14),
        ("prefill", 48, 40, 6),
        ("prefill", 7, 96, 14),
        ("decoding", 4, 32, 2),
        ("decoding", 96, 256, 144),
    ],
)
def test_other_pages_head_dims_and_groups(target, batch, page_size, size, heads):
    packed = inputs(target, batch, size=size, heads=heads)
    check(target, packed, in_pages(packed, page_size), **CAUSAL)


@on(ALL, where=gpu)
@each_batch
@pytest.mark.parametrize("page_size", [1, 2, 8, 16, 24, 32, 64, 128, 256, 1000])
def test_long_sequences_at_head_dim_128(target, batch, page_size):
    queries = [1, 1, 4, 1] if batch == "decoding" else [700, 1, 333, 1]
    packed = target.packed_inputs(queries, [8192, 20000, 4097, 130], heads=32, key_heads=8, size=128)
    cache = in_pages(packed, page_size)
    output, _ = check(target, packed, cache, **CAUSAL)
    for _ in range(5):
        limits.assert_same_bits(attend(target, packed, cache, **CAUSAL), output)


@pytest.mark.slow
@on(ALL)
def test_one_kernel_serves_every_size_of_a_single_page(target):
    packed = inputs(target, "decoding")
    for page_size in (700, 707):
        check(target, packed, in_pages(packed, page_size, columns=1), **CAUSAL)
    assert len({program for program in target.programs if program.name.startswith("forward")}) == kernels(target)


@pytest.mark.slow
@on(ALL)
@each_batch
def test_windows_alignments_and_sinks(target, batch):
    packed = inputs(target, batch)
    cache = in_pages(packed, 16, columns=300)
    for keywords in (
        {},
        {"is_causal": True},
        {"window": (150, 3), "align": "bottom_right", "sinks": target.floats(-1, 2, 8)},
        {"window": (2, None), "align": "top_left", "scale": 0.3},
    ):
        check(target, packed, cache, enable_gqa=True, **keywords)


@pytest.mark.slow
@on(ALL)
@each_batch
def test_score_functions_and_values_of_their_own_shape(target, batch):
    query, key, value, *rest = inputs(target, batch, key_heads=4, value_size=32)
    packed = (query, key, value[:, :2], *rest)
    slopes = target.floats(0.001, 0.1, 8 * len(BATCHES[batch][0])).view(-1, 8)
    check(target, packed, in_pages(packed, 16), **CAUSAL, softcap=5.0, alibi_slopes=slopes)


@pytest.mark.slow
@on(ALL)
def test_a_row_that_overflows_its_fixed_maximum(target):
    packed = inputs(target, "prefill")
    packed[1][300] = 100
    check(target, packed, in_pages(packed, 16), **CAUSAL)


@pytest.mark.slow
@on(ALL)
@each_batch
def test_no_layout_hint_or_form_of_the_lengths_changes_a_bit(target, batch):
    packed = inputs(target, batch)
    cache = in_pages(packed, 16)
    want = attend(target, packed, cache, **CAUSAL)
    # As in transformers, V's pool is K's from one page on.
    both = torch.stack(cache[:2], 1).flatten(0, 1)
    wide = torch.cat([cache.table, cache.table], 1)[:, : cache.table.shape[1]]
    for other in (
        cache._replace(key=both[:-1], value=both[1:], table=2 * cache.table),
        cache._replace(key=cache.key.transpose(1, 2).contiguous().transpose(1, 2), table=wide),
        cache._replace(table=cache.table.long().T.contiguous().T, lengths=cache.lengths.long()),
    ):
        limits.assert_same_bits(attend(target, packed, other, **CAUSAL), want)
    by_offsets = target.varlen_attention(packed[0], *cache[:2], *packed[3:5], 1, 0, page_table=cache.table, **CAUSAL)
    limits.assert_same_bits(by_offsets, want)


@pytest.mark.slow
@on(ALL)
def test_sequences_share_pages(target):
    query, key, value, *rest = target.packed_inputs([2, 3], [100, 70], heads=8, key_heads=2)
    key[100:164], value[100:164] = key[:64], value[:64]
    cache = in_pages(packed := (query, key, value, *rest), 16)
    cache.key[cache.table[1, :4].long()] = math.nan
    cache.table[1, :4] = cache.table[0, :4]
    check(target, packed, cache, **CAUSAL)


def assert_nan_only_in(rows, got, want):
    for part, right in zip((got[0], got[1].T), (want[0], want[1].T), strict=True):
        assert part[rows].isnan().all()
        part[rows] = right[rows]
        limits.assert_same_bits(part.contiguous(), right.contiguous())


@on(ALL)
@each_batch
def test_a_bad_page_or_length_makes_its_sequence_nan(target, batch):
    packed = inputs(target, batch)
    cache, rows = in_pages(packed, 16), slice(BATCHES[batch][0][0])
    want, last = attend(target, packed, cache, return_lse=True, **CAUSAL), (BATCHES[batch][1][0] - 1) // 16
    for column, page in ((0, -1), (5, len(cache.key)), (last, 2**31 - 1), (last, -(2**31)), (1, 2**32 + 1)):
        table = cache.table.long() if page >= 2**32 else cache.table.clone()
        table[0, column] = page
        assert_nan_only_in(rows, attend(target, packed, cache, page_table=table, return_lse=True, **CAUSAL), want)
    for length in (-1, 16 * cache.table.shape[1] + 1, 2**31 - 1, -(2**31)):
        lengths = torch.cat([target.integers([length]), cache.lengths[1:]])
        assert_nan_only_in(rows, attend(target, packed, cache, key_lengths=lengths, return_lse=True, **CAUSAL), want)


@pytest.mark.slow
@on(ALL)
@each_batch
def test_pages_before_the_window_may_be_freed(target, batch):
    packed = inputs(target, batch)
    cache, (queries, keys) = in_pages(packed, 16), (lengths[0] for lengths in BATCHES[batch])
    first_seen = (keys - queries - 30) // 16
    cache.table[0, :first_seen] = target.integers(paging.JUNK)[target.positions(first_seen) % 3]
    want = check(target, packed, cache, window=(30, 0), **CAUSAL)
    cache.table[0, first_seen] = -1
    assert_nan_only_in(slice(queries), attend(target, packed, cache, window=(30, 0), return_lse=True, **CAUSAL), want)


@pytest.mark.slow
@on(ALL)
@pytest.mark.parametrize(
    ("offsets", "nan", "zero"),
    [([2, 4, 3, 6, 9], (4, 6), [0, 1, 9]), ([0, 2, 4, 6, 2**31 - 1], (6, 10), []), ([-5, 2, 4, 6, 8], (0, 2), [8, 9])],
)
def test_bad_offsets_make_their_rows_nan(target, offsets, nan, zero):
    query, key, value, _, *rest = target.packed_inputs([2, 2, 2, 4], [40] * 4, heads=8, key_heads=2)
    packed = (query, key, value, target.integers(offsets), *rest)
    output = attend(target, packed, in_pages(packed, 16), **CAUSAL).flatten(1)
    assert output.isnan().any(1).nonzero()[:, 0].tolist() == list(range(*nan))
    assert (output == 0).all(1).nonzero()[:, 0].tolist() == zero


@pytest.mark.slow
@on(ALL)
def test_more_sequences_than_a_cta_has_threads(target):
    count = 70000 if gpu_kernels(target) else 270
    query, key, value = target.randn(count, 1, 64), target.randn(5, 16, 1, 64), target.randn(5, 16, 1, 64)
    table, lengths = (target.positions(2 * count) % 5).view(count, 2), target.positions(count) % 32 + 1
    offsets = target.positions(count + 1)
    got = target.varlen_attention(query, key, value, offsets, None, 1, 32, key_lengths=lengths, page_table=table)
    batched = (query[:, :, None], *(pool[table].flatten(1, 2).transpose(1, 2) for pool in (key, value)))
    target.judge(got[:, :, None], *batched, key_lengths=lengths, pooled=False)


@pytest.mark.slow
@on(ALL, where=kernels)
@each_batch
def test_the_self_check_runs_the_calls_own_kernels(target, batch):
    packed = inputs(target, batch)
    runner_cache.clear()
    with (
        mock.patch.object(self_check, "needed", return_value=True),
        mock.patch.object(self_check, "_verdict", return_value=None),
        mock.patch.object(probes, "paged_probe", wraps=probes.paged_probe) as probe,
    ):
        check(target, packed, in_pages(packed, 16), **CAUSAL)
    assert probe.call_count == 1
    assert len(target.programs) == 2 * len(set(target.programs))


@on(ALL, where=gpu)
@each_batch
def test_a_graph_follows_the_table_and_the_lengths(target, batch):
    queries, keys = BATCHES[batch]
    first, second = inputs(target, batch), target.packed_inputs(queries[::-1], keys, heads=8, key_heads=2, spare=2)
    second = (*second[:4], target.integers([0, *keys[::-1]]).cumsum(0).int(), *second[5:])
    cache = in_pages(first, 16)
    attend(target, first, cache, **CAUSAL)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = attend(target, first, cache, **CAUSAL)
    for held, new in zip((first[0], first[3], *cache), (second[0], second[3], *in_pages(second, 16)), strict=True):
        held.copy_(new)
    graph.replay()
    target.judge(output, *second, pooled=False, **CAUSAL)


@on(ALL, where=gpu_kernels)
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("queries", [1, 100])
def test_the_far_end_of_a_pool_over_4_gib_is_read_in_place(target, queries):
    packed = target.packed_inputs([queries], [300], heads=8, key_heads=2, size=128)
    small = in_pages(packed, 16)
    pool = small.key.new_empty((2**19 + 2**10, *small.key.shape[1:]))
    count = len(small.key)
    pool[-2 * count :] = torch.cat(small[:2])
    cache = paging.Paged(pool[:-count], pool[count:], small.table + len(pool) - 2 * count, small.lengths)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = attend(target, packed, cache, **CAUSAL)
    assert torch.cuda.max_memory_allocated() - before < 2**20
    target.judge(output, *packed, pooled=False, **CAUSAL)


@on(ALL, where=lambda target: target.place.route != "torch" and gpu(target))
def test_a_compiled_call_is_the_eager_one(target):
    packed = inputs(target, "decoding")
    cache = in_pages(packed, 16)

    def call(query, key, value, table, lengths):
        return anyattn.varlen_attention(
            query, key, value, packed[3], None, 1, 1, key_lengths=lengths, page_table=table, **CAUSAL
        )

    torch.compiler.reset()
    limits.assert_same_bits(torch.compile(call, fullgraph=True)(packed[0], *cache), call(packed[0], *cache))
