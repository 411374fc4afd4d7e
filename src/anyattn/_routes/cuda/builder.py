"""`PlanBuilder`, which the steps of a pass add their launches to, and the loop that runs them for each slice."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from anyattn._jit.launch import Address, Launch
from anyattn._jit.program import Program
from anyattn._jit.structs import make_launch, structures
from anyattn._routes.cuda.arrays import QKV, Array, HeadFilter, View
from anyattn._routes.cuda.config import SOURCES
from anyattn._routes.cuda.formats import ceil_div, round_up
from anyattn._routes.cuda.geometry import Extent, Problem, Slice, Tiling, slices
from anyattn._routes.cuda.plan import Plan
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout, Tensors

# torch's allocator rounds up, and the promise is 512 MiB.
SCRATCH_LIMIT = 508 * 2**20


def launch_of(program: Program, grid: int, struct: str, /, **fields: object) -> Launch:
    """`struct` is the kernel's argument in `params.cuh`. A field that is left out or None is zero."""
    return make_launch(program, grid, structures(SOURCES / "params.cuh")[struct], **_as_dicts(fields))


def _as_dicts(fields: dict[str, Any]) -> dict[str, Any]:
    """The named tuples of this route stand for the nested structs of the same names."""

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return _as_dicts(value)
        return _as_dicts(value._asdict()) if isinstance(value, (Array, HeadFilter, Problem, Tiling)) else value

    return {name: convert(value) for name, value in fields.items()}


@dataclass
class _Progress:
    launches: list[Launch] = field(default_factory=list)
    scratch_bytes: int = 0
    """The most that is in use at any time."""
    in_use: int = 0


@dataclass(frozen=True)
class PlanBuilder:
    """Collects the launches for one slice of a call's heads, and hands out their scratch memory."""

    call: Call
    card: Card
    slots: tuple[str, ...]
    """The names of the plan's inputs and outputs, in order."""
    part: Slice
    spans: Address | None = None
    """In a packed call, the table of its sequences."""
    filter: HeadFilter | None = None
    """In a call with a tolerance, the heads that the launches serve."""
    _progress: _Progress = field(default_factory=_Progress)

    @classmethod
    def start(cls, call: Call, card: Card, *beyond_tensors: str) -> PlanBuilder:
        """For all the heads. The plan's slots are the fields of `Tensors`, any dropout's seed, and those named."""
        seed = ("seed",) if call.dropout_p else ()
        return cls(call, card, (*Tensors._fields, *seed, *beyond_tensors), Slice(0, 0, Extent.of(call)))

    def finish(self, *outputs: Layout | None) -> Plan:
        return Plan(tuple(self._progress.launches), outputs, self._progress.scratch_bytes)

    def launch(self, program: Program, grid: int, struct: str, /, **fields: object) -> None:
        self._progress.launches.append(launch_of(program, grid, struct, **fields))

    @property
    def problem(self) -> Problem:
        call, unbounded = self.call, self.call.queries + self.call.keys
        return Problem(
            self.spans,
            self.address("key_lengths").plus(4 * self.part.first_batch) if call.has_key_lengths else None,
            0 if call.sequences is None else call.sequences + 2,
            *self.part.extent,
            call.queries,
            call.keys,
            call.head_dim,
            call.head_dim_v,
            unbounded if call.window_left is None else call.window_left,
            unbounded if call.window_right is None else call.window_right,
            call.bottom_right,
        )

    def ungrouped(self) -> PlanBuilder:
        """For steps that give each query head a key head of its own. It adds to the same plan."""
        return replace(self, part=self.part._replace(extent=self.part.extent.ungrouped()))

    # The call's tensors

    def address(self, name: str) -> Address:
        return Address(self.slots.index(name))

    def address_if(self, present: object, name: str) -> Address | None:
        return self.address(name) if present else None

    def view(self, name: str, layout: Layout) -> View:
        head = self.part.first_head * layout.shape[1] // self.call.heads
        return View(Array.of(self.address(name), layout).starting_at(self.part.first_batch, head), layout)

    def qkv(self) -> QKV:
        call = self.call
        return QKV(self.view("query", call.query), self.view("key", call.key), self.view("value", call.value))

    def per_query(self, name: str) -> Array:
        """Contiguous fp32 (batch, heads, queries), as the LSE is. QAT has two such planes, one for each channel."""
        call = self.call
        plane = Array.dense(self.address(name), call.batch, call.heads, call.queries, 4, 0)
        return plane._replace(channel=4 * call.batch * call.heads * call.queries).starting_at(*self.part[:2])

    def per_head(self, table: str, rows: int) -> Array:
        """Contiguous fp32 (rows, heads), with one row or one for each sequence."""
        array = Array(self.address(table), 4 * self.call.heads * (rows > 1), 4)
        # Span 0 holds the tokens before the first packed sequence, so sequence i is span i + 1.
        return array.starting_at(self.part.first_batch if self.call.sequences is None else -1, self.part.first_head)

    def query_numbers(self) -> tuple[int, int, int]:
        batch, head = self.call.heads * self.call.queries, self.call.queries
        return self.part.first_batch * batch + self.part.first_head * head, batch, head

    # Scratch memory

    def reserve(self, size: int) -> Address:
        progress, start = self._progress, round_up(self._progress.in_use, 256)
        progress.in_use, progress.scratch_bytes = start + size, max(progress.scratch_bytes, start + size)
        return Address(len(self.slots), start)

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """What is reserved inside is free again for the launches after it."""
        before = self._progress.in_use
        yield
        self._progress.in_use = before

    def scratch(self, batch: int, heads: int, tokens: int, token_bytes: int, channel_bytes: int = 1) -> Array:
        data = self.reserve(batch * heads * tokens * token_bytes)
        return Array.dense(data, batch, heads, tokens, token_bytes, channel_bytes)

    def in_slices(self, steps: Callable[[PlanBuilder], None], *, cut_groups: bool = True) -> None:
        """Runs `steps` on as many heads at a time as keep the scratch memory within its limit."""

        def trial(part: Slice) -> _Progress:
            # Slices run in order on one stream, so each reuses the memory of the one before.
            progress = replace(self._progress, launches=[])
            steps(replace(self, part=part, _progress=progress))
            return progress

        step = whole = self.part.extent
        # With unequal numbers of K and V heads, no one stride leads from a group's K and V to the next group's.
        if {self.call.key_heads, self.call.value.shape[1]} - {1, whole.key_heads}:
            step = whole._replace(key_heads=1)
        parts = [trial(part) for part in slices(whole, step)]
        if parts[0].scratch_bytes > SCRATCH_LIMIT:
            step = _largest_step(step, lambda extent: trial(Slice(0, 0, extent)).scratch_bytes > SCRATCH_LIMIT)
            parts = [trial(part) for part in slices(whole, step if cut_groups else step._replace(group=whole.group))]
        self._progress.launches += [launch for part in parts for launch in part.launches]
        self._progress.in_use = self._progress.scratch_bytes = max(part.scratch_bytes for part in parts)


def _largest_step(whole: Extent, is_too_large: Callable[[Extent], bool]) -> Extent:
    """Cuts the outermost dimension that is enough, into as few equal pieces as fit. One head is never cut."""
    for axis, count in enumerate(whole):
        extents = [Extent._make((*[1] * axis, length, *whole[axis + 1 :])) for length in range(1, count + 1)]
        if fitting := bisect.bisect(extents, False, key=is_too_large):
            return extents[ceil_div(count, ceil_div(count, fitting)) - 1]
    return Extent(1, 1, 1)
