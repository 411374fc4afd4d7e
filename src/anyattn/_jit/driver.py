"""The CUDA driver API through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p

from anyattn._jit.launch import TensorMap

_U32S, _U64S = POINTER(c_uint32), POINTER(c_uint64)
_ARGUMENTS: dict[str, list[type]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuModuleUnload": [c_void_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuTensorMapEncodeTiled": [c_void_p, c_int, c_uint32, c_void_p, _U64S, _U64S, _U32S, _U32S, *[c_int] * 4],
}

_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8
_TMA_RANK = 5
_TYPE_BY_ITEM_BYTES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType: unsigned integers, as TMA only copies bits
_SWIZZLE_BY_BOX_BYTES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_NO_INTERLEAVE, _L2_PROMOTION_128, _ZERO_FILL = 0, 2, 0
_UNIT_ELEMENT_STRIDES = (c_uint32 * _TMA_RANK)(*[1] * _TMA_RANK)
_PLACEHOLDER_ADDRESS = 1 << 32


class DriverError(RuntimeError):
    """The driver is missing, or refused a call."""


class DriverOutOfMemory(DriverError):
    """The driver refused a call for lack of memory."""


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


DEPENDENT_LAUNCH = (c_uint32 * 18)(6, 0, 1)
"""A CUlaunchAttribute that allows programmatic stream serialization."""


class Driver:
    def __init__(self, library_name: str) -> None:
        try:
            self._library = ctypes.CDLL(library_name)
            for name, arguments in _ARGUMENTS.items():
                getattr(self._library, name).argtypes = arguments
            # Each launch calls these, so they skip the conversions of `argtypes`, and their caller checks the status.
            # Give them ctypes objects only: a Python integer would be cut to 32 bits.
            self.get_context = self._library.cuCtxGetCurrent
            self.replace_address = self._library.cuTensorMapReplaceAddress
            self.launch = self._library.cuLaunchKernelEx
        except OSError as error:
            raise DriverError(f"the NVIDIA driver could not be loaded: {error}") from error
        except AttributeError as error:
            raise DriverError(f"the NVIDIA driver is too old for CUDA 12: {error}") from error
        self._call("cuInit", 0)

    def error(self, status: int, call: str) -> DriverError:
        name = c_char_p()
        self._library.cuGetErrorName(status, byref(name))
        kind = DriverOutOfMemory if status == _OUT_OF_MEMORY else DriverError
        return kind(f"{call} failed with {(name.value or b'an unknown error').decode()} ({status})")

    def version(self) -> int:
        """The newest CUDA that the driver runs, as 1000 times the major version plus 10 times the minor."""
        version = c_int()
        self._call("cuDriverGetVersion", byref(version))
        return version.value

    def primary_context(self, index: int) -> c_void_p:
        """The context that torch uses for this device. It is never released, since our modules live in it."""
        device, context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        return context

    @contextlib.contextmanager
    def inside(self, context: c_void_p) -> Iterator[None]:
        """Makes `context` current, then restores the thread's previous context and with it its current device."""
        self._call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def load_function(self, cubin: bytes, name: str, shared_bytes: int) -> c_void_p:
        """Loads a kernel into the current context. It is never unloaded, since a CUDA graph may launch it later."""
        module, function = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), cubin)
        try:
            self._call("cuModuleGetFunction", byref(function), module, name.encode())
            self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        except DriverError:
            # With lazy loading these two calls are where memory runs out, and each retry would leak a module.
            self._library.cuModuleUnload(module)
            raise
        return function

    def encode_map(self, destination: c_void_p, tensor_map: TensorMap) -> None:
        """Writes a `CUtensorMap` with a placeholder address, which `replace_address` must set before a launch."""
        _, item_bytes, shape, strides, box = tensor_map
        if not (
            len(shape) == len(strides) + 1 == len(box) == _TMA_RANK
            and item_bytes in _TYPE_BY_ITEM_BYTES
            and box[0] * item_bytes in _SWIZZLE_BY_BOX_BYTES
        ):
            raise DriverError(f"TMA cannot take {tensor_map}")
        status = self._library.cuTensorMapEncodeTiled(
            destination,
            _TYPE_BY_ITEM_BYTES[item_bytes],
            _TMA_RANK,
            _PLACEHOLDER_ADDRESS,
            (c_uint64 * _TMA_RANK)(*shape),
            (c_uint64 * (_TMA_RANK - 1))(*strides),
            (c_uint32 * _TMA_RANK)(*box),
            _UNIT_ELEMENT_STRIDES,
            _NO_INTERLEAVE,
            _SWIZZLE_BY_BOX_BYTES[box[0] * item_bytes],
            _L2_PROMOTION_128,
            _ZERO_FILL,
        )
        if status:
            raise self.error(status, f"cuTensorMapEncodeTiled of {tensor_map}")

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise self.error(status, name)


@functools.cache
def load() -> Driver:
    """The system's driver, or `DriverError`."""
    return Driver("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
