"""Stands in for the driver's cuTensorMapEncodeTiled, with its limits."""

from __future__ import annotations

import struct

from anyattn._jit.launch import TensorMap

from .errors import EmulationError

_LAYOUT = struct.Struct("=4sIQ5Q4Q5I")  # `Map` in runtime/tma.cpp


def encode(tensor_map: TensorMap, address: int) -> bytes:
    _, item_bytes, shape, strides, box = tensor_map
    if (len(shape), len(strides), len(box)) != (5, 4, 5):
        raise EmulationError(f"a tensor map has five dimensions and four strides: {tensor_map}")
    rules = {
        "an address that is a multiple of 16": address % 16 == 0 and 0 < address < 2**57,
        "items of 1, 2, 4 or 8 bytes": item_bytes in (1, 2, 4, 8),
        "a shape of 1 to 2^32 in each dimension": all(1 <= extent <= 2**32 for extent in shape),
        "strides that are multiples of 16": all(stride % 16 == 0 for stride in strides),
        "strides from 0 to below 2^40": all(0 <= stride < 2**40 for stride in strides),
        "a box of 1 to 256 in each dimension": all(1 <= extent <= 256 for extent in box),
        "a box that is 32, 64 or 128 bytes wide": box[0] * item_bytes in (32, 64, 128),
    }
    for rule, holds in rules.items():
        if not holds:
            raise EmulationError(f"a tensor map needs {rule}: {tensor_map} at {address:#x}")
    return _LAYOUT.pack(b"TMAP", item_bytes, address, *shape, *strides, *box)
