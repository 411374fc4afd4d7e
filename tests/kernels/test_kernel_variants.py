"""The paths that only some tiles or masks take: tiles in pairs, TMA in `mma`, and masks read as bits."""

import dataclasses
import itertools
import math

import pytest
import torch

from anyattn import Blocks
from anyattn._routes import cuda
from anyattn._routes.cuda import backward
from support import gradients, limits, reference, targets
from support.caller import Sweep
from support.layouts import laid_out
from support.targets import on
from tools import kernel_set

TILE = 64
PAIRS = [*targets.EMULATED_90.targets("fp8-bf16"), *targets.GPU_WGMMA.targets("fp8-bf16")]
HOPPER_MMA, BLACKWELL_MMA = (targets.EMULATED_90_MMA, targets.GPU_MMA), (targets.EMULATED_120, targets.POSED_120)


def assert_compiled_with(target, kernel, **constants):
    configs = {program.config for program in target.programs if program.name == kernel}
    assert configs
    for name, value in constants.items():
        assert all(f" {name} = {str(value).lower()};" in config for config in configs), name


def paired_inputs(target, queries, keys, batch=1, size=64):
    """A head's rows share much of their error, which is near the limit. So a card, which draws anew, gets many."""
    return target.inputs(queries, keys, batch=batch, heads=64 if target.place.on_gpu else 4, size=size)


def assert_paired(target):
    assert_compiled_with(target, "forward_wgmma", KV_TILES_PER_STEP=2)


def listing(target, lists, **sizes):
    """The same lists for every head."""
    width = max(map(len, lists))
    indices = target.integers([[*tiles, *[-1] * (width - len(tiles))] for tiles in lists])
    sizes = {name: target.integers(each) for name, each in sizes.items()}
    return Blocks(indices, target.integers(list(map(len, lists))), size=TILE, **sizes)


def by_tile(target, operand, factors):
    each = torch.tensor(factors, device=target.device).repeat_interleave(TILE)
    return (operand * each[: operand.shape[2], None]).to(operand.dtype)


@on(PAIRS)
def test_blocks_of_64_at_head_dim_96(target):
    """These are not paired, and V with its rows of ones is too wide for one `wgmma`."""
    target.check(*target.inputs(size=96), blocks=target.blocks(150, 210, TILE))


@on(PAIRS)
@pytest.mark.parametrize("size", [64, 128])
def test_pairs_of_tiles_with_any_count_and_padding(target, size):
    lists = [range(count) for count in (1, 2, 3, 5)] + [[], [1, 3, 4]]
    inputs = paired_inputs(target, 6 * TILE - 9, 5 * TILE - 23, size=size)
    target.check(*inputs, blocks=listing(target, lists))

    key_sizes = [TILE - 1, 17, 0, TILE, 1]
    valid = reference.valid_tokens(inputs[1].shape[2], TILE, target.integers(key_sizes), target.device)[:, None]
    padded = inputs[0], *(x.where(valid, math.nan) for x in inputs[1:])
    target.check(*padded, blocks=listing(target, lists, key_sizes=key_sizes))
    target.check(*inputs, blocks=listing(target, lists), is_causal=True)
    assert_paired(target)


@on(PAIRS)
@pytest.mark.parametrize("size", [64, 128])
def test_pairs_of_tiles_whose_values_differ_in_magnitude(target, size):
    """Up to a factor of 8 two tiles share a step, and past it each has its own."""
    query, key, value = paired_inputs(target, 2 * TILE, 3 * TILE, size=size)
    # Each tile's scale is then just its factor.
    value = value.clamp(-3.5, 3.5)
    value[:, :, ::TILE, 0] = 3.5
    blocks = listing(target, [[0, 1], [0, 1, 2]])
    with Sweep() as sweep:
        for factor in (2, 7, 9, 1e4, 0):
            for factors in ((1, factor, 1), (factor, 1, factor)):
                with sweep.case(factors):
                    target.check(query, key, by_tile(target, value, factors), blocks=blocks)
        with sweep.case("a pair of zeros"):
            target.check(query, key, by_tile(target, value, (0, 0, 1)), blocks=blocks)
    assert_paired(target)


