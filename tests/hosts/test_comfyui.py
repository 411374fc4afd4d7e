"""The ComfyUI nodes with no ComfyUI, including the calling conventions of its newer releases."""

import copy
import functools
import importlib.machinery
import itertools
import json
import logging
import pickle
import re
import runpy
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._core.args.scalars import tolerance_in_effect
from anyattn._spec import settings
from anyattn.hosts import _adaptive, _sdpa, stand_ins
from anyattn.hosts._compare import trials
from anyattn.hosts.comfyui import commands, everywhere, journal, report, startup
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

    def wrapped(self, kind, function, *arguments, **keywords):
        for (each, _), (wrapper,) in self.wrappers.items():
            function = functools.partial(wrapper, function) if each == kind else function
        return function(*arguments, **keywords)

    def attend(self, *arguments, **keywords):
        return self.options[SLOT](None, *arguments, transformer_options=self.options, **keywords)


class Container(list):
    take = list.pop


class Cancelled(Exception):
    pass


class KSampler:
    """Runs the wrappers as ComfyUI's does. `positive` is the network, as a function of the model and the latent."""

    @classmethod
    def INPUT_TYPES(cls):
        kinds = {"model": "MODEL", "seed": "INT", "steps": "INT", "cfg": "FLOAT", "sampler_name": ["euler"]}
        kinds |= {"scheduler": ["normal"], "positive": "CONDITIONING", "negative": "CONDITIONING"}
        kinds |= {"latent_image": "LATENT", "denoise": "FLOAT", "added_later": "INT"}
        return {"required": {name: (kind, {}) for name, kind in kinds.items()}}

    @torch.no_grad()
    def sample(self, model, positive, latent_image=None, steps=2, seed=0):
        model, latent = model.clone(), latent_image or {"samples": torch.zeros(1, 9, 32)}

        def step(_, conds, x, sigma, options):
            given = (x, sigma, None, None, None, model.options)
            return model.wrapped("apply_model", lambda *_: positive(model, x), *given)

        def run(x):
            model.options["sample_sigmas"] = torch.arange(steps, -1.0, -1)
            for sigma in model.options["sample_sigmas"][:-1]:
                x = model.wrapped("calc_cond_batch", step, None, None, x, sigma, model.model_options)
            return x

        return ({**latent, "samples": model.wrapped("outer_sample", run, latent["samples"])},)


def with_override(model, x):
    return model.attend(x, x, x, 2)


def without_override(model, x):
    return functional.scaled_dot_product_attention(x, x, x)


