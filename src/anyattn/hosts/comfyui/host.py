"""What the nodes ask of a running ComfyUI. Its modules are looked up, not imported, so the nodes load without it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn


def running_prompt() -> str | None:
    context = getattr(sys.modules.get("comfy_execution.utils"), "get_executing_context", None)
    return getattr(context(), "prompt_id", None) if context else None


def model_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `apply_model`, by name."""
    return (
        dict(zip(("x", "t", "c_concat", "c_crossattn", "control", "transformer_options"), args, strict=False)) | kwargs
    )


def step_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `calc_cond_batch`, by name."""
    return dict(zip(("model", "conds", "x_in", "timestep", "model_options"), args, strict=False)) | kwargs


def after_each_prompt(callback: Callable[[], None]) -> bool:
    """False if there is no queue. ComfyUI has no event for this, but it tells the queue of each prompt's end."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    queue: Any = getattr(server, "prompt_queue", None)
    if not hasattr(queue, "task_done"):
        return False
    if "anyattn_callbacks" not in vars(queue):
        queue.anyattn_callbacks, task_done = set(), queue.task_done

        def call_back_first(*args: Any, **kwargs: Any) -> Any:
            for each in queue.anyattn_callbacks:
                each()
            return task_done(*args, **kwargs)

        queue.task_done = call_back_first
    queue.anyattn_callbacks.add(callback)
    return True


def avoids_torchs_attention() -> bool:
    """Whether ComfyUI chose another attention when it started, as it does on a CPU or with xformers."""
    attention = sys.modules.get("comfy.ldm.modules.attention")
    return getattr(attention, "optimized_attention", None) is not getattr(attention, "attention_pytorch", None)


def sampler() -> Any:
    """The class of the KSampler node."""
    return sys.modules["nodes"].KSampler


def interruptions() -> tuple[type[BaseException], ...]:
    """What is raised when the user cancels."""
    management = sys.modules.get("comfy.model_management")
    return (management.InterruptProcessingException,) if management else ()


def raise_if_cancelled() -> None:
    if management := sys.modules.get("comfy.model_management"):
        management.throw_exception_if_processing_interrupted()


def free_the_gpu() -> None:
    if management := sys.modules.get("comfy.model_management"):
        management.unload_all_models()
        management.soft_empty_cache()


def own_attention(model: Any) -> list[str]:
    """The methods that a checkpoint names for its own blocks, in later releases. An override outranks them."""
    inner, patches = getattr(model, "model", None), getattr(model, "object_patches", None) or {}
    modules = [*(inner.modules() if isinstance(inner, nn.Module) else ()), *patches.values()]
    slots = [module for module in modules if type(module).__name__ == "ComfyAttention"]
    chosen = [slot for slot in slots if getattr(slot, "function", None) is not None]
    return sorted({str(getattr(slot, "method", None) or "unnamed") for slot in chosen})
