"""`anyattn.settings` and the environment variables that give its initial values."""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._core import runner_cache
from anyattn._core.args.scalars import Keywords, check_options
from anyattn._spec import settings as state
from anyattn._spec.settings import Settings
from support import watch


@pytest.fixture(autouse=True)
def _defaults():
    anyattn.settings(precision="exact", route=None, strict=False)


def test_a_change_applies_at_once_and_leaves_the_rest():
    anyattn.settings(precision="int8")
    anyattn.settings(route="mma")
    anyattn.settings(strict=True)
    anyattn.settings()
    assert state.current == Settings("int8", "mma", True)


@pytest.mark.parametrize("route", ["auto", None])
def test_the_route_can_be_made_automatic_again(route):
    anyattn.settings(route="torch")
    anyattn.settings(route=route)
    assert state.current.route is None


def test_the_innermost_block_wins_and_each_is_undone():
    with anyattn.settings(precision="int8", strict=True) as outer:
        with anyattn.settings(precision="fp8") as inner:
            assert inner == state.current == Settings("fp8", None, True)
            anyattn.settings(route="torch")
        assert outer == state.current == Settings("int8", None, True)
    assert state.current == Settings()


def test_a_block_is_undone_by_an_exception_and_lets_it_through():
    with pytest.raises(KeyError), anyattn.settings(precision="fp8"):
        raise KeyError
    assert state.current == Settings()


def test_settings_are_frozen_and_can_be_shown():
    with anyattn.settings(precision="fp8") as settings, pytest.raises(dataclasses.FrozenInstanceError):
        settings.precision = "fp4"
    assert repr(anyattn.settings()) == "Settings(precision='exact', route=None, strict=False, tolerance=0.0)"


def test_settings_belong_to_all_threads():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(anyattn.settings, precision="fp8").result()
    assert state.current.precision == "fp8"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"precision": "int4"}, ValueError, "precision is 'int4'; it must be one of 'exact', 'fp16', 'int8', 'fp8'"),
        ({"precision": None}, TypeError, "precision is None; it must be one of 'exact'"),
        ({"route": "triton"}, ValueError, "route is 'triton'; it must be one of 'auto', 'wgmma', 'mma', 'torch'"),
        ({"strict": 1}, TypeError, "strict is 1; it must be True or False"),
        ({"tolerance": -0.01}, ValueError, "tolerance is -0.01; it must be a relative error from 0"),
        ({"tolerance": math.nan}, ValueError, "tolerance is nan; it must be"),
        ({"tolerance": 1}, ValueError, "tolerance is 1; it must be"),
        ({"tolerance": None}, TypeError, "tolerance is None; it must be"),
        ({"tolerance": True}, TypeError, "tolerance is True; it must be"),
    ],
)
def test_a_refused_change_changes_nothing(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        anyattn.settings(**{"precision": "fp8", "strict": True} | change)
    assert state.current == Settings()


def test_a_call_takes_the_settings_and_its_own_precision_wins():
    query = torch.randn(1, 2, 4, 8)
    with watch.routes() as seen, anyattn.settings(precision="int8", route="mma", strict=True) as settings:
        anyattn.attention(query, query, query)
        anyattn.attention(query, query, query, precision="exact")
    assert [(run.precision, run.settings) for run in seen.ran] == [("int8", settings), ("exact", settings)]


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        ({}, Settings("exact", None, False)),
        ({"ANYATTN_PRECISION": "", "ANYATTN_ROUTE": " ", "ANYATTN_STRICT": ""}, Settings("exact", None, False)),
        ({"ANYATTN_PRECISION": "FP8 ", "ANYATTN_STRICT": "True"}, Settings("fp8", None, True)),  # as cmd.exe leaves it
        ({"ANYATTN_ROUTE": "auto", "ANYATTN_STRICT": "off"}, Settings("exact", None, False)),
        ({"ANYATTN_TOLERANCE": " "}, Settings()),
        ({"ANYATTN_PRECISION": "exact", "ANYATTN_TOLERANCE": "5e-2 "}, Settings("exact", tolerance=0.05)),
    ],
)
def test_how_the_environment_is_read(variables, want):
    assert Settings.from_environment(variables) == want


def test_the_environment_gives_the_initial_settings():
    variables = {"ANYATTN_PRECISION": "int8", "ANYATTN_ROUTE": "torch", "ANYATTN_STRICT": "1"}
    process = watch.fresh_python("import anyattn; print(anyattn.settings())", **variables, ANYATTN_TOLERANCE="0.05")
    want = "Settings(precision='int8', route='torch', strict=True, tolerance=0.05)"
    assert process.stdout.strip() == want, process.stderr


@pytest.mark.parametrize("text", ["5%", "-0.1", "nan", "1", "inf"])
def test_a_wrong_tolerance_in_the_environment_is_named(text):
    with pytest.raises(ValueError, match=f"^ANYATTN_TOLERANCE is '?{text}"):
        Settings.from_environment({"ANYATTN_TOLERANCE": text})


@pytest.mark.parametrize(
    ("change", "want"),
    [
        ({"precision": "int8"}, Settings("int8", tolerance=0.05)),
        ({"tolerance": 0}, Settings("fp8")),
        ({"precision": "exact"}, Settings()),
        ({"precision": "exact", "tolerance": 0.02}, Settings(tolerance=0.02)),
    ],
)
def test_only_a_change_that_says_exact_and_names_no_tolerance_turns_it_off(change, want):
    anyattn.settings(precision="fp8", tolerance=0.05)
    with anyattn.settings(**change) as inner:
        assert inner == want
    assert state.current == Settings("fp8", tolerance=0.05)


