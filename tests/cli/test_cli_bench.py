"""`anyattn bench` on the CPU, with mock rivals, and the scripts in `benchmarks`."""

import importlib.util
import itertools
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn.cli import arguments, inputs, main, plot, rivals, timing
from anyattn.cli.shapes import DEFAULT_PRESETS, Shape
from emulator import emulate

CPU = torch.device("cpu")
SMALL = ("--shape", "2x4x300x16", "--dtype", "fp32", "--precision", "exact")


@pytest.fixture(autouse=True)
def _quick_and_without_real_rivals(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_MS", 0.01)
    for library in rivals.LIBRARIES.values():
        monkeypatch.setitem(sys.modules, library.module.partition(".")[0], None)


@pytest.fixture
def bench(capsys):
    def bench(*flags, status=0):
        assert main(["bench", "--device", "cpu", "--rounds", "2", "--json", *flags]) == status
        return json.loads(capsys.readouterr().out)

    return bench


def by_library(report):
    return {result["library"]: result for result in report["benchmarks"][0]["results"]}


def heads_first(query, key, value, causal):
    return scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)


def tokens_first(query, key, value, causal):
    return heads_first(*(tensor.transpose(1, 2) for tensor in (query, key, value)), causal).transpose(1, 2)


@pytest.fixture
def mock_rivals(monkeypatch):
    def sageattn(q, k, v, tensor_layout="HND", is_causal=False):
        print("a rival's chatter")
        return {"HND": heads_first, "NHD": tokens_first}[tensor_layout](q, k, v, is_causal)

    def memory_efficient_attention(query, key, value, attn_bias=None):
        assert query.shape[2:] == key.shape[2:], "xformers broadcasts nothing"
        tensors = (tensor.flatten(2, -2) for tensor in (query, key, value))
        return tokens_first(*tensors, attn_bias == "lower").reshape(query.shape)

    modules = {
        "sageattention": {"sageattn": sageattn},
        "flash_attn": {"flash_attn_func": lambda q, k, v, *, causal: tokens_first(q, k, v, causal)},
        "flash_attn_interface": {"flash_attn_func": lambda q, k, v, *, causal: (tokens_first(q, k, v, causal), None)},
        "xformers": {},
        "xformers.ops": {
            "memory_efficient_attention": memory_efficient_attention,
            "LowerTriangularMask": "lower".lower,
        },
        "comfy_kitchen": {"int8_attention": lambda q, k, v: heads_first(q, k, v, False)},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))


def test_the_presets_run_small_and_say_so(capsys):
    assert main(["bench", "--device", "cpu", "--rounds", "1"]) == 0
    text = capsys.readouterr().out
    assert "on the CPU with small shapes" in text
    assert all(f"\n{name}: " in text for name in DEFAULT_PRESETS)
    assert all(words in text for words in ("anyattn fp16", "torch exact", "TFLOPS", "Speed against torch"))
    assert all(words in text for words in ("anyattn fp8 within 0.05", "video within 0.05", "tokens are synthetic"))
    assert text.isascii()


@pytest.mark.gpu
def test_a_gpu_gives_times_and_peak_memory(bench):
    results = by_library(bench("--device", "cuda", "--shape", "1x4x512x64", "--dtype", "fp16", "--precision", "exact"))
    assert set(results) == {"torch", "anyattn"}
    for result in results.values():
        assert result["milliseconds"] > 0
        assert result["peak_bytes"] >= 2 * 4 * 512 * 64
        assert result["relative_l2"] < 0.001


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["bench", "--device", "cpu", "--json", *SMALL]) == 0
    captured = capsys.readouterr()
    assert "timing 2x4x300x16" in captured.err
    assert json.loads(captured.out)["benchmarks"]