@pytest.fixture
def comfyui(monkeypatch):
    """The few parts of a running ComfyUI that the nodes look up."""
    state = SimpleNamespace(prompt_id="first", queue=SimpleNamespace(task_done=lambda item, **_: f"{item} is done"))
    state.management = mock.Mock(InterruptProcessingException=Cancelled)
    modules = {
        "nodes": SimpleNamespace(KSampler=KSampler),
        "server": SimpleNamespace(PromptServer=SimpleNamespace(instance=SimpleNamespace(prompt_queue=state.queue))),
        "comfy_execution.utils": SimpleNamespace(get_executing_context=lambda: state),
        "comfy.model_management": state.management,
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return state


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(trials, "_SHORT_SECONDS", 0)
    journal._entries.clear()
    torch.manual_seed(0)
    yield runpy.run_path(str(PROJECT / "__init__.py"))["NODE_CLASS_MAPPINGS"]
    everywhere.switch_off()


def shown():
    """The report, without the machine's part and on one line."""
    return " ".join(report.text(lambda _: None).split())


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
    model, graphs, tensors = patch(Model(**earlier), "fp8", 2, 1, "calls"), [], joined()

    def attend(options):
        return options[SLOT](None, *tensors, 4, transformer_options=options)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    schedule = list(range(12, -1, -1))
    blocks = itertools.count()

    def block():
        model.options["block_index"] = next(blocks)
        compiled(model.options)

    asked = precisions(lambda: model.wrapped("outer_sample", at_sigmas, model, schedule[:-1], schedule, block))
    assert asked == ["exact"] * 2 + ["fp8"] * 9 + ["exact"]
    assert len(graphs) == 2
    assert "saw no attention call" not in shown()


@pytest.mark.slow
def test_a_model_that_is_compiled_without_guards_on_its_options_follows_each_step_and_node(patch):
    if torch.__version__ < "2.8":
        pytest.skip("this torch may lack guard_filter_fn")

    def attend(x, transformer_options):
        if SLOT not in transformer_options:
            return x
        return transformer_options[SLOT](None, x, x, x, 2, transformer_options=transformer_options)

    def as_torch_compile_model(guards):
        return ["transformer_options" not in guard.name for guard in guards]

    def asked(model):
        return precisions(lambda: KSampler().sample(model, lambda model, x: compiled(x, model.options), steps=3))

    torch.compiler.reset()
    compiled = torch.compile(
        attend,
        fullgraph=True,
        backend=lambda graph, _, **__: graph,
        options={"guard_filter_fn": as_torch_compile_model},
    )
    assert asked(patch(Model(), "fp8", 1, 1)) == ["exact", "fp8", "exact"]
    assert asked(patch(Model(), "fp4")) == ["fp4"] * 3
    assert "saw no attention call" not in shown()
    assert asked(Model()) == []
    assert asked(patch(Model(), "int8")) == []
    assert "a restart of ComfyUI" in shown()


@pytest.mark.slow
def test_a_checkpointed_block_compiles_whole_in_training(patch):
    model, x = patch(Model(), "exact"), torch.randn(1, 9, 32, requires_grad=True)

    def block(x, options):
        return checkpoint(
            lambda x: options[SLOT](None, x, x, x, 2, transformer_options=options), x, use_reentrant=False
        )

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    model.wrapped("outer_sample", at_sigmas, model, [9], [9, 0], lambda: compiled(x, model.options))
    assert "saw no attention call" not in shown()


@pytest.mark.parametrize("audit", ["off", "calls"])
@pytest.mark.parametrize("utils", [SimpleNamespace(), SimpleNamespace(get_executing_context=object)])
@pytest.mark.parametrize("inner", [object(), torch.nn.Sequential(type("ComfyAttention", (torch.nn.Module,), {})())])
def test_the_released_nodes_work_where_comfyuis_internals_differ(patch, monkeypatch, audit, utils, inner):
    monkeypatch.setitem(sys.modules, "comfy_execution.utils", utils)
    original = Model()
    original.model, original.object_patches = inner, None
    model = patch(original, "fp8", audit=audit)

    def step(*_, **__):
        return model.wrapped("apply_model", lambda **_: model.attend(*joined(), 4), transformer_options=None)

    def sample():
        model.wrapped("calc_cond_batch", step, None, None, None, timestep=torch.ones(1), model_options={}, later=1)

    assert precisions(lambda: model.wrapped("outer_sample", sample)) == ["fp8"]
    assert shown().startswith("Sampler 1: fp8")


def test_a_patched_model_can_be_pickled(patch):
    KSampler().sample(pickle.loads(pickle.dumps(patch(Model(), "fp8"))), with_override)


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


STORED = {
    "AnyattnPatch": ("model precision exact_first_steps exact_last_steps audit", "tau tolerance dense_first_steps"),
    "AnyattnReport": ("", "samples after"),
    "AnyattnCompare": ("model seed steps cfg sampler_name scheduler positive negative latent_image denoise", "options"),
    "AnyattnEverywhere": ("precision tolerance audit", "value"),
    "AnyattnCommand": ("command", ""),
}


def test_saved_workflows_keep_their_values(nodes, comfyui):
    inputs = {name: node.INPUT_TYPES() for name, node in nodes.items()}
    kinds = ("required", "optional")
    assert {name: tuple(" ".join(each.get(kind, ())) for kind in kinds) for name, each in inputs.items()} == STORED
    assert [spec[1]["default"] for spec in inputs["AnyattnPatch"]["optional"].values()] == [0, 0, 0]


@pytest.mark.parametrize("name", ["text_to_image", "text_to_video", "compare"])
def test_an_example_workflow_is_linked_throughout_and_the_model_node_takes_its_values(patch, name):
    workflow = json.loads((PROJECT / f"example_workflows/{name}.json").read_text())
    by_id = {node["id"]: node for node in workflow["nodes"]}
    for link, source, output, target, slot, kind in workflow["links"]:
        start, end = by_id[source]["outputs"][output], by_id[target]["inputs"][slot]
        assert (link in start["links"], end["link"], start["type"], end["type"]) == (True, link, kind, kind)
    for node in workflow["nodes"]:
        if node["type"].startswith("Anyattn"):
            assert {each["name"] for each in node["inputs"]} <= set(" ".join(STORED[node["type"]]).split())
        if node["type"] == "AnyattnPatch":
            patch(Model(), *node["widgets_values"])


@pytest.mark.parametrize(
    ("exact", "dense", "schedule", "want"),
    [(0, 2, [9, 5, 2, 0], "dd."), (1, 2, [9, 5, 2, 0], "xd."), (2, 1, [9, 5, 2, 0], "xx."), (0, 1, None, "ddd")],
)
def test_dense_first_steps_keep_the_precision(patch, monkeypatch, exact, dense, schedule, want):
    anyattn.settings(tolerance=0.1)
    model = patch(Model(), "fp8", exact, 0, "off", 1.3, 0.05, dense)
    monkeypatch.setattr(_adaptive, "attend", attend := mock.Mock(wraps=_adaptive.attend))
    at_sigmas(model, [9, 5, 2], schedule, lambda: model.attend(*joined(), 4))
    marks = {("exact", None, None): "x", ("fp8", None, 0): "d", ("fp8", 1.3, 0.05): "."}
    seen = [tuple(call.kwargs[name] for name in ("precision", "tau", "tolerance")) for call in attend.call_args_list]
    assert "".join(marks[each] for each in seen) == want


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
    assert shown().startswith(f"Sampler 1: {precision}{f', tolerance {want}' * bool(want)} Set")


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
    "values",
    [
        {"precision": "fp2"},
        {"exact_last_steps": -1},
        {"audit": "yes"},
        {"tau": -1.0},
        {"tolerance": 1.0},
        {"dense_first_steps": -1},
    ],
)
def test_a_bad_input_is_named(patch, values):
    with pytest.raises(ValueError, match=f"^{next(iter(values))} is"):
        patch(Model(), **{"precision": "fp8", **values})


