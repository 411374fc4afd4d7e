"""Packed keys and values, moved into the pages of a cache in which all else is poison."""

import itertools
import math
from typing import NamedTuple

import torch

JUNK = (-1, 2**31 - 1, -(2**31))


class Paged(NamedTuple):
    key: torch.Tensor
    value: torch.Tensor
    table: torch.Tensor
    lengths: torch.Tensor


def paged(key, value, offsets, page_size, columns=None):
    """The pages are shuffled. Page 0, the last page and the rest of each sequence's last page hold NaN."""
    spans, device = list(itertools.pairwise(offsets.tolist())), key.device
    counts = [-(-(end - start) // page_size) for start, end in spans]
    columns = columns or max(*counts, 2)
    numbers = (1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))).split(counts)
    table = torch.tensor(JUNK, dtype=torch.int32)[torch.arange(len(spans) * columns) % len(JUNK)].view(-1, columns)
    pools = [x.new_full((sum(counts) + 2, page_size, *x.shape[1:]), math.nan) for x in (key, value)]
    for row, own, (start, end) in zip(table, numbers, spans, strict=True):
        row[: len(own)] = own
        places = torch.arange(end - start)
        for pool, packed in zip(pools, (key, value), strict=True):
            pool[own[places // page_size].to(device), (places % page_size).to(device)] = packed[start:end]
    return Paged(*pools, table.to(device), offsets.diff())


def attend(target, packed, cache, **keywords):
    """`packed` are `varlen_attention`'s seven arguments for the same call without pages."""
    query, _, _, offsets, _, *longest = packed
    keywords = {"key_lengths": cache.lengths, "page_table": cache.table, **keywords}
    return target.varlen_attention(query, cache.key, cache.value, offsets, None, *longest, **keywords)


def in_pages(packed, page_size, columns=None):
    return paged(packed[1], packed[2], packed[4], page_size, columns)
