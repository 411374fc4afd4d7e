"""Tunes one family: compiles its candidates, checks their results, and times them and torch on each shape.

Every candidate gets one short screening round. The fastest few and the defaults then get the longer final rounds.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from anyattn._core.tuned.lookup import LEAST_GAIN
from anyattn._core.tuned.table import Case, Winner, stored_tiles
from anyattn._jit.launch import Device
from anyattn._routes import fallback
from anyattn._spec.call import Result, Tensors
from anyattn._spec.precisions import PRECISIONS, tuned_for
from anyattn.cli import accuracy, inputs, timing
from anyattn.cli.shapes import Shape
from anyattn.cli.tune import schedule
from anyattn.cli.tune.candidates import Candidate, candidates, describe, varlen_variant
from anyattn.cli.tune.schedule import Budget, Family, Length

_FINALISTS = 3
_SCREENING_MS, _FINAL_MS, _FINAL_ROUNDS = 1.0, 4.0, 5
# Each NVRTC compile holds some hundreds of MiB.
_MOST_COMPILERS = 16
_NO_TIME = "there was no time to compile it"

Times = Mapping[Candidate, float]


@dataclass(frozen=True)
class Dropped:
    """A rejected candidate. The field names are keys of the command's JSON."""

    family: str
    candidate: str
    why: str
    wrong: bool
    usual: bool
    """Whether it has the default tiles."""


class _ShapeTimes(NamedTuple):
    shape: Shape
    length: Length
    torch_ms: float
    times: Times


