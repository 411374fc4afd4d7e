"""The emulator's guards. Small kernels make mistakes that a card might let pass, and also run without them."""

import math
import re
from dataclasses import replace

import pytest
import torch

from anyattn._jit import compiler, devices, nvrtc
from anyattn._jit.launch import Address, TensorMap
from anyattn._jit.program import KernelError
from emulator import CARDS, EmulatedDevice, EmulationError, emulate
from support.small_kernels import HERE, SmallKernel, formulas

MEMORY = SmallKernel("memory_guards", 32, 1024)
ORDER = SmallKernel("order_guards", 256, 4104)
WGMMAS = SmallKernel("wgmma_guards", 128, 1024)
ONE_MMA = SmallKernel("one_mma", 32, 0, "constexpr bool HAS_SCALED = true;")

POISON = 0x7FFF7FFF
WORDS = torch.arange(1, 1025, dtype=torch.int32)
# One row of 128 bytes a box. It claims a row more than WORDS has.
ROWS = TensorMap(Address(0), 4, (32, 33, 1, 1, 1), (128, 0, 0, 0), (32, 1, 1, 1, 1))


@pytest.fixture
def hopper():
    return EmulatedDevice(CARDS["9.0"])


def run(device, kernel, operation, **fields):
    tensors = {"in": WORDS, "out": torch.zeros(1024, dtype=torch.int32)}
    return kernel.run(device, operation=operation, **{"map": ROWS, **tensors, **fields})


def multiply(device, operation, faulty=False):
    return WGMMAS.run(device, operation=operation, faulty=faulty, out=torch.zeros(3, 2))


# Asynchronous work


def test_copies_land_only_at_the_wait_for_their_group(hopper):
    before, after_one, after_all = run(hopper, ORDER, "watch_copies")[:9].view(3, 3).tolist()
    assert before == [POISON, POISON, POISON]
    assert after_one == [1, POISON, POISON]
    assert after_all == [1, 5, POISON]  # the third was never committed


def test_a_box_lands_only_at_the_wait_on_its_barrier(hopper):
    assert run(hopper, ORDER, "watch_box")[:2].tolist() == [POISON, 1]


def test_wgmmas_land_only_at_the_wait_for_their_group(hopper):
    expected = torch.tensor([[math.nan, math.nan], [16, math.nan], [16, 16]])
    torch.testing.assert_close(multiply(hopper, "watch"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no_proxy_fence", "no fence_async_proxy since"),
        ("no_fence", "needs a wgmma_fence"),
        ("no_commit", "exits with a wgmma in flight"),
        ("operand_overwritten", "byte 96 of shared memory changed while a wgmma in flight read it"),
        ("sum_overwritten", "register 3 of a wgmma's accumulator was written before the wait"),
        ("descriptors_differ", "thread 70: the warpgroup diverges"),
        ("out_of_bounds", "wgmma's read of 16 bytes is out of bounds"),
    ],
)
def test_misuse_of_wgmma_is_an_error(hopper, mistake, message):
    with pytest.raises(EmulationError, match=message):
        multiply(hopper, mistake, faulty=True)
    assert multiply(hopper, mistake)[2].tolist() == [16, 16]


# Memory


def test_each_block_finds_shared_memory_poisoned(hopper):
    found = run(hopper, MEMORY, "read_unwritten", blocks=4)
    for dtype in (torch.float32, torch.float16, torch.bfloat16, formulas.E4M3):
        assert found.view(dtype).float().isnan().all()


# Global tensors have 4096 bytes, and shared memory 1024.
ACCESSES = pytest.mark.parametrize(
    ("access", "last", "alignment"),
    [
        ("load", 4080, 16),
        ("store", 4094, 2),
        ("load_struct", 4084, 4),
        ("load_shared", 1016, 8),
        ("store_shared", 1020, 4),
        ("store_shared_struct", 976, 16),
        ("copy_from", 4080, 16),
        ("copy_to", 1008, 16),
        ("ldmatrix", 1008, 16),
        ("box_to", 896, 128),
    ],
)


