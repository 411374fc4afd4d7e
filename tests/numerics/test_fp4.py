"""The fp4 kernels against the torch definition of nvfp4-v1: its codes to the bit, and its output by norm."""

import hashlib

import pytest
import torch

import anyattn
from anyattn._jit import devices
from emulator import CARDS, EmulatedDevice
from support import fp4_scratch, limits, software_blackwell
from support import nvfp4_reference as nvfp4
from support.caller import Caller, Sweep
from support.targets import (
    EMULATED_89,
    EMULATED_90_MMA,
    EMULATED_120,
    EMULATED_121,
    EMULATED_121_OLD_NVRTC,
    POSED_120,
    gpu,
    on,
)

BF16 = [*EMULATED_120.targets("fp4-bf16"), *POSED_120.targets("fp4-bf16")]
FP32 = [*EMULATED_121.targets("fp4-f32"), *POSED_120.targets("fp4-f32")]


# Codes


def signless_zeros(codes):
    return codes.masked_fill(codes == 8, 0)


def check_codes(target, query, key, value, *arguments, **keywords):
    got = fp4_scratch.operands(target, query, key, value, *arguments, **keywords)
    seen = nvfp4.seen_keys(query, key, *arguments, **keywords)
    want = nvfp4.prepare(query.cpu(), key.cpu(), value.cpu(), seen=seen.cpu())
    for name in ("query_centre", "key_centre"):
        limits.assert_same_bits(getattr(got, name) + 0.0, getattr(want, name) + 0.0, name)
    for name, factor in (("query", 1), ("key", 1), ("value", want.gain)):
        one, other = getattr(got, name), getattr(want, name)
        limits.assert_same_bits(one.scale_codes, other.scale_codes, f"{name}'s scale")
        limits.assert_same_bits(signless_zeros(one.codes), signless_zeros(other.codes), f"{name}'s code")
        torch.testing.assert_close(one.outer.double(), other.outer.double() * factor, rtol=1e-5, atol=2.0**-126)
    return want


@on([*BF16, *FP32])
@pytest.mark.parametrize("size", [64, 128])
def test_codes_of_gaussians(target, size):
    inputs = target.inputs(300, 330, batch=1, heads=2, key_heads=1, size=size)
    # Off centre, and with tokens of very different sizes.
    inputs = [(x + 0.7) * (4 * target.randn(*x.shape[:3], 1)).exp2() for x in inputs]
    check_codes(target, *inputs, enable_gqa=True)


@on(BF16)
def test_codes_beside_keys_that_no_query_sees(target):
    visible = target.chance(0.6, 2, 4, 1, 700)
    visible[1, :, :, 128:300] = False
    check_codes(target, *target.inputs(40, 700, heads=4, key_heads=2), visible, enable_gqa=True)


