"""Regroups each head's tokens, pools its tiles, and finds what skipping them does to its sampled rows."""

from __future__ import annotations

from typing import Any

from anyattn._jit.launch import Address
from anyattn._jit.program import Program
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.formats import TYPE_NAMES, ceil_div, round_up
from anyattn._routes.cuda.steps.clear import clear
from anyattn._routes.cuda.tolerance.methods import LEVELS, REGROUPED_SAMPLES, SCREENED_SAMPLES, TILE
from anyattn._routes.cuda.tolerance.samples import Samples

_SUMMARY_BYTES = 16 + 2 * 4 * 256
_SKETCH_DIM, _PART_DIM, _SKETCH_CTA_KEYS = 32, 8, 512
_RUN_TILES = 32
_MARK = program_for("tolerance/mark_tokens", 256)


class TileRanking:
    """Making one adds the launches that order the tokens. `RegroupParams` says what the arrays hold."""

    def __init__(self, b: PlanBuilder, inputs: dict[str, Any], dense_tokens: tuple[int, ...]) -> None:
        call = b.call
        self._heads = (b.part.extent.batch, b.part.extent.heads)
        self._inputs = {"Input": TYPE_NAMES[call.dtype], "ALIGNED": inputs["aligned"]}
        self._head_dim, self._head_dim_v = round_up(call.head_dim, 32), round_up(call.head_dim_v, 32)
        self._sketches = {32: 1, 64: 2}.get(self._head_dim_v, 4)
        self.query_tiles, self.key_tiles = ceil_div(call.queries, TILE), ceil_div(call.keys, TILE)
        self.row_tiles = round_up(self.key_tiles, TILE)
        """The length of a row that has an entry for each KV tile."""
        self.weighted_keys: Array | None = inputs.get("weighted_keys")

        self.summaries = self._scratch(b, 1, _SUMMARY_BYTES)
        self._fields: dict[str, Any] = {
            "inputs": inputs,
            "dense_tokens": _marked(b, dense_tokens),
            "summaries": self.summaries,
            "query_tiles": self.query_tiles,
            "key_tiles": self.key_tiles,
        }
        self.key_order = self._fields["order"] = self._order(b)
        self.query_order = self.key_order if call.queries == call.keys else None

        size = call.dtype.itemsize
        self.pooled_keys = self._scratch(b, self.key_tiles, size * self._head_dim, size)
        self.pooled_values = self._scratch(b, self.key_tiles, size * self._head_dim_v, size)
        self.pooled_biases = self._scratch(b, self.row_tiles, 4)
        self.pooled_visible = self._scratch(b, 1, self.row_tiles)
        self.levels = self._scratch(b, self.query_tiles, self.row_tiles)
        self._curves = {
            name: self._scratch(b, REGROUPED_SAMPLES, 4 * LEVELS)
            for name in ("skip_errors", "skipped_tiles", "pooled_outputs")
        }

    @property
    def orders(self) -> dict[str, Array | None]:
        """As `QuantizeParams` names them."""
        return {"query_order": self.query_order, "key_order": self.key_order}

    @property
    def errors(self) -> dict[str, Array]:
        """What `weigh` has found, as `JudgeHeadsParams` names it."""
        return {"summaries": self.summaries, **self._curves}

    def weigh(self, b: PlanBuilder, samples: Samples, first_dense: int) -> None:
        """Fills the pooled arrays, levels and `errors`, and sends heads that need most tiles to `first_dense`."""
        k_bytes, sketch_bytes = 2 * self._head_dim, 2 * _SKETCH_DIM * self._sketches
        with b.temporaries():
            arrays = self._curves | {
                "pooled_keys": self.pooled_keys,
                "pooled_values": self.pooled_values,
                "pooled_biases": self.pooled_biases,
                "pooled_visible": self.pooled_visible,
                "levels": self.levels,
                "sample_positions": samples.positions,
                "sample_tokens": samples.tokens,
                "sample_lse": samples.lse,
                "sample_norms": samples.norms,
                "screened_norms": self._scratch(b, SCREENED_SAMPLES, 4),
                "pooled_sketches": self._scratch(b, self.row_tiles // 4, 4 * sketch_bytes),
                "pooled_norms": self._scratch(b, self.row_tiles, 4),
                "centred_keys": self._scratch(b, self.key_tiles * (TILE + 1), k_bytes),
                "mean_queries": self._scratch(b, self.query_tiles, k_bytes),
                "sample_weights": self._scratch(b, REGROUPED_SAMPLES // 2, 8 * self.row_tiles),
                "sample_outputs": self._scratch(b, REGROUPED_SAMPLES // 2, 4 * _PART_DIM * self.row_tiles),
                "sample_pooled_weights": self._scratch(b, REGROUPED_SAMPLES, 4 * self.row_tiles),
            }
            with b.temporaries():
                with_sketches = arrays | {"value_sketches": self._scratch(b, self.key_tiles * TILE, sketch_bytes)}
                self._pool(b, with_sketches)
                stage_bytes = TILE * (k_bytes + sketch_bytes) + 2 * sketch_bytes
                self._weigh(b, "weigh_samples", REGROUPED_SAMPLES, stage_bytes, with_sketches)
            self._trace(b, arrays, SCREENED_SAMPLES)
            samples.judge(b, "exact", first_dense, self.errors, screened=arrays["screened_norms"])
            self._rank(b, arrays)
            self._trace(b, arrays, REGROUPED_SAMPLES)
        samples.judge(b, "exact", first_dense, self.errors)

    def _pool(self, b: PlanBuilder, arrays: dict[str, Array]) -> None:
        sizes = {"HEAD_DIM": self._head_dim, "HEAD_DIM_V": self._head_dim_v, "VALUE_SKETCHES": self._sketches}
        narrow = self._inputs["ALIGNED"] and b.call.dtype.itemsize == 2 and self._head_dim_v <= 128
        ctas = 4 if narrow and "bf16_mma" not in b.card.arch.lacks else 2  # Rounding to bf16 then takes registers.
        program = self._program("pool_tiles", 128, 0, **sizes, CTAS_PER_SM=ctas)
        self._launch(b, program, ceil_div(self.key_tiles + self.query_tiles, 4), arrays)

    def _rank(self, b: PlanBuilder, arrays: dict[str, Array]) -> None:
        scores = {
            name: self._scratch(b, self.query_tiles, 4 * self.row_tiles) for name in ("tile_scores", "tile_wants")
        }
        self._weigh(b, "weigh_means", self.query_tiles, TILE * 2 * self._head_dim, arrays | scores)
        wants = self._program("weigh_queries", 128, 0, HEAD_DIM=self._head_dim, CTAS_PER_SM=3)
        for program in (wants, self._program("rank_tiles", 128, 4 * 1024)):
            self._launch(b, program, ceil_div(self.query_tiles, 4), arrays | scores)

    def _trace(self, b: PlanBuilder, arrays: dict[str, Array], rows: int) -> None:
        program = self._program(
            "trace_errors", 128, 0, VALUE_SKETCHES=self._sketches, SCREENING=rows < REGROUPED_SAMPLES
        )
        self._launch(b, program, rows // 4, arrays)

    def _weigh(self, b: PlanBuilder, name: str, rows: int, stage_bytes: int, arrays: dict[str, Array]) -> None:
        """With two M tiles, a warp reads each key from shared memory half as often."""
        m_tiles = 2 if self._head_dim <= 128 and "bf16_mma" not in b.card.arch.lacks else 1
        shape = {"HEAD_DIM": self._head_dim, "M_TILES": m_tiles, "VALUE_SKETCHES": self._sketches}
        fits_two = self._head_dim <= 64 or name == "weigh_means"
        shape["STAGES"] = stages = 1 if "cp_async" in b.card.arch.lacks else 2
        program = self._program(name, 256, stages * stage_bytes, **shape, CTAS_PER_SM=2 if fits_two else 1)
        self._launch(b, program, ceil_div(rows, 128 * m_tiles) * ceil_div(self.key_tiles, _RUN_TILES), arrays)

    def _order(self, b: PlanBuilder) -> Array:
        call, slots = b.call, self.key_tiles * TILE
        order, other = self._scratch(b, slots, 4), self._scratch(b, slots, 4)
        with b.temporaries():
            arrays = {"key_sketches": self._scratch(b, call.keys, 2 * _SKETCH_DIM), "bins": self._scratch(b, 1, slots)}
            start = self._program(
                "start_order", 512, 16 * (16 + 128), Mask=TYPE_NAMES[call.mask.dtype] if call.mask else "void"
            )
            mask = call.mask and b.view("mask", call.mask).array
            self._launch(b, start, 1, {"mask": mask, "order": order, "next_order": other})

            sketch = self._program("sketch_keys", 128, 2 * _SKETCH_DIM * self._head_dim, HEAD_DIM=self._head_dim)
            self._launch(b, sketch, ceil_div(call.keys, _SKETCH_CTA_KEYS), arrays | {"order": order})

            for depth in range((self.key_tiles - 1).bit_length()):
                tiles = self.key_tiles >> depth
                warps = 32 if tiles > 32 else 8 if tiles > 8 else 2  # The self-check's probe reaches all three.
                shared_bytes = 1024 * (warps + 1) + 8 * warps + 4 * _SKETCH_DIM * (warps + 1)
                split = self._program("split_groups", 32 * warps, shared_bytes, CTAS_PER_SM={32: 1, 8: 3, 2: 8}[warps])
                self._launch(b, split, 2**depth, arrays | {"order": order, "next_order": other, "depth": depth})
                order, other = other, order
        return order

    def _scratch(self, b: PlanBuilder, rows: int, row_bytes: int, channel_bytes: int = 1) -> Array:
        return b.scratch(*self._heads, rows, row_bytes, channel_bytes)

    def _program(self, name: str, threads: int, shared_bytes: int, **constants: str | int) -> Program:
        loads = self._inputs | {"PREDICATED_LOADS": name == "pool_tiles"}  # Its loads overlap as they are.
        return program_for(f"tolerance/{name}", threads, shared_bytes, **loads, **constants)

    def _launch(self, b: PlanBuilder, program: Program, ctas_per_head: int, fields: dict[str, Any]) -> None:
        fields = self._fields | fields | {"inputs": self._fields["inputs"] | {"filter": b.filter}}
        b.launch(program, self._heads[0] * self._heads[1] * ctas_per_head, "RegroupParams", **fields)


def _marked(b: PlanBuilder, ranges: tuple[int, ...]) -> Address | None:
    if not ranges:
        return None
    size = round_up(max(b.call.queries, b.call.keys), 4)
    flags = b.reserve(size)
    clear(b, flags, size)
    for start, stop in zip(ranges[::2], ranges[1::2], strict=True):
        b.launch(_MARK, ceil_div(stop - start, _MARK.threads), "MarkTokensParams", flags=flags, start=start, stop=stop)
    return flags