def test_the_report_leads_with_this_runs_samplers_and_never_repeats_them(nodes, patch, comfyui):
    for audit in ("off", "calls"):
        KSampler().sample(patch(Model(), "fp8", audit=audit), with_override)
    for _ in range(2):
        first, second = nodes["AnyattnReport"]().show()["ui"]["text"][0].split("Sampler 2")
        assert first.startswith("Sampler 1: fp8\nSet `audit`")
        assert re.search(r"Attention took \S+ s, which is \d\d?% of the .*1x2x9x16.*NVRTC", second, re.DOTALL)
    comfyui.prompt_id = "with a cached sampler"
    assert shown().startswith("Nothing has run")


def test_without_a_prompts_id_an_audit_is_shown_once(patch):
    KSampler().sample(patch(Model(), "fp8", audit="calls"), with_override)
    assert ["1x2x9x16" in shown() for _ in range(2)] == [True, False]


def test_the_audit_of_a_failed_sampler_goes_to_the_log(patch, caplog):
    def network(model, x):
        with_override(model, x)
        raise MemoryError

    with caplog.at_level(logging.INFO), pytest.raises(MemoryError):
        KSampler().sample(patch(Model(), "fp8", audit="calls"), network)
    assert "1x2x9x16" in caplog.text


@pytest.mark.parametrize(
    ("options", "worst"),
    [
        (lambda index: {"block_index": index, "block_type": "double"}, "double 1"),
        (lambda index: {"block": ("input", 4), "block_index": index}, "input 4.1"),
        (lambda index: {}, "call 2"),
    ],
)
def test_the_report_names_the_worst_block_and_step(patch, monkeypatch, options, worst):
    monkeypatch.setattr(_adaptive, "LEAST_TOKENS", 640)

    def network(model, x):
        for index, tokens in enumerate((9, 640, 9)):
            model.options.update(options(index))
            model.attend(*torch.randn(3, 1, tokens, 8), 1)
        return x

    # Only the long call of the middle step is approximated.
    KSampler().sample(patch(Model(), "exact", 1, 1, "calls and error", 0.7), network, steps=3)
    assert re.search(rf"Worst blocks by error: {worst} (\([\d.]+%\)), .* Worst steps by error: step 2 \1", shown())


