"""What every test shares: the environment, the tiers, the `gpu` mark and the `target` fixture."""

import contextlib
import gc
import getpass
import os
import tempfile
from pathlib import Path

import filelock
import pytest
import torch

import anyattn
from support import targets
from support.machine import machine

__all__ = ["machine"]

GIB = 2**30
IN_WORKER = "PYTEST_XDIST_WORKER" in os.environ

# A barrier that never opens then traps, where it would otherwise hang the card.
os.environ["_ANYATTN_BOUNDED_WAITS"] = "1"

if "ANYATTN_CACHE_DIR" not in os.environ:
    # One folder for all workers and runs. Entries are keyed on content, so none is stale.
    cache = Path(tempfile.gettempdir(), f"anyattn-tests-{getpass.getuser()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    os.environ["ANYATTN_CACHE_DIR"] = str(cache)

if IN_WORKER:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests too")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    quick_targets = {"", *(target.name for target in targets.QUICK)}
    for item in items:
        if _target_name(item) not in quick_targets and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)
    # Whoever selects by mark gets all that has the mark.
    if not config.option.full and not config.option.markexpr:
        config.option.markexpr = "not slow"
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA card"))
    if IN_WORKER:
        # Workers take runs of neighbouring tests. Grouped by target, they do not all compile the same kernel at once.
        items.sort(key=_target_name)


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.full and terminalreporter.stats.get("deselected") and config.option.markexpr == "not slow":
        terminalreporter.write_line("The slow tests were left out. `pytest --full` runs them too.")


def _target_name(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return getattr(parameters.get("target"), "name", "")


@pytest.fixture(autouse=True)
def _restore_settings():
    with getattr(anyattn, "settings", contextlib.nullcontext)():
        yield


@pytest.fixture
def target(request):
    """The `targets.Target` that `targets.on` chose, ready for calls."""
    with request.param.opened() as opened:
        yield opened
    # Workers share the card, and none may sit on what a large case left in its cache.
    if opened.place.on_gpu and torch.cuda.memory_reserved() > 2 * GIB:
        torch.cuda.empty_cache()


@pytest.fixture
def much_memory(target, tmp_path_factory):
    """Workers share the card, so tests that need many GiB of it take turns, a few at a time, and then give it back."""
    if not target.place.on_gpu:
        yield
        return
    total = torch.cuda.get_device_properties(target.device).total_memory
    if total < 11 * GIB:
        pytest.skip("needs a card with 11 GiB")
    turn = os.getpid() % max(1, total // (24 * GIB))
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / f"much-memory-{turn}.lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()
