"""One step of ring attention's backward pass: the gradients through one block of keys, given the merged O and LSE."""

from __future__ import annotations

import math

import torch

from anyattn._routes.fallback.chunk_inputs import chunks_of, compute_dtype
from anyattn._routes.fallback.key_range import key_range_of
from anyattn._routes.fallback.softmax import masked_matmul, softmax_of
from anyattn._spec.call import Call, Tensors


def gradients(
    call: Call, tensors: Tensors, output: torch.Tensor, lse: torch.Tensor, grad_output: torch.Tensor
) -> Tensors:
    """This block's contribution to dQ, dK and dV, in the compute dtype. The call has no softcap and no dropout."""
    dtype, key_range = compute_dtype(call), key_range_of(call, tensors)
    grads = Tensors(*(torch.zeros_like(operand, dtype=dtype) for operand in tensors[:3]))
    for chunk, query, key, value in chunks_of(call, tensors, key_range):
        rows, softmax = chunk.row_index(), softmax_of(call, tensors, key_range, chunk, query, key)
        # This block's share of each row's softmax. In fp32, the precision in which the LSEs were merged.
        share = (softmax.lse.float() - lse[rows][..., None]).exp_().masked_fill_(softmax.lse == -math.inf, 0)
        p, do = softmax.p.mul_(share / softmax.row_sum), grad_output[rows].to(dtype)
        dp, delta = do @ value.mT, (do * output[rows]).sum(3, keepdim=True)
        hidden = hidden_t = softmax.hidden
        if hidden is not None:
            hidden_t = hidden.mT
            p.masked_fill_(hidden, 0)
            dp.masked_fill_(hidden, 0)
        # delta is rowsum(dO * O). Where this block holds a row's whole softmax, the equal rowsum(P * dP) cancels better
        # against dP: a row with one key gets a dS of exactly 0.
        delta = (p * dp).sum(3, keepdim=True).where(share == 1, delta)
        ds = dp.sub_(delta).mul_(p)
        if hidden is not None:
            ds.masked_fill_(hidden, 0)
        grads.query[rows] = masked_matmul(ds, key, hidden).mul_(call.scale)
        chunk.add_to_keys(call, grads.key, masked_matmul(ds.mT, query, hidden_t).mul_(call.scale))
        chunk.add_to_keys(call, grads.value, masked_matmul(p.mT, do, hidden_t))
    return grads