def test_the_flags_shape_the_call_and_the_figures_agree(bench):
    report = bench("--shape", "1x4x300x16", "--keys", "280", "--key-heads", "2", "--causal", "--precision", "int8")
    shape = Shape.from_json(report["benchmarks"][0]["shape"])
    assert shape == Shape.of(1, 4, 300, 16, keys=280, key_heads=2, causal=True)
    keys = ["batch", "heads", "queries", "size", "keys", "key_heads", "dtype", "causal", "tile", "structured"]
    assert list(report["benchmarks"][0]["shape"]) == keys
    theirs, ours = by_library(report).values()
    assert (ours["precision_asked"], ours["route"], ours["precision"]) == ("int8", "torch", "exact")
    assert ours["speedup"] == pytest.approx(theirs["milliseconds"] / ours["milliseconds"])
    visible = torch.ones(300, 280).tril().sum().item()
    assert ours["tflops"] * 1e12 == pytest.approx(4 * 4 * 16 * visible / (ours["milliseconds"] / 1000))
    assert 0.001 < ours["relative_l2"] < 0.005


def test_the_flags_change_a_preset(bench):
    (benchmark,) = bench("--preset", "llama", "--no-causal", "--dtype", "fp32")["benchmarks"]
    assert (benchmark["preset"], benchmark["shape"]["causal"], benchmark["shape"]["dtype"]) == ("llama", False, "fp32")


def test_a_sparse_preset_runs_beside_flex_attention_and_dense_torch(bench):
    flags = ("--preset", "sparse-64", "--dtype", "fp32", "--precision", "exact", "--keys", "640", "--key-heads", "1")
    results = by_library(bench(*flags))
    scores = {name: result["tflops"] * result["milliseconds"] * 1e9 / (4 * 128) for name, result in results.items()}
    assert scores == pytest.approx({"torch": 2 * 256 * 640, "anyattn": 2 * 256 * 128, "flex": 2 * 256 * 128})
    assert all(result["relative_l2"] < 1e-5 for result in results.values())
    assert set(by_library(bench(*flags, "--rival", "none"))) == {"torch", "anyattn"}


@pytest.mark.parametrize("flags", ["--causal", "--keys 100"])
def test_a_sparse_preset_refuses_what_flex_attention_is_not_given(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--device", "cpu", "--preset", "sparse-64", *flags.split()])
    assert "sparse-64 takes no --causal" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "tolerances"),
    [
        ("", []),
        ("--structured", [0.05]),
        ("--structured --tolerance 0", []),
        ("--tolerance 0.1 0.02 0.1", [0.1, 0.02]),
    ],
)
def test_each_tolerance_gets_a_row_and_the_setting_gets_none(bench, flags, tolerances):
    with anyattn.settings(tolerance=0.3):
        _, dense, *others = bench(*SMALL[:-1], "int8", *flags.split())["benchmarks"][0]["results"]
    assert (dense["tolerance"], dense["tiles_kept"], "skipped" in dense["reason"]) == (None, None, False)
    assert [(result["tolerance"], result["tiles_kept"]) for result in others] == [(each, 1) for each in tolerances]


@pytest.mark.slow
def test_a_tolerance_skips_tiles_of_the_synthetic_video(bench):
    flags = ("--shape", "1x1x2500x64", "--structured", "--route", "wgmma", "--precision", "fp8", "--rounds", "1")
    with emulate("9.0"), mock.patch("anyattn._core.self_check.needed", return_value=False):
        _, dense, sparse = bench(*flags)["benchmarks"][0]["results"]
    assert (sparse["route"], sparse["heads"]["fp8"]) == ("wgmma", 1)
    assert 0.05 < sparse["tiles_kept"] < 0.5
    assert 2 * dense["relative_l2"] < sparse["relative_l2"] < 0.05


def test_the_error_on_a_video_is_taken_from_all_its_frames(bench, monkeypatch):
    attention = anyattn.attention
    first_frames = torch.arange(40)
    monkeypatch.setattr(
        anyattn, "attention", lambda *given, **more: attention(*given, **more).index_fill(2, first_frames, 0)
    )
    assert by_library(bench(*SMALL, "--causal", "--structured"))["anyattn"]["relative_l2"] > 0.1
    assert by_library(bench(*SMALL, "--causal", "--structured"))["torch"]["relative_l2"] < 1e-5