@pytest.mark.slow
@targets.on(targets.EMULATED_90.targets("fp8-bf16"))
def test_under_a_tolerance_the_report_ranks_by_the_estimates(patch, target):
    def network(model, x):
        model.attend(*target.inputs(256, 256, batch=1, heads=1), 1, skip_reshape=True)
        return x

    KSampler().sample(patch(Model(), "fp8", 0, 0, "calls", 0, 0.2, 1), network)
    assert re.search(r"Worst steps by estimated error: step 2 \([\d.]+%\) caller", shown())


@pytest.mark.parametrize(
    ("network", "steps", "switched", "advice"),
    [
        (with_override, 1, False, None),
        (without_override, 0, False, None),
        (without_override, 1, False, 'Add the "anyattn everywhere" node'),
        (without_override, 1, True, '"anyattn everywhere" node is on'),
    ],
)
def test_a_sampler_that_made_no_call_names_the_remedy(nodes, patch, caplog, network, steps, switched, advice):
    nodes["AnyattnEverywhere"]().switch("int8" if switched else "off")
    model = patch(Model(), "fp8")
    KSampler().sample(model, with_override)
    KSampler().sample(model, network, steps=steps)
    for text in (caplog.text, shown()):
        assert text.count("saw no attention call") == bool(advice)
        assert not advice or advice in text


@pytest.mark.parametrize("function", [None, print])
def test_it_says_when_it_outranks_a_checkpoints_attention(patch, caplog, function):
    original = Model()
    own = type("ComfyAttention", (torch.nn.Module,), {"function": function, "method": "comfy_kitchen_sol"})
    original.model = torch.nn.Sequential(torch.nn.Identity(), own())
    KSampler().sample(patch(original, "fp8"), with_override)
    for text in (caplog.text, shown()):
        assert ("(comfy_kitchen_sol), and the anyattn node outranks it" in text) == bool(function)


def test_the_switch_reaches_any_node_and_ends_with_its_prompt(nodes, comfyui):
    before = settings.read(), functional.scaled_dot_product_attention
    layer, switch = torch.nn.TransformerEncoderLayer(32, 2).eval(), nodes["AnyattnEverywhere"]().switch
    for comfyui.prompt_id in ("first", "second"):
        switch("fp4", 0.1)
        assert switch("fp16", 0.0, "calls", "image") == ("image",)
        with torch.inference_mode():
            assert precisions(lambda: layer(torch.randn(7, 1, 32))) == ["fp16"]
            layer(torch.randn(9, 1, 32))
        assert re.search("Whole process: fp16 Attention took .* 1x2x9x16", shown())
        assert comfyui.queue.task_done(3, status=None) == "3 is done"
        assert (settings.read(), functional.scaled_dot_product_attention) == before
    switch("fp8")
    switch("off")
    assert not _sdpa.state.patched


def test_the_compare_node_gives_each_options_latent_and_keeps_an_earlier_nodes_steps(nodes, patch, comfyui):
    def network(model, x):
        (precision,) = precisions(lambda: with_override(model, x))
        if precision == "fp16":
            raise MemoryError
        ((tolerance, _),) = tolerances(lambda: with_override(model, x))
        return x + {"exact": 1, "int8": 2, "fp8": 3}[precision] + tolerance

    latent = {"samples": torch.zeros(2, 9, 32), "batch_index": [0, 1], "type": "audio"}
    inputs = {"seed": 2**64 - 1, "steps": 3, "positive": network, "latent_image": latent}
    model = patch(Model(), "fp4", 1, 0, "calls", 0, 0.3, 2)
    done = nodes["AnyattnCompare"]().compare(model, "int8\n\nfp16\n FP8, tolerance 0.5", **inputs)
    latents, table = done["result"]
    assert latents["samples"][:, 0, 0].tolist() == [3, 3, 5, 5, 7.5, 7.5]
    assert list(latents) == ["samples", "type"]
    assert done["ui"]["text"] == (table,)
    for part in ("MemoryError", "66.7%", "150%", "Their order:\ntorch; int8; fp8, tolerance 0.5"):
        assert part in table
    assert shown().startswith("Nothing has run")


