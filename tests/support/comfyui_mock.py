"""A model of what the nodes use of ComfyUI, and fixtures that load the nodes into it."""

import copy
import functools
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import functional

import anyattn
from anyattn._core.args.scalars import tolerance_in_effect
from anyattn._spec import settings
from anyattn.hosts import _adaptive
from anyattn.hosts._compare import trials
from anyattn.hosts.comfyui import everywhere, journal, report
from support import watch
from support.standing_in import inputs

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


def tolerances(function):
    """The tolerance in effect, and the `dense_tokens`, of each call."""
    with mock.patch.object(_adaptive, "attention", wraps=anyattn.attention) as attention:
        function()
    calls = [call.kwargs for call in attention.call_args_list]
    return [(tolerance_in_effect(c["tolerance"], c["precision"], settings.read()), c["dense_tokens"]) for c in calls]
