"""Measures calls on a paged cache, against the floors that anyattn aims to keep on Hopper.

    python benchmarks/paged.py               all of them
    python benchmarks/paged.py decode        those whose names contain any of these words

Each figure is the paged call's time over that of the same sequences without pages: torch's in decoding, and
`varlen_attention`'s in prefill. The options, the table and the exit status are those of targets.py.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import torch
from targets import Case, Context, at_most, main
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn.cli import accuracy, display, inputs
from anyattn.cli.shapes import Shape

DECODING = Shape.of(16, 32, 1, 128, keys=8192, key_heads=8)
PREFILL = Shape.of(2, 32, 8192, 128, key_heads=8, causal=True)
CHUNKS = Shape.of(4, 32, 2048, 128, keys=8192, key_heads=8, causal=True)


def packed_call(context: Context, shape: Shape) -> partial[torch.Tensor]:
    query, key, value = context.tensors(shape)
    batch, queries, keys = len(query), query.shape[2], key.shape[2]
    offsets = (length * torch.arange(batch + 1, dtype=torch.int32, device=context.device) for length in (queries, keys))
    packed = (tensor.transpose(1, 2).contiguous().flatten(0, 1) for tensor in (query, key, value))
    keywords = {"is_causal": True, "align": "bottom_right", "enable_gqa": True, "precision": "exact"}
    return partial(anyattn.varlen_attention, *packed, *offsets, queries, keys, **keywords)


def paged_call(packed: partial[torch.Tensor], page_size: int) -> partial[torch.Tensor]:
    """The same call with its pages in a random order."""
    query, key, value, query_offsets, key_offsets, queries, keys = packed.args
    table = torch.randperm(len(key) // page_size, generator=inputs.generator(key.device), device=key.device)
    pools = (tokens.unflatten(0, (-1, page_size))[table.argsort()] for tokens in (key, value))
    paging = {"page_table": table.int().view(-1, keys // page_size), "key_lengths": key_offsets.diff()}
    return partial(packed.func, query, *pools, query_offsets, None, queries, keys, **packed.keywords, **paging)


def cost(
    context: Context, ours: partial[torch.Tensor], name: str, rival: Callable[[], torch.Tensor]
) -> tuple[float, str]:
    our_ms, rival_ms = context.times(ours, rival)
    output = ours()
    error = accuracy.Errors.of(output, rival().view(output.shape).double()).relative_l2
    detail = f"{our_ms:.4f} ms, {name} {rival_ms:.4f}, results {display.percent(error)} apart"
    if not error <= torch.finfo(output.dtype).eps:
        raise RuntimeError(f"wrong result: {detail}")
    return our_ms / rival_ms, detail


def decoding_cost(context: Context, page_size: int) -> Case:
    query, key, value = context.tensors(DECODING)
    ours = paged_call(packed_call(context, DECODING), page_size)
    rival = partial(scaled_dot_product_attention, query, key, value, enable_gqa=True)
    return Case([ours], partial(cost, context, ours, "torch", rival))


def prefill_cost(context: Context, shape: Shape, page_size: int) -> Case:
    unpaged = packed_call(context, shape)
    ours = paged_call(unpaged, page_size)
    return Case([ours, unpaged], partial(cost, context, ours, "unpaged", unpaged))


TARGETS = [
    at_most(1.1, "decode-256", None, decoding_cost, 256),
    at_most(1.25, "decode-16", None, decoding_cost, 16),
    *(
        at_most(1.1, f"{name}-{page_size}", None, prefill_cost, shape, page_size)
        for name, shape in (("prefill", PREFILL), ("chunks", CHUNKS))
        for page_size in (256, 16)
    ),
]

if __name__ == "__main__":
    sys.exit(main(table=TARGETS, about=__doc__))
