"""Pretrained models from the Hugging Face hub, or from its cache."""

import pytest


def load(kind, name, **options):
    """`kind.from_pretrained`, or a skip. The cache is tried first, since asking the hub takes longer than the test."""
    try:
        return kind.from_pretrained(name, local_files_only=True, **options)
    except OSError:
        pass
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} is not cached, and the Hugging Face hub cannot be reached: {str(error).splitlines()[0]}")