@on(PAIRS)
def test_the_tile_with_the_smaller_values_keeps_its_share_of_a_pair(target):
    """In the pooled error the larger tile would hide a fault, so here the smaller has channels to itself."""
    query, key, value = target.inputs(TILE, 2 * TILE, batch=1, heads=64)
    blocks = listing(target, [[0, 1]])
    for factors in ((1, 7), (7, 1)):
        given = by_tile(target, value, factors)
        larger = factors.index(7) * TILE
        given[:, :, larger : larger + TILE, :32] = 0
        want, _ = reference.attention(query, key, given, blocks=blocks)
        found = target.attention(query, key, given, blocks=blocks)
        # The limit counts on each row's largest weight being exact, and a lowered one is not.
        limits.assert_output_within(found[..., :32], want[..., :32], 1.1 * target.limit)
    assert_paired(target)


@on(PAIRS)
def test_pairs_of_tiles_whose_keys_differ_in_magnitude(target):
    query, key, value = paired_inputs(target, 2 * TILE, 4 * TILE)
    blocks = listing(target, [[0, 1, 2], [0, 1, 2, 3]])
    with Sweep() as sweep:
        for factors in ((1, 1e-4, 1e-4, 1), (0.1, 1, 1, 0.1), (0, 1, 0, 0)):
            with sweep.case(factors):
                target.check(query, by_tile(target, key, factors), value, blocks=blocks)
    assert_paired(target)


@on(PAIRS)
def test_a_nan_value_in_either_tile_of_a_pair_reaches_the_rows_that_see_it(target):
    query, key, value = target.inputs(2 * TILE, 3 * TILE, batch=1, heads=4)
    blocks = listing(target, [[0, 1, 2], [0, 1, 2]])
    clean = target.attention(query, key, value, blocks=blocks)
    for head in range(3):
        value[0, head, head * TILE + 5, 7] = math.nan
    found = target.attention(query, key, value, blocks=blocks)
    assert found[0, :3, :, 7].isnan().all()
    limits.assert_same_bits(found[0, 3], clean[0, 3])
    assert_paired(target)


@on(PAIRS)
def test_pairs_of_tiles_under_a_mask_of_keys(target):
    inputs = paired_inputs(target, 3 * TILE, 5 * TILE - 23, batch=2)
    mask = target.chance(0.7, 2, 1, 1, 5 * TILE - 23)
    # A hidden tile changes who goes with whom, and an untouched one has a masked partner.
    mask[0, ..., TILE : 2 * TILE], mask[1, ..., :TILE], mask[1, ..., 3 * TILE : 4 * TILE] = False, True, True
    target.check(*inputs, attn_mask=mask, blocks=listing(target, [range(5), [0, 1], [1, 2, 3]]))
    assert_paired(target)


def engine_cases(places, arithmetic, stages, overlap):
    return [
        pytest.param(
            target,
            stages,
            overlap,
            id=f"{target.name}-{stages}-stages-{'overlap' if overlap else 'in-turn'}",
            marks=[pytest.mark.gpu] if place.on_gpu else [],
        )
        for place in places
        for target in place.targets(arithmetic)
    ]