def planted(*shape):
    """Numbers whose `outer` is 1 in any run of rows. Each block's largest is 6 times a scale, or 6 times a tie between
    two scales, and its others are codes and ties between codes. Odd rows have zero, subnormal and the least scales."""
    generator = torch.Generator().manual_seed(0)

    def with_ties(grid):
        return torch.cat([grid, (grid[1:] + grid[:-1]) / 2])

    def draw(choices, shape):
        return choices[torch.randint(len(choices), shape, generator=generator)]

    e4m3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    blocks = (*shape[:-1], shape[-1] // 16, 1)
    scales = draw(with_ties(e4m3[(e4m3 >= 16) & (e4m3 <= 320)]), blocks)
    scales[..., 1::2, :, :] = draw(with_ties(e4m3[:17]), blocks)[..., 1::2, :, :]
    codes = draw(with_ties(torch.tensor(nvfp4.E2M1)), (*blocks[:-1], 16))
    codes[..., 11] = 6
    numbers = (scales * codes).flatten(-2) * draw(torch.tensor([-1, 1]), shape)
    numbers[..., 0] = 1024
    return numbers


@on(FP32)
@pytest.mark.parametrize("size", [64, 128])
def test_codes_of_ties_and_of_faint_blocks(target, size):
    rotated = planted(1, 3, 128, size)
    tokens = (rotated.double() @ nvfp4.rotate(torch.eye(size)).double().T / size).float()
    assert torch.equal(nvfp4.rotate(tokens), rotated)
    # Each token is followed by its opposite, so the centres are 0.
    tokens = torch.stack([tokens, -tokens], 3).flatten(2, 3)
    value = planted(1, 1, 4, size, 64).mT.flatten(2, 3)
    value = torch.cat([value, value.nextafter(2 * value), value.nextafter(value / 2)], 1)
    factors = torch.tensor([1, 2.0**-40, 2.0**17]).view(3, 1, 1)

    want = check_codes(target, *(x.to(target.device) for x in (tokens / factors, tokens * factors, value * factors)))
    assert not want.query_centre.any()
    for rounded in want[:3]:
        assert set(range(17)) <= set(rounded.scale_codes.unique().tolist())


def pinned_inputs(size):
    """From integers alone, so that no generator or maths library can change them."""
    index = torch.arange(3 * 300 * size).view(3, 1, 1, 300, size)
    return ((index * index * 40503 + index * 2654435761) % 65521 - 30000).float() / 2**14


@on(FP32)
@pytest.mark.parametrize(("size", "checksum"), [(64, "22b7c35cc4076c04"), (128, "77969c3eea074c76")], ids=["64", "128"])
def test_the_recipe_never_changes(target, size, checksum):
    """Checkpoints depend on these bits. If this fails, mend the code: another checksum is another recipe."""
    made = check_codes(target, *pinned_inputs(size).to(target.device))
    parts = [(signless_zeros(x.codes), x.scale_codes, x.outer.view(torch.int32) >> 23) for x in made[:3]]
    content = bytes(number for part in parts for x in part for number in x.flatten().tolist())
    assert hashlib.sha256(content).hexdigest()[:16] == checksum


# Outputs


@on([*BF16, *FP32])
@pytest.mark.parametrize("size", [64, 128])
def test_the_output_is_the_recipes(target, size):
    query, key, value = target.inputs(150, 410, batch=1, heads=4, key_heads=2, size=size)
    cases = {
        "plain": ((query, key, value), {}),
        "causal": ((query, key, value), {"is_causal": True}),
        "off centre": ((query + target.randn(4, 1, size), key + 2 * target.randn(2, 1, size), value + 1), {}),
        "peaked": ((4 * query, key, value), {}),
        "window": ((query, key, value), {"window": (100, 9), "align": "bottom_right", "sinks": target.floats(0, 4, 4)}),
    }
    with Sweep() as sweep:
        for name, (inputs, keywords) in cases.items():
            with sweep.case(name):
                result = target.attention(*inputs, enable_gqa=True, return_lse=True, **keywords)
                target.judge_by_recipe(result, *inputs, enable_gqa=True, **keywords)


@on(BF16)
@pytest.mark.parametrize("factor", [1e-3, 1e-2, 1, 30, 1e3])
def test_any_magnitude_is_within_the_limit(target, factor):
    target.check(*(x * factor for x in target.inputs()), scale=0.125 / factor**2)


@on([*BF16, *FP32], where=gpu)
@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
def test_full_size(target, is_causal):
    inputs, rows = target.inputs(31200, 31200, batch=1, heads=6, size=128), target.spread_rows(31200)
    target.check(*inputs, is_causal=is_causal, rows=rows)


def test_the_software_instructions_serve_the_recipe():
    """What a Hopper card runs when it poses as 12.0."""
    target = Caller("software", EMULATED_120, "fp4", torch.bfloat16, [])
    hopper = EmulatedDevice(CARDS["9.0"], edit=software_blackwell.edit)
    with EMULATED_120.entered(), anyattn.settings(route="mma", strict=True):
        devices.device_for(target.device).prepare = hopper.prepare
        target.check(*target.inputs(128, 100, batch=1, heads=4))
    assert hopper.launched


@on(
    [
        *EMULATED_89.targets("fp4-bf16"),
        *EMULATED_90_MMA.targets("fp4-bf16"),
        *EMULATED_121_OLD_NVRTC.targets("fp4-bf16"),
    ]
)
def test_other_cards_refuse_it_or_give_8_bits(target):
    with pytest.raises(ValueError, match=r"fp4 .*needs"):
        target.attention(*target.inputs())
    with anyattn.settings(route="auto"):
        choice = anyattn.explain(*[target.randn(1, 1, 1, 128).expand(1, 8, 8192, 128)] * 3, precision="fp4")
    assert choice.precision == "fp8"
    assert "8-bit" in choice.reason
