"""Tuning tables: what they change in a choice, and their files. The times in `tuning_v1.json` are made up."""

import dataclasses
import itertools
import json
import operator
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from anyattn._core import dispatch, head_shard, self_check
from anyattn._core.choice import choose
from anyattn._core.ops import attention
from anyattn._core.tuned import lookup, store
from anyattn._core.tuned.table import Case, Winner, from_json, stored_tiles
from anyattn._jit import devices
from anyattn._mods import Alibi, Softcap
from anyattn._routes import cuda
from anyattn._spec.call import BlockShape
from anyattn._spec.precisions import PRECISIONS
from anyattn._spec.settings import Settings
from support.descriptions import call, call_on, card, hollow

SAMPLE = Path(__file__).with_name("tuning_v1.json").read_text(encoding="utf-8")
ADA, HOPPER = card("8.9"), card("9.0")


def last_tiles(given, route, precision):
    return cuda.candidates(call(), given, route, precision)[-1].tiles


def table_of(given, torch_ms, **times):
    """One case, for long calls of size 128. `mma_fp8=2` is a winner, with the tiles that are least preferred."""
    pairs = {tuple(name.split("_")): milliseconds for name, milliseconds in times.items()}
    winners = (Winner(*pair, stored_tiles(last_tiles(given, *pair)), time) for pair, time in pairs.items())
    return (Case("16-bit", 128, False, 8192, None, 65536, torch_ms, tuple(winners)),)


def chosen(described, given, precision, table, route=None):
    choice = choose(described, given, precision, route, table)
    return choice.route, choice.precision, "`anyattn tune`" in choice.reason


def variant_of(described, precision, settings):
    """What the kernels of the call's runner are compiled for."""
    with mock.patch.object(cuda, "plans_for", wraps=cuda.plans_for) as planned:
        attention.Attention(precision).runner_for(described, settings)
    return planned.call_args.args[2]


@pytest.fixture
def path(monkeypatch, tmp_path):
    """That of the table of an 8.9 card, which plans calls and runs none."""
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "device_for", lambda device: mock.Mock(card=ADA))
    monkeypatch.setattr(self_check, "needed", lambda *card: False)
    monkeypatch.setattr(dispatch, "_warned", set())
    store.path_for(ADA).parent.mkdir()
    return store.path_for(ADA)


@pytest.mark.parametrize(
    ("asked", "times", "expected"),
    [
        ("exact", {"mma_exact": 9}, ("mma", "exact")),
        ("fp16", {"mma_exact": 9}, ("mma", "exact")),
        ("exact", {"mma_exact": 9.9}, ("torch", "exact")),
        ("fp8", {"mma_exact": 12, "mma_int8": 11, "mma_fp8": 10.5}, ("torch", "exact")),
        ("fp8", {"mma_exact": 9, "mma_int8": 5, "mma_fp8": 4}, ("mma", "fp8")),
        ("fp8", {"mma_exact": 9, "mma_int8": 5, "mma_fp8": 4.95}, ("mma", "int8")),
        ("int8", {"mma_exact": 9, "mma_int8": 5, "mma_fp8": 1}, ("mma", "int8")),
    ],
)
@pytest.mark.parametrize("capability", ["8.9", "12.0"])
def test_the_clearly_fastest_within_the_precision_wins(capability, asked, times, expected):
    given = card(capability)
    assert chosen(call(), given, asked, table_of(given, 10, **times)) == (*expected, True)


@pytest.mark.parametrize("capability", ["8.6", "10.0"])
def test_where_fp8_runs_as_int8_a_stored_time_for_fp8_is_of_another_kernel_and_does_not_count(capability):
    given = card(capability)
    assert chosen(call(), given, "fp8", table_of(given, 10, mma_int8=5, mma_fp8=4)) == ("mma", "int8", True)
    assert chosen(call(), given, "fp8", table_of(given, 10, mma_int8=11, mma_fp8=4)) == ("torch", "exact", True)


def test_either_family_may_win_on_hopper_but_not_for_want_of_the_other():
    assert chosen(call(), HOPPER, "exact", table_of(HOPPER, 10, wgmma_exact=9, mma_exact=8)) == ("mma", "exact", True)
    assert chosen(call(), HOPPER, "fp8", table_of(HOPPER, 10, mma_fp8=20)) == ("wgmma", "fp8", False)


def test_fp16_does_not_get_the_gain_of_bf16s_fixed_maximum():
    table = table_of(HOPPER, 10, wgmma_exact=9.6)
    routes = [chosen(call(dtype=dtype), HOPPER, "exact", table)[0] for dtype in (torch.bfloat16, torch.float16)]
    assert routes == ["wgmma", "torch"]


