"""The names of routes and precisions, and a choice among them."""

from __future__ import annotations

from dataclasses import dataclass

ROUTES = ("wgmma", "mma", "torch")

PRECISIONS = ("exact", "fp16", "int8", "fp8", "fp4")
"""From the finest to the coarsest."""

ERROR_LIMITS = {"fp16": 0.001, "int8": 0.013, "fp8": 0.041, "fp4": 0.21}
"""Relative L2 error on unit Gaussians. That of `fp16` is for fp32 inputs; 16-bit inputs run exact."""


@dataclass(frozen=True)
class Choice:
    """Where a call runs, in which precision, and why."""

    route: str
    precision: str
    reason: str
