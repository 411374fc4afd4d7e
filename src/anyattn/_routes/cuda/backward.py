"""The launches that take a call's output and its gradient to the gradients of its inputs."""

from __future__ import annotations

from typing import Any

from anyattn._jit.launch import Address, Launch
from anyattn._routes.cuda import config as programs
from anyattn._routes.cuda.arrays import Array, Scratch, is_16b_aligned
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._routes.cuda.geometry import Extent, Slice
from anyattn._routes.cuda.passes import Pass, index_sequences, nested
from anyattn._routes.cuda.tma import Operand, map_of_columns, map_of_rows, map_of_tiles
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

_CHAINS_BYTES = 4 * 32


def backward_launches(call: Call, card: Card, by_query: Variant, by_key: Variant) -> tuple[list[Launch], int]:
    """With the bytes of scratch memory that they need."""
    scratch, launches, spans = Scratch(), [], None
    if call.sequences is not None:
        launch, spans = index_sequences(call, call.sequences, scratch)
        launches.append(launch)
    launches += slice_backward(call, card, (by_query, by_key), Slice(0, 0, Extent.of(call)), spans, scratch)
    return launches, scratch.used


def slice_backward(
    call: Call,
    card: Card,
    variants: tuple[Variant, Variant],
    part: Slice,
    spans: Address | None,
    scratch: Scratch,
    places: dict[str, Array] | None = None,
) -> list[Launch]:
    """The variants are those with queries and with keys for rows. The slice is of whole groups."""
    first = _BackwardPass(call, card, variants[0], part, spans, scratch, places)
    second = _BackwardPass(call, card, variants[1], part, spans, scratch, places, transposed=True)
    row_stats_tile = variants[1].tiles.block_n
    operands, chains = first.prepare(row_stats_tile)
    for each in (first, second):
        each.run(operands, chains, row_stats_tile)
    return first.launches + second.launches


class _BackwardPass(Pass):
    def prepare(self, row_stats_tile: int) -> tuple[dict[str, Array], dict[str, Any]]:
        """What both passes read, and room for what the first finds listed."""
        call, problem, formats = self._call, self._problem, self._variant.formats
        tiles = problem.tile_slots(call.queries, row_stats_tile)
        extent = self._part.extent
        row_stats = self._scratch.array(extent.batch, extent.heads, tiles, 8 * row_stats_tile)
        self._add(
            programs.bwd_preprocess(formats.input, formats.head_dim_v, row_stats_tile),
            extent.batch * extent.heads * tiles,
            "BwdPreprocessParams",
            problem=problem,
            out=self._given("output"),
            grad_out=self._given("grad_output"),
            lse=self._lse(),
            grad_lse=self._lse("grad_lse"),
            row_stats=row_stats,
            query_tiles=tiles,
            aligned=is_16b_aligned(call.output) and call.head_dim_v % 8 == 0,
        )
        operands = {name: self._in_packets(name) for name in ("query", "key", "value", "grad_output")}
        return operands | {"row_stats": row_stats}, self._empty_chains()

    def _empty_chains(self) -> dict[str, Any]:
        call, blocks = self._call, self._call.blocks
        if blocks is None:
            return {}
        extent = self._part.extent
        batch, heads = (
            extent.batch if call.has_key_lengths else min(extent.batch, blocks.batch),
            min(extent.heads, blocks.heads),
        )
        rows, columns = (ceil_div(tokens, blocks.size) for tokens in (call.queries, call.keys))
        links = self._scratch.array(batch, heads, rows, 4 * blocks.width)
        size = batch * heads * columns * _CHAINS_BYTES
        cleared = self._scratch.take(size + 8)
        self._clear(cleared, size + 8)
        chains = Array.dense(cleared, batch, heads, columns, _CHAINS_BYTES, 4)
        return {"chains": chains, "links": links, "entries_used": cleared.plus(size)}

    def run(self, operands: dict[str, Array], chains: dict[str, Any], row_stats_tile: int) -> None:
        problem, variant, transposed = self._problem, self._variant, self._problem.transposed
        self._chains = chains
        walk, _ = self._survey()
        sides = [("query", "grad_output"), ("key", "value")]
        rows, columns = reversed(sides) if transposed else sides
        # A tile of keys meets all the query heads of its group in turn.
        tiling = self._tiling._replace(group_tiles=1) if transposed else self._tiling
        blocks, fields = self._grid(tiling)
        fields |= walk | {"query": operands[rows[0]], "key": operands[columns[0]], "value": operands[columns[1]]}
        backward = {
            "fwd": nested(fields | {"out": self._given(f"grad_{rows[0]}"), "lse": self._lse()}),
            "grad_out": operands[rows[1]],
            "grad_value": self._given("grad_value"),
            "grad_key_bias": self._places.get("grad_key_bias"),
            "running_max": self._places.get("running_max"),
            "row_stats": operands["row_stats"],
            "row_stats_tile": row_stats_tile,
        }
        program = programs.backward(variant, transposed)
        if variant.route == "mma":
            self._add(program, blocks, "BwdParams", **backward)
            return

        def operand(name: str) -> Operand:
            size = self._layout(name).shape[3]
            heads = problem.key_heads * (1 if name in ("key", "value") else problem.group)
            return Operand(operands[name], heads, 2, size, 2 * round_up(size, 32))

        tiles, heads = variant.tiles, self._part.extent.heads
        maps: dict[str, Any] = {
            "query": map_of_rows(operand(rows[0]), problem, tiling, tiles.block_m),
            "grad_out": map_of_rows(operand(rows[1]), problem, tiling, tiles.block_m),
            "key": map_of_columns(operand(columns[0]), problem, tiles.block_n),
            "value": map_of_columns(operand(columns[1]), problem, tiles.block_n),
            "row_stats": map_of_tiles(operands["row_stats"], heads, problem, 8, tiles.block_n) if transposed else None,
        }
        self._add(program, blocks, "BwdTmaParams", **maps, bwd=nested(backward))
