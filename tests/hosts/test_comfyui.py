"""The ComfyUI model node with no ComfyUI, including the calling conventions of its newer releases."""

import itertools
import json
import pickle
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn.hosts import _adaptive
from support import targets, watch
from support.comfyui_mock import (
    PROJECT,
    SLOT,
    Container,
    KSampler,
    Model,
    comfyui,
    joined,
    nodes,
    patch,
    precisions,
    shown,
    tolerances,
    with_override,
)
from support.standing_in import assert_close, expected, inputs

__all__ = ["comfyui", "nodes", "patch"]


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
