"""Measures a forward and a backward pass together, against the floors that anyattn aims to keep on Hopper.

    python benchmarks/training.py               all of them
    python benchmarks/training.py packed t5     those whose names contain any of these words

A speed-up is the rival's time over ours. The options, the table and the exit status are those of targets.py.
docs/performance.md says which floors are missed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from targets import (
    MEDIUM,
    MEDIUM_CAUSAL,
    SPARSE_128,
    Case,
    Context,
    Mask,
    additive,
    at_least,
    at_most,
    key_padding,
    main,
    random_bool,
)
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn._spec.precisions import PRECISIONS
from anyattn.cli import accuracy, display, flex, inputs, rivals, timing
from anyattn.cli.shapes import PRESETS, Shape


def training_speedup(context: Context, shape: Shape, mask: Mask | None = None, flash: bool = False) -> Case:
    """The rival is torch, its FlashAttention 2 backend, or for tiles FlexAttention."""
    leaves = tuple(tensor.detach().requires_grad_() for tensor in context.tensors(shape))
    upstream, blocks = context.tensors(shape)[2].flip(2), context.blocks(shape)
    attn_mask = mask and mask(context.fit(shape), context.device)
    ours = partial(anyattn.attention, *leaves, attn_mask, is_causal=shape.causal, precision="exact", blocks=blocks)
    if blocks is not None and context.on_gpu:
        name, rival = "Flex", flex.rival(leaves, blocks)
    elif flash:
        name, rival = "FA2", partial(rivals.torch_flash_attention, leaves, shape.causal)
    else:
        if blocks is not None:  # FlexAttention has no backward pass on the CPU.
            kept = inputs.tile_mask(blocks, leaves[1].shape[2] // blocks.size)
            attn_mask = kept.repeat_interleave(blocks.size, 2).repeat_interleave(blocks.size, 3)
        name, rival = "torch", partial(scaled_dot_product_attention, *leaves, attn_mask, is_causal=shape.causal)

    step = partial(_step, leaves=leaves, upstream=upstream)

    def measure() -> tuple[float, str]:
        our_ms, rival_ms = context.times(partial(step, ours), partial(step, rival))
        # By convention a backward pass counts as five products, and a forward pass as two.
        tflops = 3.5 * context.fit(shape).operations / our_ms / 1e9
        pairs = zip(step(ours), step(rival), strict=True)
        errors = [accuracy.Errors.of(got, want.double()).relative_l2 for got, want in pairs]
        detail = f"{our_ms:.3f} ms ({tflops:.0f} TFLOPS), {name} {rival_ms:.3f}"
        detail += f", gradients {display.percent(max(errors))} apart"
        if not all(error <= torch.finfo(upstream.dtype).eps for error in errors):
            raise RuntimeError(f"wrong result: {detail}")
        return rival_ms / our_ms, detail

    return Case([ours, partial(step, ours)], measure)


def packed_speedup(context: Context, head_dim: int, dropout_p: float = 0.0, dtype: str = "bf16") -> Case:
    """Eight causal sequences of 1,024 tokens. The rival is torch on the same tensors as a batch."""
    batch = context.tensors(Shape.of(8, 8, 1024, head_dim, dtype))
    (leaves, offsets), (sequences, _, length, _) = _packed(batch), batch[0].shape
    keywords = {"dropout_p": dropout_p, "is_causal": True}
    ours = partial(anyattn.varlen_attention, *leaves, *offsets, **keywords)

    def as_batch(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().unflatten(0, (sequences, length)).transpose(1, 2)

    upstream, batch_leaves = leaves[2].detach().flip(0), [as_batch(leaf).requires_grad_() for leaf in leaves]
    rival = partial(scaled_dot_product_attention, *batch_leaves, **keywords)
    steps = (partial(_step, ours, leaves, upstream), partial(_step, rival, batch_leaves, as_batch(upstream)))

    def measure() -> tuple[float, str]:
        pairs = zip(*(step() for step in steps), strict=True)
        error = max(accuracy.Errors.of(as_batch(got), want.double()).relative_l2 for got, want in pairs)
        if not dropout_p and not error <= max(torch.finfo(upstream.dtype).eps, 1e-4):
            raise RuntimeError(f"wrong result: gradients {display.percent(error)} apart")
        return _short_speedup(context, *steps)

    return Case([ours, steps[0]], measure)


def packed_growth(context: Context) -> Case:
    """The time of a token among 32,768 over that of one among 4,096, in fp32 sequences of 128."""

    def step_for(sequences: int) -> partial[object]:
        batch = context.tensors(Shape.of(sequences if context.on_gpu else sequences // 16, 8, 128, 64, "fp32"))
        leaves, offsets = _packed(batch)
        ours = partial(anyattn.varlen_attention, *leaves, *offsets, is_causal=True)
        return partial(_step, ours, leaves, leaves[2].detach())

    def measure() -> tuple[float, str]:
        long_ms, short_ms = context.times(step_for(256), step_for(32))
        return long_ms / short_ms / 8, f"{long_ms:.3f} ms and {short_ms:.3f}"

    return Case([], measure)


def t5_speedup(context: Context) -> Case:
    """With a learnt bias and dropout."""
    query, _, value = tensors = context.tensors(Shape.of(16, 12, 512, 64))
    bias = torch.randn(1, *query.shape[1:3], query.shape[2], device=context.device, dtype=query.dtype)
    leaves, upstream = [tensor.detach().requires_grad_() for tensor in (*tensors, bias)], value.flip(2)
    ours, rival = (partial(attend, *leaves, 0.1) for attend in (anyattn.attention, scaled_dot_product_attention))

    def measure() -> tuple[float, str]:
        return _short_speedup(context, *(partial(_step, each, leaves, upstream) for each in (ours, rival)))

    return Case([ours], measure)


def qat_speedup(context: Context, shape: Shape) -> Case:
    """The rival is torch's exact attention."""
    leaves = tuple(tensor.detach().requires_grad_() for tensor in context.tensors(shape))
    upstream = context.tensors(shape)[2].flip(2)

    def step(forward: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        output = forward(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, upstream)

    ours, rival = partial(step, anyattn.qat_attention), partial(step, scaled_dot_product_attention)

    def measure() -> tuple[float, str]:
        our_ms, rival_ms = context.times(ours, rival)
        errors = [accuracy.Errors.of(got, want.double()).relative_l2 for got, want in zip(ours(), rival(), strict=True)]
        detail = f"{our_ms:.3f} ms, torch {rival_ms:.3f}, results and gradients {display.percent(max(errors))} apart"
        # The gradients for queries and keys pass through more roundings than the output.
        if not all(error <= 1.25 * PRECISIONS["fp4"].error_limit for error in errors):
            raise RuntimeError(f"wrong result: {detail}")
        return rival_ms / our_ms, detail

    return Case([ours], measure)


def _short_speedup(context: Context, ours: timing.Work, rival: timing.Work) -> tuple[float, str]:
    """Waking autograd's thread can take half as long as so short a step, and a model pays for that once for all layers.

    So the text also has the figure with the backward pass on the calling thread.
    """
    our_ms, rival_ms = context.times(ours, rival)
    with torch.autograd.set_multithreading_enabled(False):
        our_alone_ms, rival_alone_ms = context.times(ours, rival)
    detail = f"{our_ms:.3f} ms, torch {rival_ms:.3f}; {rival_alone_ms / our_alone_ms:.2f} on one thread"
    return rival_ms / our_ms, detail


def _packed(batch: inputs.Inputs) -> tuple[list[torch.Tensor], tuple[object, ...]]:
    """Leaves for `varlen_attention`, and its next four arguments."""
    sequences, _, length, _ = batch[0].shape
    starts = torch.arange(sequences + 1, dtype=torch.int32, device=batch[0].device) * length
    leaves = [tensor.transpose(1, 2).flatten(0, 1).contiguous().requires_grad_() for tensor in batch]
    return leaves, (starts, starts, length, length)


def _step(forward: Callable[[], torch.Tensor], leaves: Sequence[torch.Tensor], upstream: torch.Tensor):
    return torch.autograd.grad(forward(), leaves, upstream)


AS_FAST = 0.953  # At most 5% slower than torch.
TARGETS = [
    at_least(1.07, "4096", None, training_speedup, MEDIUM),
    at_least(1.12, "4096-causal", None, training_speedup, MEDIUM_CAUSAL),
    at_least(1.1, "32768", None, training_speedup, Shape.of(1, 12, 32768, 128)),
    at_least(AS_FAST, "sdxl", None, training_speedup, PRESETS["sdxl"]),
    at_least(1.5, "sparse-128", None, training_speedup, SPARSE_128),
    at_least(0.9, "packed/256", None, packed_speedup, 256),
    at_least(0.9, "packed/64-dropout", None, packed_speedup, 64, dropout_p=0.1),
    at_least(0.9, "packed/128", None, packed_speedup, 128),
    *(at_least(0.5, f"packed/{size}-fp32", None, packed_speedup, size, dtype="fp32") for size in (64, 128, 256)),
    at_most(1.25, "packed/fp32-growth", None, packed_growth),
    at_least(0.95, "t5", None, t5_speedup),
    at_least(0.65, "qat", None, qat_speedup, Shape.of(1, 6, 31200, 128)),
    at_least(AS_FAST, "masks/padding", None, training_speedup, MEDIUM, key_padding),
    at_least(AS_FAST, "masks/bool", None, training_speedup, MEDIUM, random_bool),
    at_least(AS_FAST, "masks/additive", None, training_speedup, MEDIUM, additive),
    at_least(AS_FAST, "masks/sdxl-bool", None, training_speedup, PRESETS["sdxl"], random_bool),
    at_least(0.9, "mma/4096", "mma", training_speedup, MEDIUM, flash=True),
]

if __name__ == "__main__":
    sys.exit(main(table=TARGETS, about=__doc__))