@ACCESSES
def test_bounds_are_exact(hopper, access, last, alignment):
    for offset in (0, last):
        run(hopper, MEMORY, access, offset=offset)
    for offset in (-alignment, last + alignment):
        with pytest.raises(EmulationError, match=f"out of bounds: at byte {offset} of"):
            run(hopper, MEMORY, access, offset=offset)


@ACCESSES
def test_an_access_needs_its_types_alignment_and_no_more(hopper, access, last, alignment):
    run(hopper, MEMORY, access, offset=alignment)
    with pytest.raises(EmulationError, match=f"misaligned.* no multiple of {alignment} "):
        run(hopper, MEMORY, access, offset=alignment // 2)


def test_a_map_cannot_reach_past_its_tensor(hopper):
    for row in (31, 33):  # the last row of the tensor, and the first that the map itself rules out
        run(hopper, MEMORY, "box_from", offset=row)
    with pytest.raises(EmulationError, match="tma_load of 128 bytes is out of bounds: at byte 4096 of tensor 0"):
        run(hopper, MEMORY, "box_from", offset=32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"address": Address(0, 8)}, "an address that is a multiple of 16"),
        ({"strides": (136, 0, 0, 0)}, "strides that are multiples of 16"),
        ({"strides": (-128, 0, 0, 0)}, "strides from 0"),
        ({"shape": (32, 0, 1, 1, 1)}, "a shape of 1"),
        ({"box": (32, 257, 1, 1, 1)}, "a box of 1 to 256"),
        ({"box": (24, 1, 1, 1, 1)}, "32, 64 or 128 bytes wide"),
    ],
)
def test_maps_that_the_driver_refuses_are_refused(hopper, change, message):
    with pytest.raises(EmulationError, match=message):
        run(hopper, MEMORY, "box_from", map=ROWS._replace(**change))


def test_an_absent_tensor_is_a_null_pointer(hopper):
    with pytest.raises(EmulationError, match="is near no tensor"):
        run(hopper, MEMORY, "load", **{"in": None})


def test_an_error_names_its_line(hopper):
    lines = (HERE / "memory_guards.cu").read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if "case STORE:" in line)
    with pytest.raises(EmulationError, match=rf"on sm_90a, block 0, thread 0: store .*memory_guards\.cu:{number}\b"):
        run(hopper, MEMORY, "store", offset=4096)


@pytest.mark.parametrize(
    ("operation", "right", "wrong", "message"),
    [
        ("index_registers", 3, 4, "an index past an array's end"),
        ("divide", 1, 0, "division by zero"),
        ("dereference", 0, None, "a wild access"),
        ("spin", 0, 1, "still runs after 1 s"),
    ],
)
def test_a_crash_or_an_endless_loop_fails_only_its_launch(operation, right, wrong, message):
    device = EmulatedDevice(CARDS["9.0"], seconds=1)
    with pytest.raises(EmulationError, match=message):
        run(device, MEMORY, operation, **({"in": None} if wrong is None else {"offset": wrong}))
    run(device, MEMORY, operation, offset=right)


# Barriers

THREAD = torch.arange(256)
FROM_FIRST_GROUP = WORDS[4 * (THREAD % 128)] * (THREAD >= 128)


@pytest.mark.parametrize(
    ("barrier", "partner"),
    [("block_barrier", 128), ("warp_barrier", 1), ("barrier_before_reuse", 128), ("barrier_after_copy", 128)],
)
def test_a_missing_barrier_gives_a_wrong_result_in_every_launch(hopper, barrier, partner):
    expected = WORDS[4 * (THREAD ^ partner)]
    for _ in range(4):  # each launch takes the warps in another order
        assert torch.equal(run(hopper, ORDER, barrier)[:256], expected)
    for _ in range(4):
        assert not torch.equal(run(hopper, ORDER, barrier, faulty=True)[:256], expected)