class FamilyTuner:
    def __init__(
        self, family: Family, torch_device: torch.device, device: Device, budget: Budget, step: Callable[[str], None]
    ) -> None:
        family = schedule.as_timed_on(family, device.card)
        self._family, self._budget, self._step = family, budget, step
        self._torch_device, self._device = torch_device, device
        self._typical = describe(schedule.shape_of(family, schedule.LENGTHS[0], False, device.card), torch_device)
        self._remaining = candidates(self._typical, device.card, tuned_for(family.inputs))
        self.activity = "compiling"
        self.screening_ms: dict[str, dict[str, float]] = {}
        self.dropped: list[Dropped] = []
        self.out_of_memory: list[str] = []
        self.out_of_time: list[str] = []

    @staticmethod
    def steps() -> int:
        return 2 + 2 * len(schedule.LENGTHS)

    def run(self) -> list[Case]:
        self._step(f"{self._family}: compiling {len(self._remaining)} kernels")
        self._build(self._remaining, self._build_in_time)
        timings: list[_ShapeTimes] = []
        for causal, length in itertools.product((False, True), schedule.LENGTHS):
            if timings and not self._budget.allows_timing():
                self.out_of_time = [f"some shapes of {self._family}"]
                break
            shape = schedule.shape_of(self._family, length, causal, self._device.card)
            self._step(f"{self._family}: timing {shape}")
            try:
                timings.append(self._time_shape(shape, length))
            except RuntimeError as error:
                # cuBLAS and cuDNN report a lack of memory in their own words, and not as `OutOfMemoryError`.
                if not any(words in str(error) for words in ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")):
                    raise
                self.out_of_memory.append(str(shape))
        self._step(f"{self._family}: checking the winners")
        self._confirm(timings)
        return [case for case in map(self._case, timings) if case.winners]

    def _build_in_time(self, candidate: Candidate) -> str | None:
        in_time = candidate.is_default or self._budget.allows_compiling()
        return candidate.build(self._typical, self._device) if in_time else _NO_TIME

    def _build(self, chosen: Collection[Candidate], build: Callable[[Candidate], str | None]) -> None:
        self.activity = "compiling"
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS))
        try:
            faults = dict(zip(chosen, pool.map(build, chosen), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        for candidate, fault in faults.items():
            if fault == _NO_TIME:
                self._remaining.remove(candidate)
                self.out_of_time = [f"some tiles of {self._family}"]
            elif fault:
                self._drop(candidate, fault, wrong=False)

    def _drop(self, candidate: Candidate, why: str, wrong: bool) -> None:
        self._remaining.remove(candidate)
        self.dropped.append(Dropped(str(self._family), str(candidate), why, wrong, candidate.is_default))

    def _time_shape(self, shape: Shape, length: Length) -> _ShapeTimes:
        self.activity = f"torch on {shape}"
        call, operands = describe(shape, self._torch_device), inputs.gaussians(shape, self._torch_device)
        tensors, error_of = Tensors(*operands), _error_measure(operands, shape.causal)
        baseline = partial(fallback.plan(call), tensors)
        limits = {name: each.error_limit for name, each in PRECISIONS.items()}
        limits["exact"] = _exact_limit(error_of(baseline()), call.dtype)
        calls = {}
        for candidate in list(self._remaining):
            self.activity = f"{candidate} on {shape}"
            calls[candidate] = partial(candidate.runner(call, self._device), tensors)
            error, limit = error_of(calls[candidate]()), limits[candidate.precision]
            if not error <= limit:
                self._drop(candidate, f"it is off by {error:.1e} on {shape}, where {limit:.1e} is allowed", wrong=True)

        self.activity = f"timing {shape}"
        correct = {each: calls[each] for each in self._remaining}
        screening = timing.interleaved_ms(correct, self._torch_device, rounds=1, turn_ms=_SCREENING_MS)
        self.screening_ms[str(shape)] = {str(candidate): milliseconds for candidate, milliseconds in screening.items()}
        leaders = [each for ranking in _rankings(screening, self._remaining) for each in ranking[:_FINALISTS]]
        finalists: dict[Candidate | None, timing.Work] = {None: baseline}
        finalists |= {each: calls[each] for each in self._remaining if each.is_default or each in leaders}
        times = timing.interleaved_ms(finalists, self._torch_device, _FINAL_ROUNDS, _FINAL_MS)
        return _ShapeTimes(shape, length, times[None], {each: times[each] for each in finalists if each is not None})

    def _confirm(self, timings: Iterable[_ShapeTimes]) -> None:
        """Runs the costlier checks on each winner, and then on the runner-up that replaces a failed one."""
        seen: set[Candidate] = set()
        other = varlen_variant(self._typical)
        while new := [each for timed in timings for each in self._winners(timed) if each not in seen]:
            seen.update(new)
            # The default tiles are covered by the test suite and by the self-check at first use.
            non_default = [each for each in dict.fromkeys(new) if not each.is_default]
            self._build(non_default, lambda candidate: candidate.build(other, self._device))
            for candidate, call in itertools.product(non_default, (self._typical, other)):
                self.activity = f"checking {candidate}"
                if candidate in self._remaining and (fault := candidate.check_edge_cases(call, self._device)):
                    self._drop(candidate, fault, wrong=True)

    def _winners(self, timed: _ShapeTimes) -> list[Candidate]:
        return [ranking[0] for ranking in _rankings(timed.times, self._remaining)]

    def _case(self, timed: _ShapeTimes) -> Case:
        shape, length = timed.shape, timed.length
        winners = (
            Winner(each.route, each.precision, stored_tiles(each.tiles), round(timed.times[each], 5))
            for each in self._winners(timed)
        )
        return Case(
            self._family.inputs,
            shape.head_dim,
            shape.causal,
            length.shortest,
            length.longest,
            least_rows=shape.heads * shape.queries // 4,
            torch_milliseconds=round(timed.torch_ms, 5),
            winners=tuple(winners),
        )


def _rankings(times: Times, remaining: Iterable[Candidate]) -> list[list[Candidate]]:
    """For each route and precision, the fastest first. To displace the default, tiles must win by `LEAST_GAIN`."""
    classes: dict[tuple[str, str], list[Candidate]] = {}
    for candidate in remaining:
        if candidate in times:
            classes.setdefault((candidate.route, candidate.precision), []).append(candidate)
    return [
        sorted(members, key=lambda each: times[each] / (LEAST_GAIN if each.is_default else 1))
        for members in classes.values()
    ]


def _exact_limit(torchs_error: float, dtype: torch.dtype) -> float:
    epsilon = torch.finfo(dtype).eps
    # If torch's own result is wrong or NaN, its error must not widen the limit.
    return max(2 * torchs_error if torchs_error < max(epsilon, 1e-5) else 0, epsilon / 2, 3e-6)


def _error_measure(operands: inputs.Inputs, causal: bool) -> Callable[[Result], float]:
    """Returns a function that measures a result's error against float64, on a random sample of the queries."""
    query, key, value = operands
    positions = torch.arange(query.shape[2], device=query.device)
    shuffled = torch.randperm(len(positions), generator=inputs.generator(query.device), device=query.device)
    rows = shuffled[: accuracy.SAMPLED_QUERIES]
    expected = accuracy.reference((query[:, :, rows], key, value), rows[:, None] >= positions if causal else None)

    def error_of(result: Result) -> float:
        error = accuracy.Errors.of(result[0][:, :, rows], expected).relative_l2
        # The allocator reuses this memory for the next candidate, whose missed writes must not find the right answer.
        result[0].fill_(torch.nan)
        return error

    return error_of
