"""`qat_attention` on each route, against the recipes' definition and autograd through it."""

import math

import pytest
import torch

import anyattn
from anyattn._routes.cuda import builder
from anyattn._routes.fallback import dense_chunks, nvfp4
from support import limits, nvfp4_reference, reference, targets, watch
from support.caller import poisoned_allocations
from support.qat_cases import FEW, RECIPES, RESULTS, assert_within, defined, each_recipe, limit_of, passes, upstream_for
from support.targets import on

EVERY = [
    *FEW,
    *targets.CPU_TORCH.targets("fp4-bf16"),
    *targets.GPU_WGMMA.targets("fp4-f16", "fp4-f32"),
    *targets.POSED_86.targets("fp4-bf16"),
]


def emulated(target):
    return targets.kernels(target) and not targets.gpu(target)


def each_recipe_but_emulating(**recipe_by_route):
    """On `FEW`. In the emulator, where each variant costs seconds of compiling, a family takes one recipe or none."""
    cases = [
        pytest.param(target, recipe, id=f"{target.name}-{recipe}", marks=[pytest.mark.gpu] * target.place.on_gpu)
        for target in FEW
        for recipe in RECIPES
        if not emulated(target) or recipe_by_route.get(target.place.route) == recipe
    ]
    return pytest.mark.parametrize(("target", "recipe"), cases, indirect=["target"])


def run(target, inputs, upstream, **keywords):
    if target.place.on_gpu and not target.place.runs_kernels:
        return passes(anyattn.qat_attention, inputs, upstream, **keywords)
    with poisoned_allocations():
        found = passes(anyattn.qat_attention, inputs, upstream, **keywords)
    assert bool(target.programs) == target.place.runs_kernels
    return found


def check(target, inputs, **keywords):
    upstream = upstream_for(target, inputs)
    found = run(target, inputs, upstream, **keywords)
    assert {result.dtype for result in found} == {target.dtype}
    assert_within(found, defined(inputs, upstream, **keywords), limit_of(target))
    return found


def off_centre(target, inputs):
    """Each head gets a mean of its own, so that the centres and their correction count."""
    return [tensor + target.randn(*tensor.shape[:2], 1, tensor.shape[3]) / 2 for tensor in inputs]


def with_ties(*shape, generator):
    """Quarters of few bits, times powers of two by token: many land exactly between two codes, and some scales too."""
    quarters = torch.randint(-24, 25, shape, generator=generator) / 4
    return quarters * 2.0 ** torch.randint(-14, 3, (*shape[:-1], 1), generator=generator)


@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize(("size", "magnitude"), [(64, 1), (128, 1e-36), (40, 1e30), (72, 1e-3)])
def test_the_torch_route_rounds_its_operands_to_the_bit(device, size, magnitude):
    generator = torch.Generator().manual_seed(size)
    query, key = ((torch.randn(2, heads, 333, size, generator=generator) + 1) * magnitude for heads in (4, 2))
    value = with_ties(2, 2, 333, size, generator=generator) * 2.0 ** round(math.log2(magnitude))
    real, seen = torch.arange(333) % 64 < 41, torch.rand(2, 2, 333, generator=generator) < 0.9
    want = nvfp4_reference.prepare(query, key, value, real, seen)

    given = (query, key, value, real.view(1, 1, -1, 1), seen[..., None])
    with torch.autocast(device, torch.bfloat16):
        got = nvfp4.quantize_operands("nvfp4-v1", *(tensor.to(device) for tensor in given))
    assert torch.equal(got.query.cpu(), want.query.values.float())
    assert torch.equal(got.key.cpu(), want.key.values.flatten(2, 3)[:, :, :333].float())
    assert torch.equal(got.query_mean.cpu(), want.query_centre[..., :size])
    # The gain is a sum in any order, and a flipped code would be a change of 20% or more.
    gained = (want.value.values * want.gain).mT.flatten(2, 3)[:, :, :333]
    torch.testing.assert_close(got.value.cpu().double(), gained, rtol=1e-3, atol=0)


@pytest.mark.parametrize("device", watch.DEVICES)
def test_the_torch_route_rounds_fastvideos_operands_to_the_bit(device):
    tokens = with_ties(1, 1, 4096, 32, generator=torch.Generator().manual_seed(0)) * 256
    everywhere = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    for shift in (1, 2**-8):  # With the first some blocks clip. With the second some vanish, or have subnormal scales.
        got = nvfp4.quantize_operands("fastvideo", *[(tokens * shift).to(device)] * 3, everywhere, everywhere)
        for operand in got[:3]:
            assert torch.equal(operand.cpu(), nvfp4_reference.quantize(tokens * shift).values.float())


@each_recipe
@on(EVERY)
def test_dense_and_causal_calls_follow_the_definition(target, recipe):
    check(target, off_centre(target, target.inputs(150, 333, heads=2)), recipe=recipe)
    # The keys past the last query are padding, and must enter no centre or scale.
    query, key, value = off_centre(target, target.inputs(150, 210, batch=1, heads=4, key_heads=2))
    key[:, :, 150:], value[:, :, 150:] = 1e4, -1e4
    check(target, (query, key, value), is_causal=True, scale=0.2, recipe=recipe)


