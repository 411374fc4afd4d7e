"""Runs prepared launches. Every warm call ends here, so all that can be is built beforehand.

The parameter structs are laid out once, in one host buffer. A call patches only the pointers, TMA descriptors and
stream that differ from the previous call's, and then calls `cuLaunchKernelEx` for each kernel.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_void_p

import torch

from anyattn._compat import stream_reader
from anyattn._jit.driver import DEPENDENT_LAUNCH, Driver, LaunchConfig
from anyattn._jit.launch import Launch, Launcher
from anyattn._jit.program import Program

_WORD = 8
_ALIGNMENT = 128  # the driver needs 64 for a TMA descriptor, and CUDA 13's header declares 128


def make_launcher(
    driver: Driver,
    index: int,
    context: c_void_p,
    launches: Sequence[Launch],
    functions: Mapping[Program, c_void_p],
    dependent: bool = False,
) -> Launcher:
    """`context` is the primary context of GPU `index`, and must be current.

    If `dependent`, each kernel after the first starts while the one before it ends, and waits for it on the GPU.
    """
    sizes = [ctypes.sizeof(launch.parameters) for launch in launches]
    buffer = (ctypes.c_uint64 * ((sum(sizes) + _ALIGNMENT * len(sizes)) // _WORD + 1))()
    # The buffer as 64-bit words, for patching pointers. The closures hold this view, which keeps the buffer alive.
    words = memoryview(buffer).cast("B").cast("Q")
    origin = ctypes.addressof(buffer)

    maps: list[tuple[int, c_void_p, int, int]] = []
    configs: list[LaunchConfig] = []
    pointers, kernels = [], []
    start = origin
    for launch, size in zip(launches, sizes, strict=True):
        start += -start % _ALIGNMENT
        ctypes.memmove(start, byref(launch.parameters), size)
        pointers += [((start + at - origin) // _WORD, *address) for at, address in launch.addresses]
        for at, tensor_map in launch.maps:
            descriptor = c_void_p(start + at)
            driver.encode_map(descriptor, tensor_map)
            maps.append((len(maps), descriptor, *tensor_map.address))
        program = launch.program
        config = LaunchConfig((launch.grid, 1, 1), (program.threads, 1, 1), program.shared_bytes)
        if dependent and configs:
            config.attributes, config.attribute_count = ctypes.addressof(DEPENDENT_LAUNCH), 1
        configs.append(config)
        kernels.append((program.name, byref(config), functions[program], byref(c_void_p(start))))
        start += size

    # The driver reads the buffer during a launch, with the GIL released, so no other thread may patch it meanwhile.
    lock = threading.Lock()
    current_stream = stream_reader()
    get_context, replace_address, launch_kernel = driver.get_context, driver.replace_address, driver.launch
    own_context, thread_context, new_address = context.value, c_void_p(), c_void_p()
    thread_context_out = byref(thread_context)

    # What was last patched in. Each is None during its update, so that after a Ctrl+C the next call patches it again.
    last_stream: int | None = 0
    last_bases: list[int] | None = None
    last_map_bases: list[int | None] = [None] * len(maps)

    def launch_all(bases: list[int], stream: int) -> None:
        nonlocal last_stream, last_bases
        if stream != last_stream:
            last_stream = None
            for config in configs:
                config.stream = stream
            last_stream = stream
        if bases != last_bases:
            last_bases = None
            for word, slot, offset in pointers:
                base = bases[slot]
                words[word] = base and base + offset
            for number, descriptor, slot, offset in maps:
                base = bases[slot]
                if base != last_map_bases[number]:
                    last_map_bases[number] = None
                    new_address.value = base + offset
                    if status := replace_address(descriptor, new_address):
                        raise driver.error(status, f"cuTensorMapReplaceAddress to {base + offset:#x}")
                    last_map_bases[number] = base
            last_bases = bases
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
