"""torch's private names, and the questions about its state that need them.

Any release may drop such a name, so each has a substitute that is slower, or is None.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))

_Function = TypeVar("_Function", bound=Callable[..., Any])


def find(path: str, substitute: Any = None) -> Any:
    """`torch.<path>`, or the substitute if this torch lacks it."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return substitute


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler. That takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class _DualLevelProbe:
    @property
    def _current_level(self) -> int:
        try:
            forward_ad.make_dual(torch.zeros(()), torch.zeros(()))
        except (RuntimeError, NameError):
            return -1
        return 0


_tracing_state = find("_C._get_tracing_state", lambda: None)
_transforms = find("_C._functorch.get_interpreter_stack", lambda: None)

sdpa: Callable[..., torch.Tensor] = find("_C._nn.scaled_dot_product_attention") or (
    torch.ops.aten.scaled_dot_product_attention
)
"""What `F.scaled_dot_product_attention` is until someone patches it."""
fused_sdp_choice: Callable[..., int] | None = find("_fused_sdp_choice")
is_flash_enabled: Callable[[], bool] = find("_C._get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
is_cudnn_enabled: Callable[[], bool] = find("_C._get_cudnn_sdp_enabled", torch.backends.cuda.cudnn_sdp_enabled)
is_efficient_enabled: Callable[[], bool] = find(
    "_C._get_mem_efficient_sdp_enabled", torch.backends.cuda.mem_efficient_sdp_enabled
)

# Without this count every call is taken to be traced, and goes through its custom op.
dispatch_modes: Callable[[], int] = find("_C._len_torch_dispatch_stack", lambda: 1)
active_dispatch_modes: Callable[[], list[Any]] = find("utils._python_dispatch._get_current_dispatch_mode_stack", list)
is_jit_tracing: Callable[[], bool] = find("_C._is_tracing", lambda: _tracing_state() is not None)
is_any_autocast_enabled: Callable[[], bool] = find("_C._is_any_autocast_enabled", lambda: True)
is_forward_grad_enabled: Callable[[], bool] = find("_C._is_fwd_grad_enabled", lambda: False)
forward_grad_mode: Callable[[bool], contextlib.AbstractContextManager[Any]] = find(
    "autograd.forward_ad._set_fwd_grad_enabled", contextlib.nullcontext
)
are_transforms_active: Callable[[], bool] = find("_C._are_functorch_transforms_active", lambda: bool(_transforms()))
dual: Any = forward_ad if hasattr(forward_ad, "_current_level") else _DualLevelProbe()
"""Its `_current_level` is 0 or more during forward-mode differentiation, that of `torch.func.jvp` included."""

below_autograd: Callable[[], contextlib.AbstractContextManager[Any]] = find(
    "_C._AutoDispatchBelowAutograd", find("_C._AutoDispatchBelowADInplaceOrView")
)
is_legacy_batched: Callable[[torch.Tensor], bool] = find("_C._functorch.is_legacy_batchedtensor", lambda _: False)
flash_forward = find("ops.aten._scaled_dot_product_flash_attention")
efficient_forward = find("ops.aten._efficient_attention_forward")
efficient_backward = find("ops.aten._efficient_attention_backward")
make_wrapper_subclass = find("Tensor._make_wrapper_subclass")
tensor_guards: Callable[..., Any] | None = find("_C._dynamo.guards.TensorGuards")
register_jit_builtin: Callable[[object, str], None] = find("jit._builtins._register_builtin", lambda *_: None)
when_cuda_starts: Callable[[Callable[[], None]], None] = find("cuda._lazy_call", lambda _: None)
"""Calls a function once torch has initialized CUDA, or at once if it has."""


def stream_reader() -> Callable[[int], int]:
    """From a device's index to the handle of its current stream. The private way takes 0.2 us, and the public one 4."""
    reader: Callable[[int], int] = find(
        "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
    )
    return reader


def dispatch_keys_after(key: str) -> Any:
    """It has no substitute, and raises AttributeError."""
    return torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, key))


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """`torch.compiler.disable`, which would import the compiler. It has no substitute, and raises AttributeError."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


@constant_when_compiled
def is_forward_mode() -> bool:
    return bool(dual._current_level >= 0)


@constant_when_compiled
def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Only torch's own operators follow those."""
    return dual._current_level >= 0 or are_transforms_active()


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether a call must be a custom op: a tracer is at work, or a tensor is meta or a subclass, as fake ones are."""
    if is_dynamo_compiling() or dispatch_modes() or is_jit_tracing():
        return True
    return any(tensor is not None and (tensor.is_meta or type(tensor) not in PLAIN_TENSORS) for tensor in tensors)


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def is_functionalizing() -> bool:
    """`torch.func.functionalize` cannot call an autograd function."""
    return any(transform.key().name == "Functionalize" for transform in _transforms() or ())


def requires_grad(tensor: torch.Tensor) -> bool:
    """At any level of `torch.func`, whose wrappers speak only for their own."""
    if tensor.requires_grad or not tensor.is_floating_point() or not are_transforms_active():
        return tensor.requires_grad
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return inner is not tensor and requires_grad(inner)


def with_autograd() -> contextlib.AbstractContextManager[Any]:
    """Turns autograd on inside a custom op, where the dispatcher has turned it off. Leaving inference mode does so."""
    return torch.inference_mode(False)


def is_inside_autograd_function() -> bool:
    """Its forward pass switches forward gradients off, as otherwise only inference mode does."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())
