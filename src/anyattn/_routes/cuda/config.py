"""What a call's kernels are compiled for. No length, stride or count of heads is part of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from anyattn._jit.program import Program
from anyattn._mods import Alibi, Mod, Softcap
from anyattn._routes.cuda import tiles as tile_tables
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.formats import TYPE_NAMES, Formats, formats_for
from anyattn._routes.cuda.tiles import Tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout

SOURCES = Path(__file__).parents[2] / "_kernels"
MOST_DECODING_QUERIES = 16


def is_decoding(call: Call) -> bool:
    return call.queries <= MOST_DECODING_QUERIES and call.sequences is None and call.blocks is None


@dataclass(frozen=True)
class Variant:
    route: str
    formats: Formats
    tiles: Tiles
    decoding: bool
    mask: str | None
    mask_has_rows: bool
    """Whether the mask differs between the rows of a tile."""
    lists: bool
    mods: tuple[type[Mod], ...]
    """In the order in which they apply."""
    output: str
    wide_stores: bool
    """Whether four channels of the output can be written at once."""


def variant_for(call: Call, card: Card, route: str, precision: str) -> Variant:
    return candidates(call, card, route, precision)[0]


def candidates(call: Call, card: Card, route: str, precision: str) -> list[Variant]:
    """One for each shape of tile that fits, the likely fastest first."""
    # A tile of decoding holds several heads, whose keys would each have another bias.
    decoding = is_decoding(call) and precision != "fp4" and call.recipe is None
    wide_stores = call.head_dim_v % 4 == 0 and (decoding or call.output.strides[3] == 1)
    choose_tiles = functools.partial(tile_tables.forward_tiles, decoding=decoding)
    return _variants(call, card, route, precision, call.mask, choose_tiles, decoding=decoding, wide_stores=wide_stores)


def backward_variant(call: Call, card: Card, route: str, transposed: bool) -> Variant:
    mask = call.mask.turned() if call.mask and transposed else call.mask
    wide_stores = call.head_dim % 4 == call.head_dim_v % 4 == 0
    choose_tiles = functools.partial(tile_tables.backward_tiles, transposed=transposed)
    return _variants(call, card, route, "exact", mask, choose_tiles, decoding=False, wide_stores=wide_stores)[0]


def _variants(
    call: Call,
    card: Card,
    route: str,
    precision: str,
    mask: Layout | None,
    choose_tiles: Callable[..., tuple[Tiles, ...]],
    *,
    decoding: bool,
    wide_stores: bool,
) -> list[Variant]:
    """`mask` is turned so that its rows are the kernel's."""
    formats = formats_for(call, card, route, precision)
    mod_registers = max((mod.registers for mod in call.mods), default=0)
    places = None if mask is None else Array.of("mask", mask)
    mask_has_rows = places is not None and bool(places.token or (decoding and places.head))
    hooks = tile_tables.Hooks(mask.dtype.itemsize if mask and mask_has_rows else 0, mod_registers)
    with_tiles = functools.partial(
        Variant,
        route,
        formats,
        decoding=decoding,
        mask=None if mask is None else TYPE_NAMES[mask.dtype],
        mask_has_rows=mask_has_rows,
        lists=call.blocks is not None,
        mods=tuple(map(type, call.mods)),
        output="float" if decoding else formats.input,
        wide_stores=wide_stores,
    )
    return list(map(with_tiles, choose_tiles(route, formats, hooks, card, block=call.blocks and call.blocks.size)))


def _program(name: str, threads: int, shared_bytes: int = 0, /, **constants: str | int) -> Program:
    """A string names a type."""
    lines = [
        f"using {key} = {value};"
        if isinstance(value, str)
        else f"constexpr {type(value).__name__} {key} = {str(value).lower()};"
        for key, value in (constants | {"THREADS": threads, "SMEM_BYTES": shared_bytes}).items()
    ]
    folder = "" if name.startswith(("forward_", "backward_")) else "prepare"
    return Program(SOURCES, name, "\n".join(["#pragma once", *lines, ""]), threads, shared_bytes, folder)


