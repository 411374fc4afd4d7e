"""Checks a packed call's `cu_seqlens` and page table on the device, and turns them into a table of spans."""

from __future__ import annotations

from dataclasses import replace

from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for

PROGRAM = program_for("prepare/index_sequences", 256, 8 * 256)
PAGED_PROGRAM = program_for("prepare/index_pages", 256, 64)
_SPAN_BYTES = 16


def index_sequences(b: PlanBuilder) -> PlanBuilder:
    """The same builder, with `spans` if the call is packed."""
    call = b.call
    if call.sequences is None:
        return b
    spans = b.reserve((call.sequences + 2) * _SPAN_BYTES)
    if call.page_table is not None:
        return _index_pages(replace(b, spans=spans))
    b.launch(
        PROGRAM,
        1,
        "IndexSequencesParams",
        query_offsets=b.address("cu_seqlens_q"),
        key_offsets=b.address("cu_seqlens_k"),
        key_lengths=b.address_if(call.has_key_lengths, "key_lengths"),
        spans=spans,
        sequences=call.sequences,
        queries=call.queries,
        keys=call.keys,
    )
    return replace(b, spans=spans)


def page_table_of(b: PlanBuilder) -> dict[str, object] | None:
    """The kernels' `PageTable`, if the call is paged."""
    if (table := b.call.page_table) is None:
        return None
    return {"numbers": b.address("page_table"), "stride": table.strides[0], "pages": b.call.key.shape[0]}


def _index_pages(b: PlanBuilder) -> PlanBuilder:
    b.launch(
        PAGED_PROGRAM,
        b.problem.span_count,
        "IndexPagesParams",
        problem=b.problem,
        table=page_table_of(b),
        query_offsets=b.address("cu_seqlens_q"),
        key_offsets=b.address_if(not b.call.has_key_lengths, "cu_seqlens_k"),
        spans=b.spans,
        page_size=b.call.key.shape[2],
    )
    return b
