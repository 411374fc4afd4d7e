"""An unverified GPU with a cache of its own, for tests of the self-check and of falling back to torch."""

import contextlib
import dataclasses
import shutil
import warnings
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._core import dispatch, runner_cache, self_check
from anyattn._jit import devices
from anyattn._routes.cuda.config import SOURCES
from emulator import CARDS, EmulatedDevice
from support.caller import Caller
from support.targets import DTYPES, EMULATED_86, POSED_86, PosedDevice


class Machine:
    """An unmeasured card, emulated or posed, with its own cache. It notes the kernels of each run of a plan."""

    def __init__(self, on_gpu, folder):
        self.on_gpu, self.folder = on_gpu, folder
        self.real = devices.device_for(torch.device("cuda")) if on_gpu else None
        self.restart()

    def restart(self, capability="8.6", *, fault=None, driver_version=13000, **card):
        """Forgets all that a process holds in memory."""
        forget()
        given = CARDS[capability]
        self.inner = PosedDevice(self.real, given.capability) if self.on_gpu else EmulatedDevice(given)
        self.card = dataclasses.replace(self.inner.card, **card)
        self.driver_version, self.root, self.runs, self.capturing = driver_version, SOURCES, [], False
        if fault:
            self.root = shutil.copytree(SOURCES, self.folder / "sources")
            file = self.root / fault.path
            file.write_text(fault(fault.path, file.read_text()))

    def prepare(self, launches):
        moved = [dataclasses.replace(x, program=dataclasses.replace(x.program, root=self.root)) for x in launches]
        launch = self.inner.prepare(moved)

        def run(tensors):
            self.runs.append({x.program for x in launches if x.grid})
            launch(tensors)

        return run

    def is_capturing(self):
        return self.capturing or self.inner.is_capturing()

    def caller(self, arithmetic="exact-bf16"):
        precision, dtype = arithmetic.split("-")
        return Caller(arithmetic, POSED_86 if self.on_gpu else EMULATED_86, precision, DTYPES[dtype], [])

    def check(self, queries=150):
        """Judges a call that torch has no fused kernel for, since it wants the LSE. Returns how many plans ran."""
        before, target = len(self.runs), self.caller()
        target.check(*target.inputs(queries))
        return len(self.runs) - before

    def captured(self, call):
        """The call's result, from a graph if this is a real card."""
        if not self.on_gpu:
            with mock.patch.object(self, "capturing", True):
                return call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
        graph.replay()
        torch.cuda.synchronize()
        return result


def forget():
    runner_cache.clear()
    self_check._verdicts.clear()
    dispatch._warned.clear()


@pytest.fixture(params=["emulated", pytest.param("posed", marks=pytest.mark.gpu)])
def machine(request, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "cache"))
    made = Machine(request.param == "posed", tmp_path)
    monkeypatch.setattr(devices, "device_for", lambda device: made)
    anyattn.settings(route="auto", strict=False)
    yield made
    forget()


emulated_only = pytest.mark.parametrize("machine", ["emulated"], indirect=True)


@contextlib.contextmanager
def one_warning(pattern):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "anyattn")
        yield
    ours = [str(warning.message) for warning in caught if str(warning.message).startswith("anyattn")]
    assert len(ours) == 1, ours
    assert pattern in ours[0]


def sized(size):
    return lambda target: (target.inputs(20, 30, size=size), {})


def masked(*shape, dtype=None, queries=20):
    def make(target):
        mask = target.chance(0.7, *shape) if dtype is torch.bool else target.randn(*shape, dtype=dtype)
        return (*target.inputs(queries, 30), mask), {}

    return make


def listed(target):
    return target.inputs(128, 128), {"blocks": anyattn.Blocks.from_mask(target.chance(0.7, 2, 3, 2, 2))}


def misaligned(target):
    query, key, value = target.inputs(20, 30, size=65)
    return (query[..., 1:], key[..., :64].contiguous(), value[..., 1:]), {}


KINDS = {
    "plain": sized(64),
    "decoding": lambda target: (target.inputs(1, 30), {}),
    "packed": lambda target: (target.packed_inputs([3, 20], [30, 9]), {}),
    "bool mask": masked(20, 30, dtype=torch.bool),
    "additive mask": masked(2, 3, 20, 30),
    "fp32 mask": masked(20, 30, dtype=torch.float32),
    "bool mask of keys": masked(2, 1, 1, 30, dtype=torch.bool),
    "additive mask of keys": masked(1, 3, 1, 30),
    "decoding with a mask of keys": masked(2, 1, 1, 30, dtype=torch.bool, queries=1),
    "decoding with a mask of heads": masked(1, 3, 1, 30, queries=1),
    "softcap": lambda target: (target.inputs(20, 30), {"softcap": 50.0}),
    "slopes": lambda target: (target.inputs(30, 30), {"alibi_slopes": target.floats(0.1, 1, 3)}),
    "misaligned": misaligned,
    "channels first": lambda target: ([x.mT.contiguous().mT for x in target.inputs(20, 30)], {}),
    **{f"size {size}": sized(size) for size in (1, 5, 40, 256)},
    "decoding at size 1": lambda target: (target.inputs(1, 30, size=1), {}),
    "blocks": listed,
}
