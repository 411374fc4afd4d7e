"""Appending to a paged cache as an `Op`. Its kernel is one launch, where the torch form takes dozens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn._compat import is_traced, is_transformed
from anyattn._core import choice, runner_cache
from anyattn._core.args.normalize import as_int32
from anyattn._core.choice import Decision
from anyattn._core.dispatch import Op, resolve
from anyattn._jit.launch import Device
from anyattn._routes import page_append
from anyattn._routes.cuda.plan import LoadedPlan, Plan
from anyattn._routes.page_append import Appending
from anyattn._spec.archs import Card
from anyattn._spec.call import Layout
from anyattn._spec.settings import Settings
from anyattn._spec.settings import read as read_settings

AppendRunner = Callable[[Appending], Sequence[Tensor]]


class AppendCall(NamedTuple):
    device: torch.device
    layouts: page_append.Layouts


def append(given: Appending) -> Tensor:
    """Gives the new lengths. The caller has checked shapes, dtypes and devices; the tables may be any integers."""
    table, lengths, offsets = map(as_int32, (given.table, given.lengths, given.offsets))
    table = table if table.stride(1) == 1 else table.contiguous()
    given = given._replace(table=table, lengths=lengths.contiguous(), offsets=offsets.contiguous())
    settings = read_settings()
    key = None if is_traced(*given) or is_transformed() else runner_cache.key_of(given, ("append",), settings)
    if key is None:
        return page_append.by_torch(given)[0]
    runner: AppendRunner | None = runner_cache.find(key)
    if runner is None:
        runner = resolve(PageAppend(), AppendCall(table.device, tuple(map(Layout.of, given))), settings)
        runner_cache.keep(key, runner, table.device)
    return runner(given)[0]


class PageAppend(Op[AppendCall, AppendRunner]):
    def choose(self, call: AppendCall, card: Card | None, settings: Settings) -> Decision:
        if not page_append.kernel_takes(call.layouts):
            return choice.to_torch("the call is empty, or its rows are not multiples of 16 bytes")
        return choice.kernels_unless(None, card, settings.route, "exact")

    def plans(self, call: AppendCall, card: Card, decision: Decision) -> tuple[Plan, ...]:
        return (page_append.plan(call.layouts),)

    def runner(
        self, call: AppendCall, decision: Decision, loaded: Sequence[LoadedPlan], settings: Settings
    ) -> AppendRunner:
        return loaded[0]

    def fallback(self, call: AppendCall, decision: Decision) -> AppendRunner:
        return page_append.by_torch

    def self_check(self, call: AppendCall, device: Device, decision: Decision) -> str | None:
        found, truth = _probe(call.device), _probe(torch.device("cpu"))
        (lengths,) = page_append.plan(tuple(map(Layout.of, found))).load(device, call.device)(found)
        pairs = zip((lengths, *found[:2]), (*page_append.by_torch(truth), *truth[:2]), strict=True)
        return (
            None if all(torch.equal(got.cpu(), true) for got, true in pairs) else "append_to_pages differs from torch"
        )


def _probe(device: torch.device) -> Appending:
    """One sequence crosses into a new page, one is a padding row, and one overflows its table."""
    numbers = torch.arange(60 * 3 * 200, dtype=torch.int32, device=device).view(60, 3, 200)
    key_pool, value_pool, key, value = numbers.split([20, 20, 10, 10])
    tables = ([[3, 1], [-1, -1], [0, 4]], [2, -1, 5], [0, 5, 6, 10])
    integers = (torch.tensor(table, dtype=torch.int32, device=device) for table in tables)
    return Appending(key_pool.unflatten(0, (5, 4)), value_pool.unflatten(0, (5, 4)), key, value, *integers)
