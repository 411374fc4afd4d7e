"""The steps around sparse attention, by kernel and by torch, against plain indexing and float64."""

import dataclasses
import math
import warnings
from pathlib import Path

import pytest
import torch

import anyattn
from anyattn._core import dispatch, runner_cache, self_check
from anyattn._core.args.normalize import order_of
from anyattn._jit import compiler, devices, nvrtc
from anyattn._jit.program import KernelError
from anyattn._routes.sparse_ops import JOIN, SELECT_ABOVE, SELECT_TOP, TILE, UNTILE
from anyattn.sparse import TileGrid, _steps
from emulator import CARDS, emulate
from support import limits, sparse_formulas
from support.caller import poisoned_allocations
from support.layouts import LAYOUTS, laid_out
from support.planting import Fault
from support.targets import CPU_TORCH, EMULATED_86, GPU_MMA, GPU_TORCH, PosedDevice, gpu_kernels, kernels, on
from tools import kernel_set

PLACES = (CPU_TORCH, EMULATED_86, GPU_TORCH, GPU_MMA)
EACH_PLACE = [target for place in PLACES for target in place.targets("exact-bf16")]
EACH_TYPE = [target for place in PLACES for target in place.targets("exact-bf16", "exact-f16", "exact-f32")]
GRID, TILE_SHAPE = (5, 6, 7), (4, 4, 4)
TILES, TOKENS = sparse_formulas.members(GRID, TILE_SHAPE), math.prod(GRID)
IN_ORDER = (0, 1, 2, 3)
needs_nvrtc = pytest.mark.skipif(not nvrtc.find(), reason="needs NVRTC")


def run(target, step, *tensors, **options):
    with poisoned_allocations():
        results = _steps.run(step, *tensors, **options)
    assert bool(target.programs) == kernels(target)
    return results


def tables(target):
    return TileGrid(GRID, TILE_SHAPE)._tables(target.device)


def assert_rounded(got, want):
    slack = torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.double(), want, rtol=slack, atol=1e-6)


def check_tiling(target, operands, copied, pooled):
    results = run(target, TILE, tables(target).sources, *operands, size=64, copied=copied, pooled=pooled)
    assert len(results) == copied + pooled
    assert all(result.is_contiguous() for result in results)
    for got, operand in zip(results[:copied], operands, strict=False):
        limits.assert_same_bits(got, sparse_formulas.tiled(operand, TILES, 64))
    for got, operand in zip(results[copied:], operands, strict=False):
        assert_rounded(got, sparse_formulas.means(operand.double(), TILES, torch.float64))


