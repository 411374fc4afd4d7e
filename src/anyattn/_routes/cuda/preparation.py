"""The launches that bring a slice's queries, keys and values into narrower formats."""

from __future__ import annotations

import math

from anyattn._jit.launch import Address
from anyattn._routes.cuda import config as programs
from anyattn._routes.cuda.arrays import SLOTS, Array, is_16b_aligned
from anyattn._routes.cuda.formats import Formats, round_up
from anyattn._routes.cuda.passes import LOG2_E, Pass

_TILE_SCALES_BYTES = 32
_LONGEST_KEY_TILE = 128


class PreparingPass(Pass):
    def _quantize(self, formats: Formats, keys: int, seen: Array | None) -> dict[str, Array]:
        """The prepared operands, and what else the main kernel needs of them."""
        call, problem = self._call, self._problem
        batch, key_heads, heads = problem.batch, problem.key_heads, problem.key_heads * problem.group
        array, sequences = self._scratch.array, problem.span_count or batch
        query_tiles, key_tiles = (problem.tile_slots(tokens, keys) for tokens in (call.queries, call.keys))
        prepared = self._room_for_operands(formats, keys)
        beside = {}
        if formats.recipe is None:
            beside["row_scales"] = array(batch, heads, call.queries, 16 if formats.fp4 else 8)
            beside["tile_scales"] = array(batch, key_heads, key_tiles, _TILE_SCALES_BYTES)
        if formats.fp4:
            beside["key_bias"] = array(batch, heads, 1, 4 * round_up(key_tiles * keys, _LONGEST_KEY_TILE))
        centred_heads = 0 if formats.recipe == "fastvideo" else key_heads + heads * formats.fp4
        centres = {"query_means": array(sequences, heads, 1, 4 * formats.head_dim)} if centred_heads > key_heads else {}
        layouts = [self._layout(name) for name in prepared]
        fields = {
            "problem": problem,
            **{name: self._given(name) for name in prepared},
            **{f"{name}_out": place for name, place in prepared.items()},
            **beside,
            "key_means": array(sequences, key_heads, 1, 4 * formats.head_dim),
            **centres,
            "padded_head_dim": formats.head_dim,
            "visible_keys": seen,
            "sources": self._sources,
            "query_sizes": Address(SLOTS["query_sizes"]) if call.blocks and call.blocks.has_query_sizes else None,
            "block_size": call.blocks and call.blocks.size,
            "scale_log2": call.scale * LOG2_E,
            "query_tiles": query_tiles,
            "key_tiles": key_tiles,
            "aligned": all(is_16b_aligned(x) and x.shape[3] * x.dtype.itemsize % 16 == 0 for x in layouts),
        }
        if centred_heads:
            blocks = sequences * centred_heads * formats.head_dim // 32
            self._add(programs.channel_means(formats.input), blocks, "QuantizeParams", **fields)
        blocks = batch * (heads * query_tiles + (len(prepared) - 1) * key_heads * key_tiles)
        self._add(programs.quantize(formats, keys), blocks, "QuantizeParams", **fields)
        return prepared | beside | (centres if formats.recipe else {})

    def _room_for_operands(self, formats: Formats, keys: int) -> dict[str, Array]:
        call, problem, array = self._call, self._problem, self._scratch.array
        batch, key_heads, heads = problem.batch, problem.key_heads, problem.key_heads * problem.group
        if formats.recipe:
            shapes = ((call.queries, formats.head_dim), (call.keys, formats.head_dim), (call.keys, formats.head_dim_v))
            rounded = (array(batch, heads, tokens, 2 * size, 2) for tokens, size in shapes)
            return dict(zip(("query", "key", "value"), rounded, strict=True))
        key_tiles, row_bytes = problem.tile_slots(call.keys, keys), formats.key_row_bytes
        key_pieces = (key_tiles, formats.with_block_scales(keys) * row_bytes) if formats.fp4 else (call.keys, row_bytes)
        room = {"query": array(batch, heads, call.queries, row_bytes), "key": array(batch, key_heads, *key_pieces)}
        if formats.values_by_channel:
            room["value"] = array(batch, key_heads, key_tiles, math.prod(formats.value_tile(keys)))
        elif formats.prepares_values:
            room["value"] = array(batch, key_heads, call.keys, formats.value_tile(keys)[1])
        return room
