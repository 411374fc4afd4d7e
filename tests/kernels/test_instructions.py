"""Each instruction of the PTX layer: the emulator against a torch formula, and a Hopper card against the emulator."""

import itertools
import math
import re

import pytest
import torch

from anyattn._jit import compiler, devices, nvrtc
from anyattn._jit.launch import Address, TensorMap
from emulator import CARDS, EmulatedDevice, as_turing
from support import software_blackwell
from support.edited_sources import EditedDevice, edited
from support.small_kernels import SmallKernel, formulas
from support.small_kernels.comparison import Bound
from support.small_kernels.formulas import E4M3, Adder
from support.small_kernels.judge import Judge

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": E4M3, "i8": torch.int8}
TYPES |= {"f32": torch.float32, "i32": torch.int32}
WGMMA_WIDTHS = dict.fromkeys(("f16", "bf16", "e4m3"), (32, 40, 64, 72, 96, 128, 136)) | {"i8": (32, 64, 96, 128)}
BOX_ROOM, IMAGE_BYTES = 4096, 36 * 1024

SCALARS = SmallKernel("scalars", 256)
THREADS = SmallKernel("threads", 384, 2048)
MOVES = SmallKernel("moves", 64, 64 * 48)
ATOMICS = SmallKernel("atomics", 64)
TMA_LOADS = SmallKernel("tma_loads", 128, BOX_ROOM + 8, f"constexpr int WORDS = {BOX_ROOM // 4};")
BULK_COPIES = SmallKernel("bulk_copies", 64, 2048)
ONE_MMA = SmallKernel("one_mma", 32, 0, "constexpr bool HAS_SCALED = false;")
BLACKWELL = SmallKernel("blackwell", 32)
WGMMA_CHAINS = {
    name: SmallKernel(
        "wgmma_chain",
        128,
        IMAGE_BYTES,
        f"using T = {name};\nconstexpr int SHARED_BYTES = {IMAGE_BYTES};\n#define WIDTHS {str(widths)[1:-1]}",
    )
    for name, widths in WGMMA_WIDTHS.items()
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["formula", pytest.param("card", marks=pytest.mark.gpu)])
def judge(request):
    return Judge(hopper_for(request))


def hopper_for(request):
    if request.param == "formula":
        return None
    device = devices.device_for(torch.device("cuda"))
    if device.card.capability != (9, 0):
        pytest.skip("needs a Hopper card")
    return device


def random_bits(dtype, *shape):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


@pytest.mark.slow
@pytest.mark.skipif(not nvrtc.find(), reason="needs NVRTC")
@pytest.mark.parametrize(
    "kernel",
    [SCALARS, THREADS, MOVES, TMA_LOADS, ONE_MMA, *WGMMA_CHAINS.values()],
    ids=["scalars", "threads", "moves", "tma_loads", "mma", *(f"wgmma-{name}" for name in WGMMA_CHAINS)],
)
def test_compiles_for_hopper_as_written(kernel):
    compiled = compiler.compile_program(kernel.program, "sm_90a")
    assert not compiled.serialized, compiled.log
    if kernel is THREADS:  # with fewer registers at the start, setmaxnreg_inc would wait for ever
        assert compiled.registers == 168


# Scalars


