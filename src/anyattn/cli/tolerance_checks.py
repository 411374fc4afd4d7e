"""The calls with a tolerance that `anyattn verify` makes.

Dense, exact attention is within every tolerance. So a check also asks the audit what the call did.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

import anyattn
from anyattn._core.audit.ledger import Calls
from anyattn._spec.precisions import PRECISIONS
from anyattn.cli.accuracy import Errors, causal_mask, head_errors, reference
from anyattn.cli.checks import Check, pairs_of
from anyattn.cli.inputs import Inputs, inputs_for
from anyattn.cli.shapes import DEFAULT_TOLERANCE, Shape

SPARSE, PADDED, GAUSSIAN, CAUSAL = (f"tolerance, {case}" for case in ("sparse", "padded", "Gaussian", "causal"))

_MOST_KEPT = 0.5
"""Of two heads' tiles. If either head is dense, more are kept."""


def checks_for(precisions: Sequence[str], dtypes: Sequence[str]) -> Iterator[Check]:
    """In the coarsest precision, and the coarsest besides fp4, since a call compiles the finer ones too."""
    pairs = pairs_of(precisions, sorted(dtypes, key="bf16".__eq__))
    others = [pair for pair in pairs if pair[0] != "fp4"]
    for precision, dtype in dict.fromkeys(pairs[:1] + others[-1:] + pairs[-1:]):
        limit = PRECISIONS[precision].error_limit
        video, roomy = Shape.of(1, 2, 2500, 64, dtype, structured=True), max(limit, DEFAULT_TOLERANCE)
        yield Check(SPARSE, precision, video, roomy)
        if (precision, dtype) not in others[-1:] + pairs[-1:]:
            continue
        yield Check(PADDED, precision, video, roomy)
        # On Gaussians, 8 bits or fewer round more than this, so such a head has to take a finer precision.
        tight = limit / 2 or DEFAULT_TOLERANCE
        yield Check(GAUSSIAN, precision, Shape.of(1, 2, 1100, 64, dtype), tight)
        if precision != "exact":
            yield Check(CAUSAL, precision, Shape.of(1, 2, 601, 128, dtype, causal=True), tight)


class PreparedCheck:
    """A check with its tensors."""

    def __init__(self, check: Check, device: torch.device) -> None:
        self.check = check
        # Drawn on the CPU, so that every GPU has the same tiles to skip.
        query, key, value = (tensor.to(device) for tensor in inputs_for(check.shape, torch.device("cpu")))
        self.inputs: Inputs = query, key, value
        self.mask: torch.Tensor | None = None
        if check.case == PADDED:
            self.mask = torch.arange(check.shape.keys, device=device)[None] < check.shape.keys - 211
            # The padded keys look like the others, so a trace of one would show.
            value[:, :, ~self.mask[0]] = 1000
        elif check.case == CAUSAL:
            # An offset dwarfs the first head's rounding, so the heads need different precisions.
            value[:, 0] += 4

    def attend(self) -> torch.Tensor:
        check = self.check
        return anyattn.attention(
            *self.inputs, self.mask, is_causal=check.shape.causal, precision=check.precision, tolerance=check.tolerance
        )

    def worst_head_and_audit(self) -> tuple[Errors, Calls]:
        with anyattn.audit() as audit:
            output = self.attend()
        shape = self.check.shape
        visible = causal_mask(shape.queries, shape.keys, output.device) if shape.causal else self.mask
        expected = reference(self.inputs, visible)
        worst = int(head_errors(output, expected).argmax())  # A NaN counts as the largest.
        return Errors.of(output[0, worst], expected[0, worst]), audit.calls[-1]


def left_undone(check: Check, route: str, entry: Calls) -> str | None:
    """Why the call shows nothing of the kernels that the check is for, or None if it ran them."""
    if route == "torch":  # It is always dense and exact.
        return None
    if entry.route != route or not entry.heads:
        return f"the call ran on {entry.route} and did not sample its rows"
    kept = 1.0 if entry.tiles_kept is None else entry.tiles_kept
    if check.shape.structured and not kept <= _MOST_KEPT:
        return f"{kept:.0%} of the tiles were kept, and at most {_MOST_KEPT:.0%} are needed"
    if check.case != GAUSSIAN and not entry.heads.get(check.precision):
        return f"no head ran in {check.precision}"
    return None