def test_torchs_time_counts_only_for_a_call_that_it_can_fuse():
    table = table_of(ADA, 1, mma_exact=9, mma_fp8=5)
    assert chosen(call(), ADA, "fp8", table) == ("torch", "exact", True)
    for fields in ({"return_lse": True}, {"batch": 1, "sequences": 2}):
        assert chosen(call(**fields), ADA, "fp8", table) == ("mma", "fp8", True)


def test_no_table_makes_a_choice_coarser_or_overrides_a_forced_route():
    for times in itertools.permutations((1, 2, 3, 4)):
        table = table_of(ADA, times[0], mma_exact=times[1], mma_int8=times[2], mma_fp8=times[3])
        for rank, asked in enumerate(PRECISIONS):
            assert chosen(call(), ADA, asked, table)[1] in list(PRECISIONS)[: rank + 1]
            assert chosen(call(), ADA, asked, table, "torch") == ("torch", "exact", False)
        for asked in ("exact", "int8", "fp8"):
            assert chosen(call(), ADA, asked, table, "mma") == ("mma", asked, True)


@pytest.mark.parametrize("route", [None, "mma"])
def test_no_table_touches_fp4(route):
    given = card("12.0")
    table = table_of(given, 1, mma_exact=2, mma_fp8=3, mma_fp4=4)
    choice = choose(call(), given, "fp4", route, table)
    assert choice == choose(call(), given, "fp4", route)
    assert choice.precision == "fp4"
    assert choice.tiles is None


