"""Inputs that break other libraries' backward passes."""

import math

import pytest
import torch

import anyattn
from support import gradients, limits, reference, watch
from support.caller import Sweep
from support.gradients import FAMILIES, TRAINING, assert_same_bits, check, ours, upstream_for
from support.large_tensors import far_apart, four_gib
from support.targets import EMULATED_90, GPU_AUTOMATIC, gpu, on

pytestmark = pytest.mark.slow


@on(TRAINING)
def test_every_score_near_minus_100(target):
    query, key, value = target.inputs(704, 704, batch=1, heads=1)
    query[..., 0], key[..., 0] = 25, -32
    check(target, query, key, value)
    # A tail, whose absent keys would score 0 and so weigh e^100.
    check(target, query[:, :, :100], key[:, :, :650], value[:, :, :650])


@on(TRAINING)
def test_logits_of_deviation_30(target):
    query, key, value = target.inputs()
    check(target, 5 * query, 6 * key, value)


@on(FAMILIES)
def test_tails(target):
    with Sweep() as sweep:
        for queries, keys in ((1, 129), (63, 1), (64, 65), (65, 127), (129, 64), (127, 33)):
            with sweep.case(f"{queries} by {keys}"):
                check(target, *target.inputs(queries, keys, batch=1, heads=8 if queries == 1 else 2), return_lse=True)


@on([*EMULATED_90.targets("exact-bf16"), *GPU_AUTOMATIC.targets("exact-bf16")])
def test_an_fp32_bias_that_needs_a_gradient(target):
    inputs, bias = target.inputs(), target.randn(3, 150, 210, dtype=torch.float32).requires_grad_()
    upstream = target.randn(2, 3, 150, 64)
    (want,) = torch.autograd.grad(reference.attention(*inputs, bias)[0], bias, upstream.double())
    for route in ("mma", "auto"):
        with anyattn.settings(route=route):
            (got,) = torch.autograd.grad(anyattn.attention(*inputs, bias), bias, upstream)
        assert got.dtype == torch.float32
        limits.assert_output_within(got, want.double(), target.limit)


def assert_padding_is_ignored(target, arguments, keywords, of_queries, of_keys):
    """The last two are True where tokens are padding, and broadcast to the inputs."""
    of_output, of_lse = upstream_for(target, arguments, with_lse=True)
    padding = (of_queries, of_keys, of_keys)
    of_rows = of_queries[..., 0].T if len(arguments) == 7 else of_queries[..., 0]

    def filled(filler):
        inputs = [x.masked_fill(where, filler) for x, where in zip(arguments, padding, strict=False)]
        upstream = of_output.masked_fill(of_queries, filler), of_lse.masked_fill(of_rows, filler)
        return (*inputs, *arguments[3:]), keywords, upstream

    clean = ours(*filled(0))
    gradients.judge(clean, *filled(0))
    for name, gradient, where in zip(gradients.names_of({}), clean, padding, strict=False):
        limits.assert_nowhere(where & (gradient != 0), gradient, f"the gradient of the {name}'s padding is not 0")
    for filler in (math.nan, math.inf):
        # Adding 0 drops the sign of a zero.
        assert_same_bits([x + 0 for x in ours(*filled(filler))], [x + 0 for x in clean])


@on(TRAINING)
def test_padding_past_key_lengths(target):
    lengths = target.integers([131, 64])
    of_keys = (target.positions(210) >= lengths[:, None])[:, None, :, None]
    assert_padding_is_ignored(target, target.inputs(), {"key_lengths": lengths}, target.chance(0, 150, 1), of_keys)


@on(TRAINING)
@pytest.mark.parametrize("spare", [2, 140])
def test_padding_past_the_last_packed_sequence(target, spare):
    arguments = target.packed_inputs([100, 0, 37, 9], [70, 20, 131, 0], key_heads=2, spare=spare)
    of_queries, of_keys = ((target.positions(used + spare) >= used)[:, None, None] for used in (146, 221))
    assert_padding_is_ignored(target, arguments, {"enable_gqa": True}, of_queries, of_keys)


@on(FAMILIES)
@pytest.mark.parametrize("size", [64, 128])
def test_sparse_lists_and_padding_in_tiles(target, size):
    """Counts from 0 to all, unsorted lists with junk, five tiles of which the last is short, and tiles of 0 and 1."""
    queries, keys = 3 * size - 9, 5 * size - 20
    sizes = {"query_sizes": [size - 1, 1, size - 9], "key_sizes": [size, 0, 1, size - 1, size - 20]}
    blocks = target.blocks(queries, keys, size, (1, 4), **sizes)
    of_queries, of_keys = (
        ~reference.valid_tokens(tokens, size, table, target.device)[:, None]
        for tokens, table in ((queries, blocks.query_sizes), (keys, blocks.key_sizes))
    )
    inputs = target.inputs(queries, keys, batch=1, heads=4, key_heads=2)
    assert_padding_is_ignored(target, inputs, {"blocks": blocks, "enable_gqa": True}, of_queries, of_keys)


@on(FAMILIES)
def test_sparse_lists_that_all_name_one_tile_twice(target):
    """Its keys are seen by more blocks of queries than a warp has lanes, and a mask of one row hides some."""
    blocks = 67
    others = 1 + target.positions(blocks).int() % 3
    indices = torch.stack([0 * others, others, 0 * others], 1)
    mask = target.positions(256)[None] < 150
    inputs = target.inputs(64 * blocks - 5, 256, batch=1, heads=1)
    check(target, *inputs, mask, blocks=anyattn.Blocks(indices, torch.full_like(others, 3)))


