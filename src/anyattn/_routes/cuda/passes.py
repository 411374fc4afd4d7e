"""What the launches of a forward and of a backward pass have in common."""

from __future__ import annotations

import math
from typing import Any

from anyattn._jit.launch import Address, Launch
from anyattn._jit.program import Program
from anyattn._jit.structs import make_launch, structures
from anyattn._routes.cuda import config as programs
from anyattn._routes.cuda.arrays import SLOTS, Array, Scratch, gradient_layout, is_16b_aligned
from anyattn._routes.cuda.config import Variant
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._routes.cuda.geometry import Problem, Slice, Tiling, tiling_for
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout

LOG2_E = math.log2(math.e)
_SPAN_BYTES = _TILE_LIST_BYTES = 16


def _launch(program: Program, blocks: int, structure: str, /, **fields: object) -> Launch:
    return make_launch(program, blocks, structures(programs.SOURCES / "params.cuh")[structure], **nested(fields))


def nested(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value._asdict() if isinstance(value, (Array, Problem, Tiling)) else value
        for name, value in fields.items()
    }


def index_sequences(call: Call, sequences: int, scratch: Scratch) -> tuple[Launch, Address]:
    """The launch that turns a packed call's offsets into spans, and where it puts them."""
    spans = scratch.take((sequences + 2) * _SPAN_BYTES)
    launch = _launch(
        programs.INDEX_SEQUENCES,
        1,
        "IndexSequencesParams",
        query_offsets=Address(SLOTS["cu_seqlens_q"]),
        key_offsets=Address(SLOTS["cu_seqlens_k"]),
        key_lengths=Address(SLOTS["key_lengths"]) if call.has_key_lengths else None,
        spans=spans,
        sequences=sequences,
        queries=call.queries,
        keys=call.keys,
    )
    return launch, spans


