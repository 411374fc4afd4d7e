"""anyattn for one model of diffusers, whatever the rest of the process does.

Every default processor ends in `F.scaled_dot_product_attention`, through the dispatcher or not. So that function is
replaced, and serves the calls that a thread makes while it is inside the model.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from anyattn._spec import settings
from anyattn._spec.precisions import PRECISIONS
from anyattn.hosts import _adaptive, _diffusers_streams, _sdpa

__all__ = ["apply"]

_CLAIMS = "_anyattn_claims"
_UNFUSED_PROCESSORS = ("AttnProcessor", "AttnAddedKVProcessor", "SlicedAttnProcessor", "SlicedAttnAddedKVProcessor")
_WITH_OWN_KERNEL = ("Kandinsky6SRAttnProcessor", "LTX2VideoVaeNeighborhoodNattenProcessor")
# This processor builds a `BlockMask` if the model is sparse, and relies on the user to select the flex backend.
_MAY_NEED_FLEX = "Kandinsky5AttnProcessor"


class _Claim:
    """The options of one call of `apply`. Each module keeps a list of the claims on it, and the latest wins."""

    def __init__(self, precision: str, tau: float | None, tolerance: float | None) -> None:
        self.precision = precision
        self.tau = tau
        self.tolerance = tolerance


class _Handle:
    def __init__(self, undoing: ExitStack) -> None:
        self._undoing = undoing

    def undo(self) -> None:
        """Give the model back its own attention. A second call does nothing."""
        with _sdpa.lock:
            self._undoing.close()


def apply(
    model: nn.Module, *, precision: str | None = None, tau: float | None = None, tolerance: float | None = None
) -> _Handle:
    """Send the attention of one model through anyattn, until the handle's `.undo()`.

    Args:
        model: A transformer, UNet or VAE, or any part of one.
        precision: The coarsest arithmetic allowed in this model. None follows the setting.
        tau: Approximate its unmasked self-attention of 12,288 tokens or more by `sparse.adaptive_attention`, with
            this threshold. None follows `patch`, and -inf is dense. A tolerance outranks it.
        tolerance: The relative error that each head may have, or 0 for off. In joint attention the prompt's tokens are
            never skipped. None follows the setting, unless `precision` is "exact".

    Raises:
        TypeError: `model` is not a `torch.nn.Module`, or another argument has the wrong type.
        ValueError: `precision` is not a precision's name, `tau` is NaN, or `tolerance` is not from 0 to below 1.
        RuntimeError: `strict` is set and some of the model's processors cannot use anyattn. Otherwise that warns.

    Example:
        With a pipeline, the model is `pipe.transformer` or `pipe.unet`.

        >>> import torch, anyattn
        >>> from diffusers.models.attention_processor import Attention
        >>> model = Attention(query_dim=128, heads=2, dim_head=64)
        >>> handle = anyattn.hosts.diffusers.apply(model, precision="fp8")
        >>> with torch.no_grad(), anyattn.audit() as audit:
        ...     output = model(torch.randn(1, 32, 128))
        >>> len(audit.calls)
        1
        >>> handle.undo()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module, such as pipe.transformer")
    if precision is not None:
        settings.check_one_of("precision", precision, PRECISIONS)
    tau = _adaptive.check_tau(tau)
    tolerance = None if tolerance is None else settings.check_tolerance(tolerance)
    model = getattr(model, "_orig_mod", model)  # What `torch.compile` wrapped.
    _warn_of_unreachable(model)

    claim = _Claim(precision or _sdpa.SETTING, tau, tolerance)
    with _sdpa.lock, ExitStack() as undoing:
        _sdpa.hold(claim)
        undoing.callback(_sdpa.release, claim)
        # Wrap every submodule: `decode`, a separately compiled block and checkpointing's recomputation all bypass the
        # model's own `forward`.
        for module in model.modules():
            if module is model or not type(module).__module__.startswith("torch."):
                _claim(module, claim, model)
                undoing.callback(_release, module, claim)
        return _Handle(undoing.pop_all())


def _claim(module: nn.Module, claim: _Claim, model: nn.Module) -> None:
    if _CLAIMS not in vars(module):
        claims = vars(module)[_CLAIMS] = _Claims(module, model)
        # A wrapper and not a forward hook: compiled models do not notice new hooks, and an interrupt would skip the
        # hook that restores `scope`.
        wrapper = functools.partial(_forward, claims.held, _diffusers_streams.layout_of(module), module.forward)
        claims.wrapper = vars(module)["forward"] = functools.update_wrapper(wrapper, module.forward)
    vars(module)[_CLAIMS].held.append(claim)


