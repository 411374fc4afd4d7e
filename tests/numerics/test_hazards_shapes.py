"""Shapes and layouts that break attention kernels: tails, empty tensors, odd head dims, views and far offsets."""

import math

import pytest
import torch

import anyattn
from support import limits
from support.caller import Sweep
from support.large_tensors import far_apart, four_gib
from support.layouts import LAYOUTS, laid_out
from support.targets import (
    CPU_TORCH,
    FEW,
    GPU_AUTOMATIC,
    GPU_TORCH,
    MAIN,
    cheap_shapes,
    cheap_work,
    gpu,
    gpu_kernels,
    kernels,
    on,
)

pytestmark = pytest.mark.slow

AROUND_TILES = [tile + step for tile in (16, 32, 64, 96, 128, 192, 256) for step in (-1, 0, 1)]


def check_between_nans(target, queries, keys, **keywords):
    heads = max(3, math.ceil(512 / queries))
    inputs = target.inputs(queries, keys, batch=1, heads=heads)
    target.check(*(laid_out(x, "padded") for x in inputs), **keywords)


@on(MAIN)
@pytest.mark.parametrize(("queries", "keys"), [(1001, 503), (200, 1)])
def test_tails(target, queries, keys):
    check_between_nans(target, queries, keys)


@on(FEW, where=cheap_work)
def test_tails_of_one_query(target):
    inputs = target.inputs(1, 503, batch=8, heads=64, key_heads=2)
    target.check(*(laid_out(x, "padded") for x in inputs), enable_gqa=True)


@on(MAIN, where=cheap_shapes)
@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
def test_tails_around_each_tile_size(target, is_causal):
    # Each length is that of the queries once and that of the keys once. Up to 16 queries are decoding.
    all_keys = AROUND_TILES if is_causal else AROUND_TILES[::-1]
    with Sweep() as sweep:
        for queries, keys in zip(AROUND_TILES, all_keys, strict=True):
            with sweep.case(f"{max(queries, 17)} by {keys}"):
                check_between_nans(target, max(queries, 17), keys, is_causal=is_causal)


@on(MAIN)
@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
def test_empty(target, empty):
    query, key, value = target.inputs(**{empty: 0})
    output, lse = target.attention(query, key, value, return_lse=True)
    assert (output.shape, output.dtype) == (query.shape, target.dtype)
    assert (lse.shape, lse.dtype) == (query.shape[:3], torch.float32)
    assert (output == 0).all()
    assert (lse == -math.inf).all()


@on(FEW)
def test_empty_packed_sequences(target):
    target.check(*target.packed_inputs([0, 100, 0, 0, 40, 130, 0], [0, 90, 0, 30, 0, 150, 0]))


@on(FEW)
def test_empty_packed_tensors(target):
    assert target.varlen_attention(*target.packed_inputs([0, 0], [20, 5])).shape == (0, 4, 64)
    target.check(*target.packed_inputs([100, 40], [0, 0]))


def check_size(target, size, value_size):
    heads = max(4, math.ceil(256 / value_size))
    inputs = target.inputs(130, 140, batch=1, heads=heads, size=size, value_size=value_size)
    target.check(*inputs)
    target.check(*(laid_out(x, "padded") for x in inputs), is_causal=True)


@on(FEW, where=cheap_shapes)
@pytest.mark.parametrize(
    ("size", "value_size"),
    [(1, 3), (5, 5), (32, 32), (40, 40), (72, 72), (80, 80), (96, 96), (160, 160), (256, 256), (192, 128), (24, 200)],
)
def test_head_size(target, size, value_size):
    # On 7.5 it is Q's tile that leaves no room.
    widest = size if target.place.card == "7.5" else max(size, value_size)
    if widest <= target.largest_size:
        check_size(target, size, value_size)
    else:
        why = "too little shared memory" if target.place.card == "7.5" else f"up to {target.largest_size}, not {widest}"
        with pytest.raises(ValueError, match=why):
            check_size(target, size, value_size)


@on([*CPU_TORCH.targets("exact-bf16"), *GPU_TORCH.targets("exact-f32"), *GPU_AUTOMATIC.targets("exact-bf16")])
@pytest.mark.parametrize(("size", "value_size"), [(5, 5), (72, 40), (384, 384), (512, 512), (64, 300)])
def test_head_size_on_torch_and_past_the_kernels(target, size, value_size):
    check_size(target, size, value_size)


@on(GPU_AUTOMATIC.targets("fp8-bf16"))
def test_head_size_past_the_kernels_goes_to_torch(target):
    inputs = target.inputs(size=512)
    assert anyattn.explain(*inputs, precision="fp8").route == "torch"
    target.check(*inputs)


