"""The ComfyUI nodes with no ComfyUI, including the calling conventions of its newer releases."""

import copy
import importlib.machinery
import itertools
import runpy
import sys
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._core.args.scalars import tolerance_in_effect
from anyattn._spec import settings
from anyattn.hosts import _adaptive, stand_ins
from anyattn.hosts.comfyui import report, startup
from support import standing_in, targets, watch
from support.standing_in import assert_close, expected, inputs

PROJECT = Path(__file__).parents[2]
SLOT = "optimized_attention_override"


class Model:
    """What the nodes use of ComfyUI's `ModelPatcher`."""

    def __init__(self, **transformer_options):
        self.model_options, self.wrappers = {"transformer_options": transformer_options}, {}

    @property
    def options(self):
        return self.model_options["transformer_options"]

    def clone(self):
        return copy.deepcopy(self)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault((kind, key), []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def wrapped(self, kind, function, *arguments):
        (wrapper,) = self.wrappers.get((kind, "anyattn"), [lambda function, *arguments: function(*arguments)])
        return wrapper(function, *arguments)

    def attend(self, *arguments, **keywords):
        return self.options[SLOT](None, *arguments, transformer_options=self.options, **keywords)


class Container(list):
    take = list.pop


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(report, "_audits", [])
    monkeypatch.setattr(report, "_tolerances", [])
    torch.manual_seed(0)
    return runpy.run_path(str(PROJECT / "__init__.py"))["NODE_CLASS_MAPPINGS"]


@pytest.fixture
def patch(nodes):
    return lambda model, *values, **named: nodes["AnyattnPatch"]().patch(model, *values, **named)[0]


def joined(*lengths):
    return [tensor.flatten(2) for tensor in inputs(*lengths)]


def precisions(function):
    with watch.routes() as seen:
        function()
    return [call.precision for call in seen.ran]


@pytest.mark.parametrize(("apart", "output_apart"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("in_containers", [False, True])
def test_each_layout_with_shared_heads_a_scale_and_a_mask(patch, apart, output_apart, in_containers):
    model = patch(Model(), "fp4")
    # With as many heads as batch entries, a mask that is read in torch's way raises no error.
    tensors, mask = inputs(batch=4, key_heads=2), torch.rand(4, 9, 13) < 0.6
    given = [tensor.transpose(1, 2) if apart else tensor.flatten(2) for tensor in tensors]
    rest = (4, mask, None, apart, output_apart)
    keywords = {"scale": 0.4, "enable_gqa": True, "_inside_attn_wrapper": True}
    with watch.routes() as seen:
        if in_containers:
            containers = [Container([tensor]) for tensor in given]
            got = model.options[SLOT].container_function(
                *containers, *rest, transformer_options=model.options, **keywords
            )
        else:
            got = model.attend(*given, *rest, **keywords)
    want = expected(*tensors, mask[:, None], scale=0.4)[0]
    assert_close(got, want.transpose(1, 2) if output_apart else want.flatten(2))
    assert [call.precision for call in seen.ran] == ["fp4"]


@targets.on([*targets.EMULATED_120.targets("fp4-bf16"), *targets.POSED_120.targets("fp4-bf16")])
def test_fp4_reaches_its_kernel(patch, target):
    tensors = target.inputs(512, 512, batch=1, heads=2)
    with targets.chosen_at_any_size():
        got = patch(Model(), "fp4").attend(*tensors, 2, skip_reshape=True, skip_output_reshape=True)
    target.judge_by_recipe(got, *tensors)


@pytest.mark.parametrize("shape", [(9, 13), (1, 13), (2, 1, 1, 13), (1, 4, 9, 13)])
def test_no_mask_is_dropped(patch, shape):
    tensors = inputs()
    for mask in (torch.rand(shape) < 0.6, torch.randn(shape), torch.randn(shape).half()):
        got = patch(Model(), "fp8").attend(*(tensor.flatten(2) for tensor in tensors), heads=4, mask=mask)
        assert_close(got, expected(*tensors, mask)[0].flatten(2))


@targets.on([*targets.EMULATED_90.targets("fp8-bf16"), *targets.GPU_WGMMA.targets("fp8-bf16")])
def test_a_masked_call_runs_the_kernels(target, patch):
    tensors, mask = target.inputs(), target.chance(0.6, 2, 150, 210)
    with torch.inference_mode():
        got = patch(Model(), "fp8").attend(*tensors, 3, mask, skip_reshape=True, skip_output_reshape=True)
    assert target.judge(got, *tensors, mask[:, None]) > 0.01  # Rounding to 16 bits alone would be less.


@pytest.mark.parametrize("keywords", [{"low_precision_attention": False}, {"attn_precision": torch.float32}])
def test_a_model_that_asks_for_precision_gets_it(patch, keywords):
    assert precisions(lambda: patch(Model(), "fp8").attend(*joined(), 4, **keywords)) == ["exact"]


def test_inputs_in_containers_are_freed_before_the_output_is_copied(patch):
    override, shape = patch(Model(), "exact").options[SLOT], (1, 64, 32, 64)

    def peak(function):
        return watch.peak_bytes(lambda: function([torch.randn(shape) for _ in range(3)]), "cpu")

    def in_containers(tensors):
        override.container_function(*[Container([tensors.pop()]) for _ in range(3)], 64, skip_reshape=True)

    held = peak(lambda tensors: override(None, *tensors, 64, skip_reshape=True))
    assert peak(in_containers) <= held - torch.empty(shape).nbytes / 2


def test_an_earlier_override_still_runs_and_falls_back_on_anyattn(patch):
    def doubling(func, q, k, v, heads, **kwargs):
        return 2 * func(q, k, v, heads)

    original, tensors = Model(**{SLOT: doubling}), joined()
    model = patch(patch(original, "fp8"), "int8")
    assert original.options == {SLOT: doubling}
    assert precisions(lambda: model.attend(*tensors, 4)) == ["int8"]
    assert_close(model.attend(*tensors, 4), 2 * patch(Model(), "exact").attend(*tensors, 4))
    # ComfyUI would call that in place of the chain.
    assert not hasattr(model.options[SLOT], "container_function")


def at_sigmas(model, sigmas, schedule, function):
    model.options["sample_sigmas"] = None if schedule is None else torch.tensor(schedule)
    for sigma in sigmas:
        model.options["sigmas"] = torch.tensor([sigma, sigma])
        arguments = (None, None, None, model.options["sigmas"], model.model_options)
        model.wrapped("calc_cond_batch", lambda *_: function(), *arguments)


@pytest.mark.parametrize(
    ("first", "last", "schedule", "sigmas", "exact"),
    [
        (0, 0, [9, 5, 2, 1, 0], [9, 5, 2, 1], "...."),
        (1, 1, [9, 5, 2, 1, 0], [9, 5, 2, 1], "x..x"),
        (3, 3, [9, 5, 2, 1, 0], [9, 5, 2, 1], "xxxx"),
        (1, 0, [9, 5, 2, 1], [9.5, 7, 5.00001, 1], "xx.."),
        (0, 2, [9, 5, 2, 1, 0], [3, 2, 1.5, 0.5], ".xxx"),
        (2, 0, [1, 2, 5, 9], [1, 2, 5], "xx."),
        (1, 0, None, [5], "x"),
    ],
)
def test_the_chosen_steps_stay_exact(patch, first, last, schedule, sigmas, exact):
    # The later node replaces the earlier one's steps.
    model = patch(patch(Model(), "fp4", 9, 9), "fp8", first, last)
    asked = precisions(lambda: at_sigmas(model, sigmas, schedule, lambda: model.attend(*joined(), 4)))
    assert asked == ["exact" if mark == "x" else "fp8" for mark in exact]


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [{}, {SLOT: lambda func, *args, **kwargs: func(*args, **kwargs)}])
def test_steps_add_no_recompile(patch, earlier):
    model, graphs, tensors = patch(Model(**earlier), "fp8", 2, 1), [], joined()

    def attend(options):
        return options[SLOT](None, *tensors, 4, transformer_options=options)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    schedule = list(range(12, -1, -1))
    asked = precisions(lambda: at_sigmas(model, schedule[:-1], schedule, lambda: compiled(model.options)))
    assert asked == ["exact"] * 2 + ["fp8"] * 9 + ["exact"]
    assert len(graphs) == 2


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tau_is_off_by_default_and_spares_the_exact_steps(nodes, patch, monkeypatch, compiled):
    monkeypatch.setattr(_adaptive, "LEAST_TOKENS", 640)
    tensors, outputs, graphs = list(torch.randn(3, 1, 2, 640, 8)), [], []
    results = {"d": anyattn.attention(*tensors), "a": anyattn.sparse.adaptive_attention(*tensors, tau=0.7)}

    def attend(options, **keywords):
        return options[SLOT](None, *tensors, 2, None, None, True, True, transformer_options=options, **keywords)

    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    model = patch(Model(), "exact", 1, 1, tau=0.7)
    at_sigmas(model, [9, 5, 2, 1], [9, 5, 2, 1, 0], lambda: outputs.append(attend(model.options)))
    assert len(graphs) == 2 * compiled
    model = patch(Model(), "fp8", tau=0.7)
    default = nodes["AnyattnPatch"].INPUT_TYPES()["optional"]["tau"][1]["default"]
    outputs += [attend(model.options), attend(model.options, low_precision_attention=False)]
    outputs += [attend(patch(model, "fp8", **given).options) for given in ({}, {"tau": default})]
    assert "".join(name for got in outputs for name, want in results.items() if torch.equal(got, want)) == "daadaddd"


def tolerances(function):
    """The tolerance in effect, and the `dense_tokens`, of each call."""
    with mock.patch.object(_adaptive, "attention", wraps=anyattn.attention) as attention:
        function()
    calls = [call.kwargs for call in attention.call_args_list]
    return [(tolerance_in_effect(c["tolerance"], c["precision"], settings.read()), c["dense_tokens"]) for c in calls]


def test_saved_workflows_keep_their_values(nodes):
    inputs = nodes["AnyattnPatch"].INPUT_TYPES()
    assert list(inputs["required"]) == ["model", "precision", "exact_first_steps", "exact_last_steps", "audit"]
    assert [(name, spec[1]["default"]) for name, spec in inputs["optional"].items()] == [("tau", 0), ("tolerance", 0)]


@pytest.mark.parametrize(
    ("precision", "given", "want"),
    [("fp8", 0.05, 0.05), ("fp8", 0.0, 0), ("fp8", None, 0.1), ("exact", None, 0), ("exact", 0.05, 0.05)],
)
def test_the_tolerance_spares_exact_steps_and_exact_calls_and_is_reported(patch, precision, given, want):
    anyattn.settings(tolerance=0.1)
    model = patch(patch(Model(), "fp8", tolerance=0.2), precision, 1, 0, tolerance=given)

    def sample():
        at_sigmas(model, [9, 5], [9, 5, 0], lambda: model.attend(*joined(), 4))
        model.attend(*joined(), 4, low_precision_attention=False)

    assert tolerances(lambda: model.wrapped("outer_sample", sample)) == [(0, None), (want, None), (0, None)]
    lines = [line for line in report.text(lambda _: None).splitlines() if line.startswith("Tolerance")]
    assert lines == ([f"Tolerance of each sampler in the last run: {want}"] if want else [])


@pytest.mark.parametrize(
    ("latent", "queries", "keys", "options", "dense"),
    [
        ((8, 8), 21, 21, {}, [(0, 5), (16, 21)]),
        ((8, 8), 23, 23, {"img_slice": [7, 23]}, [(0, 7)]),
        ((8, 8), 21, 21, {"img_slice": [7, 99]}, [(0, 5), (16, 21)]),
        ((2, 10), 20, 20, {}, [(0, 5), (15, 20)]),
        ((3, 7, 8), 48, 48, {}, None),
        ((3, 3, 5), 45, 45, {}, None),
        ((8, 8), 21, 5, {}, None),
        ((8, 8), 5, 5, {}, None),
    ],
    ids=["joint", "told", "told of another call", "either", "video", "no patches", "cross", "the prompt alone"],
)
def test_the_prompt_is_dense_in_joint_attention(patch, latent, queries, keys, options, dense):
    model, tensors = patch(Model(**options), "fp8", tolerance=0.05), joined(queries, keys)
    given = (torch.empty(1, 4, *latent), None, None, torch.empty(1, 5, 32), None, model.options)
    seen = tolerances(lambda: model.wrapped("apply_model", lambda *_: model.attend(*tensors, 4), *given))
    assert seen == [(0.05, dense)]


@pytest.mark.slow
def test_a_compiled_model_takes_new_prompt_lengths(patch):
    model, graphs = patch(Model(), "fp8", tolerance=0.05), []

    def attend(tensors, options):
        return options[SLOT](None, *tensors, 4, transformer_options=options)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in range(5, 10):
        given = (torch.empty(1, 4, 8, 8), None, None, torch.empty(1, length, 32), None, model.options)
        tensors = joined(16 + length, 16 + length)
        model.wrapped("apply_model", lambda *given, tensors=tensors: compiled(tensors, given[-1]), *given)
    assert len(graphs) == 2


@pytest.mark.parametrize(
    "values", [{"precision": "fp2"}, {"exact_last_steps": -1}, {"audit": "yes"}, {"tau": -1.0}, {"tolerance": 1.0}]
)
def test_a_bad_input_is_named(patch, values):
    with pytest.raises(ValueError, match=f"^{next(iter(values))} is"):
        patch(Model(), **{"precision": "fp8", **values})


def test_the_report_has_the_info_and_the_last_audit_even_of_a_failed_run(nodes, patch):
    def shown():
        return nodes["AnyattnReport"]().show()["result"][0]

    def sample(tokens):
        model.attend(*torch.randn(3, 1, tokens, 32), 2)
        raise MemoryError

    for audit, tokens in (("off", 321), ("calls", 432), ("calls and error", 543)):
        model = patch(Model(), "fp8", audit=audit)
        with pytest.raises(MemoryError):
            model.wrapped("outer_sample", sample, tokens)
        if audit == "off":
            assert "No run has been audited" in shown()
    info, audited = shown().split("Sampler 1")
    assert "NVRTC" in info
    assert "x543x" in audited
    assert "x432x" not in audited


def test_the_report_needs_no_rich(nodes, monkeypatch):
    monkeypatch.setitem(sys.modules, "rich", None)
    assert "NVRTC" in nodes["AnyattnReport"]().show()["ui"]["text"][0]


@pytest.mark.parametrize(
    ("flag", "installed", "variable", "enabled"),
    [
        ("cpu", False, "", []),
        ("use_sage_attention", False, "", ["sageattention"]),
        ("use_flash_attention", False, "xformers, sageattn3", ["flash_attn", "sageattn3", "xformers"]),
        ("use_sage_attention", True, "", []),
        ("use_sage_attention", True, "sageattention", ["sageattention"]),
    ],
)
def test_which_stand_ins_it_starts_with(monkeypatch, flag, installed, variable, enabled):
    spec = importlib.machinery.ModuleSpec("any", None, origin="__init__.py") if installed else None
    monkeypatch.setenv("ANYATTN_STAND_IN", variable)
    with standing_in.undone():
        monkeypatch.setattr("importlib.util.find_spec", lambda name: spec)
        startup.enable_stand_ins(Namespace(**{flag: True}))
        assert stand_ins.enabled() == enabled


def test_the_startup_script_imports_no_torch_and_names_a_wrong_variable():
    done = watch.fresh_python(
        "import argparse, runpy, sys\n"
        "sys.modules['torch'] = None\n"
        "sys.modules['comfy.cli_args'] = argparse.Namespace(args=argparse.Namespace(use_sage_attention=True))\n"
        f"runpy.run_path({str(PROJECT / 'prestartup_script.py')!r})",
        ANYATTN_STAND_IN="xformers,sage",
    )
    assert done.stderr.splitlines()[-1].startswith("ValueError: a name in ANYATTN_STAND_IN is 'sage'")
