"""The few pictures of each result that a plot shows. The results themselves are too large to keep."""

from __future__ import annotations

import torch
from torch import Tensor

from anyattn.hosts._compare import results

_MOST, _LEAST_SIDE = 3, 8


class Album:
    def __init__(self) -> None:
        self.pages: list[Tensor | None] = []
        """For each row, uint8 (pictures, height, width, 3), or None."""
        self._span: tuple[float, float] | None = None

    def add(self, result: results.Result | None) -> None:
        """torch's comes first, and sets black and white for all."""
        found = next((frames for part in result or () if (frames := _frames(part)) is not None), None)
        if found is None:
            self.pages.append(None)
            return
        chosen = found[torch.linspace(0, len(found) - 1, min(len(found), _MOST)).round().long()]
        low, high = self._span = self._span or results.span(chosen)
        scaled = (chosen[..., :3].float() - low) * (255 / (high - low))
        self.pages.append(scaled.nan_to_num(0).clamp(0, 255).round().byte().expand(-1, -1, -1, 3))


def _frames(part: Tensor) -> Tensor | None:
    """A batch of pictures, or a batch's first video, as (frames, height, width, channels)."""
    if not 3 <= part.dim() <= 5 or not (part.is_floating_point() or part.dtype == torch.uint8):
        return None
    frames = part[0] if part.dim() == 5 else part[None] if part.dim() == 3 else part
    # Four channels in front are a latent, and (1, tokens, features) is a transformer's output.
    if frames.shape[3] not in (1, 3, 4):
        if frames.shape[1] == 3 or (frames.shape[1] == 1 and part.dim() == 4):
            frames = frames.movedim(1, 3)
        elif part.dim() == 5 and frames.shape[0] == 3:
            frames = frames.movedim(0, 3)
        else:
            return None
    return frames if min(frames.shape[1:3]) >= _LEAST_SIDE else None
