"""The measurements of one call. On a GPU they are queued behind it and read later, so that nothing waits."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anyattn._compat import is_transformed
from anyattn._core.audit.ledger import Findings
from anyattn._core.observe import ReportingRunner
from anyattn._routes.fallback import block_chunks, in_slots, paged
from anyattn._routes.fallback.dense_chunks import DenseChunk
from anyattn._routes.fallback.key_range import KeyRange, key_range_of
from anyattn._routes.fallback.softmax import Chunk, masked_matmul, softmax_of
from anyattn._spec.blocks import tiles_in
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.choice import Choice

_SAMPLED_HEADS, _SAMPLED_ROWS = 8, 32


class Part(NamedTuple):
    """A call that is a step of another."""

    call: Call
    choice: Choice
    block_counts: torch.Tensor | None


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Measurement:
    """Runs a call. It keeps none of the call's tensors."""

    def __init__(self, measures_error: bool) -> None:
        self._measures_error = measures_error
        self._seconds: float | None = None
        self._events: list[Any] = []
        self._names: list[str] = []
        self._figures: torch.Tensor | None = None

    def run(self, runner: Runner, call: Call, tensors: Tensors, parts: Sequence[Part] = ()) -> Result:
        """If the runner makes calls of its own, it adds them to `parts`, and the last has the blocks."""
        # Nothing runs during a capture, and the tensors of `torch.func` cannot be read.
        if call.empty or is_transformed() or is_capturing():
            return runner(tensors)
        self._mark(call.device)
        start = time.perf_counter()
        result, reported = (
            runner.with_figures(tensors) if isinstance(runner, ReportingRunner) else (runner(tensors), dict)
        )
        if call.device.type == "cpu":
            self._seconds = time.perf_counter() - start
        self._mark(call.device)

        with torch.no_grad(), torch.autocast(call.device.type, enabled=False):
            figures = _are_finite(tensors, result[0]) | reported()
            if self._measures_error and call.dropout_p == 0:
                figures["error"] = _sampled_error(call, in_slots(tensors), result[0])
            listing, lists = (parts[-1].call, parts[-1].block_counts) if parts else (call, tensors.block_counts)
            if listing.blocks is not None and lists is not None:
                figures["tiles_kept"] = lists.float().mean() / tiles_in(listing.keys, listing.blocks.size)
            self._names = list(figures)
            stacked = torch.stack([figure.float() for figure in figures.values()])
            self._figures = stacked.to("cpu", non_blocking=call.device.type == "cuda")
        self._mark(call.device)
        return result

    def is_ready(self) -> bool:
        return not self._events or self._events[-1].query()

    def findings(self) -> Findings:
        if self._figures is None:
            return Findings()
        if self._events:
            self._events[-1].synchronize()
            self._seconds = self._events[0].elapsed_time(self._events[1]) / 1000
        figures = dict(zip(self._names, self._figures.tolist(), strict=True))
        shares = {name: figures.pop(name) for name in Findings._fields if name in figures}
        heads = {name.split()[1]: int(figures.pop(name)) for name in self._names if name.startswith("heads ")}
        not_finite = tuple(name for name, finite in figures.items() if not finite)
        return Findings(self._seconds, not_finite, **shares, heads=heads or None)

    def _mark(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(torch.cuda.current_stream(device))


def _are_finite(tensors: Tensors, output: torch.Tensor) -> dict[str, torch.Tensor]:
    """By reductions, since `isfinite` would allocate a flag for each element."""
    whole = {"output": output, "query": tensors.query, "key": tensors.key, "value": tensors.value}
    if tensors.page_table is not None:  # A pool is far more than the call reads, and its free pages hold anything.
        del whole["key"], whole["value"]
    whole |= {} if tensors.alibi_slopes is None else {"alibi_slopes": tensors.alibi_slopes}
    largest = {name: torch.linalg.vector_norm(tensor, math.inf) for name, tensor in whole.items()}
    # In these two, -inf is an ordinary value.
    for name, logits in (("attn_mask", tensors.mask), ("sinks", tensors.sinks)):
        if logits is not None and logits.is_floating_point():
            largest[name] = logits.amax()
    return {name: value < math.inf for name, value in largest.items()}


def _sampled_error(call: Call, tensors: Tensors, output: torch.Tensor) -> torch.Tensor:
    """Relative L2, on evenly spaced rows of evenly spaced heads."""
    dtype = torch.float32 if call.dtype.itemsize == 2 or call.device.type == "mps" else torch.float64
    found, expected = [], []
    if call.page_table is not None:
        rows = torch.arange(0, call.queries, -(-call.queries // _SAMPLED_ROWS), device=output.device)
        found, expected = [output[0, :, rows].transpose(0, 1)], [paged.some_rows(call, tensors, rows, dtype)]
    else:
        key_range = key_range_of(call, tensors)
        for chunk, query, key, value in _samples(call, tensors, key_range, dtype):
            softmax = softmax_of(call, tensors, key_range, chunk, query, key)
            expected.append(masked_matmul(softmax.p, value, softmax.hidden) / softmax.row_sum)
            found.append(output[chunk.row_index()])
    exact = torch.cat(expected)
    error: torch.Tensor = torch.dist(torch.cat(found).to(dtype), exact) / exact.norm().clamp(torch.finfo(dtype).tiny)
    return error


def _samples(
    call: Call, tensors: Tensors, key_range: KeyRange, dtype: torch.dtype
) -> Iterator[tuple[Chunk, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Chunks with their query, key and value. With blocks, each is the front of one query tile."""
    if key_range.lists is not None:
        tiles = max(call.queries // key_range.lists.block_size, 1)
        for number in _spread(call.batch * call.heads * tiles):
            place = torch.full((1,), number, device=tensors.query.device)
            tile = block_chunks.chunk_of(
                call, key_range.lists, place // tiles, place % tiles, min(_SAMPLED_ROWS, call.queries)
            )
            yield tile, *tile.operands(call, tensors, dtype)
        return
    step = math.ceil(call.queries / _SAMPLED_ROWS)
    rows = slice((call.queries - 1) % step, call.queries, step)
    for number in _spread(call.batch * call.heads):
        entry, head = divmod(number, call.heads)
        chunk = DenseChunk(slice(entry, entry + 1), slice(head, head + 1), rows, slice(0, call.keys))
        key, value = (
            operand[entry, head * operand.shape[1] // call.heads][None, None].to(dtype)
            for operand in (tensors.key, tensors.value)
        )
        yield chunk, tensors.query[chunk.row_index()].to(dtype), key, value


def _spread(total: int) -> list[int]:
    """Evenly from the first to the last, since a fixed step could meet the same head in each batch entry."""
    sampled = min(total, _SAMPLED_HEADS)
    return [index * (total - 1) // max(sampled - 1, 1) for index in range(sampled)]