@pytest.mark.parametrize(
    ("target", "stages", "overlap"),
    [
        *engine_cases(HOPPER_MMA, "exact-bf16", stages=2, overlap=False),
        *engine_cases(HOPPER_MMA, "fp8-bf16", stages=1, overlap=True),
        *engine_cases(BLACKWELL_MMA, "int8-f16", stages=1, overlap=False),
        *engine_cases(BLACKWELL_MMA, "fp8-bf16", stages=2, overlap=True),
    ],
    indirect=["target"],
)
def test_mma_with_tma(target, stages, overlap, monkeypatch):
    def with_the_engine(*arguments):
        return next(
            variant
            for variant in cuda.candidates(*arguments)
            if variant.tiles == dataclasses.replace(variant.tiles, tma=True, stages=stages, overlap_pv=overlap)
        )

    monkeypatch.setattr(cuda, "variant_for", with_the_engine)
    key_heads = 16 if target.place.on_gpu else 1
    shape = {"heads": 2 * key_heads, "key_heads": key_heads, "size": 120}
    query, key, value = target.inputs(141, 203, **shape)

    def nan_unless(valid, *operands):
        return (laid_out(operand.where(valid[..., None], math.nan), "padded") for operand in operands)

    with Sweep() as sweep:
        with sweep.case("tails"):
            target.check(query, laid_out(key, "padded"), laid_out(value, "tokens_first"), enable_gqa=True)
        with sweep.case("key lengths"):
            lengths = target.integers([129, 63])
            operands = nan_unless(target.positions(203) < lengths[:, None, None], key, value)
            target.check(query, *operands, key_lengths=lengths, is_causal=True, enable_gqa=True)
        with sweep.case("packed"):
            packed = target.packed_inputs([70, 0, 3, 75], [65, 9, 0, 130], spare=5, **shape)
            for operand in packed[1:3]:
                operand[65:74] = operand[-5:] = math.nan
            target.check(*packed, enable_gqa=True)
        with sweep.case("blocks"):
            blocks = target.blocks(141, 203, 128, (2, 2 * key_heads), key_sizes=[97, 33])
            operands = nan_unless(reference.valid_tokens(203, 128, blocks.key_sizes, target.device), key, value)
            target.check(query, *operands, blocks=blocks, enable_gqa=True)
    assert_compiled_with(target, "forward_mma", USE_TMA=True, STAGES=stages, OVERLAP_PV=overlap)


@pytest.fixture
def read_as_bits(monkeypatch):
    """For each backward pass over keys that is planned, whether it reads its mask by columns."""
    found, classify = [], backward.classify_mask_tiles

    def noting(builder, loop, tile_lists):
        mask = classify(builder, loop, tile_lists)
        if loop.problem.transposed:
            found.append(mask.params["mask_columns_aligned"])
        return mask

    monkeypatch.setattr(backward, "classify_mask_tiles", noting)
    return found


@pytest.mark.slow
@on(gradients.FAMILIES)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "blocks"])
def test_gradients_under_a_mask_that_is_read_as_bits(target, sparse, read_as_bits):
    for queries, keys, leading in ((150, 144, (2, 4)), (77, 139, (2, 1))):
        inputs = target.inputs(queries, keys, heads=4, key_heads=2)
        keywords = {"enable_gqa": True} | ({"blocks": target.blocks(queries, keys, TILE, (2, 4))} if sparse else {})
        mask = target.chance(0.6, *leading, queries, keys)
        mask[..., 9, :] = mask[..., 20] = False
        upstream = gradients.upstream_for(target, inputs)
        found = gradients.check(target, *inputs, upstream=upstream, attn_mask=laid_out(mask, "padded"), **keywords)

        # To torch any byte but 0 is True.
        odd = laid_out(mask, "padded")
        odd.view(torch.uint8).mul_(target.integers([2, 128, 255, 1, 127, 64, 16])[target.positions(keys) % 7].byte())
        for other in (odd, laid_out(mask, "shifted")):
            gradients.assert_same_bits(gradients.ours(inputs, keywords | {"attn_mask": other}, upstream), found)
    assert read_as_bits == [True, False] * 2


@pytest.mark.parametrize("family", [("9.0", "wgmma"), ("9.0", "mma"), ("12.0", "mma")], ids="-".join)
def test_every_candidate_has_boxes_that_tma_takes(family):
    for precision, size in itertools.product(("exact", "int8", "fp8"), kernel_set.SIZES):
        case = kernel_set.Case(*family, precision, torch.bfloat16, size, size, kernel_set.Features())
        call, card = case.call(), case.card_with((13, 0))
        for variant in cuda.candidates(call, card, case.route, precision):
            launches = cuda.plans_for(call, card, variant)[0].launches
            assert all(max(tensor_map.box) <= 256 for launch in launches for _, tensor_map in launch.maps), variant
