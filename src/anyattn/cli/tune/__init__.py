"""`anyattn tune`: times tile shapes and routes on this GPU, and saves the winners."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from anyattn._core.tuned import store
from anyattn._core.tuned.table import INPUTS, Case, Table, Winner, stored_case
from anyattn._jit import devices
from anyattn._jit.launch import Device
from anyattn._routes import cuda
from anyattn.cli import display, machine
from anyattn.cli.arguments import UsageError
from anyattn.cli.tune import schedule
from anyattn.cli.tune.schedule import Budget, Family
from anyattn.cli.tune.tuner import Dropped, FamilyTuner


@dataclass
class Report:
    cases: list[Case] = field(default_factory=list)
    screening_ms: dict[str, dict[str, float]] = field(default_factory=dict)
    """The rough time of every candidate, by shape."""
    dropped: list[Dropped] = field(default_factory=list)
    out_of_memory: list[str] = field(default_factory=list)
    out_of_time: list[str] = field(default_factory=list)
    failure: str | None = None

    def to_json(self) -> dict[str, object]:
        """The released keys: `screening_ms` is "heats", and the cases have the form of the stored table."""
        fields = {"heats" if name == "screening_ms" else name: value for name, value in asdict(self).items()}
        return fields | {"cases": list(map(stored_case, self.cases))}


def run(arguments: Namespace) -> int:
    torch_device = machine.select_device(arguments.device)
    device = devices.device_for(torch_device)
    if arguments.reset and (arguments.size or arguments.dtype or arguments.seconds):
        raise UsageError("--reset removes the card's whole table, and takes no --size, --dtype or --seconds")
    if max(arguments.size or [0]) > cuda.MAX_HEAD_DIM:
        raise UsageError(f"--size {max(arguments.size)}: the kernels take head sizes up to {cuda.MAX_HEAD_DIM}")
    if device is None or (not arguments.reset and device.card.target is None):
        raise UsageError(f"there is nothing to tune here: {machine.why_no_kernels(machine.card_of(torch_device))}")
    path = store.path_for(device.card)
    if path is None:
        raise UsageError("there is no home folder for the table: set ANYATTN_CACHE_DIR")
    header = machine.report_header(torch_device) | {"table": str(path)}
    if arguments.reset:
        removed = _remove(path)
        if arguments.json:
            display.print_json(header | {"removed": removed})
        else:
            print(f"Removed {path}" if removed else f"There is no table at {path}")
        return 0

    _check_writable(path)
    budget = Budget(arguments.seconds or schedule.SECONDS)
    if not arguments.json:
        print(f"{machine.headline(torch_device)}\nTuning for up to {budget.seconds} s. Keep the card idle.", flush=True)
    report = _tune(schedule.families(arguments.dtype, arguments.size), torch_device, device, path, budget)
    if arguments.json:
        display.print_json(header | {"seconds": budget.spent()} | report.to_json())
    else:
        _print_report(report, path, budget)
    return int(not report.cases or bool(report.failure) or any(each.usual and each.wrong for each in report.dropped))


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise UsageError(f"{path} cannot be removed: {error.strerror}") from None
    store.forget()
    return True


def _check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"{path.parent} cannot be written ({error.strerror}): set ANYATTN_CACHE_DIR") from None


def _tune(families: Sequence[Family], torch_device: torch.device, device: Device, path: Path, budget: Budget) -> Report:
    report = Report()
    with display.progress(len(families) * FamilyTuner.steps(), lines_in_a_file=True) as step:
        for family in families:
            if not budget.allows_compiling():
                report.out_of_time.append(str(family))
                continue
            tuner = FamilyTuner(family, torch_device, device, budget, step)
            try:
                # Saved as it goes, so that an interrupted run keeps what it has finished.
                if cases := tuner.run():
                    store.forget()
                    store.save(_merged(store.load(device.card).table, cases), device.card, path, machine.versions())
                    report.cases += cases
            except Exception as error:  # After a fault on the GPU, no later time or check could be trusted.
                report.failure = f"{family}, {tuner.activity}: {display.one_line(error)}"
            report.screening_ms |= tuner.screening_ms
            report.dropped += tuner.dropped
            report.out_of_memory += tuner.out_of_memory
            report.out_of_time += tuner.out_of_time
            if report.failure:
                break
    return report


def _merged(old: Table, new: Sequence[Case]) -> Table:
    return (*(case for case in old if not any(map(case.overlaps, new))), *new)


def _print_report(report: Report, path: Path, budget: Budget) -> None:
    for inputs in INPUTS.values():
        cases = [case for case in report.cases if case.inputs == inputs]
        cases.sort(key=lambda case: (case.head_dim, case.causal, case.shortest))
        precisions = list(dict.fromkeys(winner.precision for case in cases for winner in case.winners))
        if cases:
            rows = (_row(case, precisions) for case in cases)
            title = f"The best kernels for {inputs} inputs: torch's time over theirs, route, and queries x keys"
            display.print_table(title, ("size", "tokens", *precisions), rows, text=range(1, 2 + len(precisions)))
    print()
    for each in report.dropped:
        if each.wrong or each.usual:
            print(f"{'WRONG' if each.wrong else 'Dropped'} {each.family}, {each.candidate}: {each.why}")
    if unfit := sum(not (each.wrong or each.usual) for each in report.dropped):
        print(f"{unfit} candidates spilled or did not compile; --json lists them.")
    if report.out_of_memory:
        print(f"Left out for want of memory: {'; '.join(report.out_of_memory)}.")
    if report.out_of_time:
        print(f"Left out for want of time: {'; '.join(report.out_of_time)}. See --size, --dtype and --seconds.")
    if report.failure:
        print(f"FAILED {report.failure}")
    print(
        f"Saved {len(report.cases)} cases in {budget.spent():.0f} s to {path}" if report.cases else "Nothing is saved."
    )


def _row(case: Case, precisions: Sequence[str]) -> list[str]:
    def cell(winners: Sequence[Winner]) -> str:
        if not winners:
            return "-"
        best = min(winners, key=lambda winner: winner.milliseconds)
        speedup = case.torch_milliseconds / best.milliseconds
        return f"{speedup:.2f}x {best.route} {best.tiles['rows']}x{best.tiles['keys']}"

    tokens = f"{case.shortest}-{case.longest or ''}" + " causal" * case.causal
    cells = (cell([each for each in case.winners if each.precision == precision]) for precision in precisions)
    return [str(case.head_dim), tokens, *cells]
