"""Gradients of attention: anyattn's, the true ones in float64, and those of torch's arithmetic in 16 bits."""

import functools
import math

import numpy as np
import torch

import anyattn
from support import limits, reference
from support.caller import poisoned_allocations
from support.targets import EMULATED_86, EMULATED_90, GPU_MMA, GPU_WGMMA, POSED_86

DROPOUT_SEED = 7

FAMILIES = [
    target for place in (EMULATED_90, EMULATED_86, GPU_WGMMA, GPU_MMA) for target in place.targets("exact-bf16")
]
"""Each family once. For tests that need kernels of their own, or that are not about arithmetic."""

TRAINING = [
    *FAMILIES,
    *(target for place in (EMULATED_90, EMULATED_86, GPU_WGMMA, POSED_86) for target in place.targets("exact-f16")),
]


def _scores(query, key, scale, softcap, bias, visible, sinks):
    """The last column is the sink."""
    scores = scale * (query @ key.mT)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    sink = scores.new_tensor(-math.inf) if sinks is None else sinks.to(scores.dtype)[:, None, None]
    return torch.cat([scores.masked_fill(~visible, -math.inf), sink.expand(*scores.shape[:-1], 1)], -1)


def _softmax(scores):
    """With the LSE, and with no NaN in the gradient of an empty row."""
    empty = scores.amax(-1, keepdim=True) == -math.inf
    scores = scores.masked_fill(empty, 0)
    return scores.softmax(-1).masked_fill(empty, 0), scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def _by_definition(query, key, value, factors=1, **features):
    weights, lse = _softmax(_scores(query, key, **features))
    return (weights[..., :-1] * factors) @ value, lse


class _Fused(torch.autograd.Function):
    """What torch's fused kernels compute, with the features that they lack: fp32, but for the products' operands.

    A test holds its error to that of torch itself.
    """

    @staticmethod
    def forward(ctx, scores, value, dtype, factors):
        weights, lse = _softmax(scores)
        top = weights.amax(-1, keepdim=True).clamp(min=1e-30)
        output = (((weights[..., :-1] / top).to(dtype).float() * factors) @ value * top).to(dtype).float()
        ctx.dtype, ctx.factors = dtype, factors
        ctx.save_for_backward(weights, value, output)
        return output, lse

    @staticmethod
    def backward(ctx, of_output, of_lse):
        weights, value, output = ctx.saved_tensors
        delta = (of_output * output).sum(-1, keepdim=True) - of_lse[..., None]
        of_scores = (weights[..., :-1] * (of_output @ value.mT * ctx.factors - delta)).to(ctx.dtype).float()
        of_value = (weights[..., :-1].to(ctx.dtype).float() * ctx.factors).mT @ of_output
        return torch.cat([of_scores, -weights[..., -1:] * delta], -1), of_value, None, None


def _as_torch_does(query, key, value, *, dtype, factors=1, **features):
    return _Fused.apply(_scores(query, key, **features), value, dtype, factors)


def dropout_factors(query, key, dropout_p):
    """What `through` makes dropout multiply the weights by, from the definition. Packed tensors are a batch of one."""

    def hashed(count, seed):
        x = np.arange(count, dtype=np.uint32) + np.uint32(seed)
        x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
        x = (x ^ x >> 15) * np.uint32(0x735A2D97)
        return (x ^ x >> 15) >> 1 | 1

    torch.manual_seed(DROPOUT_SEED)
    seeds = torch.randint(0, 2**32, (2,), device=query.device).tolist()
    rows, keys = ((1, *query.shape[1::-1]), len(key)) if query.ndim == 3 else (query.shape[:3], key.shape[2])
    kept = np.outer(hashed(math.prod(rows), seeds[0]), hashed(keys, seeds[1])) > round(dropout_p * 2**32)
    return torch.from_numpy(kept).to(query.device).view(*rows, keys) / (1 - dropout_p)


def names_of(keywords):
    """Of the gradients that `through` gives."""
    learns = keywords.get("attn_mask") is not None and keywords["attn_mask"].requires_grad
    return ["query", "key", "value", *["sinks"] * ("sinks" in keywords), *["attn_mask"] * learns]


