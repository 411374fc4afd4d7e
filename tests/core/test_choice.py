"""The route, precision and arithmetic that each card gets. The cases lie far from the thresholds of speed."""

import dataclasses
import itertools

import pytest
import torch

from anyattn._core.choice import choose
from anyattn._mods import Alibi, Softcap
from anyattn._routes import cuda
from anyattn._routes.fallback.sdpa_backends import EFFICIENT
from anyattn._spec.archs import dotted
from support.descriptions import call, call_on, card, hollow

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FINE_TO_COARSE = ("exact", "fp16", "int8", "fp8", "fp4")
UNMEASURED = ("8.0", "8.6", "8.7", "8.9", "12.0", "12.1")
DATA_CENTRE_BLACKWELL = ("10.0", "10.3")
SUPPORTED = (*UNMEASURED, "9.0", *DATA_CENTRE_BLACKWELL)
WITH_FP4 = ("12.0", "12.1")
WITH_FP8 = ("8.9", "9.0", *WITH_FP4)
TORCH = ("torch", "exact")

WITHOUT_KERNELS = {
    "no card": (None, "NVIDIA"),
    "ROCm that reports 9.0": (card("9.0", rocm=True), "ROCm"),
    "ROCm that reports 12.0": (card("12.0", rocm=True), "ROCm"),
    "7.0": (card("7.0"), "7.5 or later"),
    "no tensor cores": (dataclasses.replace(card("7.5"), name="GeForce GTX 1660"), "GTX 1660 has none"),
    "no NVRTC": (card("8.9", nvrtc=None), "NVRTC was not found"),
    "NVRTC older than the card": (card("12.0", nvrtc=(12, 6)), "NVRTC 12.6 cannot compile"),
    "a card of the future": (card("15.0"), "NVRTC 13.0 cannot compile"),
}
BEYOND_TORCH = {
    "LSE": {"return_lse": True},
    "window": {"window_left": 4096, "window_right": 4096},
    "softcap": {"mods": (Softcap(30.0),)},
    "sinks": {"has_sinks": True},
    "key_lengths": {"has_key_lengths": True},
    "packed": {"batch": 1, "sequences": 2},
}
BEYOND_KERNELS = {
    "gradients": call(needs_grad=True, dtype=F32),
    "dropout": call(dropout_p=0.1, dtype=F32),
    "float64": call(dtype=torch.float64),
    "512": call(size=512),
    r"2\^29 tokens": call(64, 2**29, batch=1, heads=1),
    r"2\^31 rows": call(2**20, batch=64, heads=32),
    "softcap": call(mods=(Softcap(1e-60),)),
}


def chosen(described, capability, precision, route=None):
    choice = choose(described, card(capability), precision, route)
    assert choice.reason
    return choice.route, choice.precision


def family(capability):
    return "wgmma" if capability == "9.0" else "mma"


def coarsest_8_bit(capability):
    return "fp8" if capability in WITH_FP8 else "int8"


@pytest.mark.parametrize("name", WITHOUT_KERNELS)
def test_without_kernels_every_call_goes_to_torch_and_a_forced_route_raises(name):
    given, why = WITHOUT_KERNELS[name]
    for precision, dtype in itertools.product(FINE_TO_COARSE, (BF16, F32)):
        described = call(dtype=dtype, return_lse=True)
        choice = choose(described, given, precision, None)
        assert (choice.route, choice.precision) == TORCH
        assert why in choice.reason
        for route in ("wgmma", "mma"):
            with pytest.raises(ValueError, match=f'route is "{route}".*{why}'):
                choose(described, given, precision, route)


@pytest.mark.parametrize("capability", DATA_CENTRE_BLACKWELL)
def test_10x_gets_torch_wherever_it_has_a_kernel(capability):
    for precision, dtype, right in itertools.product(FINE_TO_COARSE, (BF16, F16, F32), (None, 0)):
        assert chosen(call(dtype=dtype, window_right=right), capability, precision) == TORCH


@pytest.mark.parametrize("capability", UNMEASURED)
def test_16_bit_exact_goes_to_torchs_fused_kernel_on_an_unmeasured_card(capability):
    mask = hollow(2, 1, 1, 32768, dtype=torch.bool)
    forms = ({}, {"window_right": 0}, {"key_heads": 4}, {"mask": mask})
    for precision, dtype, fields in itertools.product(("exact", "fp16"), (BF16, F16), forms):
        assert chosen(call(dtype=dtype, **fields), capability, precision) == TORCH