@pytest.mark.parametrize("arrival", ["named_arrival", "phase_arrival"])
def test_an_early_arrival_gives_a_wrong_result_in_some_launch(hopper, arrival):
    for _ in range(4):
        assert torch.equal(run(hopper, ORDER, arrival)[:256], FROM_FIRST_GROUP)
    # It shows in the launches whose order lets the readers wait first.
    assert any(POISON in run(hopper, ORDER, arrival, faulty=True) for _ in range(4))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("half_at_barrier", "deadlock\n  threads 0 to 127: in sync_block, with 128 of 256 threads"),
        ("named_count", "deadlock\n  threads 0 to 255: in sync_named(3), with 256 of 288 threads"),
        ("phase_count", "deadlock\n  threads 0 to 255: in mbarrier_wait at byte 4096, whose phase 0 lacks 1 of 257"),
        ("phase_parity", "deadlock\n  threads 0 to 255: in mbarrier_wait at byte 4096, whose phase 0 lacks 1 of 1"),
        ("box_bytes", "lacks 0 of 1 arrivals and 16 bytes"),
        ("register_pool", "in setmaxnreg_inc, from 128 to 224 with 64 free"),
        ("divergence", "the warp diverges"),
        ("exited_lane", "needs all 32 lanes, and lane 5 has exited"),
        ("mbarrier_init", "it is not initialized yet"),
        ("box_at_exit", "exits with a tma_load in flight"),
    ],
)
def test_a_deadlock_or_a_broken_collective_is_an_error(hopper, mistake, message):
    with pytest.raises(EmulationError, match=re.escape(message)):
        run(hopper, ORDER, mistake, faulty=True, blocks=2)
    run(hopper, ORDER, mistake, blocks=2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("proxy_fence", "written with no fence_async_proxy since"),
        ("source_reuse", "shared memory changed while a bulk_store read it"),
        ("early_release", "bulk_store races with that of thread 0"),
        ("wrong_turn", "in acquire_when, for a counter of 0 to be 1"),
        ("store_at_exit", "the block exits with a bulk_store in flight"),
    ],
)
def test_a_bulk_store_out_of_order_is_an_error(hopper, mistake, message):
    def copy(faulty):
        fields = {"in": torch.ones(2, 128), "turns": torch.zeros(1, dtype=torch.int32), "out": torch.zeros(128)}
        SmallKernel("bulk_copies", 64, 2048).run(hopper, operation=mistake, faulty=faulty, **fields)

    with pytest.raises(EmulationError, match=message):
        copy(faulty=True)
    copy(faulty=False)


# Cards


