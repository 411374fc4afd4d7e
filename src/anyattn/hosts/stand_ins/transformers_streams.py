"""Orders the CUDA streams of transformers' continuous batching.

It fills its inputs on the current stream, and then uses them on streams of its own that do not wait for that one. On a
busy GPU they overtake it, and the tokens are wrong. The stand-in is what makes transformers choose the asynchronous
and paged steps in which that happens, so it must also make them safe.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

_FILL_INPUTS = {"ContinuousBatchingIOs": ("get_model_kwargs",), "ContinuousBatchingAsyncIOs": ("__init__", "reset")}
"""The methods that may return while the current stream still writes the inputs."""


def mend(input_outputs: ModuleType) -> None:
    for class_name, names in _FILL_INPUTS.items():
        owner = getattr(input_outputs, class_name, None)
        for name in names if owner else ():
            method = vars(owner).get(name)
            if method and not hasattr(method, "orders_streams"):
                setattr(owner, name, _then_wait(method))


def _then_wait(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def ordered(self: object, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        for stream in (getattr(self, "h2d_stream", None), getattr(self, "compute_stream", None)):
            if isinstance(stream, torch.cuda.Stream):
                stream.wait_stream(torch.cuda.current_stream(stream.device))
        return result

    vars(ordered)["orders_streams"] = True
    return ordered
