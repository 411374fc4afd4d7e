"""Checks a packed call's `cu_seqlens` on the device, and turns them into a table of spans."""

from __future__ import annotations

from dataclasses import replace

from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.config import program_for

PROGRAM = program_for("prepare/index_sequences", 256, 8 * 256)
_SPAN_BYTES = 16


def index_sequences(b: PlanBuilder) -> PlanBuilder:
    """The same builder, with `spans` if the call is packed."""
    call = b.call
    if call.sequences is None:
        return b
    spans = b.reserve((call.sequences + 2) * _SPAN_BYTES)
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
