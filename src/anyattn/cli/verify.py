"""`anyattn verify`: each route and precision of this machine against float64."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch

import anyattn
from anyattn._spec.choice import ROUTES
from anyattn._spec.precisions import PRECISIONS
from anyattn.cli import coverage, display, machine, timing, tolerance_checks
from anyattn.cli.arguments import UsageError
from anyattn.cli.checks import Check, PreparedCheck, checks_for
from anyattn.cli.shapes import DTYPES, Shape, to_json


@dataclass
class Outcome:
    route: str
    precision: str
    case: str
    shape: Shape
    passed: bool = False
    largest: float | None = None
    relative_l2: float | None = None
    cosine: float | None = None
    limit: float | None = None
    failure: str | None = None
    """The exception, if the check raised one, or what the call left undone under its tolerance."""
    tolerance: float | None = None
    """With one, the errors are those of the worst head."""
    tiles_kept: float | None = None
    heads: dict[str, int] | None = None


def run(arguments: Namespace) -> int:
    device = machine.select_device(arguments.device)
    plan = _plan(arguments, device)
    outcomes: list[Outcome] = []
    with display.progress(sum(1 + len(checks) for checks in plan.values())) as step:
        for route, checks in plan.items():
            outcomes += _verify_route(route, checks, device, step)

    notes = []
    if device.type == "cpu":
        notes.append("No GPU is in use: this ran on the CPU.")
    if why := machine.why_no_kernels(machine.card_of(device)):
        notes.append(f"Only the torch route was verified: {why}")
    passed = all(outcome.passed for outcome in outcomes)
    if arguments.json:
        report = {"notes": notes, "passed": passed, "checks": [to_json(outcome) for outcome in outcomes]}
        display.print_json(machine.report_header(device) | report)
    else:
        print(machine.headline(device))
        _print_outcomes(outcomes)
        for note in notes:
            print(note)
    return 0 if passed else 1


def _plan(arguments: Namespace, device: torch.device) -> dict[str, list[Check]]:
    """The checks for each route. Raises if a requested route or precision is unavailable, as a pass would mislead."""
    card = machine.card_of(device)
    refusals = {
        (route, precision): coverage.typical_refusal(device, card, route, precision)
        for route in ROUTES
        for precision in PRECISIONS
        if route in (arguments.route or ROUTES) and precision in (arguments.precision or PRECISIONS)
    }
    available = [pair for pair, refusal in refusals.items() if refusal is None]
    for name in (*(arguments.route or ()), *(arguments.precision or ())):
        if not any(name in pair for pair in available):
            why = machine.why_no_kernels(card) or next(refusal for pair, refusal in refusals.items() if name in pair)
            raise UsageError(f"{name} cannot be verified on {machine.device_name(device)}: {why}")

    dtypes = [dtype for dtype in DTYPES if dtype in (arguments.dtype or DTYPES)]
    if "fp16" in (arguments.precision or ()) and "fp32" not in dtypes:
        raise UsageError("--precision fp16 needs --dtype fp32: with 16-bit inputs it is the same as exact")
    by_route = {route: [precision for owner, precision in available if owner == route] for route, _ in available}
    return {
        route: [*checks_for(precisions, dtypes), *tolerance_checks.checks_for(precisions, dtypes)]
        for route, precisions in by_route.items()
    }


def _verify_route(
    route: str, checks: Sequence[Check], device: torch.device, step: Callable[[str], None]
) -> list[Outcome]:
    outcomes = []
    # Forced and strict, so that a fall-back cannot pass for a kernel.
    with anyattn.settings(route=route, strict=True):
        step(f"{route}: compiling")
        if route != "torch":
            # Neighbouring checks share kernels. Sorted by case, the threads start on different kernels.
            by_case = sorted(checks, key=lambda check: check.case)
            timing.compile_in_parallel(partial(_attend, check, device) for check in by_case)
        for check in checks:
            step(f"{route}: {check.precision}, {check.shape.dtype}, {check.case}")
            outcomes.append(_verify(route, check, device))
    return outcomes


def _attend(check: Check, device: torch.device) -> torch.Tensor:
    return (tolerance_checks.PreparedCheck if check.tolerance else PreparedCheck)(check, device).attend()


def _verify(route: str, check: Check, device: torch.device) -> Outcome:
    outcome = partial(Outcome, route, check.precision, check.case, check.shape, tolerance=check.tolerance)
    try:
        if check.tolerance:
            errors, entry = tolerance_checks.PreparedCheck(check, device).worst_head_and_audit()
            failure = tolerance_checks.left_undone(check, route, entry)
            outcome = partial(outcome, failure=failure, tiles_kept=entry.tiles_kept, heads=entry.heads)
            passed = errors.relative_l2 <= check.tolerance and failure is None
            return outcome(passed=passed, limit=check.tolerance, **asdict(errors))
        errors, limit = PreparedCheck(check, device).errors_and_limit()
    except Exception as error:
        return outcome(failure=display.one_line(error))
    # A NaN compares false, and so fails.
    return outcome(passed=errors.relative_l2 <= limit, limit=limit, **asdict(errors))


def _print_outcomes(outcomes: Sequence[Outcome]) -> None:
    columns = ("precision", "dtype", "case", "largest", "rel. L2", "limit", "cosine", "")
    for route in dict.fromkeys(outcome.route for outcome in outcomes):
        rows = [_row(outcome) for outcome in outcomes if outcome.route == route]
        display.print_table(f"Route {route}, against float64", columns, rows, text=(0, 1, 2, 7))
    failures = [outcome for outcome in outcomes if not outcome.passed]
    print()
    for outcome in failures:
        why = outcome.failure or f"error {display.percent(outcome.relative_l2)}, limit {display.percent(outcome.limit)}"
        print(f"FAILED {outcome.route} {outcome.precision}, {outcome.case} ({outcome.shape}): {why}")
    print(f"{len(failures)} of {len(outcomes)} checks failed." if failures else f"All {len(outcomes)} checks passed.")


def _row(outcome: Outcome) -> list[str]:
    figures = ["-"] * 4
    if outcome.limit is not None:
        figures = [f"{number:.2e}" for number in (outcome.largest, outcome.relative_l2, outcome.limit)]
        figures.append(f"{outcome.cosine:.6f}")
    verdict = "ok" if outcome.passed else "FAILED"
    if outcome.tiles_kept is not None:
        verdict += f", {outcome.tiles_kept:.0%} kept"
    return [outcome.precision, outcome.shape.dtype, outcome.case, *figures, verdict]
