"""`compare`: its runs, its figures, what it reads as a result, and what it draws."""

import dataclasses
import json
import math
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch.nn import functional

import anyattn
from anyattn._core import observe
from anyattn._spec import settings
from anyattn.hosts import _adaptive, _sdpa
from anyattn.hosts._compare import options, pictures, plot, results, trials
from emulator import emulate
from support import targets

FP8 = {"precision": "fp8"}


@pytest.fixture(autouse=True)
def _no_repeats(monkeypatch):
    monkeypatch.setattr(trials, "_SHORT_SECONDS", 0)


def attend(tokens=32, dtype=torch.float32):
    return functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, tokens, 64, dtype=dtype))


def by_precision(**returned):
    """A run whose result depends on the option, as it would on a GPU."""
    return lambda: returned[settings.read().precision]


def process_state():
    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return generators, settings.read(), functional.scaled_dot_product_attention, _sdpa.state.tau, observe.watcher


def test_each_run_has_the_seed_and_its_own_option_alone(capsys):
    seen = []

    def run():
        now = settings.read()
        seen.append((now.route, now.precision, now.tolerance, _sdpa.state.tau))
        return attend() + random.random() + np.random.rand()

    with anyattn.patch(precision="int8", tolerance=0.3, tau=2.0):
        before = process_state()
        rows = anyattn.compare(run, [FP8, {"tolerance": 0.1, "tau": None}, {"tau": 1}], seed=7).rows
        assert process_state() == before
    off = -math.inf
    each = [(None, "fp8", 0, off), (None, "exact", 0.1, off), (None, "exact", 0, 1)]
    assert seen == [("torch", "exact", 0, off)] * 3 + [one for one in each for _ in ("warm-up", "timed")]
    assert [(row.name, row.error) for row in rows] == [
        (name, 0) for name in ("torch", "fp8", "exact, tolerance 0.1", "exact, tau 1")
    ]
    assert "option 3 of 3: exact, tau 1" in capsys.readouterr().err


def test_torch_is_timed_unpatched_and_from_the_given_seed():
    seen = []

    def run():
        seen.append((_sdpa.state.patched, observe.watcher is not None, torch.initial_seed()))
        return attend()

    anyattn.compare(run, [FP8], seed=np.int64(5))
    assert seen == [(False, False, 5), (False, False, 5), (True, True, 5), (True, True, 5), (True, False, 5)]


def test_the_times_leave_out_the_warm_up(monkeypatch):
    now, warm = [0.0], set()

    def clock():
        now[0] += 1
        return now[0]

    def run():
        precision = settings.read().precision
        now[0] += {"exact": 17, "fp8": 7}[precision] + 1000 * (precision not in warm)
        warm.add(precision)
        return attend()

    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr(trials, "_SHORT_SECONDS", 25)
    first, second = anyattn.compare(run, [FP8]).rows
    assert (first.seconds, second.seconds, second.speedup) == (18, 8, 18 / 8)
    assert (first.attention_share, second.attention_share) == (1 / 18, 1 / 8)


@targets.on(targets.EMULATED_90.targets("fp8-bf16"))
def test_a_kernel_shows_its_error_and_a_fall_back_its_share(target):
    def run():
        with anyattn.settings(route="torch"):
            attend(64, torch.bfloat16)
        torch.randn(1, 2, 64, 64).softmax(-1)
        return attend(128, torch.bfloat16)

    comparison = anyattn.compare(run, [FP8])
    row = comparison.rows[1]
    assert 0.01 < row.error < 0.06
    assert row.as_asked == pytest.approx(4 / 6)
    for note in ('16.7% of attention: it ran on torch, as the settings say route="torch"', "built outside anyattn"):
        assert note in " ".join(str(comparison).split())


@pytest.mark.slow
@targets.on(targets.EMULATED_90.targets("fp8-bf16"))
def test_a_tolerance_shows_its_tiles_and_a_call_that_overrules_the_option_is_not_as_asked(target):
    clusters = torch.randn(1, 1, 8, 64).bfloat16().repeat_interleave(128, 2) * 1.5
    within = {**FP8, "tolerance": 0.1}
    row = anyattn.compare(lambda: anyattn.attention(clusters, clusters, clusters), [within]).rows[1]
    assert row.as_asked == 1
    assert row.tiles_kept < 0.9
    small = clusters[:, :, :128]
    rows = anyattn.compare(lambda: anyattn.attention(small, small, small, precision="fp8", tolerance=0), [within, {}])
    assert [(row.as_asked, row.notes[0].split(" (")[0]) for row in rows.rows[1:]] == [
        (0, "100% of attention: it ran without a tolerance"),
        (0, "100% of attention: it ran in fp8"),
    ]


