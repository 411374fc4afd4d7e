"""The steps around sparse attention. Each has a kernel, a form in plain torch, and a small case to compare them on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from anyattn._routes.sparse_ops import plans, specimens, torch_forms
from anyattn._routes.sparse_ops.plans import Plan, refusal

__all__ = ["JOIN", "SELECT_ABOVE", "SELECT_TOP", "TILE", "UNTILE", "Plan", "Step", "refusal"]


@dataclass(frozen=True, eq=False)
class Step:
    by_torch: Callable[..., list[torch.Tensor]]
    """Takes tensors by position and options by name, and defines the step."""
    plan: Callable[..., Plan]
    """Takes the same, with a `Layout` for each tensor."""
    specimen: Callable[[specimens.Maker], specimens.Specimen]


TILE = Step(torch_forms.tile, plans.tile, specimens.tile)
UNTILE = Step(torch_forms.untile, plans.untile, specimens.untile)
JOIN = Step(torch_forms.join, plans.join, specimens.join)
SELECT_TOP = Step(torch_forms.select_top, plans.select_top, specimens.select_top)
SELECT_ABOVE = Step(torch_forms.select_above, plans.select_above, specimens.select_above)