@on(MAIN)
def test_layout_of_a_fused_projection(target):
    query, key, value = target.randn(2, 150, 3, 3, 64).permute(2, 0, 3, 1, 4)
    target.check(query, key, value)


@on(MAIN, where=cheap_shapes)
def test_layout_with_a_stride_of_0(target):
    query, key, value = target.inputs(batch=3, queries=100)
    with Sweep() as sweep:
        for name, index in {"batch": (slice(1),), "heads": (slice(None), slice(1))}.items():
            with sweep.case(f"keys and values on {name}"):
                target.check(query, key[index].expand_as(key), value[index].expand_as(value))
            with sweep.case(f"queries on {name}"):
                target.check(query[index].expand_as(query), key, value)
        with sweep.case("keys on tokens"):
            target.check(query, key[:, :, :1].expand_as(key), value)


@on(MAIN)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layout(target, layout):
    target.check(*(laid_out(x, layout) for x in target.inputs()))


@on(FEW, where=cheap_shapes)
def test_layout_of_one_input_changes_between_calls(target):
    # A shifted tensor has the shape and strides of a dense one, but cannot share its plan.
    inputs = target.inputs()
    target.check(*inputs)
    for shifted in range(3):
        target.check(*(laid_out(x, "shifted") if index == shifted else x for index, x in enumerate(inputs)))


@on(MAIN)
def test_mutation(target):
    query, key, value = target.inputs(heads=6, key_heads=2)
    key += 3
    extras = {"key_lengths": target.integers([210, 77]), "sinks": target.floats(0, 1, 6)}
    tensors = {"query": query, "key": key, "value": value, **extras}
    before = {name: x.clone() for name, x in tensors.items()}
    target.attention(query, key, value, enable_gqa=True, is_causal=True, **extras)
    for name, x in tensors.items():
        limits.assert_same_bits(x, before[name], name)


@on(FEW)
def test_mutation_of_a_mask_and_of_packed_inputs(target):
    dense = (*target.inputs(150, 272), target.randn(2, 1, 150, 272).masked_fill(target.chance(0.3, 272), -math.inf))
    packed = target.packed_inputs([100, 70], [33, 140], spare=9)
    tensors = (*dense, *packed[:5])
    before = [x.clone() for x in tensors]
    target.attention(*dense)
    target.varlen_attention(*packed)
    for index, x in enumerate(tensors):
        limits.assert_same_bits(x, before[index], f"input {index}")


@on(FEW, where=kernels)
def test_offsets_of_inputs(target, much_memory):
    inputs, storage = target.inputs(200, 200), four_gib(target)
    with Sweep() as sweep:
        for axis in range(3):
            with sweep.case(f"axis {axis}"):
                step = inputs[0].numel() // inputs[0].shape[axis]
                target.check(*(far_apart(storage, x, axis, index * step) for index, x in enumerate(inputs)))


@on(FEW, where=kernels)
def test_offsets_of_a_mask(target, much_memory):
    inputs, mask, storage = target.inputs(150, 272), target.chance(0.5, 2, 3, 150, 272), four_gib(target)
    with Sweep() as sweep:
        for axis in range(4):
            with sweep.case(f"axis {axis}"):
                target.check(*inputs, attn_mask=far_apart(storage, mask, axis, 0))


@on(FEW, where=gpu_kernels)
def test_offsets_of_the_output(target, much_memory):
    queries = 65536
    heads = 2**32 // (queries * 64 * target.dtype.itemsize) + 2
    query = target.randn(1, 1, queries, 64).expand(1, heads, queries, 64)
    _, key, value = target.inputs(1, 70, batch=1, heads=heads)
    output, lse = target.attention(query, key, value, return_lse=True)
    for ends in (slice(4), slice(-4, None)):
        inputs = query[:, ends], key[:, ends], value[:, ends]
        target.judge((output[:, ends], lse[:, ends]), *inputs, rows=target.spread_rows(queries))


@on(FEW, where=gpu)
@pytest.mark.parametrize(("batch", "heads", "queries"), [(1, 70000, 17), (70000, 1, 17), (1, 70000, 1)])
def test_grid_of_70000_heads(target, batch, heads, queries):
    inputs = target.inputs(queries, 9, batch=batch, heads=heads)
    output = target.attention(*inputs)
    limits.assert_finite(output)
    target.judge(*(x.flatten(0, 1)[None, 9::10] for x in (output, *inputs)))


@on(FEW, where=gpu_kernels)
def test_grid_of_70000_packed_sequences(target):
    arguments = target.packed_inputs([3] * 70000, [5] * 70000, heads=1)
    output = target.varlen_attention(*arguments[:5], 17, 17)
    target.judge(*(x.view(1, 70000, -1, 64) for x in (output, *arguments[:3])))
