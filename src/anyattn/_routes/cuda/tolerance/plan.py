"""The steps of a call with a tolerance.

Nothing is read on the host, so the plan has the launches of every method, and each of those serves only the heads that
are at its method when it runs. See `_kernels/tolerance/verdict.cuh`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from anyattn._routes.cuda.arrays import Array, HeadFilter
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.forward import main_loop, prepare_inputs, results_of
from anyattn._routes.cuda.loop import Loop
from anyattn._routes.cuda.plan import Plan
from anyattn._routes.cuda.steps.mask_tiles import classify_mask_tiles
from anyattn._routes.cuda.steps.quantize import input_fields
from anyattn._routes.cuda.steps.statistics import find_weighted_keys
from anyattn._routes.cuda.steps.varlen import index_sequences
from anyattn._routes.cuda.tolerance import sparse_loop
from anyattn._routes.cuda.tolerance.methods import Tolerance, samples_for, sparse_call, variant_of
from anyattn._routes.cuda.tolerance.ranking import TileRanking
from anyattn._routes.cuda.tolerance.report import VERDICT_BYTES
from anyattn._routes.cuda.tolerance.samples import Samples
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout


def tolerance_plan(call: Call, card: Card, route: str, tolerance: Tolerance) -> Plan:
    """From `Tensors` to the output, the LSE and a Verdict for each head of each sequence."""
    b = index_sequences(PlanBuilder.start(call, card, "output", "lse", "verdicts"))
    shape = (b.problem.span_count or call.batch, call.heads)
    verdicts = Array.dense(b.address("verdicts"), *shape, 1, VERDICT_BYTES, 0)
    b.in_slices(lambda b: _attend(b, route, tolerance, verdicts.starting_at(*b.part[:2])))
    lse = Layout.dense(call.output.shape[:3], torch.float32) if call.return_lse else None
    return b.finish(call.output, lse, Layout.dense((*shape, VERDICT_BYTES), torch.uint8))


def _attend(b: PlanBuilder, route: str, tolerance: Tolerance, verdicts: Array) -> None:
    methods, last = tolerance.methods, len(tolerance.methods) - 1
    exact_loop = Loop.of(b, variant_of(b.call, b.card, route, methods[last]))
    exact_inputs, fields = prepare_inputs(b, exact_loop), _input_fields(b, exact_loop, tolerance.skips_tiles)

    def serving(method: int) -> PlanBuilder:
        return replace(b, filter=HeadFilter(verdicts, method))

    samples = Samples(b, samples_for(b.call, tolerance.skips_tiles), tolerance.error)
    ranking = TileRanking(b, fields, tolerance.dense_tokens) if tolerance.skips_tiles else None
    orders, summaries = (ranking.orders, ranking.summaries) if ranking else ({}, None)
    samples.pick(b, fields | orders, summaries, verdicts, last)
    samples.run_exact(serving(0), exact_loop, exact_inputs)
    if ranking:
        samples.compare(serving(0))
        ranking.weigh(serving(0), samples, first_dense=[method.sparse for method in methods].index(False))

    for number, method in enumerate(methods[:last]):
        own, variant = serving(number), variant_of(b.call, b.card, route, method)
        with b.temporaries():
            if ranking and method.sparse:
                inputs = sparse_loop.prepare_inputs(own, variant, ranking)
                own = replace(own, call=sparse_call(b.call)).ungrouped()
                loop = Loop.of(own, variant)
                if method.precision != "exact":
                    samples.run_lossy(own, loop, inputs | sparse_loop.list_all_tiles(own, loop, ranking))
                    samples.judge(own, method.precision, number + 1, ranking.errors)
                inputs |= sparse_loop.list_kept_tiles(own, loop, ranking)
            else:
                loop = Loop.of(own, variant)
                # Nearly every head starts at method 0, so there the quantizer need not ask.
                inputs = prepare_inputs(own if number else b, loop)
                samples.run_lossy(own, loop, inputs)
                samples.judge(own, method.precision, number + 1)
            main_loop(own, loop, **inputs, **results_of(b))
    main_loop(serving(last), exact_loop, **exact_inputs, **results_of(b))


def _input_fields(b: PlanBuilder, loop: Loop, skips_tiles: bool) -> dict[str, Any]:
    """Fields of `QuantizeParams` for each query head, with the keys that a key-padding mask leaves."""
    call, formats, by_head = b.call, loop.variant.formats, b.ungrouped()
    fields = input_fields(by_head, b.qkv(), formats, kv_repeat=b.part.extent.group)
    if call.mask is None or loop.variant.mask_has_rows or call.blocks is not None:
        return fields
    # To regroup a key as padding drops it, so under a finite bias it must be shown to have no weight.
    mask = classify_mask_tiles(
        by_head, Loop.of(by_head, loop.variant), None, mark_visible=True, find_biases=skips_tiles
    )
    weighted = mask.biases and find_weighted_keys(by_head, formats, fields, mask.biases)
    return fields | {"weighted_keys": weighted or mask.visible_keys}