def _format_constants(formats: Formats, keys: int) -> dict[str, str | int]:
    return {
        "Input": formats.input,
        "ElementQK": formats.key,
        "ElementV": formats.value,
        "AccPV": formats.tile_sum or "float",
        "F16_SPLITS": formats.f16_splits,
        "QUANTIZED_V": formats.prepares_values,
        "HEAD_DIM": formats.head_dim,
        "HEAD_DIM_V": formats.head_dim_v,
        "BLOCK_N": keys,
        "QAT": formats.recipe is not None,
        "FASTVIDEO": formats.recipe == "fastvideo",
    }


@functools.cache
def forward(variant: Variant) -> Program:
    return _main_loop("forward", variant, tile_tables.shared_bytes(variant.route, variant.formats, variant.tiles))


@functools.cache
def backward(variant: Variant, transposed: bool) -> Program:
    shared_bytes = tile_tables.backward_shared_bytes(variant.route, variant.formats, variant.tiles, transposed)
    return _main_loop("backward", variant, shared_bytes, transposed)


@functools.cache
def bwd_preprocess(given: str, value_size: int, tile: int) -> Program:
    return _program("bwd_preprocess", 4 * tile, Input=given, HEAD_DIM_V=value_size, BLOCK_N=tile)


def _main_loop(direction: str, variant: Variant, shared_bytes: int, transposed: bool = False) -> Program:
    formats, tiles = variant.formats, variant.tiles
    return _program(
        f"{direction}_{variant.route}",
        tiles.threads,
        shared_bytes,
        TRANSPOSED=transposed,
        **_format_constants(formats, tiles.block_n),
        PV_WIDTH=tiles.pv_width,
        OVERLAP_PV=tiles.overlap_pv,
        ROW_SUM_BY_GEMM=tiles.sum_by_product,
        BLOCK_M=tiles.block_m,
        KV_TILES_PER_STEP=tiles.kv_tiles_per_step,
        USE_TMA=tiles.tma,
        PIPELINES=tiles.pipelines,
        STAGES=tiles.stages,
        CTAS_PER_SM=tiles.ctas_per_sm,
        UNIT_SCALED_MMA=formats.unit_scaled,
        Mask=variant.mask or "void",
        MASK_HAS_ROWS=variant.mask_has_rows,
        HAS_BLOCK_LISTS=variant.lists,
        SCHED_BARRIERS=tiles.sched_barriers,
        HAS_SOFTCAP=Softcap in variant.mods,
        HAS_SLOPES=Alibi in variant.mods,
        Output=variant.output,
        WIDE_STORES=variant.wide_stores,
    )


@functools.cache
def quantize(formats: Formats, keys: int) -> Program:
    threads, widest = 4 * keys, max(formats.head_dim, formats.head_dim_v)
    if formats.fp4:
        shared_bytes = 24 * threads // 32 + 4 * keys * (formats.head_dim_v + 4)
        return _program("quantize_fp4", threads, shared_bytes, **_format_constants(formats, keys), CTAS_PER_SM=2)
    shared_bytes = 4 * (threads // 32 + 1) * formats.head_dim_v + keys * (formats.head_dim_v + 16)
    resident_threads = 1024 if widest <= 128 and formats.input != "float" else 512
    blocks = min(resident_threads // threads, 4)
    return _program("quantize", threads, shared_bytes, **_format_constants(formats, keys), CTAS_PER_SM=blocks)


@functools.cache
def channel_means(given: str) -> Program:
    return _program("channel_means", 256, 12 * 256, Input=given)


@functools.cache
def qat_bwd_postprocess(given: str, size: int) -> Program:
    return _program("qat_bwd_postprocess", 256, Input=given, HEAD_DIM=size)


@functools.cache
def classify_mask_tiles(mask: str, keys: int) -> Program:
    return _program("classify_mask_tiles", 128, Mask=mask, BLOCK_N=keys)


@functools.cache
def list_tiles(keys: int) -> Program:
    return _program("list_tiles", 128, 4096, BLOCK_N=keys)


@functools.cache
def combine_splits(output: str) -> Program:
    return _program("combine_splits", 128, Output=output)


REALIGN = _program("realign", 256)
CLEAR = _program("clear", 256)
INDEX_SEQUENCES = _program("index_sequences", 256, 8 * 256)