@each_recipe_but_emulating(wgmma="nvfp4-v1")
def test_the_largest_head_size(target, recipe):
    check(target, off_centre(target, target.inputs(210, 150, batch=1, size=128)), is_causal=True, recipe=recipe)


@each_recipe_but_emulating()
@pytest.mark.parametrize(("size", "value_size"), [(40, 72), (100, 20)])
def test_other_head_sizes(target, recipe, size, value_size):
    check(target, off_centre(target, target.inputs(size=size, value_size=value_size)), recipe=recipe)


@on(FEW)
@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (300, 17), (64, 64), (129, 65)])
def test_any_lengths(target, queries, keys):
    check(target, target.inputs(queries, keys, batch=1), scale=-0.1)


@on(FEW)
@pytest.mark.parametrize("magnitude", [1e-3, 1e3])
def test_any_magnitude(target, magnitude):
    check(target, [tensor * magnitude for tensor in target.inputs(70, 130, batch=1)], scale=magnitude**-2 / 8)


@each_recipe
@on(FEW)
def test_peaked_rows(target, recipe):
    check(target, target.inputs(130, 300, batch=1), scale=0.5, recipe=recipe)


@on(FEW)
def test_strides_change_no_bit_and_the_output_has_the_querys_order(target):
    inputs = target.inputs(70, 90)
    upstream, before = upstream_for(target, inputs), [tensor.clone() for tensor in inputs]
    turned = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (*inputs, upstream)]
    found = run(target, turned[:3], turned[3])
    assert found[0].transpose(1, 2).is_contiguous()
    for name, got, want in zip(RESULTS, found, run(target, inputs, upstream), strict=True):
        limits.assert_same_bits(got, want, name)
    assert all(map(torch.equal, inputs, before))


@each_recipe_but_emulating(wgmma="nvfp4-v1", mma="fastvideo")
def test_blocks_with_padding_that_holds_nan(target, recipe):
    check_padded_blocks(target, recipe, 64, is_causal=False)
    check_padded_blocks(target, recipe, 64, is_causal=True)


@pytest.mark.slow
@each_recipe_but_emulating()
@pytest.mark.parametrize("size", [128, 256])
def test_larger_blocks(target, recipe, size):
    check_padded_blocks(target, recipe, size, is_causal=size == 128)


def check_padded_blocks(target, recipe, size, is_causal):
    queries, keys = 3 * size - 20, 4 * size - 9
    sizes = {"query_sizes": [size - 30, 0, size], "key_sizes": [size - 7, 5, 0, size]}
    blocks = target.blocks(queries, keys, size, leading=(1, 4), **sizes)
    inputs = off_centre(target, target.inputs(queries, keys, batch=1, heads=4, key_heads=2))
    upstream, keywords = upstream_for(target, inputs), {"blocks": blocks, "is_causal": is_causal, "recipe": recipe}
    truths = defined(inputs, upstream, **keywords)

    asking = reference.valid_tokens(queries, size, blocks.query_sizes, target.device)[:, None]
    valid = reference.valid_tokens(keys, size, blocks.key_sizes, target.device)[:, None]
    spoilt = [tensor.where(kept, math.nan) for tensor, kept in zip(inputs, (asking, valid, valid), strict=True)]
    assert_within(run(target, spoilt, upstream.where(asking, math.nan), **keywords), truths, limit_of(target))


@on(FEW, where=lambda target: target.place is not targets.EMULATED_86)
def test_metadata_out_of_range_gives_nan_in_its_rows_alone(target):
    indices, counts = target.integers([[0, 1], [0, 2], [1, 0], [1, 0]]), target.integers([2, 2, 3, 1])
    output = anyattn.qat_attention(*target.inputs(256, 128, batch=1), blocks=anyattn.Blocks(indices, counts))
    by_tile = output.unflatten(2, (4, 64)).movedim(2, 0)
    assert by_tile[1:3].isnan().all()
    assert by_tile[::3].isfinite().all()


@each_recipe
@on(FEW)
def test_a_nan_reaches_its_rows_and_no_other_head(target, recipe):
    inputs = target.inputs(70, 130, batch=1, heads=4)
    clean = anyattn.qat_attention(*inputs, recipe=recipe)
    for head, tensor in enumerate(inputs):
        tensor[0, head, 66, 5] = math.nan
    output = anyattn.qat_attention(*inputs, recipe=recipe)
    assert output[0, 0, 66].isnan().all()
    assert output[0, 0, :66].isfinite().all()
    assert output[0, 1].isnan().all()
    assert output[0, 2, :, 5].isnan().all()
    limits.assert_same_bits(output[0, 3], clean[0, 3])


@each_recipe
@on(targets.CPU_TORCH.targets("fp4-f32"))
def test_the_torch_route_in_small_chunks(target, recipe, monkeypatch):
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 5000)
    inputs = off_centre(target, target.inputs(150, 210, heads=4, key_heads=2))
    check(target, inputs, is_causal=True, recipe=recipe)
    for leading in ((2, 4), (1, 1), (2, 1)):
        check(target, inputs, blocks=target.blocks(150, 210, 64, leading=leading), recipe=recipe)


