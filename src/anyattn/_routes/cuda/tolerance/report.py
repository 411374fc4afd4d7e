"""Reads the verdicts that a call with a tolerance leaves on the device, for an audit."""

from __future__ import annotations

import torch
from torch import Tensor

from anyattn._routes.cuda.tolerance.methods import Tolerance
from anyattn._spec.call import Call

VERDICT_BYTES = 32
"""`sizeof(Verdict)`."""


def figures_of(verdicts: Tensor, call: Call, tolerance: Tolerance) -> dict[str, Tensor]:
    """Scalars on the device, under the names of an audit's fields. "heads fp8" counts the heads in that precision."""
    if call.sequences is not None:
        verdicts = verdicts[1:-1]  # The first and last spans are the rows outside every sequence.
    kept, tiles = verdicts.view(torch.int64)[..., :2].unbind(-1)
    method = verdicts.view(torch.int32)[..., 4]
    error, worst_row = verdicts.view(torch.float32)[..., 6:].unbind(-1)
    figures = {"estimated_error": error.amax(), "worst_row": worst_row.amax()}
    if tolerance.skips_tiles:
        figures["tiles_kept"] = (kept / tiles).where(tiles > 0, 1).mean()
    for number, each in enumerate(tolerance.methods):
        name = f"heads {each.precision}"
        figures[name] = (method == number).sum() + figures.get(name, 0)
    return figures