@on(FAMILIES)
def test_a_nan_reaches_the_gradients_of_its_own_head(target):
    inputs = target.inputs(70, 70, batch=1)
    upstream = upstream_for(target, inputs)
    clean = ours(inputs, {}, upstream)
    upstream[0][0, 1, 5, 5] = math.nan
    found = ours(inputs, {}, upstream)
    assert all(gradient[0, 1].isnan().any() for gradient in found)
    assert_same_bits([x[:, ::2] for x in found], [x[:, ::2] for x in clean])


def assert_spoiled(found, clean, spared, spoiled):
    """Both are indices: of what is as it was, and of the queries whose gradient is NaN."""
    assert_same_bits([x[spared] for x in found], [x[spared] for x in clean])
    limits.assert_nowhere(~found[0][spoiled].isnan(), found[0][spoiled], "the gradient of the query is not NaN")


@on(FAMILIES)
def test_bad_metadata_in_key_lengths(target):
    inputs = target.inputs(70, 100, batch=3, heads=1)
    upstream = upstream_for(target, inputs)
    clean = ours(inputs, {"key_lengths": target.integers([100, 5, 70])}, upstream)
    for length in (-1, 101, 2**31 - 1):
        found = ours(inputs, {"key_lengths": target.integers([100, length, 70])}, upstream)
        assert_spoiled(found, clean, slice(0, 3, 2), 1)


@on(FAMILIES)
def test_bad_metadata_in_cu_seqlens(target):
    arguments = target.packed_inputs([70] * 3, [70] * 3, heads=1)
    upstream = upstream_for(target, arguments)
    clean = ours(arguments, {}, upstream)
    with Sweep() as sweep:
        for side, offset in ((4, 211), (4, 2**31 - 1), (4, 100), (4, -(2**31)), (3, 211), (3, 2**31 - 1)):
            changed = [x.clone() if index == side else x for index, x in enumerate(arguments)]
            changed[side][3] = offset
            with sweep.case(f"argument {side} ends at {offset}"):
                assert_spoiled(ours(changed, {}, upstream), clean, slice(140), slice(140, 210))


@on(FAMILIES)
def test_bad_metadata_in_blocks(target):
    inputs = target.inputs(180, 250, batch=1, heads=2)
    upstream = upstream_for(target, inputs)

    def with_lists(index=0, count=2):
        indices = target.integers([[[1, 0], [2, 1], [0, 3]], [[1, 0], [2, index], [0, 3]]])
        return ours(inputs, {"blocks": anyattn.Blocks(indices, target.integers([[2, 2, 2], [2, count, 2]]))}, upstream)

    clean = with_lists()
    with Sweep() as sweep:
        for fault in ({"index": -1}, {"index": 4}, {"index": 2**31 - 1}, {"count": -1}, {"count": 3}):
            with sweep.case(str(fault)):
                assert_spoiled(with_lists(**fault), clean, (0, 0), (0, 1, slice(64, 128)))


@on(FAMILIES)
def test_offsets_of_inputs_and_of_the_upstream_gradient(target, much_memory):
    tensors, storage = (*target.inputs(100, 100), target.randn(2, 3, 100, 64)), four_gib(target)
    want = ours(tensors[:3], {}, (tensors[3], None))
    for axis in range(3):
        step = tensors[0].numel() // tensors[0].shape[axis]
        *inputs, of_output = (far_apart(storage, x, axis, index * step) for index, x in enumerate(tensors))
        assert_same_bits(ours(inputs, {}, (of_output, None)), want)


@on(FAMILIES)
def test_offsets_of_a_mask(target, much_memory):
    inputs, mask, storage = target.inputs(80, 144), target.chance(0.5, 2, 3, 80, 144), four_gib(target)
    upstream = upstream_for(target, inputs)
    want = check(target, *inputs, mask, upstream=upstream)
    for axis in range(4):
        assert_same_bits(ours((*inputs, far_apart(storage, mask, axis, 0)), {}, upstream), want)


@on(FAMILIES, where=gpu)
def test_offsets_of_the_output_and_of_the_gradients(target, much_memory):
    """The output, which serves as its own upstream gradient, and the query's gradient each span more than 4 GiB."""
    queries = 16384
    heads = 2**32 // (queries * 64 * 2) + 2
    query = target.randn(1, 1, queries, 64).expand(1, heads, queries, 64)
    leaves = [x.requires_grad_() for x in (query, *target.inputs(1, 70, batch=1, heads=heads)[1:])]
    output = anyattn.attention(*leaves)
    found = torch.autograd.grad(output, leaves, output.detach())
    for ends in (slice(2), slice(-2, None)):
        inputs = [x.detach()[:, ends] for x in leaves]
        gradients.judge([x[:, ends] for x in found], inputs, {}, (output.detach()[:, ends], None))


@on(FAMILIES)
@pytest.mark.parametrize("walk", ["window", "blocks"])
def test_memory_is_linear_in_the_length(target, walk):
    for tokens in (8192, 32768) if target.place.on_gpu else (2048,):
        *inputs, upstream = (target.randn(1, 8 if target.place.on_gpu else 1, tokens, 64) for _ in range(4))
        own_tiles = target.positions(tokens // 64).int()[:, None]
        blocks = anyattn.Blocks(own_tiles, torch.ones_like(own_tiles[:, 0]))
        keywords = {"window": (32, 32)} if walk == "window" else {"blocks": blocks}

        def step(inputs=inputs, keywords=keywords, upstream=upstream):
            gradients.through(anyattn.attention, inputs, keywords, (upstream,))

        step()
        # The output and three gradients, and for the rest less than one tensor more. A bit for each score is 2 or more.
        # The pass of five products also keeps dQ's sums in fp32.
        sums = 2 if (target.place.route, walk) == ("wgmma", "window") else 0
        assert watch.peak_bytes(step, target.device.type) <= (5 + sums) * upstream.nbytes