@pytest.mark.gpu
def test_on_a_gpu_it_has_the_peak_memory_and_restores_the_generator():
    def run():
        return functional.scaled_dot_product_attention(*torch.randn(3, 1, 16, 8192, 128, device="cuda").bfloat16())

    before = torch.cuda.get_rng_state()
    on_torch, row = anyattn.compare(run, [FP8]).rows
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert on_torch.peak_bytes >= 3 * 16 * 8192 * 128 * 4
    assert on_torch.error == 0
    assert row.attention_share > 0
    assert row.as_asked == 0 or row.error > 0.005


def test_tau_is_as_asked_only_where_it_applies(monkeypatch):
    monkeypatch.setattr(_adaptive, "LEAST_TOKENS", 640)
    row = anyattn.compare(lambda: (attend(640), attend(320)), [{"tau": 0.7}]).rows[1]
    assert row.as_asked == pytest.approx(0.8)
    assert row.error > 0.01
    assert row.tiles_kept < 1


def test_a_run_with_no_attention_cannot_look_safe():
    row = anyattn.compare(lambda: torch.ones(2), [FP8]).rows[1]
    assert (row.error, row.as_asked, row.attention_share) == (0, 0, None)
    assert "no attention reached anyattn" in row.notes[0]


@pytest.mark.parametrize(
    ("card", "dtype", "precisions", "within"),
    [
        ("8.6", "bfloat16", "exact int8", "int8"),
        ("8.9", "float32", "exact fp16 int8 fp8", "fp8"),
        ("12.0", "float16", "exact int8 fp8 fp4", "fp8"),
    ],
)
def test_the_default_options_are_those_of_the_gpu(card, dtype, precisions, within):
    with anyattn.patch(), anyattn.audit() as audit:
        attend(dtype=getattr(torch, dtype))
    with emulate(card):
        names = [option.name for option in options.default_options(audit.calls)]
    assert names == [*precisions.split(), f"{within}, tolerance 0.05", f"{within}, tolerance 0.1"]


def test_an_option_that_goes_wrong_loses_no_other(tmp_path):
    def run():
        if settings.read().precision == "fp16":
            raise MemoryError("no room")
        return by_precision(exact=ones, int8=ones[:4], fp8=ones * math.nan, fp4=ones * 0.9)()

    ones, before = torch.ones(8, 8, 3), process_state()
    comparison = anyattn.compare(run, [{"precision": name} for name in ("fp16", "int8", "fp8", "fp4")])
    assert process_state() == before
    _, failed, reshaped, broken, good = json.loads(comparison.to_json())["rows"]
    assert (failed["failure"], failed["seconds"]) == ("MemoryError: no room", None)
    assert (reshaped["error"], broken["error"]) == (None, None)
    assert (good["error"], good["psnr"]) == pytest.approx((0.1, 20))
    for part in ("failed", "MemoryError: no room", "another shape", "NaN", "10%"):
        assert part in str(comparison)
    comparison.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("precision", "error"), [("exact", ValueError), ("fp8", KeyboardInterrupt)])
def test_a_failure_on_torch_or_an_interrupt_ends_it_and_restores_all(precision, error):
    def run():
        if settings.read().precision == precision:
            raise error
        return attend()

    before = process_state()
    with pytest.raises(error):
        anyattn.compare(run, [FP8])
    assert process_state() == before


def test_it_says_how_far_two_runs_on_torch_differ():
    buffer, values = torch.empty(4), iter([1.25, 1.0, 1.0])
    comparison = anyattn.compare(lambda: buffer.fill_(next(values)), [])
    assert comparison.rows[0].error == 0.25
    assert "two runs on torch differ by 25%" in str(comparison)


@pytest.mark.slow
def test_a_compiled_model_is_compiled_for_every_option_and_afterwards():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch._dynamo.config.patch(recompile_limit=2):
        anyattn.compare(attend, [FP8])
        assert torch._dynamo.config.recompile_limit == 2
        compiled()
        rows = anyattn.compare(compiled, [FP8, {"precision": "int8"}]).rows
        with anyattn.patch(precision="fp8", tolerance=0.05):
            compiled()
    assert [row.failure for row in rows] == [None] * 3
    assert len(graphs) == 5