def test_a_synthetic_video_has_structure_for_each_grouped_head():
    def attention_in_a_fifth(make):
        query, key, _ = make(Shape.of(2, 4, 300, 64, "fp32", keys=500, key_heads=2), CPU)
        weights = (query @ key.repeat_interleave(2, 1).mT / 8).softmax(3)
        return weights.topk(100).values.sum(3).mean(2)

    assert attention_in_a_fifth(inputs.gaussians).max() < 0.6 < 0.9 < attention_in_a_fifth(inputs.synthetic_video).min()


def test_a_route_that_refuses_is_a_failure(bench):
    results = by_library(bench(*SMALL, "--route", "wgmma", status=1))
    assert "wgmma" in results["anyattn"]["failure"]
    assert results["torch"]["milliseconds"] > 0


@pytest.mark.parametrize(
    ("card", "head_dim", "has_fp4"), [("12.0", 64, True), ("12.0", 160, False), ("8.9", 64, False)]
)
def test_fp4_is_among_the_defaults_where_it_has_a_kernel(bench, card, head_dim, has_fp4):
    with emulate(card):
        results = bench("--shape", f"1x1x8x{head_dim}", "--route", "torch")["benchmarks"][0]["results"]
    assert ("fp4" in [result["precision_asked"] for result in results]) == has_fp4


@pytest.mark.parametrize(("flags", "dtype"), [((), "fp16"), (("--dtype", "bf16"), "bf16")])
def test_where_torch_has_no_kernel_for_bf16_the_default_is_fp16(bench, flags, dtype):
    with emulate("7.5"):
        report = bench("--shape", "1x1x8x64", "--route", "torch", *flags)
    assert report["benchmarks"][0]["shape"]["dtype"] == dtype
    assert any("fp16 takes its place" in note for note in report["notes"])


@pytest.mark.slow
def test_fp4_is_measured_on_its_kernel(bench):
    with emulate("12.0"):
        result = by_library(bench("--shape", "1x2x128x64", "--route", "mma", "--precision", "fp4"))["anyattn"]
    assert (result["route"], result["precision"]) == ("mma", "fp4")
    assert 0.05 < result["relative_l2"] < 0.21


def test_a_shape_that_does_not_fit_spares_the_next(bench):
    first, second = bench("--shape", "99999x99999x99999x99999", "1x1x8x8", status=1)["benchmarks"]
    assert first["failure"]
    assert second["results"]


@pytest.mark.usefixtures("mock_rivals")
@pytest.mark.parametrize(
    ("flags", "refusing"),
    [
        ("--keys 100", set()),
        ("--key-heads 2", set()),
        ("--causal", {"comfy-kitchen"}),
        ("--causal --keys 100", {"comfy-kitchen", "flash-attn", "flash-attn-3"}),
    ],
)
def test_each_rival_computes_the_same_or_refuses(bench, flags, refusing):
    results = by_library(bench(*SMALL, *flags.split(), "--rival", *arguments.RIVALS))
    assert set(results) == {"torch", "anyattn", *rivals.LIBRARIES, "torch-flash"}
    assert {name for name, result in results.items() if result["failure"]} == refusing
    assert all(result["relative_l2"] < 1e-5 for name, result in results.items() if name not in refusing)


@pytest.mark.usefixtures("mock_rivals")
def test_installed_rivals_join_unless_none_is_asked_for(bench):
    assert set(by_library(bench(*SMALL))) == {"torch", "anyattn", *rivals.LIBRARIES}
    assert set(by_library(bench(*SMALL, "--rival", "none"))) == {"torch", "anyattn"}


def test_an_absent_rival_is_mentioned_only_if_asked_for(bench):
    assert bench(*SMALL)["unusable_rivals"] == {}
    assert bench(*SMALL, "--rival", "xformers")["unusable_rivals"] == {"xformers": "not installed"}


