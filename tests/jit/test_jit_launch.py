"""Loading and launching, with real NVRTC and a mock driver that has two cards."""

import ctypes
import dataclasses
import functools
import gc
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char, c_int, c_uint32, c_uint64
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from anyattn._jit import compiler, devices, driver, nvrtc
from anyattn._jit.launch import Address, TensorMap
from anyattn._jit.program import KernelError, OutOfMemory, Program
from anyattn._jit.structs import make_launch, structures

PREBUILT = os.environ.get("_ANYATTN_MOCK_DRIVER")
"""`.ci/windows` cross-compiles the mock."""
HAS_MOCK = PREBUILT or (sys.platform == "linux" and shutil.which("g++"))
pytestmark = pytest.mark.skipif(not HAS_MOCK or not nvrtc.find(), reason="needs Linux, g++ and NVRTC")

HEADER = """
struct View { int rows; const float* data; };
struct Parameters { int tag; TensorMap first, second; View view; float* out; };
"""
CONTEXTS = 0xC0 << 32
STREAMS = 0x57 << 32
MAP = TensorMap(Address(0), 2, (64, 1000, 3, 2, 1), (128, 1 << 33, 16, 0), (64, 128, 1, 1, 1))


class Record(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("context", "function", "stream", "blocks", "threads", "shared_bytes")),
        ("dependent", c_uint64),
        ("parameters", ctypes.c_uint8 * 512),
    )


class MockMap(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("address", "type", "swizzle")),
        ("shape", c_uint64 * 5),
        ("strides", c_uint64 * 4),
        ("box", c_uint32 * 5),
    )


class Rig:
    """The mock driver as a test sees it, and launches of a small kernel."""

    def __init__(self, library, root):
        self.library = ctypes.CDLL(str(library))
        self.library.mock_context.restype = c_uint64
        self.library.mock_record.restype = ctypes.POINTER(Record)
        self.program = Program(root, "kernel", "", 384, 200 * 1024)
        self.structure = structures(root / "parameters.cuh")["Parameters"]
        self.thread = threading.local()
        self.variable("parameter_bytes").value = ctypes.sizeof(self.structure)

    def variable(self, name):
        return c_int.in_dll(self.library, f"mock_{name}")

    def current_stream(self, index):
        return getattr(self.thread, "stream", 0) and STREAMS + 16 * self.thread.stream + index

    def launch(self, blocks=1, program=None, **fields):
        return make_launch(program or self.program, blocks, self.structure, **fields)

    def prepare(self, *launches, index=0):
        return devices.device_for(torch.device("cuda", index)).prepare(launches)

    def records(self):
        return [self.library.mock_record(number).contents for number in range(self.library.mock_launches())]

    def parameters(self, number=-1):
        return self.structure.from_buffer_copy(self.records()[number].parameters)

    def map(self, name="first"):
        return MockMap.from_buffer_copy(getattr(self.parameters(), name))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("mock_driver.cpp")
    if PREBUILT:
        shutil.copy(PREBUILT, root / "driver.so")
    else:
        subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", source, "-o", root / "driver.so"], check=True)
    (root / "parameters.cuh").write_text(HEADER)
    (root / "kernel.cu").write_text('#include <config.cuh>\nextern "C" __global__ void kernel() {}')
    return root


def pretend_card(monkeypatch, major, minor):
    properties = SimpleNamespace(name="Mock", major=major, minor=minor, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)


@pytest.fixture
def rig(built, tmp_path, monkeypatch):
    library = shutil.copy(built / "driver.so", tmp_path)  # a copy has its own state
    rig = Rig(library, built)
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(built / "cache"))
    monkeypatch.setattr(driver, "load", functools.cache(lambda: driver.Driver(library)))
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", rig.current_stream, raising=False)
    pretend_card(monkeypatch, 9, 0)
    rig.library.cuCtxPushCurrent_v2(c_uint64(CONTEXTS))
    return rig