@pytest.mark.parametrize(
    ("card", "operation", "bits"),
    [
        ("8.6", "f16_f32", 23),
        ("9.0", "bf16_f32", 23),
        ("8.9", "e4m3_f32", 13),
        ("12.0", "e4m3_f32", 23),
        ("12.0", "scaled_f32", 23),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_accumulators_truncate(card, operation, bits, sign):
    dtype = {"f16_f32": torch.float16, "bf16_f32": torch.bfloat16}.get(operation, formulas.E4M3)
    a, b = torch.zeros(16, 32 // dtype.itemsize), torch.zeros(8, 32 // dtype.itemsize)
    a[:, 0], b[:, 0] = sign * 1.75, 1
    # The accumulator's last place is worth 1, so rounding would add 2.
    sums = torch.full((32, 4), sign * 2.0**bits)
    fields = {"a": formulas.left_registers(a.to(dtype)), "b": formulas.right_registers(b.to(dtype)), "out": sums}
    assert torch.equal(ONE_MMA.run(EmulatedDevice(CARDS[card]), operation=operation, **fields), sums + sign)


FROM_89 = {"8.9", "9.0", "10.0", "12.0", "12.1", "12.1, NVRTC 12.8"}
FROM_90 = FROM_89 - {"8.9"}
CARDS_WITH = {
    "pack_e4m3": FROM_89,
    "mma_e4m3": FROM_89,
    "mma_e4m3_f16": FROM_89,
    "mma_unit_scaled": {"12.0", "12.1"},
    "mma_fp4": {"12.0", "12.1"},
    "pack_e2m1": {"12.0", "12.1"},
    "mbarrier_expect_tx": FROM_90,
    "mbarrier_wait": FROM_90,
    "fence_async_proxy": FROM_90,
    "tma_load": FROM_90,
    "setmaxnreg_dec": {"9.0", "12.0", "12.1"},
    "wgmma_fence": {"9.0"},
}
ALL_CARDS = CARDS | {"12.1, NVRTC 12.8": replace(CARDS["12.1"], nvrtc=(12, 8))}
del ALL_CARDS["7.5"]  # Its `mma` refuses e4m3 at compile time, and with that the whole kernel.


def needs(first, end):
    return SmallKernel("needs", 128, 136, f"constexpr int FIRST = {first}, END = {end};")


@pytest.mark.parametrize("instruction", CARDS_WITH)
def test_an_instruction_that_the_card_lacks_is_refused(instruction):
    kernel = needs(0, len(CARDS_WITH))
    for name, card in ALL_CARDS.items():
        if name in CARDS_WITH[instruction]:
            run(EmulatedDevice(card), kernel, instruction)
        else:
            with pytest.raises(EmulationError, match=f"{card.target} has no "):
                run(EmulatedDevice(card), kernel, instruction)


@pytest.mark.slow
@pytest.mark.skipif(not nvrtc.find() or nvrtc.find().version < (12, 9), reason="needs an NVRTC that knows every card")
@pytest.mark.parametrize("instruction", CARDS_WITH)
def test_the_assembler_refuses_the_same(instruction):
    index = needs(0, 0).operations.index(instruction)
    program = needs(index, index + 1).program
    for name, card in ALL_CARDS.items():
        if name in CARDS_WITH[instruction]:
            compiler.compile_program(program, card.target)
        else:
            with pytest.raises(KernelError, match="ptxas"):
                compiler.compile_program(program, card.target)


def test_a_launch_must_fit_the_card_and_the_kernel():
    ampere = EmulatedDevice(CARDS["8.6"])
    run(ampere, replace(MEMORY, shared_bytes=99 * 1024), "load")
    with pytest.raises(KernelError, match="wants 101377 bytes of shared memory"):
        run(ampere, replace(MEMORY, shared_bytes=99 * 1024 + 1), "load")
    with pytest.raises(EmulationError, match="64 threads, for 32"):
        run(ampere, replace(MEMORY, threads=64), "load")


def test_an_empty_grid_is_skipped_as_on_a_card(hopper):
    run(hopper, MEMORY, "load", offset=-16, blocks=0)
    assert not hopper.launched


def test_emulate_lends_the_cpu_a_card_with_edited_sources():
    def edit(path, text):
        return text.replace("100 / params.offset", "200 / params.offset") if path == "memory_guards.cu" else text

    cpu = torch.device("cpu")
    with emulate("8.9", edit=edit) as device:
        assert devices.device_for(cpu) is device
        assert device.card.target == "sm_89"
        assert run(device, MEMORY, "divide", offset=4)[0] == 50
    assert devices.device_for(cpu) is None
    with emulate("8.9") as device:
        assert run(device, MEMORY, "divide", offset=4)[0] == 25


def test_every_wrapper_has_a_twin_and_a_test():
    built = MEMORY.program.root / "ptx/ampere_on_turing.cuh"  # It has no assembly, and Turing's are tested through it.

    def wrappers(folder, pattern="*.cuh"):
        text = "".join(path.read_text() for path in folder.glob(pattern) if path != built)
        return set(re.findall(r"\b(?:INLINE|WRAPPER) \w+ ([a-z]\w*)\(", text))

    real = wrappers(MEMORY.program.root / "ptx")
    tested = set(re.findall(r"\w+", "".join(path.read_text() for path in HERE.glob("*.cu"))))
    tested |= wrappers(built.parent, "turing.cuh") & set(re.findall(r"\w+", built.read_text()))
    assert "wgmma" in real
    assert real == wrappers(HERE.parents[1] / "emulator/ptx")
    assert not real - tested
