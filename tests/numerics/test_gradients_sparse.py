"""Gradients through the tiling, VSA and the stand-ins, with a kernel route forced."""

import math

import pytest
import torch
from torch import nn

import anyattn
from anyattn.sparse import TileGrid, adaptive_attention, video_sparse_attention
from support import limits, standing_in
from support import sparse_formulas as formulas
from support.caller import poisoned_allocations
from support.compiling import compiled
from support.gradients import FAMILIES
from support.layouts import laid_out
from support.targets import on

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]

GRID = (5, 6, 7)
TILES, TOKENS = formulas.members(GRID, (4, 4, 4)), math.prod(GRID)
ONE_FAMILY = [target for target in FAMILIES if target.place.route == "wgmma"]


def kernels_of(target):
    return {program.name.removesuffix(f"_{target.place.route}") for program in target.programs}


def gradients_of(function, inputs, upstream, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    output = function(*leaves)
    return torch.autograd.grad(output, leaves, upstream.to(output.dtype))


def assert_near(target, found, wanted):
    """Several steps in 16 bits lie between the two, and each rounds."""
    for got, want in zip(found, wanted, strict=True):
        limits.assert_output_within(got, want.double(), 2 * target.limit)


@on(ONE_FAMILY)
def test_tiling_and_untiling_are_each_others_backward_pass(target):
    grid, x = TileGrid(GRID), laid_out(target.randn(2, 3, TOKENS, 16), "tokens_first")
    tiled = formulas.tiled(x, TILES, 64)
    padding = formulas.tiled(torch.ones_like(x), TILES, 64) == 0
    with poisoned_allocations():
        (of_x,) = gradients_of(grid.tile, [x], tiled.masked_fill(padding, math.nan))
        assert kernels_of(target) == {"tile_tokens", "untile_tokens"}
        (of_tiled,) = gradients_of(grid.untile, [tiled], x)
    torch.testing.assert_close(of_x, x, rtol=0, atol=0, check_stride=True)
    limits.assert_same_bits(of_tiled, tiled)


def test_tiling_has_second_derivatives():
    grid, x = TileGrid((2, 3, 3), (2, 2, 2)), torch.randn(18, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: grid.untile(grid.tile(x).square()), x)


@on(FAMILIES)
@pytest.mark.parametrize("gate_shape", [None, (1, 4, TOKENS, 64), (4, 1, 1)], ids=str)
def test_video_sparse_attention(target, gate_shape):
    inputs = [laid_out(x, "tokens_first") for x in target.inputs(TOKENS, TOKENS, batch=1, heads=4, key_heads=2)]
    # So large a gate makes the coarse branch count as much as the fine one.
    inputs += [4 + target.randn(*gate_shape)] if gate_shape else []
    grid, upstream = TileGrid(GRID), target.randn(1, 4, TOKENS, 64)

    def ours(query, key, value, gate=None):
        return video_sparse_attention(query, key, value, grid, sparsity=0.6, gate=gate)

    with poisoned_allocations():
        found = gradients_of(ours, inputs, upstream)
    assert kernels_of(target) >= {"tile_tokens", "select_top", "forward", "backward", "untile_tokens"}
    wanted = gradients_of(lambda *x: formulas.video(*x[:3], TILES, 0.6, *x[3:]), inputs, upstream)
    # A gate of four numbers is too small a sample.
    pooled = 3 if gate_shape == (4, 1, 1) else 4
    assert_near(target, found[:pooled], wanted[:pooled])
    for got, want in zip(found[pooled:], wanted[pooled:], strict=True):
        assert limits.relative_error(got, want.double()) <= limits.ONE_ROW * target.limit


@on(ONE_FAMILY)
def test_compiled_video_sparse_attention(target):
    *inputs, upstream = (target.randn(1, 2, TOKENS, 64) for _ in range(5))
    grid = TileGrid(GRID)

    def attend(query, key, value, gate):
        return video_sparse_attention(query, key, value, grid, sparsity=0.6, gate=gate)

    found = gradients_of(compiled(attend)[0], inputs, upstream)
    assert "backward" in kernels_of(target)
    assert_near(target, found, gradients_of(lambda *x: formulas.video(*x[:3], TILES, 0.6, x[3]), inputs, upstream))


@on(ONE_FAMILY)
def test_adaptive_attention(target):
    *inputs, upstream = (target.randn(1, 1, 330, 64) for _ in range(4))
    found = gradients_of(adaptive_attention, inputs, upstream)
    assert "backward" in kernels_of(target)
    assert_near(target, found, gradients_of(lambda *x: formulas.adaptive(*x, 1.3)[0], inputs, upstream))


def flash(query, key, value):
    from flash_attn import flash_attn_func

    return flash_attn_func(query, key, value, causal=True, window_size=(70, 0))


def packed_flash(query, key, value):
    from flash_attn_interface import flash_attn_varlen_func

    offsets = standing_in.offsets(0, 50, 192).to(query.device)
    return flash_attn_varlen_func(query[0], key[0], value[0], offsets, offsets, 142, 142)[None]


def xformers(query, key, value):
    from xformers.ops import LowerTriangularMask, memory_efficient_attention

    return memory_efficient_attention(query, key, value, LowerTriangularMask())


def fastvideo(*operands):
    from fastvideo_kernel import video_sparse_attn

    sizes = standing_in.offsets(64, 30, 64).to(operands[0].device)
    return video_sparse_attn(*(x.transpose(1, 2) for x in operands), sizes, sizes, 2, (4, 4, 4)).transpose(1, 2)


@on(ONE_FAMILY)
@pytest.mark.parametrize("function", [flash, packed_flash, xformers, fastvideo])
def test_stand_ins(target, function):
    *inputs, upstream = (target.randn(1, 192, 2, 64) for _ in range(4))
    with standing_in.all_of_them():
        found = gradients_of(function, inputs, upstream)
        assert "backward" in kernels_of(target)
        with anyattn.settings(route="torch"):
            assert_near(target, found, gradients_of(function, inputs, upstream, torch.float32))


class Layer(nn.Module):
    def __init__(self, grid, heads):
        super().__init__()
        width, self.grid = 64 * heads, grid
        self.operands = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width))
        self.merge = nn.Linear(width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        query, key, value, gate = self.operands(x).unflatten(2, (4, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = video_sparse_attention(query, key, value, self.grid, sparsity=0.5, gate=gate)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mix(x)


def losses(target, steps, batch, heads):
    """Of a model that learns to remove noise from many copies of a few patterns, which takes attention."""
    torch.manual_seed(0)
    target.generator.manual_seed(0)
    grid, width = TileGrid(GRID), 64 * heads
    model = nn.Sequential(nn.Linear(16, width), Layer(grid, heads), Layer(grid, heads), nn.Linear(width, 16))
    optimizer, curve = torch.optim.Adam(model.to(target.device).parameters(), 1e-3), []
    for _ in range(steps):
        clean = target.randn(batch, 3, 16, dtype=torch.float32).repeat(1, TOKENS // 3, 1)
        with torch.autocast(target.device.type, target.dtype):
            guess = model(clean + target.randn(*clean.shape, dtype=torch.float32))
        loss = (guess - clean).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.detach())
    return torch.stack(curve).cpu()


@on(FAMILIES, where=lambda target: target.place.on_gpu or target.place.route == "wgmma")
def test_a_transformer_follows_the_loss_curve_of_the_torch_route(target):
    run = (200, 4, 2) if target.place.on_gpu else (6, 1, 1)
    curve = losses(target, *run)
    assert "backward" in kernels_of(target)
    with anyattn.settings(route="torch"):
        wanted = losses(target, *run)
    torch.testing.assert_close(curve[:6], wanted[:6], rtol=2e-3, atol=0)
    if target.place.on_gpu:
        # Roundings grow, and now and then change a choice of tiles, so later steps count twenty at a time.
        torch.testing.assert_close(curve.view(10, 20).mean(1), wanted.view(10, 20).mean(1), rtol=0.02, atol=0)
        # No model that sees one token at a time gets below 0.5.
        assert curve[-20:].mean() < 0.3