def test_turing_takes_bf16_fp32_and_lossy_calls_and_leaves_fp16_and_training_to_torch():
    bf16, fp16, fp32 = call(torch_kernel=None), *(call(dtype=each, torch_kernel=EFFICIENT) for each in (F16, F32))
    assert [chosen(each, "7.5", "exact") for each in (bf16, fp16, fp32)] == [("mma", "exact"), TORCH, ("mma", "exact")]
    assert chosen(fp32, "7.5", "fp16") == ("mma", "fp16")
    assert chosen(call(dtype=F16, key_heads=4, torch_kernel=EFFICIENT), "7.5", "exact") == ("mma", "exact")
    for described in (bf16, fp16, fp32):
        assert {chosen(described, "7.5", precision) for precision in ("int8", "fp8", "fp4")} == {("mma", "int8")}
        for training in ({"needs_grad": True}, {"dropout_p": 0.1}):
            assert chosen(dataclasses.replace(described, has_sinks=True, **training), "7.5", "fp8") == TORCH
    for fields in BEYOND_TORCH.values():
        assert chosen(call(dtype=F16, **fields), "7.5", "exact") == ("mma", "exact")


def test_on_turing_only_exact_fp32_has_head_sizes_with_no_tiles():
    arithmetics = [("exact", BF16), ("exact", F16), ("exact", F32), ("fp16", F32), ("int8", F32)]
    for size, queries, (precision, dtype) in itertools.product(range(32, 257, 32), (1, 100), arithmetics):
        mask, mods = hollow(1, 1, queries, 99, dtype=F32), (Softcap(3.0), Alibi(1))
        refusal = cuda.refusal(
            call(queries, 99, size=size, dtype=dtype, mask=mask, mods=mods), card("7.5"), "mma", precision
        )
        assert bool(refusal) == ((precision, dtype) == ("exact", F32) and size > 160), refusal


def test_a_large_masked_call_gets_the_kernels_on_hopper():
    assert chosen(call(mask=hollow(2, 1, 1, 32768, dtype=torch.bool)), "9.0", "exact") == ("wgmma", "exact")


@pytest.mark.parametrize("capability", SUPPORTED)
def test_what_torch_cannot_fuse_gets_the_kernels(capability):
    for fields in BEYOND_TORCH.values():
        for asked, given in (("exact", "exact"), ("fp8", coarsest_8_bit(capability))):
            assert chosen(call(**fields), capability, asked) == (family(capability), given), fields


@pytest.mark.parametrize("capability", [*UNMEASURED, "9.0"])
def test_a_large_call_gets_the_precision_that_it_allows(capability):
    route, fp8 = family(capability), coarsest_8_bit(capability)
    for dtype in (BF16, F16, F32):
        # At this head dim and length, int8 is no faster than 16 bits on Hopper.
        int8 = "int8" if capability != "9.0" else "fp16" if dtype == F32 else "exact"
        for asked, given in (("int8", int8), ("fp8", fp8), ("fp4", "fp4" if capability in WITH_FP4 else fp8)):
            assert chosen(call(dtype=dtype), capability, asked) == (route, given)
    for precision in ("exact", "fp16"):
        assert chosen(call(dtype=F32), capability, precision) == (route, precision)


@pytest.mark.parametrize(
    ("given", "described", "why"),
    [
        (card("8.9"), call(), "needs compute capability 12.0 or 12.1"),
        (card("9.0"), call(), "needs compute capability 12.0 or 12.1"),
        (card("10.0"), call(has_sinks=True), "needs compute capability 12.0 or 12.1"),
        (card("12.1", nvrtc=(12, 8)), call(), "needs NVRTC 12.9"),
        (card("12.0"), call(size=160), "up to 128, not 160"),
    ],
)
def test_where_fp4_has_no_kernel_fp8_stands_in_and_says_why(given, described, why):
    choice, by_fp8 = (choose(described, given, precision, None) for precision in ("fp4", "fp8"))
    assert (choice.route, choice.precision) == (by_fp8.route, coarsest_8_bit(dotted(given.capability)))
    assert why in choice.reason
    assert "8-bit" in choice.reason
    with pytest.raises(ValueError, match=why):
        choose(described, given, "fp4", "mma")


@pytest.mark.parametrize("capability", WITH_FP4)
def test_heads_too_small_for_fp4s_limit_get_fp8(capability):
    assert chosen(call(9000, size=16), capability, "fp4") == ("mma", "fp8")
    assert chosen(call(9000, size=32), capability, "fp4") == ("mma", "fp4")


@pytest.mark.parametrize("capability", WITH_FP4)
def test_fp4_pays_where_fp8_does(capability):
    for queries, keys, fields in itertools.product((1, 300, 9000), (77, 600, 9000), ({}, *BEYOND_TORCH.values())):
        described = call(queries, keys, **fields)
        by_fp8 = chosen(described, capability, "fp8")
        assert chosen(described, capability, "fp4") == (("mma", "fp4") if by_fp8[1] == "fp8" else by_fp8)
    assert chosen(call(needs_grad=True, has_sinks=True), capability, "fp4") == ("mma", "exact")