def test_broken_rivals_are_reported_and_the_run_goes_on(monkeypatch, tmp_path, capsys):
    (tmp_path / "flash_attn.py").write_text("import flash_attn_2_cuda_that_was_never_built")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn")
    calls = itertools.count()

    def fails_later(q, k, v):
        if next(calls) > 1:
            raise MemoryError("[/no room]")
        return q

    monkeypatch.setitem(sys.modules, "comfy_kitchen", SimpleNamespace(int8_attention=fails_later))
    monkeypatch.setitem(sys.modules, "sageattention", SimpleNamespace())
    assert main(["bench", "--device", "cpu", *SMALL]) == 0
    text = capsys.readouterr().out
    assert "flash-attn: installed, but it does not import" in text
    assert "sageattention: AttributeError" in text
    assert "comfy-kitchen: MemoryError: [/no room]" in text
    assert "1.00x" in text


@pytest.mark.usefixtures("mock_rivals")
def test_a_plot_has_a_line_of_the_same_runs_figures_for_each_contender(bench, tmp_path):
    flags = ("--dtype", "fp32", "--precision", "exact", "fp8", "--rival", "sageattention", "comfy-kitchen", "--causal")
    report = bench("--plot", str(tmp_path / "speed.PNG"), *flags)
    assert (tmp_path / "speed.PNG").read_bytes().startswith(b"\x89PNG")
    figure = plot.draw(report | {"device_name": "Mock H100"})
    lines = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert list(lines) == ["torch", "anyattn exact", "anyattn fp8", "sageattention"]  # The other has no causal call.
    for index, points in enumerate(lines.values()):
        assert points == [[each["shape"]["queries"], each["results"][index]["tflops"]] for each in report["benchmarks"]]
    assert len({tokens for tokens, _ in lines["torch"]}) == 7
    words = " ".join(text.get_text() for text in figure.texts)
    assert all(phrase in words for phrase in ("Mock H100", "Head size 128, fp32, causal", "hollow"))
    heights = sorted(label.xyann[1] for label in figure.axes[0].texts)
    assert min(upper - lower for lower, upper in itertools.pairwise(heights)) > 0.05


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plot speed.png", r'pip install "anyattn[plot]"'),
        ("--plot speed.png --tolerance 0.05", "no line for a tolerance"),
        ("--plot speed", "must end in"),
        ("--plot nowhere/speed.png", "no file can be written"),
        ("--plot speed.svg --preset flux", "differ in tokens"),
        ("--plot speed.svg --shape 1x1x64x64 1x1x128x32", "differ in tokens"),
        ("--plot speed.svg --shape 1x1x64x64 2x1x64x64", "differ in tokens"),
    ],
)
def test_a_plot_that_cannot_be_made_is_refused_before_any_timing(flags, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--device", "cpu", *flags.split()])
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out


def test_calls_are_timed_in_turns():
    order = []
    calls = {name: lambda name=name: (order.append(name), time.sleep(name / 1000)) for name in (1, 10)}
    times = timing.interleaved_ms(calls, CPU, rounds=3)
    assert order == [1, 10] * 4
    assert 1 <= times[1] < times[10]


def load_script(name, monkeypatch):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "benchmarks" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_every_target_is_measured(monkeypatch, capsys):
    targets = load_script("targets", monkeypatch)
    assert targets.main(["--cpu", "--rounds", "1"]) == 0
    lines = {line.split()[0]: line.split()[1] for line in capsys.readouterr().out.splitlines()}
    assert all(float(lines[target.name]) >= 0 for target in targets.TARGETS)


def test_a_target_that_raises_spares_the_others(monkeypatch, capsys):
    targets = load_script("targets", monkeypatch)
    monkeypatch.setattr(anyattn, "varlen_attention", lambda *given, **keywords: 1 / 0)
    assert targets.main(["--cpu", "--rounds", "1", "walks"]) == 1
    *_, packed, decoding, summary = capsys.readouterr().out.splitlines()
    assert "ZeroDivisionError" in packed
    assert "GB/s" in decoding
    assert summary.startswith("1 of 3 failed")


def test_a_wrong_result_meets_no_target(monkeypatch, capsys):
    targets = load_script("targets", monkeypatch)
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *given, **keywords: 1.03 * attention(*given, **keywords))
    assert targets.main(["--cpu", "--rounds", "1", "dense/wan"]) == 1
    assert capsys.readouterr().out.endswith(" s dense/wan-exact dense/wan-int8\n")


