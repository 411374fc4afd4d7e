"""The launches that take one slice of heads from its inputs to its output."""

from __future__ import annotations

import math
from typing import Any

from anyattn._jit.launch import Address, TensorMap
from anyattn._routes.cuda import config as programs
from anyattn._routes.cuda.arrays import SLOTS, Array, Scratch
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.formats import TYPE_BITS
from anyattn._routes.cuda.geometry import Slice
from anyattn._routes.cuda.passes import nested
from anyattn._routes.cuda.preparation import PreparingPass
from anyattn._routes.cuda.tma import Operand, map_of_columns, map_of_rows, map_of_tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call


class ForwardPass(PreparingPass):
    def __init__(
        self,
        call: Call,
        card: Card,
        variant: Variant,
        part: Slice,
        spans: Address | None,
        scratch: Scratch,
        places: dict[str, Array] | None = None,
    ) -> None:
        super().__init__(call, card, variant, part, spans, scratch, places)
        masking, seen = self._survey()
        operands = self._quantize(variant.formats, variant.tiles.block_n, seen) if variant.formats.prepares_keys else {}
        operands |= {name: self._in_packets(name) for name in ("query", "key", "value") if name not in operands}
        results = self._results()
        if variant.decoding:
            self._attend_in_splits(operands | masking, results)
        else:
            self._attend(operands | masking | results | {"out_unrounded": self._places.get("out_unrounded")})

    def _results(self) -> dict[str, Any]:
        call, part = self._call, self._part
        return {
            "out": self._given("output"),
            "lse": self._lse() if call.return_lse else None,
            "sinks": Address(SLOTS["sinks"], 4 * part.first_head) if call.has_sinks else None,
        }

    def _attend(self, arrays: dict[str, Any]) -> None:
        variant = self._variant
        blocks, fields = self._grid(self._tiling)
        fields |= arrays
        maps = self._maps(arrays["query"], arrays["key"], arrays["value"]) if variant.tiles.tma else {}
        self._add(programs.forward(variant), blocks, "FwdTmaParams", **maps, fwd=nested(fields))

    def _maps(self, query: Array, key: Array, value: Array) -> dict[str, TensorMap]:
        problem, formats, tiles = self._problem, self._variant.formats, self._variant.tiles
        heads, item = problem.key_heads, TYPE_BITS[formats.key] // 8
        row = (
            item,
            formats.key_row_bytes // item if formats.prepares_keys else problem.head_dim,
            formats.key_row_bytes,
        )
        value_rows, row_bytes = formats.value_tile(tiles.block_n)
        if formats.values_by_channel:
            values = map_of_tiles(value, heads, problem, value_rows, tiles.block_n)
        else:
            channels = row_bytes // 2 if formats.prepares_values else problem.head_dim_v
            values = map_of_columns(
                Operand(value, heads, 2, channels, row_bytes // formats.f16_splits), problem, tiles.block_n
            )
        maps = {"key": map_of_columns(Operand(key, heads, *row), problem, tiles.block_n), "value": values}
        if self._variant.route == "wgmma":
            maps["query"] = map_of_rows(
                Operand(query, heads * problem.group, *row), problem, self._tiling, tiles.block_m
            )
        return maps

    def _attend_in_splits(self, arrays: dict[str, Array], results: dict[str, Any]) -> None:
        call, extent, splits = self._call, self._part.extent, self._tiling.splits
        rows, split_bytes = (extent.batch, extent.heads, call.queries), 4 * call.head_dim_v
        parts = self._scratch.array(*rows, splits * split_bytes, 4)
        part_lse = self._scratch.array(*rows, splits * 4, 4)
        self._attend(arrays | {"out": parts, "lse": part_lse, "split_bytes": split_bytes})
        self._add(
            programs.combine_splits(self._variant.formats.input),
            math.prod(rows),
            "CombineSplitsParams",
            **results,
            out_partial=parts,
            lse_partial=part_lse,
            split_bytes=split_bytes,
            batch=extent.batch,
            heads=extent.heads,
            queries=call.queries,
            head_dim_v=call.head_dim_v,
            splits=splits,
        )