@pytest.mark.parametrize("capability", SUPPORTED)
def test_tiny_calls_and_decoding_are_not_quantized(capability):
    for precision, dtype in itertools.product(FINE_TO_COARSE, (BF16, F32)):
        host_bound = family(capability) == "wgmma" and dtype == BF16
        expected = ("wgmma", "exact") if host_bound else TORCH
        assert chosen(call(32, batch=1, heads=1, dtype=dtype), capability, precision) == expected
    assert chosen(call(1, 32768, key_heads=4, has_sinks=True), capability, "fp8") == (family(capability), "exact")


@pytest.mark.parametrize("capability", SUPPORTED)
def test_no_choice_is_coarser_than_asked(capability):
    lengths = [(1, 9000), (100, 100), (3000, 3000), (40000, 77), (40000, 40000)]
    forms = [{}, {"window_right": 0}, {"size": 40}, *BEYOND_TORCH.values()]
    for pair, fields, dtype in itertools.product(lengths, forms, (BF16, F32)):
        described = call(*pair, dtype=dtype, **fields)
        for rank, asked in enumerate(FINE_TO_COARSE):
            route, precision = chosen(described, capability, asked)
            assert precision in FINE_TO_COARSE[: rank + 1]
            assert (route, precision) == TORCH or route == family(capability)


@pytest.mark.parametrize("why", BEYOND_KERNELS)
@pytest.mark.parametrize("capability", ["8.9", "9.0"])
def test_what_the_kernels_lack_goes_to_torch_and_a_forced_route_raises(capability, why):
    assert chosen(BEYOND_KERNELS[why], capability, "fp8") == TORCH
    with pytest.raises(ValueError, match=f'route is "{family(capability)}".*{why}.*route="auto"'):
        chosen(BEYOND_KERNELS[why], capability, "fp8", family(capability))


@pytest.mark.parametrize("capability", SUPPORTED)
def test_gradients_get_exact_kernels_where_torch_has_no_fused_one(capability):
    for fields, precision, dtype in itertools.product(BEYOND_TORCH.values(), ("exact", "fp8"), (BF16, F16)):
        described = call(needs_grad=True, dtype=dtype, **fields)
        assert chosen(described, capability, precision) == (family(capability), "exact"), fields
    assert chosen(call(512, needs_grad=True), capability, "fp8") == TORCH
    assert chosen(call(needs_grad=True), capability, "fp8") == (("wgmma", "exact") if capability == "9.0" else TORCH)
    assert chosen(call(needs_grad=True), capability, "exact", "mma") == ("mma", "exact")
    with pytest.raises(ValueError, match=r"gradients.*in exact precision"):
        chosen(call(needs_grad=True), capability, "fp8", "mma")


@pytest.mark.parametrize(
    ("why", "described"),
    [
        ("float16 and bfloat16", call(dtype=F32)),
        ("for slopes", call(needs_torchs_grad=True)),
        ("alike in heads", call_on(*(hollow(1, heads, 99, 64) for heads in (4, 2, 1)))),
    ],
)
def test_gradients_that_the_kernels_lack_go_to_torch_and_a_forced_route_raises(why, described):
    described = dataclasses.replace(described, needs_grad=True, has_sinks=True)
    assert chosen(described, "9.0", "exact") == TORCH
    with pytest.raises(ValueError, match=why):
        chosen(described, "9.0", "exact", "wgmma")


@pytest.mark.parametrize("capability", SUPPORTED)
def test_dropout_has_one_route_with_and_without_gradients(capability):
    """Both passes of a reentrant checkpoint must drop alike, and torch's kernels drop other weights than ours."""
    forms = [{}, {"window_right": 0}, {"torch_kernel": "memory-efficient"}, *BEYOND_TORCH.values()]
    for tokens, fields, dtype in itertools.product((8, 128, 1024, 8192), forms, (BF16, F32)):
        first, second = (call(tokens, dropout_p=0.1, dtype=dtype, needs_grad=on, **fields) for on in (False, True))
        assert chosen(first, capability, "fp8") == chosen(second, capability, "fp8"), fields


def test_few_tiles_of_keys_leave_training_to_torch():
    assert chosen(call(8192, batch=1, heads=8, key_heads=1, needs_grad=True), "9.0", "exact") == TORCH


@pytest.mark.parametrize("capability", SUPPORTED)
def test_a_forced_route_is_obeyed_however_slow(capability):
    for route, tokens in itertools.product({"mma", family(capability)}, (1, 32, 32768)):
        for precision in FINE_TO_COARSE[:4]:
            assert chosen(call(tokens, dtype=F32), capability, precision, route) == (route, precision)
        assert chosen(call(tokens), capability, "fp16", route) == (route, "exact")
    for described in (call(), *BEYOND_KERNELS.values()):
        assert chosen(described, capability, "fp8", "torch") == TORCH


