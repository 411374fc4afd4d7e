"""Appending to a paged cache writes each new token to its place, and nothing else."""

import itertools
from unittest import mock

import pytest
import torch

from anyattn._core import self_check
from anyattn._core.ops.page_append import append
from anyattn._jit.program import KernelError
from anyattn._routes import page_append
from anyattn._routes.page_append import Appending
from support import limits, targets
from support.targets import kernels, on

ALL = [
    target
    for place in (targets.CPU_TORCH, targets.EMULATED_86, targets.GPU_TORCH, targets.GPU_MMA)
    for target in place.targets("exact-bf16")
]
# For each sequence: its pages of 4, its length and its new tokens.
SEQUENCES = [
    ([-1, -1], -1, 1),  # a padding row
    ([6, 2], 3, 3),  # crosses into its second page
    ([8, -1], 1, 0),
    ([10, 14], 7, 2),  # overflows its table
    ([4, 15], 3, 2),  # its second page is past the pool
    ([-1, 12], 2, 3),  # its first page is freed
    ([0, 0], 2**31 - 1, 1),
    ([0, 0], -(2**31), 1),
]


def appending(target, sequences, size=24):
    """As in transformers, V's pool is K's from one page on. A token before and one after are in no sequence."""
    tables, lengths, counts = zip(*sequences, strict=True)
    memory, fused = target.randn(16, 4, 3, size), target.randn(sum(counts) + 2, 2, 3, size)
    offsets = list(itertools.accumulate(counts, initial=1))
    given = Appending(memory[:-1], memory[1:], *fused.unbind(1), *map(target.integers, (tables, lengths, offsets)))
    want = memory.clone()
    for (pages, length, count), first in zip(sequences, offsets, strict=False):
        for position in range(max(length, 0), min(length + count, 8)):
            if 0 <= (page := pages[position // 4]) < 15:
                want[page : page + 2, position % 4] = fused[first + position - length]
    return given, memory, want


@on(ALL)
@pytest.mark.parametrize("size", [24, 520, 5])
def test_tokens_with_no_place_are_dropped(target, size):
    given, memory, want = appending(target, SEQUENCES, size)
    assert not torch.equal(memory, want)
    assert append(given).tolist() == [0, 6, 1, 9, 5, 5, -1, 1 - 2**31]
    limits.assert_same_bits(memory, want)
    assert target.programs == [page_append.PROGRAM] * (kernels(target) and size % 8 == 0)


@on(ALL)
def test_a_batch_of_padding_rows_writes_nothing(target):
    given, memory, want = appending(target, SEQUENCES[:1] * 200)
    assert append(given).tolist() == [0] * 200
    limits.assert_same_bits(memory, want)


@on(ALL)
@pytest.mark.parametrize("offsets", [[0, 3, 2, 5], [-1, 1, 2, 3], [0, 1, 2, 2**31 - 1]])
def test_bad_offsets_give_no_lengths(target, offsets):
    given, _, _ = appending(target, SEQUENCES[1:4])
    assert append(given._replace(offsets=target.integers(offsets))).tolist() == [-1] * 3


@on(ALL, where=kernels)
def test_the_self_check_compares_the_pools(target):
    with (
        mock.patch.object(self_check, "needed", return_value=True),
        mock.patch.object(self_check, "_verdict", return_value=None),
        mock.patch.object(self_check, "_verdicts", {}),
        mock.patch.object(self_check.cache, "write"),
    ):
        append(appending(target, SEQUENCES)[0])
        with mock.patch.object(page_append, "_write"), pytest.raises(KernelError, match="differs from torch"):
            append(appending(target, SEQUENCES[1:])[0])