def hard_floats():
    """Rows of four: every pair of special values, any bits, moderate values, and the ties of each narrow format."""
    magnitudes = torch.tensor([0, 1e-45, 1e-39, 2**-126, 1, 126, 126.5, 128, 448, 465, 65520, 2**126, 3.4e38, math.inf])
    special = torch.cat([magnitudes, -magnitudes, torch.tensor([math.nan])])
    pairs = torch.cartesian_prod(special, special)
    ties = []
    for dtype in (torch.float16, torch.bfloat16, E4M3):
        codes = random_bits(torch.int16 if dtype.itemsize == 2 else torch.int8, 2048)
        tie = codes.view(dtype).float() / 2 + (codes + 1).view(dtype).float() / 2
        ties += [tie, tie.nextafter(2 * tie), tie.nextafter(tie / 2)]
    moderate = torch.randn(2048, 4) * 2.0 ** torch.randint(-8, 7, (2048, 1))
    moderate[::2, 2] = -moderate[::2, 0] * moderate[::2, 1]  # only a fused sum leaves anything
    rows = torch.cat([pairs.repeat(1, 2), torch.cat(ties).view(-1, 4), moderate, random_bits(torch.float32, 2048, 4)])
    return rows[: len(rows) // 256 * 256]


def flushed(x):
    return torch.where(x.abs() < 2**-126, x * 0, x)


def greater(a, b, maximum):
    return torch.where((a == 0) & (b == 0), a + b, maximum(a, b))  # 0 is above -0


def fused(a, b, c):
    """The product is exact in float64. Rounding the sum to an odd last bit makes the second rounding harmless."""
    product, c = a.double() * b.double(), c.double()
    total = product + c
    error = (product - (total - (total - product))) + (c - (total - product))
    is_inexact_and_even = (error.abs() > 0) & (total.view(torch.int64) % 2 == 0)
    return torch.where(is_inexact_and_even, total.nextafter(error * math.inf), total).float()


# Each with the ulps by which the host's maths library may miss the formula, and those that NVIDIA allows the card.
FLOAT_FORMULAS = {
    "abs": (lambda a, b, c, d: a.abs(), 0, 0),
    "ceil": (lambda a, b, c, d: a.ceil(), 0, 0),
    "fma": (lambda a, b, c, d: fused(a, b, c), 0, 0),
    "multiply_then_add": (lambda a, b, c, d: a * b + c, 0, 0),
    "tanh": (lambda a, b, c, d: a.double().tanh().float(), 2, 2),
    "sqrt": (lambda a, b, c, d: a.double().sqrt().float(), 0, 0),
    "log2": (lambda a, b, c, d: a.double().log2().float(), 1, 1),
    "max": (lambda a, b, c, d: greater(a.double(), b.double(), torch.fmax).float(), 0, 0),
    "max_or_nan": (lambda a, b, c, d: greater(a, b, torch.maximum), 0, 0),
    "exp2": (lambda a, b, c, d: flushed(a.double().exp2()).float(), 1, 2),
    "reciprocal": (lambda a, b, c, d: flushed(1 / flushed(a)), 0, 1),
    "pack_f16": (lambda a, b, c, d: torch.stack([a, b], 1).half(), 0, 0),
    "pack_bf16": (lambda a, b, c, d: torch.stack([a, b], 1).bfloat16(), 0, 0),
    "pack_e4m3": (lambda *four: torch.stack(four, 1).clamp(-448, 448).to(E4M3), 0, 0),
    "pack_u8": (lambda *four: torch.stack(four, 1).nan_to_num(0).clamp(0, 255).round().to(torch.uint8), 0, 0),
}


def check_scalar(judge, operation, words, formula, host_ulps=0, card_ulps=0):
    def run(device):
        fields = {"in": words, "out": torch.empty_like(formula).fill_(3), "operation": operation}
        return SCALARS.run(device, blocks=len(words) // 256, **fields)

    judge.check(run, formula, bound=Bound(host_ulps), card_bound=Bound(host_ulps + card_ulps), inputs=words)


@pytest.mark.parametrize("operation", FLOAT_FORMULAS)
def test_float_instruction(judge, operation):
    formula, *ulps = FLOAT_FORMULAS[operation]
    floats = hard_floats()
    check_scalar(judge, operation, floats, formula(*floats.unbind(1)), *ulps)


def test_integer_max(judge):
    words = random_bits(torch.int32, 512, 4)
    check_scalar(judge, "max_int", words, words[:, :2].amax(1))


def test_permute_bytes(judge):
    words = random_bits(torch.int32, 512, 4)
    chosen = words[:, 2:3] >> torch.arange(0, 16, 4) & 7
    check_scalar(judge, "permute_bytes", words, words.view(torch.uint8).gather(1, chosen))


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_unpack_every_code(judge, name):
    codes = torch.arange(2**16).to(torch.int16)
    words = random_bits(torch.int32, 2**16, 4)
    words[:, 1] &= 1
    words.view(torch.int16).scatter_(1, words[:, 1:2].long(), codes[:, None])
    check_scalar(judge, f"unpack_{name}", words, codes.view(TYPES[name]).float())


# Threads and memory


@pytest.mark.parametrize("operation", THREADS.operations)
def test_threads(judge, operation):
    values, choices = torch.randint(-(10**6), 10**6, (3, 384)), torch.randint(384, (3, 384))
    thread = torch.arange(384).expand(3, -1)
    in_warp = values.gather(1, thread // 32 * 32 + choices % 32)
    formula = {
        "indices": thread + 1000 * torch.arange(3)[:, None] + 3_000_000,
        "opaque": values,
        "shuffle": in_warp,
        "shuffle_xor": values.gather(1, thread ^ choices % 32),
        "any": (choices < 8).view(3, -1, 32).any(-1).repeat_interleave(32, 1),
        "sync_warp": in_warp,
        "sync_block": values.gather(1, choices),
        "atomic_add_shared": torch.zeros_like(values).scatter_add(1, choices, values),
        "named_barriers": values[:, :128].repeat(1, 3),
        "barrier_phases": sum(range(5)) * values[:, :128].repeat(1, 3) * (thread >= 128),
        "registers": torch.where(thread < 128, -values, values),
    }[operation].int()
    fields = {"in": torch.stack([values, choices], -1).int(), "out": torch.full_like(formula, -7)}
    judge.check(lambda device: THREADS.run(device, blocks=3, operation=operation, **fields), formula)


def check_move(judge, operation, pieces, choices, formula):
    fields = {"in": pieces, "choices": choices.int(), "out": torch.zeros(formula.shape, dtype=formula.dtype)}
    judge.check(lambda device: MOVES.run(device, operation=operation, **fields), formula)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 12, 16, 48])
def test_loads_and_stores(judge, size):
    pieces, choices = random_bits(torch.uint8, 64, size), torch.randperm(64)
    check_move(judge, f"bytes_{size}", pieces, choices, pieces[choices])


def test_load_global(judge):
    pieces, choices = random_bits(torch.uint8, 64, 16), torch.randperm(64)
    check_move(judge, "load_global", pieces, choices, pieces[choices])


@pytest.mark.parametrize(("operation", "step"), [("exchange", 3), ("add", 2**31 + 1)])
def test_atomics_lose_and_repeat_nothing(judge, operation, step):
    fields = {"out": torch.zeros(257, dtype=torch.int64), "step": step, "operation": operation}
    judge.check(lambda device: ATOMICS.run(device, blocks=4, **fields).sort().values, step * torch.arange(257))


def test_atomic_max_keeps_the_largest_as_an_unsigned_number(judge):
    fields = {"out": torch.zeros(257, dtype=torch.int64), "step": 2**24 - 1, "operation": "max"}
    judge.check(lambda device: ATOMICS.run(device, blocks=4, **fields)[:1], torch.tensor([256 * (2**24 - 1)]))


def test_bulk_copies_of_transposed_matrices_add_up_in_turn(judge):
    """The magnitudes differ so widely that any other order would round otherwise."""
    halves = (torch.randn(16, 4, 8, 8) * 2.0 ** torch.randint(-9, 9, (16, 1, 1, 1))).bfloat16()
    terms = halves.mT.contiguous().view(torch.float32).flatten(1)
    fields = {"in": halves, "turns": torch.zeros(1, dtype=torch.int32), "out": torch.full((128,), math.nan)}
    judge.check(lambda device: BULK_COPIES.run(device, blocks=8, **fields), sum(terms[1:], terms[0]))


def test_cp_async_fills_the_rest_with_zeros(judge):
    pieces, counts = random_bits(torch.uint8, 64, 16), torch.arange(64) % 17
    check_move(judge, "cp_async", pieces, counts, pieces * (torch.arange(16) < counts[:, None]))


@pytest.mark.parametrize("operation", ["ldmatrix", "ldmatrix_transposed"])
def test_ldmatrix(judge, operation):
    rows, choices = random_bits(torch.int16, 64, 8), torch.randperm(64)
    matrices = rows[choices].view(2, 4, 8, 8)
    if operation == "ldmatrix_transposed":
        matrices = matrices.mT
    check_move(judge, operation, rows, choices, matrices.reshape(2, 4, 32, 2).transpose(1, 2))


def box_formula(memory, tensor_map, corner, place):
    """All of shared memory after the copy."""
    (_, offset), item_bytes, shape, strides, box = tensor_map
    shape, box, corner = ([x[0] * item_bytes, *x[1:]] for x in (shape, box, corner))
    ranges = [torch.arange(first, first + extent) for first, extent in zip(corner, box, strict=True)]
    coordinates = torch.cartesian_prod(*reversed(ranges)).flip(1)
    inside = ((coordinates >= 0) & (coordinates < torch.tensor(shape))).all(1)
    rows = (memory[(offset + coordinates @ torch.tensor([1, *strides])) * inside] * inside).view(-1, box[0])
    shared = torch.full((BOX_ROOM,), 255, dtype=torch.uint8)
    shared[place : place + rows.numel()] = formulas.swizzled(rows, place // 128)
    return shared


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("case", ["inside", "outside", "small_tensor", "stride_0", "window", "mid_pattern"])
def test_tma_load(judge, case, width):
    memory = random_bits(torch.uint8, 2**17)
    for item_bytes in (1, 2, 4):
        step, row = 16 // item_bytes, 272
        shape, strides = (16 * step - 1, 20, 3, 2, 3), (row, 20 * row, 64 * row, 128 * row)
        box, offset, place = (width // item_bytes, 4, 2, 1, 2), 16, 1024
        corners = [(0, 0, 0, 0, 0), (step, 13, 1, 1, 1), (7 * step, 16, 0, 1, 0)]
        if case == "outside":
            corners = [(15 * step, 0, 0, 0, 0), (-step, -1, 0, 0, 0), (0, 18, 2, 0, 2), (0, 0, -1, 1, -1)]
            corners += [(16 * step, 0, 0, 0, 0), (0, 0, 0, 2, 0), (0, 2**30, 0, 0, 0)]
        elif case == "small_tensor":
            shape, corners = (step + 1, 3, 1, 1, 1), corners[:1]
        elif case == "stride_0":
            strides = (row, 0, 0, 32 * row) if item_bytes == 2 else (0, row, 0, 0)
        elif case == "window":
            # Windows of 16 rows that overlap, and begin before the tensor. The rows past a window's end are zero.
            shape, strides, offset = (shape[0], 16, 41, 2, 1), (row, row, 64 * row, 0), -16 * row
            box = (box[0], 16, 1, 1, 1)
            corners = [(0, 0, 16, 0, 0), (0, 11, 5, 0, 0), (step, 8, 40, 1, 0), (0, 15, 1, 0, 0)]
        elif case == "mid_pattern":  # the swizzle follows the address, and not the box's row
            place += 3 * 128
        tensor_map = TensorMap(Address(0, offset), item_bytes, shape, strides, box)
        formula = torch.stack([box_formula(memory, tensor_map, corner, place) for corner in corners]).view(torch.int32)
        fields = {"in": memory, "corners": torch.tensor(corners).int(), "out": torch.zeros_like(formula)}
        fields |= {"blocks": len(corners), "map": tensor_map, "place": place, "bytes": math.prod(box) * item_bytes}
        judge.compare(
            lambda device, fields=fields: TMA_LOADS.run(device, **fields),
            formula,
            case=f"{tensor_map}, to byte {place}, as [corner, word] for the corners {corners}",
        )
    judge.conclude()


# mma.sync


def operand(dtype, values, *shape):
    """`whole` numbers sum exactly in any accumulator, `special` adds infinities and NaN, and `real` needs rounding."""
    if not dtype.is_floating_point:
        return random_bits(dtype, *shape)
    if values == "real":
        return (torch.randn(shape) * 2.0 ** torch.randint(-6, 4, shape)).to(dtype)
    numbers = torch.randint(-4, 5, shape).float()
    if values == "special":
        for special in (math.nan,) if dtype == E4M3 else (math.nan, math.inf, -math.inf):
            numbers[torch.rand(shape) < 0.003] = special
    return numbers.to(dtype)


def rounding_bound(a, b, sums, wanted, bits):
    """PTX leaves the rounding open. The model should give the card's bits: one result in a hundred may differ, by two
    in the last of the `bits` that the accumulator keeps of the largest number involved."""
    largest = torch.maximum(formulas.largest_term(a, b, sums), wanted.double().abs())
    return Bound(distance=largest * 2.0 ** (1 - bits), share=0.01)


# A zero's sign is not compared: PTX does not define it.
SAME_VALUE = Bound(distance=torch.zeros(()))


def check_mma(judge, operation, values, product=formulas.plain_product, kernel=ONE_MMA):
    left, total = (TYPES[name] for name in operation.replace("scaled", "e4m3").split("_"))
    depth = 32 // left.itemsize
    a, b = (
        operand(left, values, 32, 16, depth),
        operand(torch.int8 if left == torch.uint8 else left, values, 32, 8, depth),
    )
    sums = operand(total, values, 32, 16, 8)
    if total == torch.int32:
        sums[0] = 2**31 - 1  # wraps around
    formula = product(a, b, sums)
    fields = {"a": formulas.left_registers(a), "b": formulas.right_registers(b), "out": formulas.sum_registers(sums)}
    bits = 10 if total == torch.float16 else 23
    judge.check(
        lambda device: formulas.sum_matrix(kernel.run(device, blocks=32, operation=operation, **fields)),
        formula,
        bound=SAME_VALUE,
        card_bound=rounding_bound(a, b, sums, formula, bits) if values == "real" else SAME_VALUE,
        case="[block, row, column]",
        hint=(lambda got: formulas.likeliest_adders(got, a, b, sums)) if values == "real" else None,
    )


FLOAT_MMAS = ["f16_f32", "bf16_f32", "e4m3_f32", "f16_f16", "e4m3_f16"]


def test_integer_mma(judge):
    check_mma(judge, "i8_i32", "whole")


@pytest.mark.parametrize("values", ["whole", "special"])
@pytest.mark.parametrize("operation", FLOAT_MMAS)
def test_mma_without_rounding(judge, operation, values):
    check_mma(judge, operation, values)


@pytest.mark.parametrize("operation", FLOAT_MMAS)
def test_mma_rounding(judge, operation):
    check_mma(judge, operation, "real", formulas.product_via_f16 if "e4m3" in operation else Adder(16, 25, 23).product)


@pytest.mark.parametrize(
    ("card", "operation", "adder"),
    [
        *(("7.5", operation, Adder(8, 24, 23)) for operation in ("f16_f32", "f16_f16")),
        *(("8.6", operation, Adder(8, 24, 23)) for operation in ("f16_f32", "bf16_f32", "f16_f16")),
        *(("8.9", operation, Adder(16, 13, 13)) for operation in ("e4m3_f32", "e4m3_f16")),
        *(("12.0", operation, Adder(32, 25, 23)) for operation in ("f16_f32", "e4m3_f32", "e4m3_f16", "scaled_f32")),
    ],
)
def test_mma_rounding_of_other_cards(card, operation, adder):
    kernel = SmallKernel("one_mma", 32, 0, f"constexpr bool HAS_SCALED = {str(card == '12.0').lower()};")
    check_mma(Judge(emulated=card), operation, "real", adder.product, kernel)


# Turing


@pytest.fixture(params=["formula", pytest.param("card", marks=pytest.mark.gpu)])
def turing(request):
    """Turing's instructions, and the functions that are built from them, with Hopper's rounding."""
    device = hopper_for(request)
    return Judge(device and EditedDevice(device, as_turing), edit=as_turing)


@pytest.mark.skipif(not nvrtc.find(), reason="needs NVRTC")
@pytest.mark.parametrize("kernel", [SCALARS, MOVES, ONE_MMA], ids=lambda kernel: kernel.name)
def test_turings_instructions_compile_for_hopper_and_change_its_code(kernel):
    posed = compiler.compile_program(edited(kernel.program, as_turing), "sm_90a")
    assert posed.cubin != compiler.compile_program(kernel.program, "sm_90a").cubin


@pytest.mark.parametrize("operation", ["max_or_nan", "pack_f16", "pack_bf16"])
def test_turings_float_instruction(turing, operation):
    test_float_instruction(turing, operation)


def test_turings_copy_fills_the_rest_with_zeros(turing):
    test_cp_async_fills_the_rest_with_zeros(turing)


def test_turings_integer_mma(turing):
    check_mma(turing, "i8_i32", "whole")


@pytest.mark.parametrize("values", ["whole", "special"])
@pytest.mark.parametrize("operation", ["f16_f32", "f16_f16", "bf16_f32"])
def test_turings_mma_without_rounding(turing, operation, values):
    check_mma(turing, operation, values)


@pytest.mark.parametrize("operation", ["f16_f32", "f16_f16"])
def test_turings_mma_rounds_after_each_half(turing, operation):
    check_mma(turing, operation, "real", Adder(8, 25, 23).product)


def test_turings_bf16_mma_has_the_range_of_bf16(turing):
    """Each row and each column has a magnitude of its own, and most are far outside f16's range."""
    a, b = (
        (operand(torch.float32, "real", 32, lines, 16) * 2.0 ** torch.randint(-50, 50, (32, lines, 1))).bfloat16()
        for lines in (16, 8)
    )
    a[0], b[1] = a[0].sign() * 2.0**-133, b[1].sign() * 3e38
    b[0], a[1] = b[0].sign() * 2.0**90, a[1].sign() * 2.0**-90
    sums = torch.zeros(32, 16, 8)
    bound = Bound(distance=formulas.largest_term(a, b, sums) * 2.0**-19)
    fields = {"a": formulas.left_registers(a), "b": formulas.right_registers(b), "out": formulas.sum_registers(sums)}
    turing.check(
        lambda device: formulas.sum_matrix(ONE_MMA.run(device, blocks=32, operation="bf16_f32", **fields)),
        formulas.plain_product(a, b, sums),
        bound=bound,
        card_bound=bound,
    )


# Blackwell

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(params=["formula", "software", pytest.param("card", marks=pytest.mark.gpu)])
def blackwell(request):
    """The software for these instructions is held to the emulator's own: in the emulator, and on a Hopper card."""
    if request.param == "formula":
        return Judge(emulated="12.0")
    if request.param == "software":
        return Judge(EmulatedDevice(CARDS["9.0"], edit=software_blackwell.edit), emulated="12.0")
    device = devices.device_for(torch.device("cuda"))
    if device.card.target not in ("sm_90a", "sm_120a", "sm_121a"):
        pytest.skip("needs a Hopper card, or one that has these instructions")
    return Judge(EditedDevice(device, software_blackwell.edit) if device.card.target == "sm_90a" else device, "12.0")


@pytest.mark.skipif(not nvrtc.find(), reason="needs NVRTC")
def test_the_software_compiles_for_hopper():
    compiled = compiler.compile_program(edited(BLACKWELL.program, software_blackwell.edit), "sm_90a")
    assert re.search(r"Function properties for \w*mma_fp4", compiled.log), f"it was inlined: {compiled.log}"


def nibbles_packed(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).contiguous()


def test_pack_e2m1(blackwell):
    ties = (E2M1[1:] + E2M1[:-1]) / 2
    near = torch.cat([E2M1, ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2)])
    floats = torch.cat([torch.cat([near, -near])[torch.randint(58, (4096,))], hard_floats().flatten()]).view(-1, 8)
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # of equal distances, argmin takes the first
    distances = (floats.nan_to_num(6).abs().clamp(max=6).double()[..., None] - E2M1[even_first]).abs()
    codes = even_first[distances.argmin(-1)] + 8 * (floats.signbit() & ~floats.isnan())
    formula = nibbles_packed(codes).view(torch.int32)
    fields = {"a": floats, "out": torch.zeros_like(formula), "operation": "pack_e2m1", "blocks": len(floats) // 32}
    blackwell.check(lambda device: BLACKWELL.run(device, **fields), formula, inputs=floats)


def fp4_operand(lines, scale_codes):
    """The packed codes, the words of scales, and the values of 32 matrices."""
    codes = torch.randint(16, (32, lines, 64))
    scales = scale_codes[torch.randint(len(scale_codes), (32, lines, 4))].to(torch.uint8)
    values = torch.cat([E2M1, -E2M1])[codes] * scales.view(E4M3).float().repeat_interleave(16, -1)
    return nibbles_packed(codes), scales.view(torch.int32)[..., 0], values


def check_blackwell_product(judge, operation, a, b, sums, is_exact, registers):
    formula = formulas.plain_product(a, b, sums)
    bound = SAME_VALUE if is_exact else Bound(distance=formulas.largest_term(a, b, sums) * 2.0**-19)
    fields = registers | {"out": formulas.sum_registers(sums), "operation": operation, "blocks": 32}
    judge.check(
        lambda device: formulas.sum_matrix(BLACKWELL.run(device, **fields)), formula, bound=bound, card_bound=bound
    )


SCALE_CODES = {"near_one": torch.arange(0x30, 0x40), "subnormal": torch.arange(16), "any": torch.arange(128)}


@pytest.mark.parametrize("scales", SCALE_CODES)
@pytest.mark.parametrize("b_lane", range(4))
def test_mma_fp4(blackwell, b_lane, scales):
    (a_codes, a_scales, a), (b_codes, b_scales, b) = (fp4_operand(lines, SCALE_CODES[scales]) for lines in (16, 8))
    # As (block, g, t). The lanes that supply nothing hold noise.
    a_words, b_words = random_bits(torch.int32, 2, 32, 8, 4)
    a_words[..., 0], a_words[..., 1], b_words[..., b_lane] = a_scales[:, :8], a_scales[:, 8:], b_scales
    registers = {"a": formulas.left_registers(a_codes), "b": formulas.right_registers(b_codes)}
    registers |= {"a_scales": a_words, "b_scales": b_words}
    sums = operand(torch.float32, "whole", 32, 16, 8)
    check_blackwell_product(blackwell, f"fp4_lane_{b_lane}", a, b, sums, scales != "any", registers)


@pytest.mark.parametrize("values", ["whole", "special", "real"])
def test_mma_unit_scaled(blackwell, values):
    a, b, sums = (
        operand(E4M3, values, 32, 16, 32),
        operand(E4M3, values, 32, 8, 32),
        operand(torch.float32, values, 32, 16, 8),
    )
    registers = {"a": formulas.left_registers(a), "b": formulas.right_registers(b)}
    check_blackwell_product(blackwell, "unit_scaled", a, b, sums, values != "real", registers)


# wgmma


def lay_out(matrix, width, start, transposed):
    """A matrix in panels `width` bytes wide, and the descriptor of a (row, byte) in it. 16 means no swizzle."""
    rows = matrix.contiguous().view(torch.uint8)
    rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % width))
    panel = len(rows) * width
    image = formulas.swizzled(torch.cat(rows.split(width, 1)))
    leading, stride = (128, panel) if transposed and width == 16 else (panel, 8 * width)
    mode = {16: 0, 128: 1, 64: -2, 32: -1}[width]  # the top two bits of a signed integer

    def descriptor(row, byte):
        address = start + byte // width * panel + row * width + byte % width
        return mode << 62 | stride // 16 << 32 | leading // 16 << 16 | address // 16

    return image, descriptor


def compare_wgmma(judge, name, columns, transposed, a_is_shared, width, values, accumulate=True):
    dtype = TYPES[name]
    depth, b_start = 32 // dtype.itemsize, 12 * 1024
    # The product takes a part from the middle of each matrix, as the kernels do.
    first = 32 if columns == 32 else 0
    whole_a, whole_b = operand(dtype, values, 72, 4 * depth), operand(dtype, values, first + columns, 4 * depth)
    a, b = whole_a[8:, 2 * depth :], whole_b[first:, depth : 3 * depth]
    sums = operand(torch.int32 if name == "i8" else torch.float32, values, 64, columns)

    a_image, a_descriptor = lay_out(whole_a, width, 0, False)
    b_image, b_descriptor = lay_out(whole_b.T if transposed else whole_b, width, b_start, transposed)
    image = torch.zeros(IMAGE_BYTES, dtype=torch.uint8)
    image[: len(a_image)], image[b_start : b_start + len(b_image)] = a_image * a_is_shared, b_image
    b_corners = [(16, 2 * first), (32, 2 * first)] if transposed else [(first, 32), (first, 64)]
    descriptors = [(a_descriptor(8, 64 + 32 * step), b_descriptor(*b_corners[step])) for step in range(2)]
    registers = torch.stack([formulas.left_registers(part) for part in a.split(depth, 1)]) * (not a_is_shared)
    fields = {"image": image, "a": registers, "descriptors": torch.tensor(descriptors)}
    fields |= {"columns": columns, "transposed": transposed, "a_is_shared": a_is_shared, "accumulate": accumulate}
    fields |= {"out": formulas.sum_registers(sums)}

    old = sums if accumulate else torch.zeros_like(sums)
    if values == "real":
        adder = Adder(32, 13, 13) if name == "e4m3" else Adder(16, 25, 23)
        formula = adder.product(a, b, old)
        card_bound = rounding_bound(a, b, old, formula, adder.result_bits)
    else:
        formula, card_bound = formulas.plain_product(a, b, old), SAME_VALUE
    judge.compare(
        lambda device: formulas.sum_matrix(WGMMA_CHAINS[name].run(device, **fields)).reshape(64, columns),
        formula,
        bound=SAME_VALUE,
        card_bound=card_bound,
        case=f"{columns=}, {transposed=}, {a_is_shared=}, {width=}, {accumulate=}",
        hint=(lambda got: formulas.likeliest_adders(got, a, b, old)) if values == "real" else None,
    )


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize(
    ("name", "transposed"), [*((name, False) for name in WGMMA_WIDTHS), ("f16", True), ("bf16", True)]
)
def test_wgmma_in_every_form(judge, name, transposed, width):
    for columns, a_is_shared in itertools.product(WGMMA_WIDTHS[name], (False, True)):
        compare_wgmma(judge, name, columns, transposed, a_is_shared, width, "whole")
    judge.conclude()


@pytest.mark.parametrize(
    ("name", "values"), [("i8", "whole"), *itertools.product(("f16", "bf16", "e4m3"), ("special", "real"))]
)
def test_wgmma_arithmetic(judge, name, values):
    for accumulate in (False, True):
        compare_wgmma(judge, name, 128, False, False, 128, values, accumulate)
    judge.conclude()
