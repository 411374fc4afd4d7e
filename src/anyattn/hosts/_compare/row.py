"""What a comparison says of one option, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    name: str
    options: dict[str, Any]
    """The keywords of `patch`. torch's row has none."""
    seconds: float | None = None
    speedup: float | None = None
    attention_share: float | None = None
    """Of `seconds`."""
    peak_bytes: int | None = None
    """All that torch had allocated on the GPUs, weights included."""
    error: float | None = None
    """Relative L2, against torch's result. In torch's own row it is that between two runs."""
    psnr: float | None = None
    as_asked: float | None = None
    """The share of the attention scores that were computed as the option says."""
    tiles_kept: float | None = None
    """The share of the tiles that were computed, if any call could skip some."""
    notes: tuple[str, ...] = ()
    """Why attention did not run as asked, the largest share first, and whatever else qualifies the figures."""
    failure: str | None = None
    """The exception that `run` raised. The row then has no figures."""
