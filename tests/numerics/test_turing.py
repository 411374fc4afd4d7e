"""What differs on compute capability 7.5. Its features and hazards are tested with those of the other GPUs."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import anyattn
from support import limits, paging, reference, tolerances
from support.targets import EMULATED_75, POSED_75, on

BF16, F16, F32 = (
    [target for place in (EMULATED_75, POSED_75) for target in place.targets(arithmetic)]
    for arithmetic in ("exact-bf16", "exact-f16", "fp16-f32")
)


@pytest.mark.quick
@on([*BF16, *F16])
def test_both_16_bit_types_are_exact(target):
    target.check(*target.inputs(150, 210, heads=2, size=128), is_causal=True)


@on(BF16)
def test_bf16_is_not_rounded_on_its_way_to_f16(target):
    """With scores in the thousands, rounding Q or K to f16's 11 bits would move each by about 1."""
    query, key, value = target.inputs(heads=2, size=128)
    query[..., :2], key[..., 0], key[..., 1] = 150 + query[..., :1], 150 * key[..., 0], -150 * key[..., 0]
    key[:, :, 77, 2:] *= 30
    output = target.attention(query, key, value)
    limits.assert_output_within(output, reference.attention(query, key, value)[0], target.limit)


@on(BF16)
@pytest.mark.parametrize("paged", [False, True])
def test_bf16_keeps_its_range(target, paged):
    """Powers of two that cancel change no bit, though each takes its tensor far out of f16's range."""

    def attend(query, key, value, *rest):
        packed = (query, key, value, *rest)
        if paged:
            return paging.attend(target, packed, paging.in_pages(packed, 16))
        return target.varlen_attention(*packed)

    query, key, value, *rest = packed = target.packed_inputs([130, 20], [200, 70], size=64)
    output = attend(*packed)
    target.judge(output, *packed)
    for exponent in (-60, 60):
        factor = 2.0**exponent
        limits.assert_same_bits(attend(query * factor, key / factor, value * factor, *rest), output * factor)


@on(BF16)
def test_an_infinite_key_leaves_the_others_of_its_scale_alone(target):
    query, key, value = target.inputs(150, 150, heads=2, size=128)
    want = target.attention(query, key, value, is_causal=True)
    key[:, :, 100, 5] = math.inf
    got = target.attention(query, key, value, is_causal=True)
    limits.assert_same_bits(got[:, :, :100], want[:, :, :100])


@on(F16)
def test_pages_whose_rows_end_within_a_chunk_go_to_torch(target):
    packed = target.packed_inputs([3, 1], [70, 20], size=40)
    cache = paging.in_pages(packed, 16)
    cache = cache._replace(key=cache.key[..., :36], value=cache.value[..., :36])
    packed = (*(each[..., :36] for each in packed[:3]), *packed[3:])
    with pytest.raises(ValueError, match="multiples of 8"):
        paging.attend(target, packed, cache)
    with anyattn.settings(route="auto"):
        target.judge(paging.attend(target, packed, cache), *packed, pooled=False)
    assert not target.programs


@on(F16)
def test_what_follows_a_row_that_ends_within_a_chunk_is_not_read(target):
    inputs = target.inputs(heads=4, size=40)
    for each in inputs:
        each[..., 36:] = math.nan
    target.check(*(each[..., :36] for each in inputs))


@on([*BF16, *F16])
def test_gradients_come_from_torch_in_linear_memory(target):
    """With only its math backend left, torch is as it is for bf16 on such a GPU."""
    inputs = [each.requires_grad_() for each in target.inputs(1024, 1024, batch=1, heads=1, size=32)]
    for attend, why in ((anyattn.attention, "compute gradients"), (anyattn.qat_attention, "train for fp4")):
        with pytest.raises(ValueError, match=f"do not {why} on compute capability 7.5"):
            attend(*inputs)

    saved, upstream = [], target.randn(1, 1, 1024, 32)
    counting = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with anyattn.settings(route="auto"), sdpa_kernel(SDPBackend.MATH), counting:
        output = anyattn.attention(*inputs, is_causal=True)
    found = torch.autograd.grad(output, inputs, upstream)
    assert not target.programs
    assert 0 < sum(saved) <= 6 * output.numel()

    query, key, value = wide = [each.detach().double().requires_grad_() for each in inputs]
    hidden = target.positions(1024)[:, None] < target.positions(1024)
    weights = (query @ key.mT / math.sqrt(32)).masked_fill(hidden, -math.inf).softmax(-1)
    for got, want in zip(found, torch.autograd.grad(weights @ value, wide, upstream.double()), strict=True):
        assert limits.relative_error(got, want) < torch.finfo(target.dtype).eps


@on(BF16)
def test_tiles_are_ranked_in_the_range_of_bf16(target):
    """At head dim 128 the ranking kernels' two stages would not fit, and so they have one."""
    query, key, value = tolerances.clustered(target, 1030, size=128)
    mask = target.positions(1030)[None] < 1000
    usual, scaled = (
        tolerances.check(target, query / factor, key * factor, value * factor, mask, tolerance=0.05)
        for factor in (1.0, 2.0**24)
    )
    assert usual.tiles_kept < 0.6
    assert scaled.tiles_kept == pytest.approx(usual.tiles_kept, abs=0.02)


@on(F32)
def test_a_tolerance_with_no_exact_kernel_to_judge_by_runs_exact_in_torch(target):
    inputs = target.inputs(300, 300, batch=1, heads=1, size=256)
    with pytest.raises(ValueError, match="too little shared memory for exact"):
        target.attention(*inputs, tolerance=0.05)
    with anyattn.settings(route="auto"):
        output = target.attention(*inputs, tolerance=0.05)
    assert not target.programs
    assert limits.relative_error(output, reference.attention(*inputs)[0]) < 1e-5