def through(function, arguments, keywords, upstream, dtype=None):
    """The gradients that `names_of` lists. `upstream` has the output's and the LSE's, or None."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in arguments[:3]]
    if "sinks" in keywords:
        leaves.append(keywords["sinks"].detach().requires_grad_())
        keywords = keywords | {"sinks": leaves[3]}
    if "attn_mask" in names_of(keywords):
        leaves.append(keywords["attn_mask"].detach().to(dtype or keywords["attn_mask"].dtype).requires_grad_())
        keywords = keywords | {"attn_mask": leaves[-1]}
    if "dropout_p" in keywords:
        torch.manual_seed(DROPOUT_SEED)
    results = function(*leaves[:3], *arguments[3:], **keywords)
    results = results if isinstance(results, tuple) else (results,)
    used = [(x, given.to(x.dtype)) for x, given in zip(results, upstream, strict=False) if given is not None]
    outputs, given = zip(*used, strict=True)
    return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)


def ours(arguments, keywords, upstream):
    function = anyattn.varlen_attention if len(arguments) == 7 else anyattn.attention
    with poisoned_allocations():
        return through(function, arguments, keywords | {"return_lse": upstream[1] is not None}, upstream)


def _of_reference(arithmetic, dtype, arguments, keywords, upstream):
    function = reference.varlen_attention if len(arguments) == 7 else reference.attention
    keywords = keywords | {"arithmetic": arithmetic}
    if dropout_p := keywords.pop("dropout_p", 0):
        keywords["factors"] = dropout_factors(*arguments[:2], dropout_p)
    return through(function, arguments, keywords, upstream, dtype)


def true(arguments, keywords, upstream):
    return _of_reference(_by_definition, torch.float64, arguments, keywords, upstream)


def torchs(arguments, keywords, upstream):
    dtype = arguments[0].dtype
    found = _of_reference(functools.partial(_as_torch_does, dtype=dtype), torch.float32, arguments, keywords, upstream)
    given = [*arguments[:3], *(keywords[name] for name in names_of(keywords)[3:])]
    return [gradient.to(x.dtype) for gradient, x in zip(found, given, strict=True)]


def upstream_for(target, arguments, with_lse=False):
    query, _, value = arguments[:3]
    rows = query.shape[1::-1] if len(arguments) == 7 else query.shape[:3]
    of_lse = target.randn(*rows, dtype=torch.float32) if with_lse else None
    return target.randn(*query.shape[:-1], value.shape[-1]), of_lse


def judge(found, arguments, keywords, upstream, pooled_sinks=False):
    """Each gradient may have twice the error of torch's. A few sinks are too small a sample for that limit."""
    wanted, rivals = true(arguments, keywords, upstream), torchs(arguments, keywords, upstream)
    for name, got, want, rival in zip(names_of(keywords), found, wanted, rivals, strict=False):
        what = f"gradient of the {name}"
        assert (got.shape, got.dtype) == (rival.shape, rival.dtype)
        limits.assert_finite(got, what)
        if name == "attn_mask":
            # In absolute terms, since a sum along the keys cancels wholly.
            error, limit = (got - want).norm(), 2 * (rival - want).norm() + 1e-4
            assert error <= limit, f"the {what} has an error of {error:.4g}, limit {limit:.4g}"
            continue
        if not want.abs().max() > 1e-10:
            # With one key to each row the terms cancel, and leave the noise of fp32 sums.
            limits.assert_nowhere(got.abs() > 1e-3, got, f"the {what} is not 0")
            continue
        limit = 2 * limits.relative_error(rival, want.double())
        if name == "sinks":
            limit = limit if pooled_sinks else limits.ONE_ROW * torch.finfo(arguments[0].dtype).eps
            error = limits.relative_error(got, want.double())
            assert error <= limit, f"the {what} has a relative error of {error:.4g}, limit {limit:.4g}"
            continue
        try:
            # Rows differ widely in how much of their sum cancels, so only the pooled error has a limit.
            limits.assert_output_within(got, want, limit, each_row=False)
        except AssertionError as failure:
            raise AssertionError(f"the {what}: {failure}") from None


def check(target, *arguments, upstream=None, return_lse=False, pooled_sinks=False, **keywords):
    """Judges the gradients of `attention`, or with seven arguments of `varlen_attention`, and returns them."""
    upstream = upstream or upstream_for(target, arguments, return_lse)
    found = ours(arguments, keywords, upstream)
    judge(found, arguments, keywords, upstream, pooled_sinks)
    return found


def assert_same_bits(found, wanted):
    for index, (got, want) in enumerate(zip(found, wanted, strict=True)):
        limits.assert_same_bits(got, want, f"gradient {index}")