@pytest.mark.parametrize("capability", [*UNMEASURED, *DATA_CENTRE_BLACKWELL])
def test_wgmma_is_refused_off_hopper(capability):
    with pytest.raises(ValueError, match=f"wgmma needs compute capability 9.0.*has {capability}"):
        chosen(call(), capability, "exact", "wgmma")


# The values' type, the type of a tile's sum (None for one running fp32 sum), and whether products are block-scaled.
RAW, HALF_SUM = ("bf16", None, False), ("f16", "f16", False)


@pytest.mark.parametrize(
    ("given", "route", "int8", "fp8"),
    [
        (card("8.0"), "mma", RAW, RAW),
        (card("8.6"), "mma", HALF_SUM, HALF_SUM),
        (card("8.9"), "mma", HALF_SUM, ("e4m3", "f16", False)),
        (card("9.0"), "wgmma", RAW, ("e4m3", "float", False)),
        (card("9.0"), "mma", RAW, RAW),
        (card("10.0"), "mma", RAW, RAW),
        (card("10.3"), "mma", RAW, RAW),
        (card("12.0"), "mma", HALF_SUM, ("e4m3", "float", True)),
        (card("12.1"), "mma", HALF_SUM, ("e4m3", "float", True)),
        # It gets a plain sm_120 kernel, which lacks the block-scaled instruction.
        (card("12.1", nvrtc=(12, 8)), "mma", HALF_SUM, ("e4m3", "f16", False)),
    ],
    ids=lambda value: getattr(value, "target", None),
)
def test_each_cards_arithmetic(given, route, int8, fp8):
    def arithmetic(precision, dtype):
        formats = cuda.variant_for(call(dtype=dtype), given, route, precision).formats
        return formats.qk, formats.f16_splits, (formats.pv, formats.pv_accum, formats.unit_scaled)

    assert arithmetic("exact", BF16) == ("bf16", 1, RAW)
    assert arithmetic("exact", F32) == ("f16", 2, ("f16", "float", False))
    assert arithmetic("fp16", F32) == ("f16", 1, ("f16", "float", False))
    assert arithmetic("int8", BF16) == ("i8", 1, int8)
    assert arithmetic("fp8", BF16) == ("i8", 1, fp8)
    assert arithmetic("fp8", F32) == (arithmetic("int8", F32) if fp8 == int8 else ("i8", 1, fp8))


@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0", "12.0"])
def test_every_head_size_has_tiles(capability):
    given, route = card(capability), family(capability)
    for size, value_size, queries in itertools.product((32, 160, 256), (32, 160, 256), (1, 100)):
        tensors = hollow(1, 2, queries, size, dtype=F32), *(hollow(1, 2, 99, n, dtype=F32) for n in (size, value_size))
        heaviest = call_on(*tensors, hollow(1, 2, queries, 99, dtype=F32), mods=(Softcap(3.0), Alibi(1)))
        for precision in FINE_TO_COARSE[:4]:
            (plan,) = cuda.plans_for(heaviest, given, cuda.variant_for(heaviest, given, route, precision))
            assert max(program.shared_bytes for program in cuda.programs_of([plan])) <= given.shared_bytes


@pytest.mark.parametrize(("precision", "dtype"), [("exact", BF16), ("exact", F32), ("int8", F16), ("fp8", BF16)])
@pytest.mark.parametrize("capability", ["8.6", "9.0", "12.0"])
def test_no_kernel_depends_on_lengths_strides_or_counts(capability, precision, dtype):
    given = card(capability)

    def programs(described):
        variant = cuda.variant_for(described, given, family(capability), precision)
        return frozenset(cuda.programs_of(cuda.plans_for(described, given, variant)))

    fused_projection = hollow(3, 777, 3, 5, 128, dtype=dtype).permute(2, 0, 3, 1, 4)
    broadcast = hollow(1, 1, 500, 128, dtype=dtype).expand(4, 6, -1, -1)
    calls = [
        call(dtype=dtype),
        call(17, 1, batch=1, heads=1, dtype=dtype),
        call(1001, 503, batch=70, heads=6, key_heads=2, dtype=dtype),
        call(75600, batch=1, heads=40, dtype=dtype),
        call_on(*fused_projection),
        call_on(broadcast, broadcast, broadcast),
    ]
    at_run_time = {"window_left": 100, "window_right": 0, "scale": -2.0, "has_key_lengths": True, "has_sinks": True}
    calls += [dataclasses.replace(described, return_lse=True, **at_run_time) for described in calls]
    assert len(set(map(programs, calls))) == 1
    decoding = [call(1, 7, dtype=dtype), call(16, 100_000, batch=3, key_heads=2, dtype=dtype)]
    assert len(set(map(programs, decoding))) == 1