def test_a_kernel_that_is_loaded_is_dumped(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYATTN_JIT_DUMP", str(tmp_path / "dump"))
    rig.prepare(rig.launch())
    assert len(list(tmp_path.glob("dump/kernel-sm_90a-*/kernel.cubin"))) == 1


def test_launches_reach_the_driver_in_order_with_their_parameters(rig):
    a, b = torch.zeros(64), torch.zeros(64)
    small = dataclasses.replace(rig.program, threads=32, shared_bytes=0)
    run = rig.prepare(
        rig.launch(2**31 - 1, tag=1, view={"rows": 7, "data": Address(2, 12)}, out=Address(0)),
        rig.launch(5, small, tag=2, out=Address(2, -4)),
    )
    gc.collect()
    litter = [(c_char * size)(*b"\xff" * size) for size in range(8, 2048, 8)]  # lands on whatever was freed too soon
    run([a, None, b])
    del litter
    assert [(r.blocks, r.threads, r.shared_bytes) for r in rig.records()] == [(2**31 - 1, 384, 204800), (5, 32, 0)]
    first, second = rig.parameters(0), rig.parameters(1)
    assert (first.tag, first.view.rows, first.view.data, first.out) == (1, 7, b.data_ptr() + 12, a.data_ptr())
    assert (second.tag, second.view.data, second.out) == (2, None, b.data_ptr() - 4)


@pytest.mark.parametrize(("version", "dependent"), [(12020, [0, 0, 0]), (12030, [0, 1, 1])])
def test_later_launches_are_dependent_where_a_graph_could_hold_them(rig, version, dependent):
    with mock.patch.object(devices.CudaDevice, "_driver_version", version):
        rig.prepare(*(rig.launch() for _ in range(3)))([])
    assert [record.dependent for record in rig.records()] == dependent


def test_each_run_takes_its_own_tensors_and_stream(rig):
    a, b = torch.zeros(4), torch.zeros(4)
    run = rig.prepare(rig.launch(out=Address(0, 4)))
    for tensor, stream in ((a, 0), (b, 0), (b, 3), (None, 3), (a, 0)):
        rig.thread.stream = stream
        run([tensor])
        assert rig.parameters().out == (None if tensor is None else tensor.data_ptr() + 4)
        assert rig.records()[-1].stream == rig.current_stream(0)


def test_a_launch_of_no_blocks_is_not_even_compiled(rig):
    broken = dataclasses.replace(rig.program, config="#error")
    rig.prepare(rig.launch(0, broken), rig.launch(3))([])
    rig.prepare(rig.launch(0))([])
    assert [record.blocks for record in rig.records()] == [3]


@pytest.mark.parametrize(("item_bytes", "width", "kind", "swizzle"), [(1, 32, 0, 1), (2, 32, 1, 2), (4, 32, 2, 3)])
def test_a_map_is_encoded_as_described(rig, item_bytes, width, kind, swizzle):
    tensor = torch.zeros(64)
    described = MAP._replace(address=Address(0, -256), item_bytes=item_bytes, box=(width, 128, 1, 1, 1))
    rig.prepare(rig.launch(), rig.launch(second=described))([tensor])
    seen = rig.map("second")
    assert (seen.address, seen.type, seen.swizzle) == (tensor.data_ptr() - 256, kind, swizzle)
    assert (tuple(seen.shape), tuple(seen.strides), tuple(seen.box)) == described[2:]


def test_only_maps_whose_tensor_moved_are_touched(rig):
    a, b, c = (torch.zeros(64) for _ in range(3))
    run = rig.prepare(rig.launch(first=MAP, second=MAP._replace(address=Address(1))))
    for tensors, replacements in (([a, b], 2), ([a, b], 2), ([a, c], 3), ([c, a], 5)):
        run(tensors)
        assert [rig.map("first").address, rig.map("second").address] == [x.data_ptr() for x in tensors]
        assert rig.variable("replacements").value == replacements
    assert rig.variable("encodes").value == 2


def test_a_refused_address_launches_nothing_and_leaves_nothing_stale(rig):
    tensor = torch.zeros(64)
    run = rig.prepare(rig.launch(first=MAP, out=Address(0)))
    run([tensor])
    for _ in range(2):
        with pytest.raises(driver.DriverError, match=r"ReplaceAddress.*CUDA_ERROR_INVALID_VALUE"):
            run([tensor[1:]])
    run([tensor])
    assert len(rig.records()) == 2
    assert rig.parameters().out == rig.map().address == tensor.data_ptr()


def test_a_card_that_is_not_current_gets_its_own_module_and_stream(rig):
    rig.thread.stream = 1
    for index in (0, 1, 0, 1):
        rig.prepare(rig.launch(first=MAP), index=index)([torch.zeros(64)])
        record = rig.records()[-1]
        assert (record.context, record.stream) == (CONTEXTS + index, rig.current_stream(index))
        assert rig.library.mock_context() == CONTEXTS
    assert rig.variable("loads").value == 2


@pytest.mark.parametrize(("status", "name"), [(1, "CUDA_ERROR_INVALID_VALUE"), (9999, "an unknown error")])
def test_a_failed_launch_is_named_and_restores_the_context(rig, status, name):
    run = rig.prepare(rig.launch(), index=1)
    rig.variable("launch_status").value = status
    with pytest.raises(driver.DriverError, match=rf"of kernel failed with {name} \({status}\)"):
        run([])
    assert rig.library.mock_context() == CONTEXTS


def test_new_threads_load_once_and_share_a_launcher(rig):
    rig.variable("launch_microseconds").value = 200
    tensors = [torch.zeros(64) for _ in range(4)]
    everyone = threading.Barrier(len(tensors), timeout=60)
    launchers = []

    def work(number):
        rig.thread.stream = number + 1
        everyone.wait()
        launchers.append(rig.prepare(rig.launch(first=MAP, out=Address(0))))
        everyone.wait()
        for _ in range(25):
            launchers[0]([tensors[number]])
        return rig.library.mock_context()

    with ThreadPoolExecutor(len(tensors)) as pool:
        assert list(pool.map(work, range(len(tensors)))) == [0] * len(tensors)
    assert rig.variable("loads").value == 1
    seen = [(record.stream, rig.structure.from_buffer_copy(record.parameters)) for record in rig.records()]
    assert sorted((stream, p.out, p.first.opaque[0]) for stream, p in seen) == [
        (STREAMS + 16 * (number + 1), x.data_ptr(), x.data_ptr()) for number, x in enumerate(tensors) for _ in range(25)
    ]


def test_threads_compile_different_kernels_at_once(rig, monkeypatch):
    both, compile_program = threading.Barrier(2, timeout=20), compiler.compile_program

    def meet_and_compile(*given):
        both.wait()
        return compile_program(*given)

    monkeypatch.setattr(compiler, "compile_program", meet_and_compile)
    launches = [rig.launch(1, dataclasses.replace(rig.program, config=f"// {name}")) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rig.prepare, launches))
    assert rig.variable("loads").value == 2