@pytest.mark.parametrize(("relation", "figure", "met"), [(">=", 1.1, True), (">=", 0.9, False), ("<=", 1.1, False)])
def test_a_figure_on_a_gpu_is_held_to_its_bound(monkeypatch, relation, figure, met):
    targets = load_script("targets", monkeypatch)
    context = targets.Context(torch.device("cuda", 0), 1, None)
    well, line = targets.judge(
        targets.Target("x", relation, 1, route=None, build=None), targets.Case([], lambda: (figure, "")), context
    )
    assert (well, "MISSED" not in line) == (met, met)


def test_recorded_activations_are_held_to_their_models_limits(monkeypatch, tmp_path, capsys):
    activations = load_script("activations", monkeypatch)

    def model(x):
        for causal in (False, True):
            x = x + torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=causal, scale=0.1)

    layers = activations.record(model, {"x": torch.randn(1, 2, 300, 64, generator=torch.Generator().manual_seed(0))})
    assert [layer[3:] for layer in layers] == [(False, 0.1), (True, 0.1)]
    torch.save(layers, tmp_path / "dinov2.pt")
    line = [str(tmp_path / "dinov2.pt"), "--route", "torch"]
    assert activations.main(line) == 0
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *given, **keywords: 1.01 * attention(*given, **keywords).float())
    assert activations.main(line) == 1
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[-2:]] == ["MISSED", "ok"]


def test_the_tolerance_script_holds_heads_and_times_to_their_floors(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script = load_script("tolerance", monkeypatch)
    monkeypatch.setattr(script, "_SCORES_AT_ONCE", 7000)
    tensors, attention = inputs.gaussians(Shape.of(1, 4, 100, 16, "fp32"), CPU), anyattn.attention
    for errors, verdicts in (((0, 0, 0, 0.06), "-MISSEDokok"), ((0.06,) * 4, "-MISSEDMISSEDok")):
        factors = 1 + torch.tensor(errors).view(4, 1, 1)
        monkeypatch.setattr(anyattn, "attention", lambda *given, by=factors, **more: by * attention(*given, **more))
        list(script._errors("spoilt", tensors, causal=True))
        assert "".join(line.split()[0] for line in capsys.readouterr().out.splitlines()) == verdicts

    monkeypatch.setattr(anyattn, "attention", attention)
    monkeypatch.setattr(script, "warm_ms", lambda *given: {"ours": 1.0, "rival": 3.0})
    context = mock.MagicMock(camera_move=tensors, synthetic=lambda shape: tensors, judges_speed=True)
    assert list(script.speed(context)) == [False, True, False, True, True, True, True]


def test_the_sweep_writes_every_time_and_counts_a_call_that_raises(monkeypatch, tmp_path, capsys):
    sweep = load_script("sweep", monkeypatch)
    line = ["--cpu", "--rounds", "1", "--forced", str(tmp_path / "times.json"), "x128x64 bf16"]
    assert sweep.main(line) == 0
    (row,) = json.loads((tmp_path / "times.json").read_text())["rows"]
    assert len(row["milliseconds"]) == 7
    monkeypatch.setattr(anyattn, "attention", lambda *given, **keywords: 1 / 0)
    assert sweep.main(line) == 1
    assert "ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize(("ours", "theirs", "slow"), [(1.06, 1, True), (1.04, 1, False), (0.019, 0.01, False)])
def test_the_sweep_allows_five_percent_or_ten_microseconds(monkeypatch, ours, theirs, slow):
    row = load_script("sweep", monkeypatch).Row(Shape.of(1, 1, 8, 8), ["auto"], CPU)
    row._device, row.times = torch.device("cuda", 0), {"torch": theirs, "auto exact": ours}
    assert row.is_slow(row.contenders[0]) == slow