def check_untiling(target, tiled, gate, coarse, order=IN_ORDER):
    slots = sparse_formulas.slots_of(TILES, 64).to(target.device)
    [got] = run(target, UNTILE, tiled, slots.int(), gate, coarse, size=64, order=order)
    assert got.permute(order).is_contiguous()
    assert_rounded(got, tiled.double()[:, :, slots] + gate.double() * coarse.double()[:, :, slots // 64])


def check_joining(target, first, second):
    lse = [5 * target.randn(*first.shape[:3], dtype=torch.float32) for _ in range(2)]
    lse[0][..., 3], lse[1][..., 5] = -math.inf, -math.inf
    [got] = run(target, JOIN, first, lse[0], second, lse[1], order=(0, 2, 1, 3))
    assert got.transpose(1, 2).is_contiguous()
    shares = torch.stack(lse).double().softmax(0)[..., None]
    want = shares[0] * first.double() + shares[1] * second.double()
    torch.testing.assert_close(got.double(), want, rtol=torch.finfo(got.dtype).eps, atol=1e-5)
    assert torch.equal(got[:, :, 5], first[:, :, 5])


@on(EACH_TYPE)
@pytest.mark.parametrize("size", [5, 8, 72, 128, 264])
def test_each_head_size(target, size):
    operands = [target.randn(2, heads, TOKENS, size) for heads in (2, 1, 1, 2)]
    check_tiling(target, operands, copied=4, pooled=3)
    tiled = sparse_formulas.tiled(operands[0], TILES, 64).masked_fill(tables(target).sources[:, None] < 0, math.nan)
    check_untiling(target, tiled, operands[3], target.randn(2, 2, len(TILES), size))
    check_joining(target, operands[0], operands[3])


@on(EACH_PLACE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(target, layout):
    def operand(tokens, size=32):
        return laid_out(target.randn(2, 2, tokens, size), layout)

    check_tiling(target, [operand(TOKENS), operand(TOKENS, 16), operand(TOKENS)[:1].expand(2, -1, -1, -1)], 3, 3)
    order = order_of(operand(TOKENS))
    check_untiling(target, operand(64 * len(TILES)), operand(TOKENS), operand(len(TILES)), order)
    check_joining(target, operand(TOKENS), operand(TOKENS))


@on(EACH_PLACE)
@pytest.mark.parametrize(("copied", "pooled"), [(0, 2), (0, 3), (1, 3), (3, 0)])
def test_either_output_of_tiling_is_optional(target, copied, pooled):
    check_tiling(target, [target.randn(1, 2, TOKENS, 16) for _ in range(3)], copied, pooled)


@on(EACH_PLACE)
def test_tiling_in_order_takes_operands_of_different_lengths(target):
    query, key = (laid_out(target.randn(1, 2, tokens, 16), "padded") for tokens in (65, 191))
    padded, *means = run(target, TILE, None, query, key, size=64, copied=1, pooled=2)
    limits.assert_same_bits(padded, torch.nn.functional.pad(query, (0, 0, 0, 63)))
    for got, operand in zip(means, (query, key), strict=True):
        assert_rounded(got, torch.stack([part.double().mean(2) for part in operand.split(64, 2)], 2))


@on(EACH_PLACE)
def test_an_entry_out_of_range_gives_a_row_of_nan(target):
    x, table = target.randn(1, 2, 6, 16), target.integers([0, 6, -2, 5, 2**31 - 1, -(2**31), 1, 2])
    [tiled] = run(target, TILE, table, x, size=4, copied=1, pooled=0)
    [untiled] = run(target, UNTILE, x, table, None, None, size=4, order=IN_ORDER)
    for got in (tiled, untiled):
        assert got[:, :, [1, 2, 4, 5]].isnan().all()
        assert torch.equal(got[:, :, [0, 3, 6, 7]], x[:, :, [0, 5, 1, 2]])


@on(EACH_PLACE, where=kernels)
@pytest.mark.parametrize("axis", range(3))
def test_offsets_of_inputs_past_4_gib(target, axis, much_memory):
    # On the CPU, pages that are never touched take no memory.
    storage = torch.empty(2**31 + 2**23, dtype=target.dtype, device=target.device)

    def far_apart(tokens, start):
        x = target.randn(2, 2, tokens, 16)
        strides = list(x.select(axis, 0).contiguous().stride())
        strides.insert(axis, math.ceil(2**31 / (x.shape[axis] - 1) / 8) * 8)
        return storage.as_strided(x.shape, strides, start).copy_(x)

    step = 64 if axis == 2 else 2**16
    first, second = far_apart(TOKENS, 0), far_apart(TOKENS, step)
    check_tiling(target, [first, second], 2, 2)
    check_joining(target, first, second)
    check_untiling(target, far_apart(64 * len(TILES), 2 * step), first, far_apart(len(TILES), 3 * step))


@on(EACH_PLACE, where=gpu_kernels)
def test_offsets_of_outputs_past_4_gib(target, much_memory):
    grid, x = TileGrid(GRID, TILE_SHAPE), target.randn(1, 1, TOKENS, 128)
    tiled = grid.tile(x.expand(1, 2**31 // (64 * len(TILES) * 128) + 2, -1, -1))
    assert torch.equal(tiled[:, -1:], sparse_formulas.tiled(x, TILES, 64))
    last = tiled[:, -1:].clone()
    del tiled
    assert torch.equal(grid.untile(last.expand(1, 2**31 // x.numel() + 2, -1, -1))[:, -1:], x)


@on(EACH_PLACE)
@pytest.mark.parametrize(("tiles", "kept"), [(1, 1), (31, 7), (33, 33), (624, 125), (1024, 1), (1500, 1200)])
def test_the_top_scores_are_listed_with_ties_to_the_lower_index(target, tiles, kept):
    scores = target.randn(1, 2, 3, tiles, dtype=torch.float32)
    scores[0, 0, 1] = scores[0, 0, 1].round()
    scores[0, 0, 2] = 0.0 * scores[0, 0, 2]  # of both signs
    scores[0, 1, 0, ::3], scores[0, 1, 1, 1::2], scores[0, 1, 2, ::29] = math.inf, -math.inf, -math.nan
    indices, counts = run(target, SELECT_TOP, scores, kept=kept)
    assert counts.flatten().tolist() == [kept] * 6
    for got, row in zip(indices.view(6, kept).tolist(), scores.view(6, tiles).tolist(), strict=True):
        ranked = sorted(range(tiles), key=lambda tile: (0, 0) if math.isnan(row[tile]) else (1, -row[tile]))
        assert got == sorted(ranked[:kept])


@on(EACH_PLACE)
@pytest.mark.parametrize("tiles", [1, 33, 150])
def test_scores_above_the_threshold_are_listed(target, tiles):
    scores, thresholds = (target.randn(1, 2, 7, count, dtype=torch.float32).round() for count in (tiles, 1))
    thresholds[0, 1, :3, 0] = torch.tensor([math.inf, -math.inf, math.nan])
    options = {"size": 64, "last_size": 5, "dense_keys": (30, 33), "dense_queries": (5, 6)}
    results = run(target, SELECT_ABOVE, scores, thresholds, **options)
    rows = zip(*(x.view(14, -1).tolist() for x in (scores, thresholds, *results)), strict=True)
    for number, (row, [threshold], listed, [count], biases) in enumerate(rows):
        own = number % 7
        always = {own - 1, own, own + 1, 30, 31, 32, *(range(tiles) if own == 5 or math.isnan(threshold) else ())}
        kept = [tile for tile in range(tiles) if row[tile] > threshold or tile in always]
        assert (count, listed) == (len(kept), kept + [-1] * (tiles - len(kept)))
        sizes = [0 if tile in kept else 5 if tile == tiles - 1 else 64 for tile in range(tiles)]
        assert [math.exp(bias) for bias in biases] == pytest.approx(sizes, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("found", nvrtc.find_all(), ids=lambda found: "nvrtc{}.{}".format(*found.version))
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_120a"])
def test_the_kernels_compile_with_no_spill(architecture, found):
    if architecture == "sm_120a" and found.version < (12, 8):
        pytest.skip("this NVRTC is older than the card")
    kinds = [(torch.bfloat16, True), (torch.float32, True), (torch.float16, False)]
    for program in {program for kind in kinds for program in kernel_set.sparse_programs(*kind)}:
        compiled = compiler.compile_program(program, architecture, found)
        assert (compiled.spill_bytes, compiled.stack_bytes) == (0, 0), program


def forget():
    runner_cache.clear()
    self_check._verdicts.clear()
    dispatch._warned.clear()


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    anyattn.settings(route="auto", strict=False)
    forget()
    yield
    forget()


def use_each_step(dtype=torch.bfloat16, size=16, device="cpu"):
    x = torch.randn(1, 1, 8, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    table, scores = torch.arange(8, dtype=torch.int32, device=device).flip(0), x.float()
    ranges = {"dense_keys": (0, 0), "dense_queries": (0, 0)}
    return [
        *_steps.run(TILE, table, x, size=4, copied=1, pooled=1),
        *_steps.run(UNTILE, x, table, x, x, size=4, order=IN_ORDER),
        *_steps.run(JOIN, x, scores[..., 0], -x, scores[..., 1], order=IN_ORDER),
        *_steps.run(SELECT_TOP, scores, kept=3),
        *_steps.run(SELECT_ABOVE, scores, scores[..., :1].contiguous(), size=4, last_size=3, **ranges),
    ]


def by_torch():
    with anyattn.settings(route="torch"):
        return use_each_step()


@needs_nvrtc
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 16), (torch.float16, 5), (torch.float32, 16)])
def test_an_unmeasured_card_checks_each_kernel_once(new_machine, dtype, size):
    with emulate("8.6") as device, anyattn.settings(strict=True):
        use_each_step(dtype, size)
        assert len(device.launched) == 10
        forget()
        use_each_step(dtype, size)
        assert len(device.launched) == 15


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 16), (torch.float16, 5), (torch.float32, 16)])
def test_the_kernels_pass_their_self_check_on_a_real_card(new_machine, monkeypatch, dtype, size):
    posed = PosedDevice(devices.device_for(torch.device("cuda")), (8, 6))
    monkeypatch.setattr(devices, "device_for", lambda device: posed)
    with anyattn.settings(strict=True):
        use_each_step(dtype, size, "cuda")
    assert list(self_check._verdicts.values()) == ["passed"] * 5


@needs_nvrtc
@pytest.mark.parametrize(
    "fault",
    [
        ("sparse/tile_tokens.cu", "counted += !padding", "counted += 1"),
        ("sparse/untile_tokens.cu", "slot(i) / params.tile_slots", "0"),
        ("sparse/join_results.cu", "* LOG2_E", ""),
        ("sparse/select_top.cu", "room_for_ties), first + lane)", "room_for_ties), first)"),
        ("sparse/select_above.cu", "params.bias : params.last_bias", "params.bias : params.bias"),
    ],
    ids=lambda fault: fault[0],
)
def test_a_wrong_kernel_gives_way_to_torch_unless_it_is_forced(new_machine, fault):
    with emulate("8.6", edit=Fault(*fault)):
        with anyattn.settings(route="mma"), pytest.raises(KernelError, match="self-check"):
            use_each_step()
        with pytest.warns(RuntimeWarning, match=Path(fault[0]).stem):
            results = use_each_step()
        torch.testing.assert_close(results, by_torch())


@needs_nvrtc
def test_a_capture_waits_for_the_self_check(new_machine):
    with emulate("8.6") as device:
        device.is_capturing = lambda: True
        with pytest.warns(RuntimeWarning, match="cannot be captured"):
            torch.testing.assert_close(use_each_step(), by_torch())
        with anyattn.settings(route="mma"), pytest.raises(KernelError, match="cannot be captured"):
            use_each_step()
        assert device.launched == []
        del device.is_capturing
        use_each_step()
        assert len(device.launched) == 10


def test_without_nvrtc_torch_serves_and_says_so_once(new_machine):
    with emulate(dataclasses.replace(CARDS["9.0"], nvrtc=None)), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(use_each_step(), by_torch())
    assert ["NVRTC was not found" in str(warning.message) for warning in caught] == [True]


def test_a_forced_route_refuses_what_the_kernels_cannot_take():
    grid, x = TileGrid(GRID), torch.zeros(TOKENS, 8)
    anyattn.settings(route="mma")
    with pytest.raises(ValueError, match="NVIDIA card"):
        grid.tile(x)
    with emulate("9.0"), pytest.raises(ValueError, match="float64"):
        grid.tile(x.double())