@pytest.mark.slow
@targets.on(targets.EMULATED_90.targets("fp8-bf16"))
def test_heads_that_a_tolerance_runs_exact_are_noted(target):
    row = anyattn.compare(lambda: attend(256, torch.bfloat16), [{**FP8, "tolerance": 0.01}]).rows[1]
    assert row.error < 0.01
    assert row.notes == ("100% of attention: it ran exact, to stay within the tolerance",)


@dataclasses.dataclass
class Output:
    images: object
    flags: object = (False, None, "text")


def as_images(array):
    image = pytest.importorskip("PIL.Image")
    return [image.fromarray(frame) for frame in array]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda array: array[:, ::-1],
        lambda array: torch.tensor(array).bfloat16().requires_grad_(),
        lambda array: Output(as_images(array)),
        lambda array: {"frames": [as_images(array)], "cache": object()},
        lambda array: (torch.full((999,), 1e6), array),
    ],
    ids=["array", "tensor", "images", "video", "worst part"],
)
def test_each_kind_of_result(wrap):
    want, got = (results.read(wrap(np.full((2, 8, 8, 3), value, np.uint8))) for value in (100, 110))
    error, psnr = results.distance(got, want)
    assert error == pytest.approx(0.1)
    assert psnr == pytest.approx(20 * math.log10((255 if want[-1].dtype == torch.uint8 else 100) / 10))


@pytest.mark.slow
def test_the_output_objects_of_diffusers_and_transformers():
    diffusers, outputs = pytest.importorskip("diffusers"), pytest.importorskip("transformers.modeling_outputs")
    logits = torch.tensor([[1.0, -math.inf]])
    for make in (diffusers.ImagePipelineOutput, lambda logits: outputs.CausalLMOutputWithPast(None, logits, object())):
        run = by_precision(exact=make(logits), fp8=make(1.5 * logits))
        assert anyattn.compare(run, [FP8]).rows[1].error == 0.5


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((8, 9, 3), 1),
        ((2, 3, 8, 9), 2),
        ((2, 1, 8, 9), 2),
        ((2, 5, 8, 9, 3), 3),
        ((1, 5, 3, 8, 9), 3),
        ((1, 3, 5, 8, 9), 3),
        ((1, 4, 8, 9), 0),
        ((1, 8, 9), 0),
    ],
)
def test_which_results_are_pictures(shape, count):
    album = pictures.Album()
    album.add([torch.rand(shape)])
    assert (album.pages[0].shape == (count, 8, 9, 3)) if count else album.pages == [None]


def test_the_plot_has_each_row_and_its_frames_on_one_scale():
    video = torch.linspace(-1, 1, 5).view(1, 5, 1, 1, 1).expand(1, 5, 8, 8, 3)
    comparison = anyattn.compare(by_precision(exact=video, fp8=video / 2), [FP8])
    chart, *grid = plot.draw(comparison.rows, comparison._album.pages).axes
    point = chart.lines[1]
    assert point.get_xydata().tolist() == [[50, comparison.rows[1].speedup]]
    assert point.get_markerfacecolor() == "none"
    assert "0% as asked" in grid[1].get_title()
    assert [axes.images[0].get_array().max() for axes in grid] == [0, 64, 128, 128, 255, 191, 0, 64]


def test_a_plot_names_what_it_lacks(tmp_path, monkeypatch):
    comparison = anyattn.compare(attend, [])
    with pytest.raises(ValueError, match=r"must end in one of \.png"):
        comparison.plot(tmp_path / "plot.txt")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"anyattn\[plot\]"):
        comparison.plot(tmp_path / "plot.png")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"run": 3}, TypeError, "run is a int"),
        ({"run": lambda: "text"}, TypeError, "run returned a str"),
        ({"options": FP8}, TypeError, "options is"),
        ({"options": ["fp8"]}, TypeError, r"options\[0\] is 'fp8'"),
        ({"options": [FP8, {"route": "mma"}]}, TypeError, r"options\[1\] has the keyword 'route'"),
        ({"options": [{"precision": "fp2"}]}, ValueError, r"the precision of options\[0\] is 'fp2'"),
        ({"options": [{"tolerance": 1}]}, ValueError, r"the tolerance of options\[0\] is 1"),
        ({"options": [{"tau": math.nan}]}, ValueError, "tau is nan"),
        ({"seed": 0.5}, TypeError, "seed is 0.5"),
        ({"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_a_bad_argument_is_refused_before_any_long_run(arguments, error, message):
    with pytest.raises(error, match=f"^{message}"):
        anyattn.compare(**{"run": lambda: pytest.fail("it ran"), **arguments})