@pytest.mark.parametrize(
    ("program", "tensor_map", "message"),
    [
        ({"config": "#error on purpose"}, MAP, "on purpose"),
        ({"config": "#define kernel other"}, MAP, "cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND"),
        ({"shared_bytes": 228 * 1024}, MAP, "cuFuncSetAttribute failed with CUDA_ERROR_INVALID_VALUE"),
        ({}, MAP._replace(strides=(130, 16, 16, 16)), r"EncodeTiled.*130.*CUDA_ERROR_INVALID_VALUE"),
        ({}, MAP._replace(box=(24, 1, 1, 1, 1)), "cannot take"),
        ({}, MAP._replace(shape=(64, 64)), "cannot take"),
    ],
)
def test_what_fails_before_a_launch_is_a_kernel_error(rig, program, tensor_map, message):
    with pytest.raises(KernelError, match=message) as caught:
        rig.prepare(rig.launch(1, dataclasses.replace(rig.program, **program), first=tensor_map), index=1)
    assert not isinstance(caught.value, OutOfMemory)
    assert rig.library.mock_context() == CONTEXTS


@pytest.mark.parametrize(
    "call", ["cuInit", "cuDevicePrimaryCtxRetain", "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"]
)
def test_a_lack_of_memory_is_told_apart_and_leaves_no_trace(rig, call):
    rig.library.mock_starve(call.encode())
    device = devices.device_for(torch.device("cuda:1"))
    assert device.driver_version == (0 if call == "cuInit" else 13000)
    for _ in range(2):
        with pytest.raises(OutOfMemory, match=f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY"):
            device.prepare([rig.launch()])
    assert rig.variable("loads").value == rig.variable("unloads").value
    rig.library.mock_starve(b"")
    device.prepare([rig.launch(3)])([])
    assert [record.blocks for record in rig.records()] == [3]
    assert (device.driver_version, rig.library.mock_context()) == (13000, CONTEXTS)


def test_a_missing_driver_is_a_kernel_error(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "load", lambda: driver.Driver(str(tmp_path / "absent.so")))
    assert devices.device_for(torch.device("cuda:0")).driver_version == 0
    with pytest.raises(KernelError, match="driver could not be loaded"):
        rig.prepare(rig.launch())


def test_devices_are_described_once(rig, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    device = devices.device_for(torch.device("cuda"))
    assert device is devices.device_for(torch.device("cuda:1")) is not devices.device_for(torch.device("cuda:0"))
    assert (device.card.target, device.card.multiprocessors, device.driver_version) == ("sm_90a", 132, 13000)
    assert [devices.device_for(torch.device(kind)) for kind in ("cpu", "mps", "meta")] == [None] * 3


@pytest.mark.parametrize(("hip", "capability"), [("6.4", (9, 0)), (None, (7, 0))])
def test_rocm_and_old_cards_never_reach_the_driver(rig, monkeypatch, hip, capability):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(driver, "load", lambda: pytest.fail("the driver was loaded"))
    pretend_card(monkeypatch, *capability)
    device = devices.device_for(torch.device("cuda:0"))
    assert (device.card.supported, device.card.rocm, device.driver_version) == (False, hip is not None, 0)
    with pytest.raises(KernelError, match=r"7\.5 or later"):
        rig.prepare(rig.launch())


@pytest.mark.parametrize(
    ("found", "message"), [(None, "not found.*pip install"), (SimpleNamespace(version=(12, 6)), "12.6 cannot compile")]
)
def test_a_missing_or_old_compiler_comes_with_a_remedy(rig, monkeypatch, found, message):
    monkeypatch.setattr(nvrtc, "find", lambda: found)
    pretend_card(monkeypatch, 12, 0)
    with pytest.raises(KernelError, match=message):
        rig.prepare(rig.launch())
