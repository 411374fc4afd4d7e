"""The report, compare, everywhere and command nodes, and the start-up script, with no ComfyUI."""

import importlib.machinery
import json
import logging
import re
import runpy
import subprocess
import sys
from argparse import Namespace
from unittest import mock

import pytest
import torch
from torch.nn import functional

import anyattn
from anyattn._spec import settings
from anyattn.hosts import _adaptive, _sdpa, stand_ins
from anyattn.hosts.comfyui import commands, startup
from support import standing_in, targets, watch
from support.comfyui_mock import (
    PROJECT,
    Cancelled,
    KSampler,
    Model,
    comfyui,
    nodes,
    patch,
    precisions,
    shown,
    tolerances,
    with_override,
    without_override,
)

__all__ = ["comfyui", "nodes", "patch"]


def test_the_report_leads_with_this_runs_samplers_and_never_repeats_them(nodes, patch, comfyui):
    for audit in ("off", "calls"):
        KSampler().sample(patch(Model(), "fp8", audit=audit), with_override)
    for _ in range(2):
        first, second = nodes["AnyattnReport"]().show()["ui"]["text"][0].split("Sampler 2")
        assert first.startswith("Sampler 1: fp8\nSet `audit`")
        assert re.search(r"Attention took \S+ s, which is \d\d?% of the .*1x2x9x16.*NVRTC", second, re.DOTALL)
    comfyui.prompt_id = "with a cached sampler"
    assert shown().startswith("Nothing has run")


@pytest.mark.parametrize("name", ["AnyattnReport", "AnyattnEverywhere", "AnyattnCommand"])
def test_comfyui_finds_no_cached_result_for(nodes, name):
    # Its keys are tuples, in which even NaN equals itself if it is the same object.
    assert (name, nodes[name].IS_CHANGED()) != (name, nodes[name].IS_CHANGED())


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


@pytest.mark.parametrize("chosen", [functional.scaled_dot_product_attention, print])
def test_the_remedy_names_the_flag_if_comfyui_does_not_use_torchs_attention(patch, monkeypatch, caplog, chosen):
    attention = Namespace(optimized_attention=chosen, attention_pytorch=functional.scaled_dot_product_attention)
    monkeypatch.setitem(sys.modules, "comfy.ldm.modules.attention", attention)
    KSampler().sample(patch(Model(), "fp8"), without_override)
    for text in (caplog.text, shown()):
        assert ("--use-pytorch-cross-attention" in text) == (chosen is print)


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
