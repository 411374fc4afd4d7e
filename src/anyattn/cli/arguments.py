"""The command line. A released flag is kept for good."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Iterable
from pathlib import Path

import anyattn
from anyattn._spec.choice import ROUTES
from anyattn._spec.precisions import PRECISIONS
from anyattn._spec.settings import check_tolerance
from anyattn.cli.shapes import DEFAULT_PRESETS, DEFAULT_TOLERANCE, DTYPES, PRESETS
from anyattn.hosts.stand_ins import NAMES as STAND_INS

RIVALS = ("sageattention", "flash-attn", "flash-attn-3", "xformers", "comfy-kitchen", "torch-flash")


class UsageError(Exception):
    """The arguments parse, but ask for something that cannot be done."""


def make_parser() -> argparse.ArgumentParser:
    # No abbreviations anywhere: a new flag would break those that scripts had come to use.
    parser = argparse.ArgumentParser(
        prog="anyattn",
        description="Inspect, check, time and tune anyattn on this machine, or run a program on it.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"anyattn {anyattn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"Use this to {summary}.", allow_abbrev=False)
        subparser.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU, or else the CPU)")
        subparser.add_argument("--json", action="store_true", help="print JSON in place of tables")
        return subparser

    command("info", "show versions, cards, the compiler, the cache, and what runs where")
    _add_verify_flags(command("verify", "check each route and precision against float64"))
    _add_bench_flags(command("bench", "time anyattn against torch and other installed libraries"))
    _add_tune_flags(command("tune", "time tile shapes and routes on this card, and keep the fastest"))
    _add_run_flags(
        commands.add_parser(
            "run",
            help="run an unchanged Python program with its attention on anyattn",
            description="Use this in place of `python`. All that follows the script or the module is the program's.",
            usage="%(prog)s [-h] [--precision NAME] [--tolerance X] [--tau X] [--stand-in NAME] [--audit] "
            "(script | -m module) [argument ...]",
            allow_abbrev=False,
        )
    )
    _add_stand_in_flags(
        commands.add_parser(
            "stand-in",
            help="list, install or remove the stand-ins that last in this environment",
            description="Use this to make stand-ins last in this environment. With no flag, it lists them.",
            allow_abbrev=False,
        )
    )
    return parser


def _add_stand_in_flags(parser: argparse.ArgumentParser) -> None:
    change = parser.add_mutually_exclusive_group()
    for flag, count, summary in (
        ("--install", "+", f"serve these in every Python process of this environment: {', '.join(STAND_INS)}"),
        ("--remove", "*", "undo --install for these (default: for all)"),
    ):
        change.add_argument(
            flag, type=str.lower, choices=STAND_INS, nargs=count, action="extend", metavar="NAME", help=summary
        )
    parser.add_argument("--force", action="store_true", help="with --install: serve even if an original is installed")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the list")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    precisions = f"the coarsest arithmetic allowed: {', '.join(PRECISIONS)} (default: ANYATTN_PRECISION, or exact)"
    parser.add_argument("--precision", type=str.lower, choices=tuple(PRECISIONS), metavar="NAME", help=precisions)
    tolerance = "the relative error that each head may have; try 0.05 (default: ANYATTN_TOLERANCE, or 0, which is off)"
    parser.add_argument("--tolerance", type=_tolerance, metavar="X", help=tolerance)
    tau = "skip more tiles of long self-attention the higher X is; prefer --tolerance, which outranks it (default: off)"
    parser.add_argument("--tau", type=_number, metavar="X", help=tau)
    stand_ins = f"serve imports of this package: {', '.join(STAND_INS)}; may be repeated"
    parser.add_argument(
        "--stand-in", type=str.lower, choices=STAND_INS, action="append", default=[], metavar="NAME", help=stand_ins
    )
    parser.add_argument("--audit", action="store_true", help="print at the end which calls ran where")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")


def _add_verify_flags(parser: argparse.ArgumentParser) -> None:
    _add_names(parser, "--route", ROUTES, "all that this machine has")
    _add_names(parser, "--precision", PRECISIONS, "all that each route has")
    _add_names(parser, "--dtype", DTYPES, "all")


def _add_bench_flags(parser: argparse.ArgumentParser) -> None:
    _add_names(parser, "--preset", PRESETS, f"without --shape, {' '.join(DEFAULT_PRESETS)}")
    parser.add_argument(
        "--shape",
        type=_dimensions,
        nargs="+",
        action="extend",
        metavar="BxHxTxD",
        help="batch, heads, tokens and head size, such as 2x24x4096x128",
    )
    parser.add_argument("--keys", type=_positive, metavar="N", help="how many keys (default: as many as queries)")
    parser.add_argument("--key-heads", type=_positive, metavar="N", help="key and value heads, for grouped attention")
    dtype = "the inputs' type (default: the preset's, or bf16)"
    parser.add_argument("--dtype", type=str.lower, choices=DTYPES, help=dtype)
    parser.add_argument("--causal", action=argparse.BooleanOptionalAction, help="hide later keys from each query")
    _add_names(parser, "--precision", PRECISIONS, "exact int8 fp8, fp16 for fp32 inputs, and fp4 on cards that have it")
    structured = "use the tokens of a synthetic video in place of Gaussians, as the preset video does"
    parser.add_argument("--structured", action=argparse.BooleanOptionalAction, help=structured)
    tolerance = f"also time anyattn under each; 0 for none (default: {DEFAULT_TOLERANCE} on structured tokens)"
    parser.add_argument("--tolerance", type=_tolerance, nargs="+", action="extend", metavar="X", help=tolerance)
    parser.add_argument("--route", type=str.lower, choices=ROUTES, help="force this route (default: anyattn chooses)")
    _add_names(parser, "--rival", (*RIVALS, "none"), "those installed; torch-flash is torch's FlashAttention 2 backend")
    parser.add_argument("--rounds", type=_positive, default=7, metavar="N", help="turns for each (default: 7)")
    plot = "also draw speed against length, as .png, .svg or .pdf; without shapes, for 1,024 to 65,536 tokens"
    parser.add_argument("--plot", type=Path, metavar="FILE", help=plot)


def _add_tune_flags(parser: argparse.ArgumentParser) -> None:
    sizes = "head sizes (default: the usual ones)"
    parser.add_argument("--size", type=_positive, nargs="+", action="extend", metavar="N", help=sizes)
    _add_names(parser, "--dtype", DTYPES, "all, or with --size fp16 and bf16, which share their entries")
    parser.add_argument("--seconds", type=_positive, metavar="N", help="start nothing after so long (default: 240)")
    parser.add_argument("--reset", action="store_true", help="remove this card's table, and time nothing")


def _add_names(parser: argparse.ArgumentParser, flag: str, names: Iterable[str], default: str) -> None:
    choices = tuple(names)
    description = f"any of {', '.join(choices)} (default: {default})"
    parser.add_argument(
        flag, type=str.lower, choices=choices, nargs="+", action="extend", metavar="NAME", help=description
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number")
    return number


def _tolerance(text: str) -> float:
    try:
        return check_tolerance(_number(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _dimensions(text: str) -> tuple[int, ...]:
    parts = re.split("[xX,]", text)
    if len(parts) != 4:
        raise argparse.ArgumentTypeError(f"{text!r} is not batch x heads x tokens x head size, such as 2x24x4096x128")
    return tuple(map(_positive, parts))