@pytest.mark.parametrize(
    ("keywords", "want"),
    [
        ({}, 0.05),
        ({"precision": "fp8"}, 0.05),
        ({"tolerance": 0}, None),
        ({"precision": "exact"}, None),
        ({"precision": "exact", "tolerance": 0.02}, 0.02),
    ],
)
def test_a_call_takes_the_tolerance_unless_it_has_its_own_or_says_exact(keywords, want):
    assert check_options(Keywords(**keywords), 4, 4, False, Settings(tolerance=0.05)).tolerance == want


@pytest.mark.parametrize("name", ["ANYATTN_PRECISION", "ANYATTN_ROUTE", "ANYATTN_STRICT"])
def test_a_wrong_variable_is_named(name):
    with pytest.raises(ValueError, match=f"{name} is 'fast'; it must be one of '"):
        Settings.from_environment({name: "fast"})


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_blocks_end_in_any_order(order):
    changes = [{"precision": "fp8"}, {"precision": "int8", "strict": True}, {"route": "torch", "precision": "fp8"}]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads, blocks = (first, second, first), []
        for thread, change in zip(threads, changes, strict=True):
            blocks.append(thread.submit(anyattn.settings, **change).result())
            thread.submit(blocks[-1].__enter__).result()
        for count, ended in enumerate(order, 1):
            threads[ended].submit(blocks[ended].__exit__, None, None, None).result()
            left = [change for number, change in enumerate(changes) if number not in order[:count]]
            assert state.current == Settings(**functools.reduce(operator.or_, left, {}))


def test_a_block_and_a_patch_leave_each_other_alone():
    patch = anyattn.patch(precision="fp8")
    with anyattn.settings(strict=True):
        patch.undo()
        assert state.current == Settings(strict=True)
    assert state.current == Settings()
    with anyattn.settings(precision="int8"):
        patch = anyattn.patch(precision="fp8")
    assert state.current == Settings("fp8")
    patch.undo()
    assert state.current == Settings()


def test_a_block_leaves_another_threads_lasting_change():
    with anyattn.settings(precision="fp8"), ThreadPoolExecutor(1) as thread:
        thread.submit(anyattn.settings, strict=True).result()
    assert state.current == Settings(strict=True)


def test_a_block_can_be_entered_again():
    block = anyattn.settings(precision="fp8")
    for _ in range(2):
        with block as settings:
            assert settings == state.current == Settings("fp8")
        assert state.current == Settings()


def test_lasting_changes_do_not_pile_up():
    for step in range(100):
        anyattn.settings(precision="int8" if step % 2 else "fp8")
        anyattn.settings(strict=False)
        anyattn.settings()
    assert len(state._layers) < 10
    assert state.current == Settings("int8")


@pytest.mark.parametrize("keywords", [{}, {"softcap": 9.0}], ids=["shortcut", "plan"])
def test_a_call_reads_the_settings_once(keywords):
    """Another thread opens a block after each read in turn, and no plan of that block may serve a later exact call."""
    tensors, real = list(torch.randn(3, 1, 2, 4, 8)), runner_cache.state
    for calls_before in range(3):
        with watch.routes() as seen, contextlib.ExitStack() as block:

            def then_changed(*arguments, block=block):
                found = real(*arguments)
                block.enter_context(anyattn.settings(precision="fp8"))
                return found

            with anyattn.settings(precision="fp8"):
                anyattn.attention(*tensors, **keywords)
            for _ in range(calls_before):
                anyattn.attention(*tensors, **keywords)
            with mock.patch.object(runner_cache, "state", then_changed):
                anyattn.attention(*tensors, **keywords)
            block.close()
            for _ in range(2):
                anyattn.attention(*tensors, **keywords)
        assert {run.precision for run in seen.ran[1:]} == {"exact"}


def test_a_thread_that_loops_over_a_block_leaves_no_lossy_plan():
    shapes, done = [list(torch.randn(3, 1, 1, tokens, 8)) for tokens in range(1, 100)], threading.Event()

    def loop():
        while not done.is_set():
            with anyattn.settings(precision="fp8"):
                time.sleep(0)
            time.sleep(0)

    with watch.routes() as seen, ThreadPoolExecutor(1) as thread:
        thread.submit(loop)
        try:
            for tensors in shapes * 2:
                anyattn.attention(*tensors)
        finally:
            done.set()
        thread.shutdown()
        seen.ran.clear()
        for tensors in shapes * 2:
            anyattn.attention(*tensors)
    assert {run.precision for run in seen.ran} == {"exact"}


def test_a_compiled_block_undoes_no_change_of_another_thread():
    def backend(graph, inputs):
        def run(*inputs):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(anyattn.settings, strict=True).result()
            return graph(*inputs)

        return run

    def coarse(x):
        with anyattn.settings(precision="int8"):
            return anyattn.attention(x, x, x)

    with watch.routes() as seen:
        torch.compile(coarse, backend=backend, fullgraph=True)(torch.randn(1, 2, 4, 8))
    assert (seen.ran[0].precision, state.read()) == ("int8", Settings(strict=True))


def test_a_lasting_change_in_a_compiled_function_lasts():
    def coarse(x):
        anyattn.settings(precision="int8")
        return anyattn.attention(x, x, x)

    x = torch.randn(1, 2, 4, 8)
    with watch.routes() as seen:
        fast = torch.compile(coarse, backend="eager", fullgraph=True)
        for _ in range(20):
            fast(x)
        anyattn.attention(x, x, x)
    assert [run.precision for run in seen.ran] == ["int8"] * 21


def test_a_kept_handle_outranks_later_changes_while_it_is_entered():
    exact = anyattn.settings(precision="exact")
    anyattn.settings(precision="fp8")
    with exact:
        assert state.current.precision == "exact"
    assert state.current.precision == "fp8"
