"""The `anyattn` command."""

from __future__ import annotations

import importlib
import io
import sys
from collections.abc import Sequence

from anyattn.cli.arguments import UsageError, make_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 1 for a failure, and through `SystemExit` 2 for wrong usage."""
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows redirects output in a code page, which may lack the letters of a path.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Imported only now, so that help and usage errors do not wait for torch.
        command = importlib.import_module(f"anyattn.cli.{arguments.command.replace('-', '_')}")
        status: int = command.run(arguments)
    except UsageError as error:
        parser.exit(2, f"{parser.prog} {arguments.command}: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    return status
