"""`anyattn stand-in`: list, install and remove the stand-ins that last in this environment."""

from __future__ import annotations

import sys
from argparse import Namespace

from _anyattn_site import overlap
from _anyattn_site.projects import PROJECTS
from anyattn.cli import display, lasting
from anyattn.cli.arguments import UsageError


def run(arguments: Namespace) -> int:
    if arguments.force and not arguments.install:
        raise UsageError("--force goes with --install")
    try:
        before = lasting.read()
        if arguments.install:
            lasting.write(_with(before, arguments.install, arguments.force))
        elif arguments.remove is not None:
            removed = arguments.remove or before
            for name in set(removed).difference(before):
                print(f"anyattn stand-in: {name} was not installed", file=sys.stderr)
            lasting.write({name: force for name, force in before.items() if name not in removed})
        found = lasting.describe()
    except (OSError, lasting.NotRunError) as error:
        print(f"anyattn stand-in: error: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        display.print_json({"file": str(lasting.path()), "stand_ins": found})
    elif found:
        print(f"Stand-ins in {lasting.path()}:")
        for each in found:
            print(f"{each['name']:<19}{each['state']}" + (" (--force)" if each["force"] else ""))
    else:
        print(f"No stand-in is installed for {sys.executable}. --install takes {', '.join(PROJECTS)}.")
    return 0


def _with(before: dict[str, bool], names: list[str], force: bool) -> dict[str, bool]:
    """A new stand-in replaces one that serves the same package."""
    for name in names:
        if others := [other for other in names if other != name and overlap(name, other)]:
            raise UsageError(f"{name} and {others[0]} serve the same package, so install only one of them")
    replaced = [old for old in before if old in PROJECTS and any(overlap(old, name) for name in names)]
    return {name: before[name] for name in before if name not in replaced} | dict.fromkeys(names, force)
