"""The backward pass over some of the keys, from the output and the LSE of all of them."""

from __future__ import annotations

import math

import torch

from anyattn._routes.fallback.chunk_inputs import chunks_of, working_dtype
from anyattn._routes.fallback.key_range import key_range_of
from anyattn._routes.fallback.softmax import softmax_of, visible_product
from anyattn._spec.call import Call, Tensors


def gradients(
    call: Call, tensors: Tensors, output: torch.Tensor, lse: torch.Tensor, grad_output: torch.Tensor
) -> Tensors:
    """These keys' share of the gradients of query, key and value, unrounded. The call has no cap and no dropout."""
    dtype, key_range = working_dtype(call), key_range_of(call, tensors)
    sums = Tensors(*(torch.zeros_like(operand, dtype=dtype) for operand in tensors[:3]))
    for chunk, query, key, value in chunks_of(call, tensors, key_range):
        rows, softmax = chunk.row_index(), softmax_of(call, tensors, key_range, chunk, query, key)
        # In fp32, as the LSE was when it was merged.
        share = (softmax.lse.float() - lse[rows][..., None]).exp_().masked_fill_(softmax.lse == -math.inf, 0)
        weights, upstream = softmax.weights.mul_(share / softmax.total), grad_output[rows].to(dtype)
        grad_weights, baseline = upstream @ value.mT, (upstream * output[rows]).sum(3, keepdim=True)
        hidden = hidden_from_keys = softmax.hidden
        if hidden is not None:
            hidden_from_keys = hidden.mT
            weights.masked_fill_(hidden, 0)
            grad_weights.masked_fill_(hidden, 0)
        # Where these keys have all the weight, their own sum cancels better: a row with one key gets exactly 0.
        baseline = (weights * grad_weights).sum(3, keepdim=True).where(share == 1, baseline)
        grad_scores = grad_weights.sub_(baseline).mul_(weights)
        if hidden is not None:
            grad_scores.masked_fill_(hidden, 0)
        sums.query[rows] = visible_product(grad_scores, key, hidden).mul_(call.scale)
        chunk.add_to_keys(call, sums.key, visible_product(grad_scores.mT, query, hidden_from_keys).mul_(call.scale))
        chunk.add_to_keys(call, sums.value, visible_product(weights.mT, upstream, hidden_from_keys))
    return sums
