"""One family's candidates against each other and against torch: compiled, checked, and timed on each shape."""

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
from anyattn.cli.tune.candidates import Candidate, candidates, counterpart, describe
from anyattn.cli.tune.schedule import Budget, Family, Length

_FINALISTS = 3
_HEAT_MS, _FINAL_MS, _FINAL_ROUNDS = 1.0, 4.0, 5
# Each holds some hundreds of MiB.
_MOST_COMPILERS = 16
_NO_TIME = "there was no time to compile it"

Times = Mapping[Candidate, float]


@dataclass(frozen=True)
class Dropped:
    family: str
    candidate: str
    why: str
    wrong: bool
    usual: bool


class _Final(NamedTuple):
    shape: Shape
    length: Length
    torch_ms: float
    times: Times


class Contest:
    def __init__(
        self, family: Family, where: torch.device, device: Device, budget: Budget, step: Callable[[str], None]
    ) -> None:
        self._family, self._where, self._device, self._budget, self._step = family, where, device, budget, step
        self._typical = describe(schedule.shape_of(family, schedule.LENGTHS[0], False, device.card), where)
        self._standing = candidates(self._typical, device.card, tuned_for(family.inputs))
        self.doing = "compiling"
        self.heats: dict[str, dict[str, float]] = {}
        self.dropped: list[Dropped] = []
        self.out_of_memory: list[str] = []
        self.out_of_time: list[str] = []

    @staticmethod
    def steps() -> int:
        return 2 + 2 * len(schedule.LENGTHS)

    def run(self) -> list[Case]:
        self._step(f"{self._family}: compiling {len(self._standing)} kernels")
        self._build(self._standing, self._build_in_time)
        finals: list[_Final] = []
        for causal, length in itertools.product((False, True), schedule.LENGTHS):
            if finals and not self._budget.allows_timing():
                self.out_of_time = [f"some shapes of {self._family}"]
                break
            shape = schedule.shape_of(self._family, length, causal, self._device.card)
            self._step(f"{self._family}: timing {shape}")
            try:
                finals.append(self._race(shape, length))
            except RuntimeError as error:
                # cuBLAS and cuDNN have errors of their own for it.
                if not any(words in str(error) for words in ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")):
                    raise
                self.out_of_memory.append(str(shape))
        self._step(f"{self._family}: checking the winners")
        self._confirm(finals)
        return [case for case in map(self._case, finals) if case.winners]

    def _build_in_time(self, candidate: Candidate) -> str | None:
        in_time = candidate.usual or self._budget.allows_compiling()
        return candidate.build(self._typical, self._device) if in_time else _NO_TIME

    def _build(self, chosen: Collection[Candidate], build: Callable[[Candidate], str | None]) -> None:
        self.doing = "compiling"
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS))
        try:
            faults = dict(zip(chosen, pool.map(build, chosen), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        for candidate, fault in faults.items():
            if fault == _NO_TIME:
                self._standing.remove(candidate)
                self.out_of_time = [f"some tiles of {self._family}"]
            elif fault:
                self._drop(candidate, fault, wrong=False)

    def _drop(self, candidate: Candidate, why: str, wrong: bool) -> None:
        self._standing.remove(candidate)
        self.dropped.append(Dropped(str(self._family), str(candidate), why, wrong, candidate.usual))

    def _race(self, shape: Shape, length: Length) -> _Final:
        self.doing = f"torch on {shape}"
        call, operands = describe(shape, self._where), inputs.gaussians(shape, self._where)
        tensors, error_of = Tensors(*operands), _judge(operands, shape.causal)
        rival = partial(fallback.plan(call), tensors)
        limits = {name: each.error_limit for name, each in PRECISIONS.items()} | {
            "exact": _exact_limit(error_of(rival()), call.dtype)
        }
        calls = {}
        for candidate in list(self._standing):
            self.doing = f"{candidate} on {shape}"
            calls[candidate] = partial(candidate.runner(call, self._device), tensors)
            error, limit = error_of(calls[candidate]()), limits[candidate.precision]
            if not error <= limit:
                self._drop(candidate, f"it is off by {error:.1e} on {shape}, where {limit:.1e} is allowed", wrong=True)

        self.doing = f"timing {shape}"
        heat = timing.interleaved_ms({each: calls[each] for each in self._standing}, self._where, 1, _HEAT_MS)
        self.heats[str(shape)] = {str(candidate): milliseconds for candidate, milliseconds in heat.items()}
        leaders = [each for ranking in _rankings(heat, self._standing) for each in ranking[:_FINALISTS]]
        finalists: dict[Candidate | None, timing.Work] = {None: rival}
        finalists |= {each: calls[each] for each in self._standing if each.usual or each in leaders}
        times = timing.interleaved_ms(finalists, self._where, _FINAL_ROUNDS, _FINAL_MS)
        return _Final(shape, length, times[None], {each: times[each] for each in finalists if each is not None})

    def _confirm(self, finals: Iterable[_Final]) -> None:
        """Puts each winner to the costlier checks, and then whichever takes the place of one that fails."""
        seen: set[Candidate] = set()
        other = counterpart(self._typical)
        while new := [each for final in finals for each in self._winners(final) if each not in seen]:
            seen.update(new)
            # The usual tiles are those of the test suite, and of the self-check at first use.
            unusual = [each for each in dict.fromkeys(new) if not each.usual]
            self._build(unusual, lambda candidate: candidate.build(other, self._device))
            for candidate, call in itertools.product(unusual, (self._typical, other)):
                self.doing = f"checking {candidate}"
                if candidate in self._standing and (fault := candidate.fault_at_edges(call, self._device)):
                    self._drop(candidate, fault, wrong=True)

    def _winners(self, final: _Final) -> list[Candidate]:
        return [ranking[0] for ranking in _rankings(final.times, self._standing)]

    def _case(self, final: _Final) -> Case:
        shape, length = final.shape, final.length
        winners = (
            Winner(each.route, each.precision, stored_tiles(each.tiles), round(final.times[each], 5))
            for each in self._winners(final)
        )
        return Case(
            self._family.inputs,
            shape.size,
            shape.causal,
            length.shortest,
            length.longest,
            least_rows=shape.heads * shape.queries // 4,
            torch_milliseconds=round(final.torch_ms, 5),
            winners=tuple(winners),
        )


def _rankings(times: Times, standing: Iterable[Candidate]) -> list[list[Candidate]]:
    """For each route and precision, the fastest first."""
    classes: dict[tuple[str, str], list[Candidate]] = {}
    for candidate in standing:
        if candidate in times:
            classes.setdefault((candidate.route, candidate.precision), []).append(candidate)
    return [
        sorted(members, key=lambda each: times[each] / (LEAST_GAIN if each.usual else 1))
        for members in classes.values()
    ]


def _exact_limit(torchs_error: float, dtype: torch.dtype) -> float:
    epsilon = torch.finfo(dtype).eps
    # A fault of torch's own, or its NaN, must not widen the limit.
    return max(2 * torchs_error if torchs_error < max(epsilon, 1e-5) else 0, epsilon / 2, 3e-6)


def _judge(operands: inputs.Inputs, causal: bool) -> Callable[[Result], float]:
    """Gives a result's error against float64, on queries from all over the sequence."""
    query, key, value = operands
    positions = torch.arange(query.shape[2], device=query.device)
    shuffled = torch.randperm(len(positions), generator=inputs.generator(query.device), device=query.device)
    rows = shuffled[: accuracy.SAMPLED_QUERIES]
    expected = accuracy.reference((query[:, :, rows], key, value), rows[:, None] >= positions if causal else None)

    def error_of(result: Result) -> float:
        error = accuracy.Errors.of(result[0][:, :, rows], expected).relative_l2
        # The next candidate's output gets this memory, and must not find the right answer in it.
        result[0].fill_(torch.nan)
        return error

    return error_of
