"""Where packed sequences lie: the `q_seqinfo` and `k_seqinfo` of xformers' block-diagonal masks."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Device = torch.device | str


@dataclasses.dataclass
class Sequences:
    seqstart: Tensor
    seqstart_py: list[int]
    max_seqlen: int
    min_seqlen: int
    seqlen: Tensor | None = None
    """The used tokens of each sequence, where they lie in slots of one size."""
    seqlen_py: list[int] | None = None

    @classmethod
    def from_seqlens(
        cls, seqlens: Iterable[int], *, device: Device | None = None, slot: int | None = None
    ) -> Sequences:
        lengths = [int(length) for length in seqlens]
        if any(length < 0 or (slot is not None and length > slot) for length in lengths):
            most = "" if slot is None else f" and at most kv_padding, {slot}"
            raise ValueError(f"the lengths are {lengths}; each must be at least 0{most}")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        starts = [0, *itertools.accumulate(lengths if slot is None else [slot] * len(lengths))]
        offsets = torch.tensor(starts, dtype=torch.int32, device=device)
        extremes = (max(lengths), min(lengths)) if lengths else (0, 0)
        if slot is None:
            return cls(offsets, starts, *extremes)
        return cls(offsets, starts, *extremes, offsets.new_tensor(lengths), lengths)

    def to(self, device: Device) -> Sequences:
        used = None if self.seqlen is None else self.seqlen.to(device)
        return dataclasses.replace(self, seqstart=self.seqstart.to(device), seqlen=used)

    def intervals(self) -> list[tuple[int, int]]:
        if self.seqlen_py is None:
            return list(itertools.pairwise(self.seqstart_py))
        return [(start, start + used) for start, used in zip(self.seqstart_py, self.seqlen_py, strict=False)]

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Splits (1, tokens, ...) into batches of `batch_sizes` sequences, or of one sequence each."""
        self.check("the tensor", x)
        counts = [1] * (len(self.seqstart_py) - 1) if batch_sizes is None else batch_sizes
        starts = [self.seqstart_py[first] for first in (0, *itertools.accumulate(counts))]
        pieces = x[0].split([stop - start for start, stop in itertools.pairwise(starts)])
        return [piece.unflatten(0, (count, len(piece) // count)) for piece, count in zip(pieces, counts, strict=True)]

    def check(self, name: str, tensor: Tensor) -> None:
        if tuple(tensor.shape[:2]) != (1, self.seqstart_py[-1]):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; for this mask it must be (1, {self.seqstart_py[-1]}, ...)"
            )
