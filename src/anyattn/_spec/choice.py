"""The names of the routes, and a choice of route and precision."""

from __future__ import annotations

from dataclasses import dataclass

ROUTES = ("wgmma", "mma", "torch")


@dataclass(frozen=True)
class Choice:
    """Where a call runs, in which precision, and why. `explain` returns one.

    Example:
        >>> import torch, anyattn
        >>> query = torch.randn(1, 2, 64, 32)
        >>> choice = anyattn.explain(query, query, query)
        >>> isinstance(choice, anyattn.Choice), choice.route, choice.precision
        (True, 'torch', 'exact')
    """

    route: str
    precision: str
    reason: str