class Pass:
    """One walk over a slice's scores. It gathers `launches`, and takes from `scratch` what they need."""

    def __init__(
        self,
        call: Call,
        card: Card,
        variant: Variant,
        part: Slice,
        spans: Address | None,
        scratch: Scratch,
        places: dict[str, Array] | None = None,
        transposed: bool = False,
    ) -> None:
        """`places` are where this slice has tensors that are not the caller's."""
        self._places = places or {}
        self.launches: list[Launch] = []
        self._call, self._card, self._variant, self._part, self._scratch = call, card, variant, part, scratch
        self._sources = Address(SLOTS["sources"]) if call.gathered else None
        self._open_side = call.queries + call.keys
        self._problem = Problem(
            spans,
            Address(SLOTS["key_lengths"], 4 * part.first_batch) if call.has_key_lengths else None,
            0 if call.sequences is None else call.sequences + 2,
            *part.extent,
            call.queries,
            call.keys,
            call.head_dim,
            call.head_dim_v,
            self._open_side if call.window_left is None else call.window_left,
            self._open_side if call.window_right is None else call.window_right,
            call.bottom_right,
        )
        if transposed:
            self._problem = self._problem.turned()
        self._tiling = tiling_for(self._problem, variant.tiles.block_m, variant.decoding)
        self._key_tiles = self._problem.tile_slots(self._problem.keys, variant.tiles.block_n)
        self._chains: dict[str, Any] = {}
        """The fields of `ListTilesParams` through which one pass tells a transposed one of the lists."""

    def _add(self, program: Program, blocks: int, structure: str, /, **fields: object) -> None:
        self.launches.append(_launch(program, blocks, structure, **fields))

    def _layout(self, name: str) -> Layout:
        layout: Layout = getattr(self._call, name.removeprefix("grad_"))
        return gradient_layout(layout) if name in ("grad_query", "grad_key", "grad_value") else layout

    def _given(self, name: str) -> Array:
        """This slice of the call's tensor."""
        if name in self._places:
            return self._places[name]
        layout = self._layout(name)
        head = self._part.first_head * layout.shape[1] // self._call.heads
        return Array.of(name, layout).starting_at(self._part.first_batch, head)

    def _lse(self, name: str = "lse") -> Array:
        call = self._call
        rows = Array.dense(Address(SLOTS[name]), call.batch, call.heads, call.queries, 4, 0)
        return rows._replace(channel=4 * call.batch * call.heads * call.queries).starting_at(*self._part[:2])

    def _oriented(self, array: Array) -> Array:
        return array._replace(token=array.channel, channel=array.token) if self._problem.transposed else array

    def _narrowed(self, *arrays: Array) -> tuple[Problem, Tiling]:
        """Along a dimension that all these lack, one look at them serves."""
        problem, tiling = self._problem, self._tiling._replace(splits=1)
        if not any(array.batch for array in arrays) and not problem.key_lengths:
            problem = problem._replace(batch=1)
        if not any(array.head for array in arrays):
            problem, tiling = problem._replace(key_heads=1, group=1), tiling._replace(group_tiles=1)
        return problem, tiling

    def _none_seen(self, problem: Problem) -> Array:
        """A flag for each key, cleared."""
        keys = round_up(problem.keys, 16)
        seen = self._scratch.array(problem.batch, problem.key_heads, 1, keys)
        self._clear(seen.data, problem.batch * problem.key_heads * keys)
        return seen

    def _clear(self, data: Address, size: int) -> None:
        words = ceil_div(size, 4)
        self._add(programs.CLEAR, ceil_div(words, programs.CLEAR.threads), "ClearParams", words=data, count=words)

    def _list_tiles(self, mark_seen: bool) -> tuple[Array | None, Array | None]:
        """The lists of key tiles, and which keys they show to a query."""
        call, part, blocks, keys = self._call, self._part, self._call.blocks, self._variant.tiles.block_n
        if blocks is None:
            return None, None
        rows = (blocks.batch, blocks.heads, ceil_div(call.queries, blocks.size))
        indices, counts = (
            Array.dense(Address(SLOTS[name]), *rows, 4 * width, 4).starting_at(part.first_batch, part.first_head)
            for name, width in (("block_indices", blocks.width), ("block_counts", 1))
        )
        problem, tiling = self._narrowed(counts)
        heads, listed = problem.key_heads * problem.group, blocks.width * blocks.size // keys
        room = min(listed, self._key_tiles)
        entries = tiling.query_tiles * room
        sizes = [
            Address(SLOTS[name]) if getattr(blocks, f"has_{name}") else None for name in ("key_sizes", "query_sizes")
        ]
        if problem.transposed:
            # One list may be as long as any, but all together have no more pairs of tiles than the caller's.
            room, sizes = self._key_tiles, sizes[::-1]
            entries = min(rows[2] * listed * blocks.size // tiling.tile_queries, tiling.query_tiles * room)
        lists = self._scratch.array(problem.batch, heads, tiling.query_tiles, _TILE_LIST_BYTES)
        seen = self._none_seen(problem) if mark_seen else None
        program, count = programs.list_tiles(keys), problem.batch * heads * tiling.query_tiles
        self._add(
            program,
            ceil_div(count, program.threads // 32),
            "ListTilesParams",
            problem=problem,
            tiling=tiling,
            indices=indices,
            counts=counts,
            key_sizes=sizes[0],
            query_sizes=sizes[1],
            tile_lists=lists,
            entries=self._scratch.take(4 * problem.batch * heads * entries),
            max_entries=room,
            **self._chains,
            visible_keys=seen,
            block_size=blocks.size,
            width=blocks.width,
            lists=count,
        )
        return lists, seen

    def _survey(self) -> tuple[dict[str, Any], Array | None]:
        """What the walk needs of the lists and the mask, and if keys are to be prepared, which of them are seen."""
        layout, prepares_keys = self._call.mask, self._variant.formats.prepares_keys
        lists, seen = self._list_tiles(mark_seen=prepares_keys and layout is None)
        if layout is None or self._variant.mask is None:
            return {"tile_lists": lists}, seen
        mask = self._given("mask")
        # One row of kinds serves a mask of one row, whatever is listed. But which keys are seen depends on both.
        followed = lists if mask.token or prepares_keys else None
        problem, tiling = self._narrowed(mask, followed or mask)
        keys, key_tiles = self._variant.tiles.block_n, self._key_tiles
        # A mask is best read along its rows, and a tile is of one kind whichever way it is turned.
        turned_back = problem.transposed and followed is None
        if turned_back:
            problem, rows = problem.turned(), keys
            keys, key_tiles = tiling.tile_queries, tiling.query_tiles
            tiling = tiling._replace(query_tiles=self._key_tiles, tile_queries=rows)
        elif problem.transposed:
            mask, layout = self._oriented(mask), layout.turned()
        if not mask.token and followed is None:
            problem = problem._replace(queries=1, window_left=self._open_side, window_right=self._open_side)
            tiling = tiling._replace(query_tiles=1)
        head_tiles = problem.key_heads * tiling.group_tiles
        kinds = self._scratch.array(problem.batch, head_tiles, tiling.query_tiles, key_tiles)
        seen = self._none_seen(problem) if prepares_keys else None
        aligned = mask.channel != 0 and is_16b_aligned(layout)
        program = programs.classify_mask_tiles(self._variant.mask, keys)
        self._add(
            program,
            problem.batch * head_tiles * tiling.query_tiles * ceil_div(key_tiles, program.threads // 32),
            "ClassifyMaskTilesParams",
            problem=problem,
            tiling=tiling,
            mask=mask,
            tile_kinds=kinds,
            tile_lists=followed,
            visible_keys=seen,
            key_tiles=key_tiles,
            aligned=aligned,
        )
        if turned_back:
            mask, kinds, aligned = self._oriented(mask), self._oriented(kinds), False
        turned = self._problem.transposed and mask.token != 0 and is_16b_aligned(self._layout("mask"))
        fields = {"mask": mask, "mask_aligned": aligned, "mask_columns_aligned": turned, "tile_kinds": kinds}
        return fields | {"tile_lists": lists}, seen

    def _in_packets(self, name: str) -> Array:
        """A 16-bit input itself if its rows can be read 16 bytes at a time, and otherwise a copy."""
        layout = self._layout(name)
        given, extent = self._given(name), self._part.extent
        if is_16b_aligned(layout) and not self._sources:
            return given
        batch = extent.batch if given.batch else 1
        heads = (extent.key_heads if name in ("key", "value") else extent.heads) if given.head else 1
        tokens, size = layout.shape[2:]
        copy = self._scratch.array(batch, heads, tokens, 2 * round_up(size, 8), 2)
        blocks = ceil_div(batch * heads * tokens * ceil_div(size, 8), programs.REALIGN.threads)
        places = {"from": given, "to": copy, "sources": self._sources, "aligned": is_16b_aligned(layout)}
        self._add(
            programs.REALIGN, blocks, "RealignParams", **places, batch=batch, heads=heads, tokens=tokens, head_dim=size
        )
        return copy

    def per_head(self, table: str, rows: int) -> Array:
        call, part = self._call, self._part
        slopes = Array(Address(SLOTS[table]), 4 * call.heads * (rows > 1), 4)
        # The first span holds the rows before the first sequence.
        return slopes.starting_at(part.first_batch if call.sequences is None else -1, part.first_head)

    def _grid(self, tiling: Tiling) -> tuple[int, dict[str, Any]]:
        """The main kernel's blocks, and the fields of `FwdParams` that are not operands or results."""
        call, problem, variant = self._call, self._problem, self._variant
        # Blocks that stay hide one tile's end behind the next one's start. But they share the work out by count, so
        # where tiles differ in ways that only the device knows, the card's own scheduler does better.
        uneven = call.sequences is not None or call.has_key_lengths or call.blocks is not None
        stays = variant.route == "wgmma" and (not uneven or variant.tiles.pipelines > 1)
        columns = problem.batch * problem.key_heads * tiling.group_tiles * tiling.splits
        one_sided = (call.window_left is None) != (call.window_right is None)
        paired = stays and one_sided and columns * tiling.query_tiles > self._card.multiprocessors
        units = columns * (ceil_div(tiling.query_tiles, 2) if paired else tiling.query_tiles)
        fields = {
            "problem": problem,
            "tiling": tiling,
            "key_bias": self._places.get("key_bias"),
            "scale_log2": call.scale * LOG2_E,
            **{name: value for mod in call.mods for name, value in mod.params(self).items()},
            "work_units": units,
            "paired": paired,
        }
        resident = self._card.multiprocessors * variant.tiles.ctas_per_sm
        return min(ceil_div(units, variant.tiles.pipelines), resident) if stays else units, fields