@each_recipe
@on(FEW, where=lambda target: target.place.route == "wgmma")
def test_the_kernels_in_slices_of_heads(target, recipe, monkeypatch):
    monkeypatch.setattr(builder, "SCRATCH_LIMIT", 1000)
    check(target, off_centre(target, target.inputs(70, 90, heads=4, key_heads=2)), recipe=recipe)


@each_recipe
@on(FEW, where=targets.gpu_kernels)
@pytest.mark.parametrize("pattern", ["dense", "causal", "blocks"])
def test_more_tiles_than_the_card_runs_at_once(target, much_memory, recipe, pattern):
    inputs = off_centre(target, target.inputs(1500, 1700, heads=8, key_heads=4, size=128))
    blocks = target.blocks(1500, 1700, 128, leading=(2, 8)) if pattern == "blocks" else None
    check(target, inputs, is_causal=pattern == "causal", blocks=blocks, recipe=recipe)


@on(FEW)
def test_uniform_attention_has_fastvideos_gain(target):
    """Each weight is 6 e4m3(1/6), and the denominator is of the unrounded ones. FastVideo's own dV is 0 here."""
    zeros = target.randn(1, 1, 200, 64) * 0
    output, _, _, grad_value = run(target, (zeros, zeros, zeros + 3), zeros + 1, recipe="fastvideo")
    torch.testing.assert_close(output, zeros + 3 * 1.03125, rtol=1e-5, atol=0)
    torch.testing.assert_close(grad_value, zeros + 1.03125, rtol=4e-3 if target.place.runs_kernels else 1e-5, atol=0)


@each_recipe_but_emulating(wgmma="fastvideo")
def test_the_values_gradient_does_not_vanish_at_31200_keys(target, recipe):
    on_gpu = target.place.on_gpu
    inputs = target.inputs(512 if on_gpu else 8, 31200, batch=1, heads=1, size=128 if on_gpu else 64)
    upstream = upstream_for(target, inputs)
    grad_value = run(target, inputs, upstream, recipe=recipe)[3]
    exact = passes(lambda *wide: reference.attention(*wide)[0], [tensor.double() for tensor in inputs], upstream)[3]
    assert limits.relative_error(grad_value, exact) <= limits.LOSSY_LIMITS["fp4"]
    assert limits.relative_error(grad_value, defined(inputs, upstream, recipe=recipe)[3]) <= limit_of(target)


SERVED = [
    *((place, targets.EMULATED_120) for place in (targets.CPU_TORCH, targets.EMULATED_90)),
    *((place, targets.POSED_120) for place in (targets.GPU_TORCH, targets.GPU_WGMMA, targets.GPU_MMA)),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "serving"),
    [pytest.param(*pair, id=pair[0].name, marks=[pytest.mark.gpu] if pair[0].on_gpu else []) for pair in SERVED],
)
@pytest.mark.parametrize("pattern", ["dense", "causal", "blocks"])
def test_what_is_trained_is_what_the_fp4_kernel_serves(training, serving, pattern):
    tokens, size = (2100, 128) if training.on_gpu else (200, 64)
    with training.targets("fp4-bf16")[0].opened() as target:
        inputs = off_centre(target, target.inputs(tokens, tokens, batch=1, heads=3, size=size))
        blocks = target.blocks(tokens, tokens, 64, leading=(1, 3)) if pattern == "blocks" else None
        trained = anyattn.qat_attention(*inputs, is_causal=pattern == "causal", blocks=blocks)
    with serving.targets("fp4-bf16")[0].opened() as target:
        served = target.attention(*inputs, is_causal=pattern == "causal", blocks=blocks)
    assert limits.relative_error(trained, served.double()) <= 0.02


@on(FEW, where=lambda target: not emulated(target))
def test_memory_is_linear_in_the_length(target, monkeypatch):
    monkeypatch.setattr(dense_chunks, "chunk_elements", lambda device: 2**21 if device.type == "cuda" else 2**17)

    def peak(tokens):
        inputs = target.inputs(tokens, tokens, batch=1, heads=1)
        upstream = upstream_for(target, inputs)
        return watch.peak_bytes(lambda: passes(anyattn.qat_attention, inputs, upstream), target.device.type)

    short = 8192 if target.place.on_gpu else 512
    peak(short)  # cuBLAS takes its workspace at its first use.
    assert peak(4 * short) <= min(4.2 * peak(short), 4 * short * 64 * 4 * 24)


@on(FEW, where=targets.gpu_kernels)
def test_fastvideos_running_peaks_stay_within_their_limit(target):
    inputs = target.inputs(31200, 31200, batch=1, heads=6, size=128)
    upstream = upstream_for(target, inputs)

    def peak(recipe):
        return watch.peak_bytes(lambda: passes(anyattn.qat_attention, inputs, upstream, recipe=recipe), "cuda")

    assert peak("fastvideo") <= peak("nvfp4-v1") + 512 * 2**20
