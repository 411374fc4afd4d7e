"""Draws random calls for the property tests."""

import math
import os
from dataclasses import dataclass

import torch

from support import limits
from support.layouts import LAYOUTS, laid_out

SEED = os.environ.get("ANYATTN_TEST_SEED", "0")
REPLAY = os.environ.get("ANYATTN_TEST_CASE")


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for, beside the target."""

    padded_sizes: tuple[int, int]
    mask: str | None
    mask_aligned: bool
    softcap: bool
    alibi: bool
    packed: bool
    decoding: bool
    block_size: int | None


def draw_variant(draw, largest_size):
    size = draw.choice([32, 64, 64, 96, 128, 128, 160, 192, 224, 256])
    packed = draw.random() < 0.25
    value_size = size if draw.random() < 0.7 else draw.randrange(32, 257, 32)
    return Variant(
        padded_sizes=(min(size, largest_size), min(value_size, largest_size)),
        mask=None if packed else draw.choice([None, None, "bool", "bool", "additive", "fp32"]),
        mask_aligned=draw.random() < 0.5,
        softcap=draw.random() < 0.3,
        alibi=draw.random() < 0.3,
        packed=packed,
        decoding=draw.random() < 0.2,
        block_size=None if packed or draw.random() < 0.7 else draw.choice([64, 64, 128, 256]),
    )


def draw_length(draw, least, most):
    if draw.random() < 0.4:
        return min(most, max(least, draw.randrange(0, most + 1, 32) + draw.choice([-1, 0, 1])))
    return draw.randint(least, most)


def draw_size(draw, padded):
    return padded - draw.choice([0, 0, 8, 16, 24, draw.randrange(32 if padded > 32 else 24)])


def draw_mask(draw, target, variant, scores):
    # A mask that is broadcast along the keys cannot be read in whole vectors.
    shape = [length if draw.random() < 0.6 else 1 for length in scores[:3]]
    shape.append(scores[3] if variant.mask_aligned or draw.random() < 0.9 else 1)
    visible = target.chance(draw.choice([0.5, 0.9, 1]) if shape[3] > 1 else 1, *shape)
    if shape[3] > 1 and draw.random() < 0.5:
        start = draw.randrange(shape[3])
        visible[..., start : start + draw.randint(0, shape[3] // 2)] = False
    mask = visible
    if variant.mask != "bool":
        bias = target.randn(*shape, dtype=torch.float32 if variant.mask == "fp32" else None)
        mask = (bias * draw.choice([0, 1, 1])).masked_fill(~visible, -math.inf)
    return laid_out(mask, "padded" if variant.mask_aligned else draw.choice(["shifted", "every_other"]))


def draw_blocks(draw, target, size, scores):
    batch, heads, queries, keys = scores
    sizes = {
        name: [size, *(draw.choice([size, size, draw_length(draw, 0, size)]) for _ in range((tokens - 1) // size))]
        for name, tokens in (("key_sizes", keys), ("query_sizes", queries))
        if draw.random() < 0.5
    }
    leading = draw.choice([(batch, heads), (batch, heads), (heads,), (batch, 1), ()])
    return target.blocks(queries, keys, size, leading, **sizes)


def draw_case(draw, target, variant):
    """The arguments and keywords of one call."""
    longest = 700 if target.place.on_gpu else 260
    size, value_size = (draw_size(draw, padded) for padded in variant.padded_sizes)
    count = draw.randint(1, 5 if variant.packed else 3)
    queries = [draw_length(draw, 1, 16) if variant.decoding else draw_length(draw, 17, longest)]
    keys = [draw_length(draw, 1, longest * (8 if variant.decoding else 1))]
    for _ in range(count - 1):
        queries.append(draw_length(draw, 0, 16 if variant.decoding else longest) if variant.packed else queries[0])
        keys.append(draw_length(draw, 0, longest) if variant.packed else keys[0])

    if sum(queries) < 16:  # the heads that make up for so few rows would each cost the reference a copy of the keys
        keys = [min(length, 80 * sum(queries) + 560) for length in keys]

    # Enough heads for the limits to hold; more on a card, where thousands of cases meet the same limit.
    margin = 4 if target.place.on_gpu else 1
    rows = margin * max(limits.POOLED_ROWS, math.ceil(limits.POOLED_ELEMENTS / value_size))
    heads = math.ceil(rows / sum(queries))
    key_heads = max(math.ceil(margin * 256 / value_size), math.ceil(heads / draw.choice([1, 2, 3, 8])))
    key_heads = min(key_heads, 8 * margin)
    heads = key_heads * max(math.ceil(heads / key_heads), draw.choice([1, 1, 2]))

    keywords = {
        "enable_gqa": heads != key_heads,
        "is_causal": draw.random() < 0.4,
        "align": draw.choice(["top_left", "bottom_right"]),
        "return_lse": draw.random() < 0.5,
        # The lossy limits are for scores of deviation 1 at most.
        "scale": draw.choice([None, None, 0.5 * size**-0.5, -(size**-0.5)]),
    }
    if draw.random() < 0.3:
        keywords["window"] = tuple(draw.choice([None, draw_length(draw, 0, longest)]) for _ in range(2))
    if draw.random() < 0.3:
        keywords["key_lengths"] = target.integers([draw_length(draw, 0, length) for length in keys])
    if draw.random() < 0.3:
        keywords["sinks"] = 2 * target.randn(heads, dtype=torch.float32)
    if variant.softcap:
        keywords["softcap"] = draw.choice([1.0, 5.0, 30.0])
    if variant.alibi:
        shape = draw.choice([(heads,), (count, heads)])
        keywords["alibi_slopes"] = 0.02 * target.randn(*shape, dtype=torch.float32).abs()
    if variant.mask:
        keywords["attn_mask"] = draw_mask(draw, target, variant, (count, heads, queries[0], keys[0]))
    if variant.block_size:
        keywords["blocks"] = draw_blocks(draw, target, variant.block_size, (count, heads, queries[0], keys[0]))

    def some_layout(tensor):
        return laid_out(tensor, draw.choice([*LAYOUTS, "dense", "tokens_first", "padded"]))

    sizes = {"heads": heads, "key_heads": key_heads, "size": size, "value_size": value_size}
    if not variant.packed:
        return [some_layout(x) for x in target.inputs(queries[0], keys[0], batch=count, **sizes)], keywords
    arguments = target.packed_inputs(queries, keys, spare=draw.choice([0, 0, 0 if variant.decoding else 5]), **sizes)
    return [*(some_layout(x[None])[0] for x in arguments[:3]), *arguments[3:]], keywords


def describe(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.dtype == torch.int32:
        return str(value.tolist())
    return f"{tuple(value.shape)}:{value.stride()}+{value.storage_offset()}"
