"""Parses the kernels' parameter structs from their CUDA header into ctypes structures, and fills them for a launch.

The header is the only definition, so Python and CUDA cannot disagree on a layout.
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anyattn._jit.launch import Address, Launch, TensorMap
from anyattn._jit.program import Program

MAP_BYTES = 128
MAP_ALIGNMENT = 64


class _MapBytes(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * (MAP_BYTES // 8)),)


# Each type with its alignment on the GPU. ctypes cannot align to more than 16 bytes, so all padding is explicit.
_Types = dict[str, tuple[Any, int]]
_BUILT_IN: _Types = {
    "int": (ctypes.c_int32, 4),
    "u32": (ctypes.c_uint32, 4),
    "i64": (ctypes.c_int64, 8),
    "float": (ctypes.c_float, 4),
    "TensorMap": (_MapBytes, MAP_ALIGNMENT),
}
_POINTER = (ctypes.c_void_p, 8)
_RANGES = {
    ctypes.c_int32: range(-(2**31), 2**31),
    ctypes.c_uint32: range(2**32),
    ctypes.c_int64: range(-(2**63), 2**63),
}
_FLOAT_OVERFLOW = 2.0**128 - 2.0**103  # the least number that rounds to infinity in fp32
_PADDING = "padding at "

_IGNORED = re.compile(r"^\s*(?:#pragma|#include).*|^\s*constexpr\b[^;]*;", re.MULTILINE)
_STRUCT = re.compile(r"struct\s+(\w+)\s*\{([^{}]*)\}\s*;")
_DECLARATION = re.compile(r"(?:const\s+)?(\w+)\b(.+)", re.DOTALL)
_DECLARATOR = re.compile(r"\s*(\*?)\s*(\w+)\s*")


@functools.cache
def structures(header: Path) -> dict[str, type[ctypes.Structure]]:
    """Reads structs of the form `struct Name { int a, b; const float* c; Earlier d; };`, and refuses anything else."""
    text = _IGNORED.sub("", re.sub(r"//.*", "", header.read_text(encoding="utf-8")))
    if rest := _STRUCT.sub("", text).strip():
        raise ValueError(f"{header.name} holds more than plain structs: {rest.splitlines()[0]!r}")
    types = dict(_BUILT_IN)
    for name, body in _STRUCT.findall(text):
        types[name] = _lay_out(name, _members(name, body, types))
    return {name: structure for name, (structure, _) in types.items() if name not in _BUILT_IN}


def make_launch(program: Program, grid: int, structure_type: type[ctypes.Structure], /, **fields: object) -> Launch:
    """A field's value is a number, an `Address`, a `TensorMap` or a nested struct's dict. None or no value is zero."""
    if not 0 <= grid < 2**31:
        raise ValueError(f"a launch of {program.name} cannot have {grid} blocks")
    parameters = structure_type()
    addresses: list[tuple[int, Address]] = []
    maps: list[tuple[int, TensorMap]] = []

    def fill(structure: ctypes.Structure, start: int, values: Mapping[str, Any]) -> None:
        owner = type(structure)
        layout = _layout(owner)
        for name, value in values.items():
            if name not in layout:
                raise TypeError(f"{owner.__name__} has no field {name!r}, only {', '.join(layout)}")
            if value is None:
                continue
            kind, offset = layout[name]
            if kind in _RANGES and hasattr(value, "__index__"):
                if operator.index(value) not in _RANGES[kind]:
                    raise OverflowError(f"{owner.__name__}.{name} cannot hold {value}")
                setattr(structure, name, value)
            elif kind is ctypes.c_float and isinstance(value, (int, float)):
                if _FLOAT_OVERFLOW <= abs(value) < math.inf:
                    raise OverflowError(f"{owner.__name__}.{name} cannot hold {value}")
                setattr(structure, name, value)
            elif kind is ctypes.c_void_p and isinstance(value, Address):
                addresses.append((start + offset, value))
            elif kind is _MapBytes and isinstance(value, TensorMap):
                maps.append((start + offset, value))
            elif kind is not _MapBytes and issubclass(kind, ctypes.Structure) and isinstance(value, dict):
                fill(getattr(structure, name), start + offset, value)
            else:
                raise TypeError(f"{owner.__name__}.{name}, a {kind.__name__}, cannot be {value!r}")

    fill(parameters, 0, fields)
    return Launch(program, grid, parameters, tuple(addresses), tuple(maps))


def _members(struct: str, body: str, types: _Types) -> _Types:
    members = {}
    for declaration in filter(None, map(str.strip, body.split(";"))):
        match = _DECLARATION.fullmatch(declaration)
        # As in C, a star belongs to one name only.
        for text in match[2].split(",") if match else [""]:
            declarator = _DECLARATOR.fullmatch(text)
            if not match or not declarator or not (declarator[1] or match[1] in types):
                raise ValueError(f"struct {struct} has a declaration that is not understood: {declaration!r}")
            members[declarator[2]] = _POINTER if declarator[1] else types[match[1]]
    if not members:
        raise ValueError(f"struct {struct} is empty")
    return members


def _lay_out(name: str, members: _Types) -> tuple[type[ctypes.Structure], int]:
    fields: list[tuple[str, Any]] = []
    size = 0

    def pad_to(alignment: int) -> int:
        if gap := -size % alignment:
            fields.append((f"{_PADDING}{size}", ctypes.c_uint8 * gap))
        return size + gap

    for member, (kind, alignment) in members.items():
        size = pad_to(alignment) + ctypes.sizeof(kind)
        fields.append((member, kind))
    widest = max(alignment for _, alignment in members.values())
    pad_to(widest)
    return type(name, (ctypes.Structure,), {"_fields_": fields}), widest


@functools.cache
def _layout(structure: type[ctypes.Structure]) -> dict[str, tuple[Any, int]]:
    """Each field's type and byte offset."""
    fields = (field for field in structure._fields_ if not field[0].startswith(_PADDING))
    return {field[0]: (field[1], getattr(structure, field[0]).offset) for field in fields}
