"""Every public name has an example in its docstring, and the examples run on the CPU."""

import doctest
import importlib
import inspect
import re
import sys

import pytest
import torch
import torch.distributed as dist

import anyattn
from support import standing_in

OPTIONAL_PACKAGES = ("diffusers", "transformers")


def public_objects(module):
    """The functions and classes in `__all__`, those classes' methods, and the same for the exported modules."""
    for name in module.__all__:
        item, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(item):
            yield from public_objects(item)
            continue
        yield path, item
        if inspect.isclass(item):
            methods = inspect.getmembers(item, inspect.isroutine)
            yield from ((f"{path}.{each}", method) for each, method in methods if not each.startswith("_"))


PUBLIC = dict(public_objects(anyattn))


def example_of(name):
    """It starts with no globals, so it must import what it uses."""
    _, _, example = (inspect.getdoc(PUBLIC[name]) or "").partition("\nExample:\n")
    return doctest.DocTestParser().get_doctest(example, {}, name, None, 0)


def failures_of(example):
    report = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    return "".join(report)


def process_state():
    with anyattn.settings() as settings:
        attention = torch.nn.functional.scaled_dot_product_attention, torch.nn.MultiheadAttention.forward
        return settings, attention, dist.is_available() and dist.is_initialized()


def unregister_from_transformers(monkeypatch):
    """`register` has no undo, so it is given copies of transformers' registries for the length of the test."""
    transformers = importlib.import_module("transformers")
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        monkeypatch.setattr(interface, "_global_mapping", dict(interface._global_mapping))
    monkeypatch.setattr(anyattn.hosts.transformers, "_WITH_CLASS_TABLES", ())


def test_the_search_reaches_submodules_and_methods():
    assert PUBLIC.keys() >= {
        "anyattn.attention",
        "anyattn.Blocks.from_mask",
        "anyattn.sparse.TileGrid.untile",
        "anyattn.distributed.ring_attention",
        "anyattn.hosts.diffusers.apply",
    }


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_an_example(name):
    assert example_of(name).examples, f"the docstring of {name} needs an `Example:` section in doctest form"


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs_and_cleans_up(name, monkeypatch):
    example = example_of(name)
    source = "".join(line.source for line in example.examples)
    for package in OPTIONAL_PACKAGES:
        if re.search(rf"^(from|import) {package}\b", source, re.MULTILINE):
            pytest.importorskip(package)
    if "transformers.register()" in source:
        unregister_from_transformers(monkeypatch)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    before = process_state()
    with standing_in.undone(), torch.random.fork_rng(devices=[]):
        failures = failures_of(example)
    assert not failures, failures
    assert process_state() == before


def test_an_example_with_the_wrong_output_fails():
    assert failures_of(doctest.DocTestParser().get_doctest(">>> 1 + 1\n3\n", {}, "wrong", None, 0))
