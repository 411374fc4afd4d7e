"""Backward passes that callers invoke by hand, from an output and an LSE that they saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyattn.hosts.stand_ins.calls import Result


def gradients(
    forward: Callable[[Tensor, Tensor, Tensor], Result],
    inputs: Sequence[Tensor],
    upstream: Tensor,
    output: Tensor,
    lse: Tensor,
    token_axis: int,
) -> tuple[Tensor, ...]:
    """Runs `forward` again under autograd. Its LSE has the tokens last, and its output has them on `token_axis`.

    In ring attention, `output` and `lse` cover more keys than `inputs` has. The local keys contribute their own output
    times `weight = exp(own_lse - lse)`, and the gradients flow back through both factors.
    """
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        own_output, own_lse = forward(*leaves)
    with torch.no_grad():
        # Some of the originals pad the LSE's tokens.
        weight = (own_lse - lse[..., : own_lse.shape[-1]]).exp().masked_fill(own_lse == -math.inf, 0)
        upstream = upstream.float()
        grad_weight = (upstream * (own_output.float() - output.float())).sum(-1).movedim(token_axis, -1)
        grad_output = (upstream * weight.movedim(-1, token_axis)[..., None]).to(own_output.dtype)
    return torch.autograd.grad((own_output, own_lse), leaves, (grad_output, weight * grad_weight))
