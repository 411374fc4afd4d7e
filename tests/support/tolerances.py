"""Inputs with structure, and calls under a tolerance that are judged head by head."""

from types import SimpleNamespace
from unittest import mock

import torch

import anyattn
from anyattn._core import runner_cache
from anyattn._jit import devices
from support import reference

WORST_HEAD = 1.5
"""The most that any head's error may be, as a multiple of the tolerance."""


def clustered(target, queries=1100, keys=None, *, batch=1, heads=1, key_heads=None, size=64, value_size=None):
    """Each token is near one of a few centres, and attends mostly to its like. In order, no tile could be skipped."""
    keys, key_heads, clusters = keys or queries, key_heads or heads, 6

    def near(centres, tokens, interleaved=True):
        which = target.positions(tokens) % clusters if interleaved else target.positions(tokens) * clusters // tokens
        return centres[:, :, which] + 0.3 * target.randn(*centres.shape[:2], tokens, centres.shape[3])

    centres = torch.nn.functional.normalize(target.randn(batch, key_heads, clusters, size), dim=-1) * 2.4 * size**0.25
    # Where queries keep their places, alike ones must be neighbours already.
    query = near(centres.repeat_interleave(heads // key_heads, 1), queries, interleaved=queries == keys)
    return query, near(centres, keys), near(target.randn(batch, key_heads, clusters, value_size or size), keys)


def errors_by_head(output, want):
    return ((output.double() - want).flatten(2).norm(dim=2) / want.flatten(2).norm(dim=2)).flatten()


def audited(target, *arguments, **keywords):
    """The result of `attention`, or with seven arguments of `varlen_attention`, and the audit's entry."""
    call = target.varlen_attention if len(arguments) == 7 else target.attention
    with anyattn.audit() as audit:
        result = call(*arguments, **keywords)
    return result, audit.calls[0]


def check(target, *arguments, tolerance, dense_tokens=None, **keywords):
    """Holds each head to the tolerance. Gives the audit's figures, with the output and each head's error."""
    output, entry = audited(target, *arguments, tolerance=tolerance, dense_tokens=dense_tokens, **keywords)
    want, _ = reference.attention(*arguments, **keywords)
    errors = errors_by_head(output, want)
    assert errors.mean() <= tolerance, errors
    assert errors.max() <= WORST_HEAD * tolerance, errors
    return SimpleNamespace(**vars(entry), output=output, want=want, errors=errors)


def sampled_rows(target, call):
    """Runs `call`. Gives the tokens that it sampled and the squared norms that it found, by sequence, head and row."""
    device, found = devices.device_for(target.device), []
    prepare = device.prepare

    def watched(launches):
        launcher, named = prepare(launches), {launch.program.name: launch for launch in launches}

        def read(scratch, launch, name, dtype):
            array, heads = getattr(launch.parameters, name), named["compare_rows"].parameters.heads
            start = dict(launch.addresses)[getattr(type(launch.parameters), name).offset].offset
            shape = (named["pick_samples"].grid // heads, heads, array.batch)
            return scratch.as_strided(shape, (array.batch, array.head, 1), start).contiguous().view(dtype)

        def run(tensors):
            launcher(tensors)
            found.append(read(tensors[-1], named["pick_samples"], "tokens", torch.int32).long())
            found.append(read(tensors[-1], named["compare_rows"], "norms", torch.float32))

        return run

    runner_cache.clear()
    with mock.patch.object(device, "prepare", watched):
        call()
    runner_cache.clear()
    return found
