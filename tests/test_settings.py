"""`anyattn.settings` and the environment variables that give its initial values."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anyattn
import watch
from anyattn._spec import settings as state
from anyattn._spec.settings import Settings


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
    assert repr(anyattn.settings()) == "Settings(precision='exact', route=None, strict=False)"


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
    ],
)
def test_how_the_environment_is_read(variables, want):
    assert Settings.from_environment(variables) == want


def test_the_environment_gives_the_initial_settings():
    variables = {"ANYATTN_PRECISION": "int8", "ANYATTN_ROUTE": "torch", "ANYATTN_STRICT": "1"}
    process = watch.fresh_python("import anyattn; print(anyattn.settings())", **variables)
    assert process.stdout.strip() == "Settings(precision='int8', route='torch', strict=True)", process.stderr


@pytest.mark.parametrize("name", ["ANYATTN_PRECISION", "ANYATTN_ROUTE", "ANYATTN_STRICT"])
def test_a_wrong_variable_is_named(name):
    with pytest.raises(ValueError, match=f"{name} is 'fast'; it must be one of '"):
        Settings.from_environment({name: "fast"})
