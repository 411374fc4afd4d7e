"""A problem that every rank makes whole from one seed, and the comparison of a rank's results with one process's."""

import dataclasses

import torch
import torch.distributed as dist

import anyattn
from anyattn.distributed import ring_attention, ulysses_attention
from support.limits import assert_finite, assert_same_bits, fixed_limit, relative_error
from support.processes import groups


@dataclasses.dataclass(frozen=True)
class Problem:
    heads: int = 4
    key_heads: int | None = None
    queries: int = 101
    keys: int | None = None
    batch: int = 2
    head_dim: int = 16
    head_dim_v: int | None = None
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    weights: tuple[int, ...] = (3, 2, 4)
    """The ranks' tokens are in this proportion."""

    def random(self, seed, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device, self.dtype)

    def tensors(self, seed=0):
        """Query, key, value and an upstream gradient, in the memory order of a model's."""
        key_heads, keys = self.key_heads or self.heads, self.queries if self.keys is None else self.keys
        head_dim_v = self.head_dim_v or self.head_dim
        shapes = [
            (self.queries, self.heads, self.head_dim),
            (keys, key_heads, self.head_dim),
            (keys, key_heads, head_dim_v),
            (self.queries, self.heads, head_dim_v),
        ]
        return [self.random(seed + slot, self.batch, *shape).transpose(1, 2) for slot, shape in enumerate(shapes)]

    def shard(self, tensor, group=None):
        rank, count = dist.get_rank(group), dist.get_world_size(group)
        weights = self.weights[:count] if any(self.weights[:count]) else (1,) * count
        start, stop = (tensor.shape[2] * sum(weights[:end]) // sum(weights) for end in (rank, rank + 1))
        return tensor[:, :, start:stop]


def leaves(tensors, trains=True):
    return [tensor.detach().clone().requires_grad_(trains) for tensor in tensors]


def results_of(function, tensors, trains=True, **keywords):
    """The output, and with `trains` the three gradients. The last tensor is the upstream gradient."""
    inputs = leaves(tensors[:3], trains)
    output = function(*inputs, **keywords)
    results = [output.detach(), *(torch.autograd.grad(output, inputs, tensors[3]) if trains else ())]
    for given, original in zip(inputs, tensors, strict=False):
        assert_same_bits(given.detach(), original, "input")
    return results


NAMES = ("output", "query's gradient", "key's gradient", "value's gradient")


def check_ulysses(problem, keywords, trains=True, same_bits=4):
    """The first `same_bits` results equal one process's bit for bit, and the rest within rounding."""
    tensors, attend = problem.tensors(), keywords.get("attend", anyattn.attention)
    wanted = results_of(attend, tensors, trains, **{name: keywords[name] for name in keywords.keys() - {"attend"}})
    for group in groups():
        shards = [problem.shard(tensor, group) for tensor in tensors]
        found = results_of(ulysses_attention, shards, trains, group=group, **keywords)
        for slot, (got, want) in enumerate(zip(found, wanted, strict=True)):
            if slot < same_bits:
                assert_same_bits(got, problem.shard(want, group), NAMES[slot])
            else:
                assert_close(got, problem.shard(want, group), 4 * fixed_limit("exact", problem.dtype), NAMES[slot])


def check_ring(problem, keywords, trains=True):
    """Against float64, at most twice the error of one process, or the precision's limit."""
    tensors, precision = problem.tensors(), keywords.get("precision", "exact")
    alone = results_of(anyattn.attention, tensors, trains, **keywords)
    with anyattn.settings(route="torch"):
        wide = [tensor.double() for tensor in tensors]
        inputs = leaves(wide[:3], trains)
        output = anyattn.attention(*inputs, **keywords | {"precision": "exact"})
        wanted = [output.detach(), *(torch.autograd.grad(output, inputs, wide[3]) if trains else ())]
    for group in groups():
        shards = [problem.shard(tensor, group) for tensor in tensors]
        found = results_of(ring_attention, shards, trains, group=group, **keywords)
        for name, got, own, want in zip(NAMES, found, alone, wanted, strict=False):
            own, want = problem.shard(own, group), problem.shard(want, group)  # noqa: PLW2901
            assert got.dtype == problem.dtype
            assert_close(got, want, max(2 * relative_error(own, want), fixed_limit(precision, problem.dtype)), name)


def assert_close(got, want, limit, name="result"):
    assert got.shape == want.shape
    assert_finite(got, name)
    error = relative_error(got, want.double())
    assert error <= limit, f"the {name} is off by {error:.3g}, and the limit is {limit:.3g}"
