"""The calls that `anyattn verify` makes, and the error that each is allowed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn._spec.precisions import PRECISIONS
from anyattn.cli.accuracy import Errors, block_mask, causal_mask, reference
from anyattn.cli.inputs import Inputs, gaussians, generator, random_blocks
from anyattn.cli.shapes import Shape

_VARLEN_LENGTHS = (300, 1, 129, 470)
_LARGE = {"fp16": 3e3, "bf16": 3e6, "fp32": 3e6}
"""Input scales at which QK overflows fp16. For bf16 and fp32, the inputs themselves are out of fp16's range."""
_UNEVEN = ("outliers", "sink")
"""The cases with the structure of real activations, on which a lossy precision may have 1.5 times its error."""


@dataclass(frozen=True)
class Check:
    case: str
    precision: str
    shape: Shape
    tolerance: float | None = None


def pairs_of(precisions: Sequence[str], dtypes: Sequence[str]) -> list[tuple[str, str]]:
    """With 16-bit inputs, fp16 is the same as exact."""
    return [
        (precision, dtype) for precision in precisions for dtype in dtypes if precision != "fp16" or dtype == "fp32"
    ]


def checks_for(precisions: Sequence[str], dtypes: Sequence[str]) -> Iterator[Check]:
    """A sample of the combinations, since each precision, dtype, head dim and feature costs a compile.

    Every shape pools at least 256 rows and 32,768 elements, as the error limits assume.
    """
    pairs = pairs_of(precisions, dtypes)
    for index, (precision, dtype) in enumerate(pairs):
        head_dim = (64, 128)[index % 2]
        yield Check("plain", precision, Shape.of(2, 2, 512, head_dim, dtype))
        yield Check("causal", precision, Shape.of(1, 4, 601, head_dim, dtype, causal=True))
        yield Check("odd lengths", precision, Shape.of(1, 4, 333, head_dim, dtype, keys=1013, key_heads=2))
        yield Check("large values", precision, Shape.of(2, 2, 384, head_dim, dtype))
        if precision == "exact" or PRECISIONS[precision].bits == 8:
            yield from (Check(case, precision, Shape.of(1, 2, 256, head_dim, dtype, keys=1024)) for case in _UNEVEN)
    # Features are checked in the finest precision and the coarsest. fp4 shares too little code with the others to
    # represent them, so the coarsest of the others is checked too.
    others = [pair for pair in pairs if pair[0] != "fp4"]
    for precision, dtype in dict.fromkeys(pairs[:1] + others[-1:] + pairs[-1:]):
        yield Check("masked", precision, Shape.of(2, 2, 401, 128, dtype, keys=700))
        yield Check("packed", precision, Shape.of(1, 4, sum(_VARLEN_LENGTHS), 64, dtype))
        yield Check("decoding", precision, Shape.of(4, 16, 4, 128, dtype, keys=2500, key_heads=2))
        tile = 64 if (precision, dtype) == pairs[0] else 128
        yield Check("blocks", precision, Shape.of(1, 4, 333, 128, dtype, keys=1900, key_heads=2, tile=tile))


class PreparedCheck:
    """A check with its tensors."""

    def __init__(self, check: Check, device: torch.device) -> None:
        self.check = check
        self.inputs: Inputs = gaussians(check.shape, device)
        self.scale = check.shape.head_dim**-0.5
        self.blocks = random_blocks(check.shape, device)
        self.visible = _visible(check, device, self.blocks)
        if check.case == "large values":
            # The scale undoes the factor in the scores, so the limits for unit Gaussians still hold.
            factor = _LARGE[check.shape.dtype]
            self.scale /= factor**2
            for tensor in self.inputs:
                tensor.mul_(factor)
        elif check.case == "outliers":
            _add_outliers(*self.inputs[:2])
        elif check.case == "sink":
            _add_sink(*self.inputs, self.scale)

    def attend(self) -> torch.Tensor:
        shape, precision = self.check.shape, self.check.precision
        if self.check.case == "packed":
            query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in self.inputs)
            starts = torch.tensor([0, *accumulate(_VARLEN_LENGTHS)], dtype=torch.int32, device=query.device)
            longest = max(_VARLEN_LENGTHS)
            output = anyattn.varlen_attention(
                query, key, value, starts, starts, longest, longest, precision=precision, tolerance=0
            )
            return output.transpose(0, 1)[None]
        mask = self.visible if self.check.case == "masked" else None
        return anyattn.attention(
            *self.inputs,
            mask,
            is_causal=shape.causal,
            scale=self.scale,
            enable_gqa=shape.grouped,
            precision=precision,
            blocks=self.blocks,
            tolerance=0,  # whatever ANYATTN_TOLERANCE is
        )

    def errors_and_limit(self) -> tuple[Errors, float]:
        expected = reference(self.inputs, self.visible, self.scale)
        return Errors.of(self.attend(), expected), self._limit(expected)

    def _limit(self, expected: torch.Tensor) -> float:
        if self.check.precision != "exact":
            return PRECISIONS[self.check.precision].error_limit * (1.5 if self.check.case in _UNEVEN else 1)
        query, key, value = self.inputs
        # With repeated KV heads and an explicit mask, torch has a fused kernel for every dtype.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        theirs = scaled_dot_product_attention(query, key, value, self.visible, scale=self.scale)
        their_error = Errors.of(theirs, expected).relative_l2
        epsilon = torch.finfo(query.dtype).eps
        # If torch's own result is wrong or NaN, its error must not widen the limit.
        credible = their_error < max(epsilon, 1e-5)
        return max(2 * their_error if credible else 0, epsilon / 2, 3e-6)


def _add_outliers(query: torch.Tensor, key: torch.Tensor) -> None:
    """Channels that are large in Q alone or in K alone, and one massive key."""
    query[..., :2] += 40
    key[..., :2] /= 10
    query[..., 2:4] /= 30
    key[..., 2:4] *= 30
    query[..., 4] = 0.01
    key[..., 333, 4] = 1880


def _add_sink(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> None:
    """The first key scores 8 above the rest and has no value, so the faint weights make the whole output."""
    query[..., 0] = 4
    key[..., 0] = key[..., 0, :] = value[..., 0, :] = 0
    key[..., 0, 0] = 2 / scale


def _visible(check: Check, device: torch.device, blocks: anyattn.Blocks | None) -> torch.Tensor | None:
    queries, keys = check.shape.queries, check.shape.keys
    if blocks is not None:
        return block_mask(blocks, queries, keys)
    if check.case == "masked":
        # Tiles of each kind: wholly visible, mixed, and wholly hidden.
        visible = torch.rand(queries, keys, generator=generator(device), device=device) < 0.5
        visible[:, :256] = True
        visible[:, 512:] = False
        return visible
    if check.case == "packed":
        sequence = torch.repeat_interleave(torch.tensor(_VARLEN_LENGTHS)).to(device)
        return sequence[:, None] == sequence
    return causal_mask(queries, keys, device) if check.shape.causal else None
