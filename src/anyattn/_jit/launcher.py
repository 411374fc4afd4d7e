"""Runs prepared launches. Every warm call passes through here, so whatever can be built beforehand is."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_void_p

import torch

from anyattn._compat import stream_reader
from anyattn._jit.driver import Driver, LaunchConfig
from anyattn._jit.launch import Launch, Launcher
from anyattn._jit.program import Program

_WORD = 8
_ALIGNMENT = 128  # the driver wants 64 for a tensor map, and CUDA 13's header declares 128


def make_launcher(
    driver: Driver, index: int, context: c_void_p, launches: Sequence[Launch], functions: Mapping[Program, c_void_p]
) -> Launcher:
    """To be called with `context`, that of device `index`, current."""
    sizes = [ctypes.sizeof(launch.parameters) for launch in launches]
    room = (ctypes.c_uint64 * ((sum(sizes) + _ALIGNMENT * len(sizes)) // _WORD + 1))()
    # All the parameters, each struct aligned. This view is also what keeps them alive.
    words = memoryview(room).cast("B").cast("Q")
    origin = ctypes.addressof(room)

    maps: list[tuple[int, c_void_p, int, int]] = []
    pointers, kernels, configs = [], [], []
    start = origin
    for launch, size in zip(launches, sizes, strict=True):
        start += -start % _ALIGNMENT
        ctypes.memmove(start, byref(launch.parameters), size)
        pointers += [((start + at - origin) // _WORD, *address) for at, address in launch.addresses]
        for at, tensor_map in launch.maps:
            place = c_void_p(start + at)
            driver.encode_map(place, tensor_map)
            maps.append((len(maps), place, *tensor_map.address))
        program = launch.program
        config = LaunchConfig((launch.grid, 1, 1), (program.threads, 1, 1), program.shared_bytes)
        configs.append(config)
        kernels.append((program.name, byref(config), functions[program], byref(c_void_p(start))))
        start += size

    # The driver copies the parameters during a launch, with the GIL released. Until then they belong to one thread.
    lock = threading.Lock()
    current_stream = stream_reader()
    get_context, replace_address, launch_kernel = driver.get_context, driver.replace_address, driver.launch
    own_context, thread_context, new_address = context.value, c_void_p(), c_void_p()
    thread_context_out = byref(thread_context)

    # What the parameters now hold. Each is None while it changes, so that an interrupt leaves nothing stale.
    held_stream: int | None = 0
    held_bases: list[int] | None = None
    held_maps: list[int | None] = [None] * len(maps)

    def launch_all(bases: list[int], stream: int) -> None:
        nonlocal held_stream, held_bases
        if stream != held_stream:
            held_stream = None
            for config in configs:
                config.stream = stream
            held_stream = stream
        if bases != held_bases:
            held_bases = None
            for word, slot, offset in pointers:
                base = bases[slot]
                words[word] = base and base + offset
            for number, place, slot, offset in maps:
                base = bases[slot]
                if base != held_maps[number]:
                    held_maps[number] = None
                    new_address.value = base + offset
                    if status := replace_address(place, new_address):
                        raise driver.error(status, f"cuTensorMapReplaceAddress to {base + offset:#x}")
                    held_maps[number] = base
            held_bases = bases
        for name, config_in, function, arguments in kernels:
            if status := launch_kernel(config_in, function, arguments, None):
                raise driver.error(status, f"cuLaunchKernelEx of {name}")

    def run(tensors: Sequence[torch.Tensor | None]) -> None:
        """An address in a tensor that is None becomes a null pointer."""
        bases = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        stream = current_stream(index)
        with lock:
            if not get_context(thread_context_out) and thread_context.value == own_context:
                launch_all(bases, stream)
            else:  # another device is current, or this is a new thread with no context
                with driver.inside(context):
                    launch_all(bases, stream)

    return run
