"""The replacement for `F.scaled_dot_product_attention`. It serves every call under `patch`, or else one model's calls.

`torch.compile` traces this code and guards on `state` and `scope`. So they hold only what users set: a counter there
would cause recompiles.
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

import anyattn._compat as _compat
from anyattn._core.args.sdpa_forms import is_causal_bias
from anyattn._routes.fallback import sdpa_backends
from anyattn._spec import settings
from anyattn.hosts import _adaptive, _prompt

SETTING = "setting"
"""The value of `scope.precision` for a model that follows the process-wide setting."""

_torch_attention = _compat.sdpa
# torch's math backend saves the score matrix of every layer, so larger calls stay with anyattn and linear memory.
_MOST_SCORES_IN_MATH = 2**26
_OPAQUE_TO_THE_COMPILER = functional.multi_head_attention_forward.__code__


class _State:
    def __init__(self) -> None:
        self.patched = False
        self.tau: float | None = None


class _Scope(threading.local):
    def __init__(self) -> None:
        self.precision: str | None = None
        """The precision of the model that this thread is running, or None outside the models given to `apply`."""
        self.tau: float | None = None
        """That model's `tau`, if it has one."""
        self.tolerance: float | None = None
        """That model's `tolerance`, if it has one."""
        self.streams: _prompt.Streams | None = None
        """Under a tolerance, those of the innermost module that was given an image and a prompt."""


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
    precision, tolerance = scope.precision, scope.tolerance
    if (precision is None and not state.patched) or (type(query) is not Tensor and _is_for_torch(query)):
        # A CausalBias stays with anyattn. It dispatches only on whatever is in `F.scaled_dot_product_attention`, so
        # torch's original would read its storage as a mask.
        if not is_causal_bias(attn_mask):
            return _torch_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        precision, tolerance = "exact", None
    elif (dropout_p or _asks_for_derivatives(is_dynamo_compiling())) and _is_for_math(
        query, key, value, attn_mask, dropout_p, is_causal, enable_gqa
    ):
        return _torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and type(attn_mask) is Tensor and attn_mask.dim() < 2:
        attn_mask = torch.atleast_2d(attn_mask)  # torch accepts 0-d and 1-d masks with dropout or on a GPU.
    precision = None if precision == SETTING else precision
    tau = state.tau if scope.tau is None else scope.tau
    dense_tokens = None if scope.streams is None else _prompt.in_streams(scope.streams, query, key)
    return _adaptive.attend(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision, tau, tolerance, dense_tokens
    )


@_compat.constant_when_compiled
def _asks_for_derivatives(compiling: bool, tangents_count: bool = True) -> bool:
    """Whether the caller seems to want higher or forward-mode derivatives, all of which torch's math backend has.

    The signs are forward-mode AD, `torch.func` inside `torch.compile`, and math being the only backend enabled.
    """
    if (_compat.dual._current_level >= 0 and tangents_count) or (compiling and _compat.are_transforms_active()):
        return True
    if _compat.is_flash_enabled() or _compat.is_efficient_enabled() or _compat.is_cudnn_enabled():
        return False
    return bool(torch.backends.cuda.math_sdp_enabled())


def _is_for_math(query: Any, key: Any, value: Any, mask: Any, dropout_p: Any, is_causal: Any, enable_gqa: Any) -> bool:
    """Whether a call that has dropout or asks for derivatives should go to torch's math backend."""
    # The math backend refuses a mask together with `is_causal`, and a forced route must not be bypassed.
    if (mask is not None and (is_causal or is_causal_bias(mask))) or settings.read().route not in (None, "torch"):
        return False
    if is_dynamo_compiling():
        return _asks_for_derivatives(True)
    if not dropout_p:
        return True
    # With one seed, a call must drop the same weights whether or not it has a tangent or needs a gradient. So the
    # choice below depends on neither.
    tensors = [tensor for tensor in (query, key, value, mask) if tensor is not None]
    if not all(isinstance(tensor, Tensor) and tensor.is_cuda and not tensor.is_nested for tensor in tensors):
        return _asks_for_derivatives(False, tangents_count=False)
    if _asks_for_derivatives(False):
        return True
    # If torch itself would use math, keep that: anyattn would adapt the call to a fused kernel, whose dropout mask
    # cannot be regenerated for second derivatives.
    if not _compat.is_transformed() and sdpa_backends.chosen(query, key, value, mask, dropout_p, is_causal, enable_gqa):
        return False
    return bool(query.shape[:-1].numel() * key.shape[-2:-1].numel() <= _MOST_SCORES_IN_MATH)


def _is_for_torch(query: object) -> bool:
    # torch.fx passes proxies, and only torch's own operator has DTensor's sharding rules.
    if not isinstance(query, Tensor) or type(query).__name__ == "DTensor":
        return True
    # Inductor keys its disk cache on a graph in which `multi_head_attention_forward` is one node. If that node
    # expanded into anyattn's operator, the cached entry would be served to processes that never asked for a patch.
    return not is_dynamo_compiling() and _is_traced(query) and sys._getframe(2).f_code is _OPAQUE_TO_THE_COMPILER


def _is_traced(query: Tensor) -> bool:
    return type(query).__name__ in ("FakeTensor", "FunctionalTensor")


# TorchScript cannot compile this function, so scripted code gets torch's operator in its place.
_compat.register_jit_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")


def hold(holder: object) -> None:
    """Keeps the replacement installed until every holder has called `release`. The caller must hold `lock`."""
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
        # If another library has patched on top, its patch stays. Ours, beneath it, then passes calls on to torch.
        if vars(owner)[name] is ours:
            setattr(owner, name, before)

    setattr(owner, name, ours)
    undoing.callback(restore)


def _keep_causal_bias_working() -> None:
    """Makes a CausalBias recognise torch's original function, which code may have imported before the patch."""
    # Only if it is already loaded: importing it loads torch's compiler, which takes seconds.
    if (module := sys.modules.get("torch.nn.attention.bias")) is None:
        return
    before = module.CausalBias.__torch_function__.__func__

    def torch_function(cls: type, function: Any, *arguments: Any, **keywords: Any) -> Any:
        current = functional.scaled_dot_product_attention
        return before(cls, current if function is _torch_attention else function, *arguments, **keywords)

    replace(_installed, module.CausalBias, "__torch_function__", classmethod(torch_function))
