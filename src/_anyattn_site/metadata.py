"""What `importlib.metadata` learns about a stand-in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from _anyattn_site.projects import Project


def distributions(projects: Iterable[Project], wanted: str | None) -> Iterator[Distribution]:
    normalized = wanted and re.sub(r"[-_.]+", "-", wanted).lower()
    return (_InMemory(project) for project in projects if not normalized or project.name == normalized)


class _InMemory(Distribution):
    def __init__(self, project: Project) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {project.name}\nVersion: {project.version}\n"
            "Summary: A stand-in served by anyattn\n",
            # transformers maps an import name to its distribution through this file.
            "top_level.txt": "\n".join(project.packages),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
