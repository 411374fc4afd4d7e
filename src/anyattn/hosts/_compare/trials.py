"""The runs of a comparison, in their order, and the row that each option's runs give."""

from __future__ import annotations

import gc
import math
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from anyattn._core.audit.timeline import Timeline
from anyattn.hosts._compare import results, state, usage
from anyattn.hosts._compare.options import Option, default_options
from anyattn.hosts._compare.results import Result
from anyattn.hosts._compare.row import Row

_SHORT_SECONDS, _MOST_REPEATS = 1.0, 5
_OTHER_SHAPE = "its result has another shape than torch's, so there is no error to give"
_NOT_FINITE = "its result or torch's holds NaN or infinite values"
_OWN_TAU = "the model has a tau of its own, so this reference is not exact"


class _Timing(NamedTuple):
    seconds: float
    peak_bytes: int | None
    result: Result


def each(
    run: Callable[[], object],
    options: list[Option] | None,
    seed: int,
    progress: Callable[[str], None],
    fatal: tuple[type[BaseException], ...] = (),
) -> Iterator[tuple[Row, Result | None]]:
    """torch's row and result, and then each option's. An exception ends it only on torch, or if it is `fatal`."""

    def seeded() -> object:
        state.set_seed(seed)
        return run()

    with state.generators_restored():
        baseline, reference, timeline = _on_torch(seeded, progress)
    yield baseline, reference
    options = default_options(timeline.calls) if options is None else options
    for number, option in enumerate(options, 1):
        progress(f"option {number} of {len(options)}: {option.name}")
        row = Row(option.name, option.keywords)
        outcome: tuple[Row, Result | None]
        try:
            with state.generators_restored(), state.room_to_recompile(), state.under(option):
                outcome = _under_option(seeded, option, row, baseline, reference)
        except fatal:
            raise
        except Exception as error:
            failure = textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder=" ...")
            outcome = replace(row, failure=failure), None
        if outcome[1] is None:
            # The traceback held the failed run's tensors, and the next option needs their memory.
            gc.collect()
            torch.cuda.empty_cache()
        yield outcome


def _on_torch(run: Callable[[], object], progress: Callable[[str], None]) -> tuple[Row, Result, Timeline]:
    with state.room_to_recompile(), state.on_torch(patched=False):
        progress("warming up on torch")
        first = results.read(run())
        progress("timing torch")
        timing = _timed(run)
    with state.room_to_recompile(), state.on_torch(patched=True):
        progress("timing torch's attention")
        timeline = _audited(run)
    row = _filled(Row("torch", {}), timing, timeline, results.distance(first, timing.result))
    if row.error is None:
        row = replace(row, notes=("two runs on torch gave results of different shapes",))
    elif row.error > 0:
        advice = "An error near that says nothing. If run uses a generator of its own, seed it inside run"
        row = replace(row, notes=(f"two runs on torch differ by {100 * row.error:.3g}%. {advice}",))
    notes = (*row.notes, *[_OWN_TAU] * usage.is_approximate(timeline))
    return replace(row, speedup=1.0, notes=notes), timing.result, timeline


def _under_option(
    run: Callable[[], object], option: Option, row: Row, baseline: Row, reference: Result
) -> tuple[Row, Result]:
    # An audit slows a run, so it watches the warm-up. That is too rough for a short run, which is cheap to repeat.
    timeline = _audited(run)
    timing = _timed(run)
    if timing.seconds < _SHORT_SECONDS:
        timeline = _audited(run)
    row = _filled(row, timing, timeline, results.distance(timing.result, reference))
    as_asked, tiles_kept, notes = usage.usage_of(timeline, option)
    assert baseline.seconds is not None
    speedup = baseline.seconds / timing.seconds
    row = replace(row, speedup=speedup, as_asked=as_asked, tiles_kept=tiles_kept, notes=(*row.notes, *notes))
    return row, timing.result


def _filled(row: Row, timing: _Timing, timeline: Timeline, distance: results.Distance | None) -> Row:
    in_attention = usage.attention_seconds(timeline)
    share = None if in_attention is None else min(in_attention / timing.seconds, 1.0)
    row = replace(row, seconds=timing.seconds, attention_share=share, peak_bytes=timing.peak_bytes)
    if distance is None:
        return replace(row, notes=(_OTHER_SHAPE,))
    return replace(row, error=distance.error, psnr=distance.psnr, notes=(_NOT_FINITE,) * math.isnan(distance.error))


def _audited(run: Callable[[], object]) -> Timeline:
    timeline = Timeline()
    with timeline:
        run()
    return timeline


def _timed(run: Callable[[], object]) -> _Timing:
    """A short run is repeated, and gives its median."""
    times: list[float] = []
    gpus = _gpus_in_use()
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    while not times or (sum(times) < _SHORT_SECONDS and len(times) < _MOST_REPEATS):
        returned = None  # An earlier result must not count in the peak.
        _wait_for(gpus)
        start = time.perf_counter()
        returned = run()
        _wait_for(gpus)
        times.append(max(time.perf_counter() - start, 1e-9))
    peak = sum(torch.cuda.max_memory_allocated(gpu) for gpu in gpus) if gpus else None
    return _Timing(statistics.median(times), peak, results.read(returned))


def _gpus_in_use() -> list[int]:
    """Waiting for any other would create a context on it."""
    if not torch.cuda.is_initialized():
        return []
    return [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(gpu)]


def _wait_for(gpus: list[int]) -> None:
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    if not torch.cuda.is_available() and torch.accelerator.is_available():
        torch.accelerator.synchronize()