def _release(module: nn.Module, claim: _Claim) -> None:
    claims = vars(module)[_CLAIMS]
    claims.held.remove(claim)
    if claims.held:
        return
    del vars(module)[_CLAIMS]
    if claims.backend is not None:
        processor, before, ours = claims.backend
        if processor._attention_backend is ours:
            processor._attention_backend = before
    # If an offloading hook has wrapped ours since, ours stays beneath it and does nothing.
    if vars(module).get("forward") is claims.wrapper:
        del vars(module)["forward"]
        if claims.own_forward is not None:
            vars(module)["forward"] = claims.own_forward


class _Claims:
    """A module's claims, and what to restore when the last has gone."""

    def __init__(self, module: nn.Module, model: nn.Module) -> None:
        self.held: list[_Claim] = []
        self.own_forward = vars(module).get("forward")
        self.wrapper: object = None
        self.backend: tuple[Any, object, object] | None = None
        processor: Any = getattr(module, "processor", None)
        if _may_switch(processor, model):
            from diffusers.models.attention_dispatch import AttentionBackendName

            self.backend = processor, processor._attention_backend, AttentionBackendName.NATIVE
            processor._attention_backend = AttentionBackendName.NATIVE


def _may_switch(processor: Any, model: nn.Module) -> bool:
    if not hasattr(processor, "_attention_backend") or getattr(processor, "_parallel_config", None) is not None:
        return False
    # Without a backend of its own, it must stay free to follow a later `attention_backend("flex")` block.
    if type(processor).__name__ == _MAY_NEED_FLEX and processor._attention_backend is None:
        return False
    return not _needs_its_backend(processor, model)


def _needs_its_backend(processor: Any, model: nn.Module) -> bool:
    """Whether the native backend would refuse this processor's mask, or lose its window."""
    name, backend = type(processor).__name__, getattr(processor, "_attention_backend", None) or ""
    if "native" not in getattr(processor, "_SUPPORTED_BACKENDS", ("native",)):
        return True
    if backend == "flex":
        return name == _MAY_NEED_FLEX or getattr(type(processor), "_attention_backend", None) == "flex"
    # ACE-Step builds no window mask if its first layer uses flash, so its layers can only switch together.
    if name.startswith("AceStep") and backend.startswith("flash"):
        return not any(hasattr(module, "layers") for module in model.modules())
    return False


def _forward(
    claims: list[_Claim],
    layout: _diffusers_streams.Layout | None,
    forward: Callable[..., Any],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    if not claims:
        return forward(*arguments, **keywords)
    scope, claim = _sdpa.scope, claims[-1]
    precision, tau, tolerance = scope.precision, scope.tau, scope.tolerance
    streams = None
    if layout is not None and _needs_prompt(claim):
        streams = _diffusers_streams.find(layout, arguments, keywords)
    # Write to `scope` only if it changes: `torch.compile` refuses side effects inside a checkpoint.
    if streams is None and claim.precision == precision and claim.tau == tau and claim.tolerance == tolerance:
        return forward(*arguments, **keywords)
    outer_streams = scope.streams
    scope.precision, scope.tau, scope.tolerance = claim.precision, claim.tau, claim.tolerance
    if streams is not None:
        scope.streams = streams
    try:
        return forward(*arguments, **keywords)
    finally:
        scope.precision, scope.tau, scope.tolerance, scope.streams = precision, tau, tolerance, outer_streams


def _needs_prompt(claim: _Claim) -> bool:
    # Compiled code with gradients on may be inside a checkpoint. A call that needs them is dense anyway.
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        return False
    return _adaptive.has_tolerance(claim.tolerance, claim.precision)


def _warn_of_unreachable(model: nn.Module) -> None:
    reasons = []
    if names := sorted(set(_unreachable(model))):
        reasons.append(
            f"this model's {', '.join(names)} will not use anyattn, since it does not call torch's "
            "scaled_dot_product_attention; switch to the default processor and the native backend"
        )
    if names := sorted(set(_left_alone(model))):
        reasons.append(f"this model's {', '.join(names)} will not use anyattn, since it needs the backend that it has")
    if reason := "; and ".join(reasons):
        if settings.current.strict:
            raise RuntimeError(f"anyattn would warn, and strict is set: {reason}")
        warnings.warn(f"anyattn: {reason}", RuntimeWarning, stacklevel=3)


def _left_alone(model: nn.Module) -> Iterator[str]:
    for module in model.modules():
        processor = getattr(module, "processor", None)
        if type(processor).__name__ in _WITH_OWN_KERNEL or _needs_its_backend(processor, model):
            yield type(processor).__name__


def _unreachable(model: nn.Module) -> Iterator[str]:
    for module in model.modules():
        processor: Any = getattr(module, "processor", None)
        name = type(processor).__name__
        if name in _UNFUSED_PROCESSORS or "XFormers" in name:
            yield name
        # Its backend is left alone, since ring attention needs an LSE, which the native backend does not return.
        elif getattr(processor, "_parallel_config", None) and processor._attention_backend not in (None, "native"):
            yield f"context-parallel {name}"
