"""A CPU model of the varlen form of torch's memory-efficient kernel.

It asserts what the real kernel takes on trust or gets wrong, and leaves NaN wherever that writes nothing.
"""

import itertools
import math

import torch

from anyattn import _compat
from anyattn._routes.fallback import sdpa_varlen


class VarlenKernel:
    def __init__(self, monkeypatch):
        self.scores = 0
        """Computed by the forward passes."""
        self.workspaces = []
        """The fp32 elements that each backward pass would allocate for dQ."""
        self.splits = set()
        monkeypatch.setattr(sdpa_varlen, "_has_kernel", lambda call: True)
        monkeypatch.setattr(_compat, "efficient_forward", self.forward)
        monkeypatch.setattr(_compat, "efficient_backward", self.backward)

    def forward(self, *arguments, scale, window_size):
        check_schema(torch.ops.aten._efficient_attention_forward, arguments, ["scale", "window_size"])
        query, key, value, _, cu_q, cu_k, max_q, max_k, dropout_p, causality, _ = arguments
        assert dropout_p == 0
        output = query.new_full((*query.shape[:3], value.shape[3]), math.nan)
        lse = torch.full((len(cu_q) - 1, query.shape[2], max_q + -max_q % 32), math.nan)
        for index, rows, keys in sequences(query, key, value, cu_q, cu_k, max_q, max_k):
            s = scores(query[0, rows], key[0, keys], scale, causality, window_size)
            self.scores += s.numel()
            output[0, rows] = (s.softmax(2) @ by_head(value[0, keys])).transpose(0, 1)
            lse[index, :, : s.shape[1]] = s.logsumexp(2)
        return output, lse, None, None, max_q, max_k

    def backward(self, *arguments, scale, window_size, num_splits_key):
        keywords = ["scale", "window_size", "num_splits_key"]
        check_schema(torch.ops.aten._efficient_attention_backward, arguments, keywords)
        grad_output, query, key, value, _, output, cu_q, cu_k, max_q, max_k, lse, _, _, _, causality, _ = arguments
        assert output.is_contiguous()
        assert lse.is_contiguous()
        assert grad_output.shape == output.shape == (*query.shape[:3], value.shape[3])
        assert grad_output.dtype == output.dtype == query.dtype
        assert not (window_size and causality == 2)
        self.workspaces.append((len(cu_q) - 1) * max_q * query.shape[2] * query.shape[3])
        self.splits.add(num_splits_key)
        dq, dk, dv = (torch.full_like(operand, math.nan) for operand in (query, key, value))
        for index, rows, keys in sequences(query, key, value, cu_q, cu_k, max_q, max_k):
            s = scores(query[0, rows], key[0, keys], scale, causality, window_size)
            p, do = (s - lse[index, :, : s.shape[1], None]).exp(), by_head(grad_output[0, rows])
            delta = (do * by_head(output[0, rows])).sum(2, keepdim=True)
            ds = p * (do @ by_head(value[0, keys]).mT - delta) * scale
            dq[0, rows] = (ds @ by_head(key[0, keys])).transpose(0, 1)
            dk[0, keys] = (ds.mT @ by_head(query[0, rows])).transpose(0, 1)
            dv[0, keys] = (p.mT @ do).transpose(0, 1)
        return dq, dk, dv, None


def check_schema(operator, arguments, keywords):
    declared = operator.default._schema.arguments
    assert len(arguments) == sum(not argument.kwarg_only for argument in declared)
    assert set(keywords) <= {argument.name for argument in declared if argument.kwarg_only}


def sequences(query, key, value, cu_q, cu_k, max_q, max_k):
    for operand in (query, key, value):
        assert (operand.shape[0], operand.shape[2], operand.stride(3)) == (1, query.shape[2], 1)
        assert operand.shape[3] % 8 == operand.stride(1) % 8 == operand.stride(2) % 8 == 0
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert 2 <= len(cu_q) <= 65536
    assert 0 < max_q <= query.shape[1]
    assert 0 < max_k <= key.shape[1]
    spans = zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True)
    for index, ((first_row, end_row), (first_key, end_key)) in enumerate(spans):
        assert 0 <= first_row <= end_row <= min(first_row + max_q, query.shape[1])
        assert 0 <= first_key <= end_key <= min(first_key + max_k, key.shape[1])
        assert (first_row == end_row) == (first_key == end_key)
        if first_row < end_row:
            yield index, slice(first_row, end_row), slice(first_key, end_key)


def by_head(tokens):
    return tokens.transpose(0, 1).double()


def scores(query, key, scale, causality, window_size):
    distance = torch.arange(len(key)) - torch.arange(len(query))[:, None] - (causality == 2) * (len(key) - len(query))
    hidden = (distance > 0) & (causality != 0)
    if window_size:
        assert causality
        hidden |= distance <= -window_size
    assert not hidden.all(1).any()
    return (by_head(query) @ by_head(key).mT * scale).masked_fill(hidden, -math.inf)
