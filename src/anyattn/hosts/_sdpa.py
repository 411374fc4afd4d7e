"""What stands in for `F.scaled_dot_product_attention`, for every call under `patch` or for some models' calls.

`torch.compile` traces all of this, and guards on `state` and `scope`. So they hold only what users set, never counts.
"""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from anyattn._core.torch_forms import is_causal_bias
from anyattn.hosts import _adaptive

SETTING = "setting"
"""In `scope`, for a model that follows the setting."""

_torch_attention = torch._C._nn.scaled_dot_product_attention
_OPAQUE_TO_THE_COMPILER = functional.multi_head_attention_forward.__code__


class _State:
    def __init__(self) -> None:
        self.patched = False
        self.tau: float | None = None


class _Scope(threading.local):
    def __init__(self) -> None:
        self.precision: str | None = None
        """That of the model which this thread is running, if one has been claimed."""
        self.tau: float | None = None
        """That model's, if it has one."""


state, scope = _State(), _Scope()
lock = threading.RLock()
_holders: set[object] = set()
_installed = ExitStack()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name, served by `anyattn.attention`."""
    precision = scope.precision
    if (precision is None and not state.patched) or (type(query) is not Tensor and _is_for_torch(query)):
        # torch would take a CausalBias's storage for a mask, as long as this function is in its place.
        if not is_causal_bias(attn_mask):
            return _torch_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        precision = "exact"
    precision = None if precision == SETTING else precision
    tau = state.tau if scope.tau is None else scope.tau
    return _adaptive.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision, tau)


def _is_for_torch(query: object) -> bool:
    # torch.fx passes proxies, and only torch's operator has rules for sharding.
    if not isinstance(query, Tensor) or type(query).__name__ == "DTensor":
        return True
    # Inductor keys its disk cache on a graph in which that function is one node. Were the node expanded into our
    # operator, the entry would be served to processes that never asked for a patch.
    return not is_dynamo_compiling() and _is_traced(query) and sys._getframe(2).f_code is _OPAQUE_TO_THE_COMPILER


def _is_traced(query: Tensor) -> bool:
    return type(query).__name__ in ("FakeTensor", "FunctionalTensor")


# TorchScript cannot compile ours, and gets torch's operator for it.
torch.jit._builtins._register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")


def hold(holder: object) -> None:
    """Keep the function in torch's place until `release`. The caller has `lock`."""
    if not _holders:
        replace(_installed, functional, "scaled_dot_product_attention", scaled_dot_product_attention)
        _keep_causal_bias_working()
    _holders.add(holder)


def release(holder: object) -> None:
    _holders.discard(holder)
    if not _holders:
        _installed.close()


def replace(undoing: ExitStack, owner: Any, name: str, ours: object) -> None:
    before = vars(owner)[name]

    def restore() -> None:
        # What another library has put on top stays. Ours, beneath it, then passes calls on to torch.
        if vars(owner)[name] is ours:
            setattr(owner, name, before)

    setattr(owner, name, ours)
    undoing.callback(restore)


def _keep_causal_bias_working() -> None:
    """For code that imported torch's function earlier, which a CausalBias would no longer recognise."""
    # Not imported for this, since that imports torch's compiler, which takes seconds.
    if (module := sys.modules.get("torch.nn.attention.bias")) is None:
        return
    before = module.CausalBias.__torch_function__.__func__

    def torch_function(cls: type, function: Any, *arguments: Any, **keywords: Any) -> Any:
        current = functional.scaled_dot_product_attention
        return before(cls, current if function is _torch_attention else function, *arguments, **keywords)

    replace(_installed, module.CausalBias, "__torch_function__", classmethod(torch_function))