UNLIKE = {
    "shorter": call(8191),
    "few rows": call(batch=1, heads=1),
    "cross-attention": call(2**17, 8192),
    "causal": call(window_right=0),
    "window": call(window_left=9000),
    "another size": call(size=120),
    "another value size": call_on(*(hollow(2, 16, 32768, size) for size in (128, 128, 64))),
    "channels apart": call_on(*[hollow(2, 16, 128, 32768).mT] * 3),
    "fp32": call(dtype=torch.float32),
    "float64": call(dtype=torch.float64),
    "short packed sequences": call(batch=1, sequences=8),
    "mask": call(mask=hollow(2, 1, 1, 32768, dtype=torch.bool)),
    "softcap": call(mods=(Softcap(30.0),)),
    "slopes": call(mods=(Alibi(1),)),
    "blocks": call(blocks=BlockShape(64, 1, 1, 500, False, False)),
    "gradients": call(needs_grad=True),
    "a recipe": call(recipe="nvfp4-v1"),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_a_case_speaks_only_for_calls_like_the_timed_one(name):
    table = table_of(ADA, 10, mma_exact=1)
    assert lookup.case_for(call(), table) == lookup.case_for(call(dtype=torch.float16, key_heads=4), table) == table[0]
    assert lookup.case_for(UNLIKE[name], table) is None


def test_a_share_of_the_heads_gets_the_kernels_of_the_whole(path):
    store.save(table_of(ADA, 10, mma_fp8=1), ADA, path, {})

    def tiles(heads):
        return variant_of(call(8192, batch=1, heads=heads), "fp8", Settings()).tiles

    assert tiles(16) == last_tiles(ADA, "mma", "fp8") != tiles(2)
    with head_shard.working_on(head_shard.HeadShard(2, 2, 16, 16, False)):
        assert tiles(2) == last_tiles(ADA, "mma", "fp8")


def test_a_table_of_version_1_counts_but_for_tiles_that_are_gone(path):
    path.write_text(SAMPLE)
    strict = Settings(strict=True)
    for precision, keys in (("exact", 32), ("int8", 64)):
        assert "`anyattn tune` found it" in attention.Attention(precision).choice_for(call(), strict).reason
        tiles = variant_of(call(), precision, strict).tiles
        assert (tiles.block_m, tiles.block_n, tiles.stages) == (64, keys, 1)
    assert attention.Attention("fp8").choice_for(call(), strict) == choose(call(), ADA, "fp8", None).choice
    assert variant_of(call(), "fp8", strict) == cuda.variant_for(call(), ADA, "mma", "fp8")
    routes = [
        attention.Attention("exact").choice_for(call(n, size=64, dtype=torch.float32, window_right=0), strict)
        for n in (1535, 1536)
    ]
    assert [choice.route for choice in routes] == ["torch", "mma"]


@pytest.mark.parametrize("capability", ["8.6", "9.0", "12.0"])
def test_a_shape_names_one_candidate(capability):
    given = card(capability)
    for route, size, precision in itertools.product(given.arch.routes, (32, 128, 256), ("exact", "int8", "fp8")):
        offered = [variant.tiles for variant in cuda.candidates(call(size=size), given, route, precision)]
        assert (
            len({operator.itemgetter(*lookup.SHAPE)(stored_tiles(tiles)) for tiles in offered}) == len(set(offered)) > 0
        )


def test_fields_and_names_of_other_releases_are_passed_over():
    text = SAMPLE.replace('"teams": 1', '"retired": 7').replace('"cases"', '"later": [], "cases"')
    table = from_json(text.replace('"int8"', '"int6"').encode(), ADA)
    assert chosen(call(), ADA, "exact", table) == ("mma", "exact", True)
    assert chosen(call(), ADA, "int8", table) == ("mma", "int8", False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_table_that_windows_has_saved_reads_the_same(encoding):
    assert from_json(SAMPLE.replace("\n", "\r\n").encode(encoding), ADA) == from_json(SAMPLE.encode(), ADA)


FAULTS = {
    "empty": (b"", "is not JSON"),
    "cut short": (SAMPLE[:900], "is not JSON"),
    "binary": (bytes(range(128, 256)), "is not JSON"),
    "deep": ("[" * 100_000, "is not JSON"),
    "a list": ("[]", "is not a table of anyattn's"),
    "later": (SAMPLE.replace('"version": 1', '"version": 2'), "has version 2"),
    "another card": (SAMPLE.replace("card 8.9", "RTX"), "is for another card: its name is 'RTX'"),
    "a slice": (SAMPLE.replace('": 100', '": 14'), "is for another card: its multiprocessors"),
    "a string": (SAMPLE.replace('"size": 128', '"size": "128"'), '"size" is "128", not a whole number'),
    "a number": (SAMPLE.replace('"causal": false', '"causal": 0'), '"causal" is 0'),
    "NaN": (SAMPLE.replace("7.0", "NaN"), '"milliseconds" is NaN'),
    "negative": (SAMPLE.replace("8.0", "-8.0"), "not a time"),
    "no longest": (SAMPLE.replace('"longest": null, ', ""), '"longest" is missing'),
    "no tiles": (SAMPLE.replace('"rows": 48, ', ""), '"rows" is missing'),
    "no case": (SAMPLE.replace('"cases": [', '"cases": [3, '), '"inputs" is missing'),
    "a folder": (None, "cannot be read"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_damaged_or_foreign_table_is_ignored_with_one_warning(path, name):
    content, why = FAULTS[name]
    if content is None:
        path.mkdir()
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        variants = {variant_of(call(tokens), "int8", Settings()) for tokens in (9000, 32768)}
    assert variants == {cuda.variant_for(call(), ADA, "mma", "int8")}
    (message,) = (str(warning.message) for warning in caught)
    assert all(words in message for words in (str(path), why, "anyattn tune --reset"))
    with pytest.raises(RuntimeError, match="strict is set: the tuning table"):
        attention.Attention("int8").runner_for(call(), Settings(strict=True))
    attention.Attention("int8").runner_for(call(), Settings(route="torch", strict=True))


def test_cards_keep_their_tables_side_by_side(path):
    cards = [ADA, dataclasses.replace(ADA, multiprocessors=14), dataclasses.replace(ADA, name="../RTX: 4090/D")]
    for index, given in enumerate(cards):
        store.save(table_of(given, index + 1, mma_exact=1), given, store.path_for(given), {})
    assert len(list(path.parent.iterdir())) == 3
    assert [store.load(given) for given in cards] == [(table_of(ADA, ms, mma_exact=1), None) for ms in (1, 2, 3)]


def test_a_save_that_fails_leaves_the_old_table(path, monkeypatch):
    path.write_text(SAMPLE)

    def no_room(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store.os, "fsync", no_room)
    with pytest.raises(OSError, match="No space"):
        store.save((), ADA, path, {})
    assert [file.read_text() for file in path.parent.iterdir()] == [SAMPLE]


def test_what_is_saved_has_the_form_of_the_sample(path):
    store.save(from_json(SAMPLE.encode(), ADA), ADA, path, json.loads(SAMPLE)["made_with"])
    assert json.loads(path.read_text()) == json.loads(SAMPLE)


@pytest.mark.parametrize(
    ("platform", "variable", "default"),
    [("linux", "XDG_DATA_HOME", ".local/share"), ("win32", "APPDATA", "AppData/Roaming")],
)
def test_tables_lie_outside_the_kernel_cache(monkeypatch, tmp_path, platform, variable, default):
    monkeypatch.setattr(store, "sys", SimpleNamespace(platform=platform))
    monkeypatch.delenv("ANYATTN_CACHE_DIR")
    monkeypatch.delenv(variable, raising=False)
    assert store.path_for(ADA) == Path.home() / default / "anyattn/tuned/card-8.9-8.9-100.json"
    monkeypatch.setenv(variable, str(tmp_path))
    assert store.path_for(ADA).parent == tmp_path / "anyattn/tuned"
