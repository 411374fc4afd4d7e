"""The sampled rows of each head: which they are, their exact and lossy outputs, and the verdict on those."""

from __future__ import annotations

from typing import Any

import torch

from anyattn._routes.cuda import config, tma
from anyattn._routes.cuda.arrays import Array
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for
from anyattn._routes.cuda.formats import TYPE_NAMES, ceil_div, round_up
from anyattn._routes.cuda.loop import Loop, schedule
from anyattn._routes.cuda.steps.align import copy_rows
from anyattn._routes.cuda.steps.quantize import row_scale_bytes
from anyattn._routes.cuda.tolerance.methods import SCREENED_SAMPLES
from anyattn._spec.precisions import PRECISIONS

_KEYS_PER_SPLIT, _MOST_SPLITS = 2048, 16
_EXACT_ERRORS = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 3e-6}
_JUDGE = program_for("tolerance/judge_heads", 1024, 16 * 1024)


class Samples:
    """The scratch memory of one slice's sampled rows, and the steps that use it."""

    def __init__(self, b: PlanBuilder, count: int, tolerance: float) -> None:
        call = b.call
        self.count, self._tolerance = count, tolerance
        self._sequences, self._heads = b.problem.span_count or b.part.extent.batch, b.part.extent.heads
        # So few rows cannot fill the GPU, so CTAs split the keys. The lengths alone decide, and no other head.
        self._splits = min(max(call.keys // (call.sequences or 1) // _KEYS_PER_SPLIT, 1), _MOST_SPLITS)
        self._split_bytes = round_up(call.head_dim_v * call.dtype.itemsize, 16)
        self._sinks = b.address("sinks").plus(4 * b.part.first_head) if call.has_sinks else None
        self.positions, self.tokens, self.lse = (self._rows(b, 4, 0) for _ in range(3))
        self.norms, self._rounding_errors = (self._rows(b, 4, 0) for _ in range(2))
        self._exact = self._results(b)

    def pick(
        self, b: PlanBuilder, inputs: dict[str, Any], summaries: Array | None, verdicts: Array, last_method: int
    ) -> None:
        b.launch(
            program_for("tolerance/pick_samples", self.count, 8 * self.count),
            self._sequences * self._heads,
            "PickSamplesParams",
            inputs=inputs,
            summaries=summaries,
            verdicts=verdicts,
            positions=self.positions,
            tokens=self.tokens,
            last_method=last_method,
        )

    def run_exact(self, b: PlanBuilder, loop: Loop, inputs: dict[str, Any]) -> None:
        with b.temporaries():
            self._sample_pass(b, loop, inputs, self._exact)

    def run_lossy(self, b: PlanBuilder, loop: Loop, inputs: dict[str, Any]) -> None:
        with b.temporaries():
            lossy = self._results(b)
            self._sample_pass(b, loop, inputs, lossy)
            self.compare(b, lossy)

    def judge(
        self,
        b: PlanBuilder,
        precision: str,
        next_method: int,
        skipping: dict[str, Array] | None = None,
        screened: Array | None = None,
    ) -> None:
        """It follows `run_lossy`, or in exact `compare`. `skipping` has the fields that a sparse method adds.

        `screened` has the norms of a screening's rows, which are then the only ones.
        """
        b.launch(
            _JUDGE,
            self._sequences * self._heads,
            "JudgeHeadsParams",
            filter=b.filter,
            norms=screened or self.norms,
            rounding_errors=self._rounding_errors,
            is_lossy=precision != "exact",
            **(skipping or {}),
            tolerance=self._tolerance,
            exact_error=_EXACT_ERRORS[b.call.dtype],
            pooled_error=PRECISIONS[precision].error_limit,
            next_method=next_method,
            heads=self._heads,
            samples=SCREENED_SAMPLES if screened else self.count,
        )

    def _rows(self, b: PlanBuilder, row_bytes: int, channel_bytes: int) -> Array:
        """A head's sequences lie end to end, so a main loop can address them as a batch or as packed."""
        sequence_bytes = self.count * row_bytes
        data = b.reserve(self._heads * self._sequences * sequence_bytes)
        return Array(data, sequence_bytes, self._sequences * sequence_bytes, row_bytes, channel_bytes)

    def _results(self, b: PlanBuilder) -> dict[str, Array]:
        out = self._rows(b, self._splits * self._split_bytes, b.call.dtype.itemsize)
        return {"out": out, "lse": self._rows(b, 4 * self._splits, 4)}

    def _gather(self, b: PlanBuilder, rows: Array, row_bytes: int, sources: Array, *, aligned: bool) -> Array:
        """`copy_rows` counts in pairs of bytes."""
        copy = self._rows(b, round_up(row_bytes, 16), 2)
        shape = (self._sequences, self._heads, self.count, row_bytes // 2)
        copy_rows(b, rows._replace(channel=2), copy, shape, sources=sources, filter=b.filter, aligned=aligned)
        return copy

    def _sample_pass(self, b: PlanBuilder, loop: Loop, inputs: dict[str, Any], results: dict[str, Array]) -> None:
        """The main loop, on copies of the sampled rows of its Q. See `_kernels/tolerance/sample_pass.cuh`."""
        (variant, problem, tiling), formats = loop, loop.variant.formats
        sources = self.positions if variant.regrouped else self.tokens
        row_bytes = formats.qk_row_bytes if formats.quantizes_qk else 2 * b.call.head_dim
        arrays = inputs | results | {"query": self._gather(b, inputs["query"], row_bytes, sources, aligned=True)}
        if formats.quantizes_qk:
            arrays["row_scales"] = self._gather(
                b, inputs["row_scales"], row_scale_bytes(formats), sources, aligned=False
            )
        if (kinds := inputs.get("tile_kinds")) and kinds.token:
            arrays["tile_kinds"] = None  # They are by query tile, and the sampled rows of a tile come from many.

        tiling = tiling._replace(query_tiles=ceil_div(self.count, variant.tiles.block_m), splits=self._splits)
        grid, fields = schedule(b, Loop(variant, problem._replace(batch=self._sequences), tiling))
        fields |= {"samples": self.count, "sample_positions": self.positions, "split_bytes": self._split_bytes}
        as_copied = Loop(variant, problem._replace(queries=self.count * (problem.span_count or 1)), tiling)
        maps = tma.forward_maps(as_copied, arrays["query"], arrays["key"], arrays["value"]) if variant.tiles.tma else {}
        b.launch(config.forward(variant), grid, "FwdTmaParams", **maps, fwd=fields | arrays | {"filter": b.filter})

    def compare(self, b: PlanBuilder, lossy: dict[str, Array] | None = None) -> None:
        """Finds each row's exact LSE and norm, and the error of its `lossy` results."""
        program = program_for("tolerance/compare_rows", 128, Output=TYPE_NAMES[b.call.dtype])
        b.launch(
            program,
            self._sequences * self._heads * self.count // (program.threads // 32),  # A warp takes a row.
            "CompareRowsParams",
            filter=b.filter,
            exact=self._exact,
            lossy=lossy,
            norms=self.norms,
            rounding_errors=self._rounding_errors,
            lse=self.lse,
            sinks=self._sinks,
            split_bytes=self._split_bytes,
            heads=self._heads,
            samples=self.count,
            splits=self._splits,
            head_dim_v=b.call.head_dim_v,
        )
