"""The `torch` route: every feature on any device, with autograd, in memory linear in the sequence length.

`plan` picks one of three paths.

1. One of torch's fused SDPA kernels, if it can compute the call. `sdpa.py` adapts the inputs to it, with the help of
   the other `sdpa_*.py` files.
2. For packed sequences and some other features that SDPA lacks, the varlen form of torch's memory-efficient kernel.
   `sdpa_varlen.py` calls it, on sequences that `sorted_sequences.py` has repacked and `shifted_windows.py` has padded.
3. Otherwise ordinary torch operations on one chunk of the score matrix at a time. Start at `chunked.py`, which has the
   forward and backward passes, then read `softmax.py`. `dense_chunks.py`, `block_chunks.py` and
   `packed_chunks.py` cut the chunks.

`composite.py` and `higher_order.py` add forward-mode and higher derivatives. `qat.py` and `nvfp4.py` are
`qat_attention`, and `ring_backward.py` is one step of ring attention's backward pass. `paged.py` reads a paged cache.

Names follow FlashAttention: `s` is the scores, `p` their softmax, and `dp` and `ds` the gradients of those. A score is
`hidden` if a mask, window, length or block list removes it, and a row is `empty` if all its scores are hidden. A `band`
is a run of consecutive query rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from anyattn._compat import is_functionalizing, is_transformed, with_autograd
from anyattn._mods.dropout import draw_seed
from anyattn._routes.fallback import chunk_inputs, chunked, paged, sdpa, sdpa_backends, sdpa_varlen
from anyattn._routes.fallback.higher_order import twice_differentiable
from anyattn._routes.fallback.sdpa import is_fused
from anyattn._spec.call import Call, Result, Runner, Tensors, require_features

__all__ = [
    "attend_seeded",
    "draw_seed",
    "fused_kernel",
    "gradients",
    "in_slots",
    "is_fused",
    "kernel_for",
    "only_anyattn_fuses",
    "plan",
    "twice_differentiable",
]


def plan(call: Call) -> Runner:
    if call.page_table is not None:
        return paged.plan(call)
    require_features(call.built_in_features, chunk_inputs.FEATURES)
    if call.gathered:
        return lambda tensors: chunked.attend(call, in_slots(tensors))
    if _is_varlen(call):
        return partial(sdpa_varlen.attend, call)
    return sdpa.plan(call, _in_chunks) if sdpa.can_adapt(call) else _in_chunks(call)


def attend_seeded(call: Call, tensors: Tensors, seed: torch.Tensor | None = None) -> Result:
    """Always in chunks, so that `seed` fixes what is dropped."""
    return chunked.attend(call, tensors, seed) if call.page_table is None else paged.plan(call)(tensors)


def _in_chunks(call: Call) -> Runner:
    return partial(chunked.attend, call)


def _is_varlen(call: Call) -> bool:
    return call.torch_kernel == sdpa_backends.EFFICIENT and not sdpa.can_adapt(call) and sdpa_varlen.can_adapt(call)


def kernel_for(call: Call) -> str | None:
    """The fused kernel that torch has for the call now, which `Call.torch_kernel` records."""
    return sdpa.kernel_for(call) if sdpa.can_adapt(call) else sdpa_varlen.kernel_for(call)


def fused_kernel(call: Call) -> str | None:
    """The name of the fused kernel that this route runs, or None if it runs in chunks."""
    return call.torch_kernel if sdpa.can_adapt(call) or _is_varlen(call) else None


def only_anyattn_fuses(call: Call, given: Tensors, enable_gqa: bool) -> bool:
    """Whether this route runs a fused kernel where torch's own SDPA might run its math backend.

    The math backend has higher derivatives and the fused kernels have none, so such a call needs
    `twice_differentiable`. The varlen path has higher derivatives of its own.
    """
    if fused_kernel(call) is None or _is_varlen(call) or is_functionalizing():
        return False
    query, key, value, mask = given[:4]
    return is_transformed() or not sdpa_backends.chosen(
        query, key, value, mask, 0.0, call.window_right == 0, enable_gqa
    )


def in_slots(tensors: Tensors) -> Tensors:
    """Gathers Q, K and V through `sources` into copies, with zeros in unused slots, and drops `sources`."""
    if tensors.sources is None:
        return tensors
    tokens, unused = tensors.sources.clamp(min=0), tensors.sources[:, None] < 0
    fields: list[Any] = list(tensors)
    return Tensors(*[operand.index_select(2, tokens).masked_fill_(unused, 0) for operand in fields[:3]], *fields[3:-2])


def gradients(
    call: Call,
    tensors: Tensors,
    seed: torch.Tensor | None,
    wanted: Sequence[bool],
    grad_output: torch.Tensor,
    grad_lse: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    """The backward pass of the custom op, which has no autograd graph and so recomputes the forward pass.

    Returns one gradient for each field of `Tensors`, or None where it is not `wanted`.
    """
    if seed is not None or fused_kernel(call) is None:
        return chunked.backward(call, tensors, seed, wanted, grad_output, grad_lse)
    if _is_varlen(call):
        return sdpa_varlen.gradients(call, tensors, wanted, grad_output, grad_lse)
    with with_autograd():
        differentiated = (True, True, True, call.mask_needs_grad)
        inputs: list[Any] = [
            x if x is None else x.detach().requires_grad_(on) for x, on in zip(tensors, differentiated, strict=False)
        ]
        output, _ = plan(call)(Tensors(*inputs))
        grads = torch.autograd.grad(output, inputs[: sum(differentiated)], grad_output)
    return [grads[slot] if needed else None for slot, needed in enumerate(wanted)]
