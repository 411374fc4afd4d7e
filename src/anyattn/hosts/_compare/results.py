"""What `run` returns, as tensors, and how far two such results lie apart."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Result = list[Tensor]
"""A copy on the CPU of each part, such as a video and its sound."""

_CHUNK = 2**22  # A whole video in float64 would take gigabytes.


class Distance(NamedTuple):
    error: float
    psnr: float


def read(returned: object) -> Result:
    parts = [part for part in _parts(returned) if part.numel()]
    if not parts:
        raise TypeError(
            f"run returned {'None' if returned is None else f'a {type(returned).__name__}'}, which holds no numbers to "
            "compare; it must return tensors, arrays or PIL images, or a list, dict or output object of them"
        )
    return parts


def _parts(value: Any) -> Iterator[Tensor]:
    """Whatever else an output object holds, such as flags or a cache, is passed over."""
    numpy, image = sys.modules.get("numpy"), sys.modules.get("PIL.Image")
    if isinstance(value, Tensor):
        for part in value.unbind() if value.is_nested else [value]:
            copy = part.detach().to("cpu", copy=True).to_dense()
            yield torch.view_as_real(copy.resolve_conj()) if copy.is_complex() else copy
    elif numpy and isinstance(value, (numpy.ndarray, numpy.number)) and value.dtype.kind in "biufc":
        yield from _parts(torch.from_numpy(numpy.array(value, order="C")))
    elif image and isinstance(value, image.Image):
        yield _pixels(value)
    elif isinstance(value, float):
        yield torch.tensor(value, dtype=torch.float64)
    elif isinstance(value, Mapping):
        yield from _parts(tuple(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _parts(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))
    elif isinstance(value, (list, tuple)):
        parts = [part for item in value for part in _parts(item)]
        # A list of like items is one batch or one video.
        alike = isinstance(value, list) and len(parts) == len(value) and len({(p.shape, p.dtype) for p in parts}) == 1
        yield from [torch.stack(parts)] if alike else parts


def _pixels(image: Any) -> Tensor:
    """(height, width, channels). Depth maps have more than 8 bits, which a conversion to RGB would clip."""
    deep = image.mode.startswith(("I", "F"))
    image = image.convert("F" if deep else "RGBA" if image.mode == "RGBA" else "RGB")
    flat = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.float32 if deep else torch.uint8)
    return flat.view(image.height, image.width, -1)


def distance(found: Result, reference: Result) -> Distance | None:
    """That of the worst part, so that a large part cannot hide a small one. None if the shapes differ."""
    if [part.shape for part in found] != [part.shape for part in reference]:
        return None
    errors, psnrs = zip(*map(_distance, found, reference), strict=True)
    return Distance(math.nan, math.nan) if any(map(math.isnan, errors)) else Distance(max(errors), min(psnrs))


def _distance(found: Tensor, reference: Tensor) -> Distance:
    squares = signal = 0.0
    for one, other in zip(found.flatten().split(_CHUNK), reference.flatten().split(_CHUNK), strict=True):
        got, want = one.double(), other.double()
        # A masked logit is -inf in both.
        squares += float((got - want).where(got != want, 0).square().sum())
        signal += float(want.nan_to_num(0, 0, 0).square().sum())
    if not math.isfinite(squares):
        return Distance(math.nan, math.nan)
    if squares == 0:
        return Distance(0.0, math.inf)
    low, high = span(reference)
    psnr = 10 * math.log10((high - low) ** 2 * reference.numel() / squares)
    return Distance(math.sqrt(squares / signal) if signal else math.inf, psnr)


def span(part: Tensor) -> tuple[float, float]:
    """Black and white: the usual ones of a picture, or else the least and the greatest value."""
    if part.dtype == torch.uint8:
        return 0, 255
    chunks = (chunk.double().nan_to_num(0, 0, 0) for chunk in part.flatten().split(_CHUNK))
    ends = [float(end) for chunk in chunks for end in chunk.aminmax()]
    low, high = min(ends), max(ends)
    if low >= 0 and high <= 1:
        return 0, 1
    return (low, high) if low < high else (0, abs(high))