def test_the_compare_node_takes_a_latent_with_sound_and_a_model_that_bypasses_the_override(nodes, comfyui):
    class Streams(tuple):
        unbind = tuple.__iter__

    def network(model, x):
        return Streams(without_override(model, stream) for stream in x)

    latent = {"samples": Streams([torch.ones(1, 9, 32), torch.ones(1, 5, 32)])}
    latents, table = nodes["AnyattnCompare"]().compare(Model(), seed=0, positive=network, latent_image=latent)["result"]
    assert type(latents["samples"]) is Streams
    assert [stream.shape for stream in latents["samples"]] == [(7, 9, 32), (7, 5, 32)]
    assert "it ran on torch" in table


def test_cancelling_ends_a_comparison(nodes, comfyui):
    def network(model, x):
        if settings.read().precision == "int8":
            raise Cancelled
        return x

    with pytest.raises(Cancelled):
        nodes["AnyattnCompare"]().compare(Model(), "int8\nfp8", seed=0, positive=network)
    assert not _sdpa.state.patched


@pytest.mark.parametrize("line", ["fp2", "fp8 high", "fp8 1", "fp8 0.1 0.2", ","])
def test_a_bad_option_is_named(nodes, line):
    with pytest.raises(ValueError, match=f"^options has the line '{line}'"):
        nodes["AnyattnCompare"]().compare(Model(), f"int8\n{line}")


def test_the_command_node_shows_all_output_and_takes_no_other_command(nodes, comfyui, tmp_path, monkeypatch):
    node = nodes["AnyattnCommand"]()
    assert node.script == (PROJECT / "__init__.py").resolve()
    node.script = tmp_path / "a script.py"
    node.script.write_text("import sys; print('got', sys.argv[1], '\\N{MICRO SIGN}'); sys.exit('no GPU')")
    monkeypatch.setattr(commands.store, "forget", forget := mock.Mock())
    (text,) = node.run("tune")["result"]
    assert text.endswith("got tune \N{MICRO SIGN}\nno GPU\n\nanyattn tune failed, with exit status 1.")
    assert forget.called
    assert comfyui.management.unload_all_models.called
    with pytest.raises(ValueError, match=r"^command is 'run'"):
        node.run("run")


def test_cancelling_ends_a_command(comfyui, tmp_path):
    (script := tmp_path / "script.py").write_text("import time; time.sleep(20); open(__file__, 'w')")
    comfyui.management.throw_exception_if_processing_interrupted.side_effect = Cancelled
    with pytest.raises(Cancelled):
        commands.run(script, "bench")
    assert script.read_text()


def test_a_clone_has_the_commands_in_a_python_that_has_no_packages(tmp_path):
    command = [sys.executable, "-I", "-S", PROJECT / "__init__.py", "--version"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == ["anyattn", anyattn.__version__]


def test_a_clones_command_names_the_remedy_for_a_missing_rich(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["anyattn", "info", "--device", "cpu"])
    monkeypatch.setitem(sys.modules, "rich", None)
    with pytest.raises(SystemExit, match="-m pip install rich"):
        runpy.run_path(str(PROJECT / "__init__.py"), run_name="__main__")


def test_the_browser_finds_the_script_that_shows_each_nodes_text(nodes):
    script = (PROJECT / runpy.run_path(str(PROJECT / "__init__.py"))["WEB_DIRECTORY"] / "text.js").read_text()
    listed = json.loads(re.search(r"NODES = (\[.*\])", script)[1])
    assert listed == [name for name, node in nodes.items() if "STRING" in node.RETURN_TYPES]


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
