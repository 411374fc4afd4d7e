"""What `patch`, diffusers and the stand-ins ask of the core under a tolerance. On a CPU it changes no result."""

import math
import pkgutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anyattn
from anyattn._core import pipeline, runner_cache
from anyattn.hosts import _adaptive
from support import standing_in

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def asked(function, *arguments, **keywords):
    """The tolerance and the flat `dense_tokens` of each different call."""
    seen, check = [], pipeline.check_options

    def spy(*given):
        options = check(*given)
        seen.append((options.tolerance, options.dense_tokens))
        return options

    runner_cache.clear()
    with mock.patch.object(pipeline, "check_options", spy), torch.no_grad():
        function(*arguments, **keywords)
    return list(dict.fromkeys(seen))


def tolerance_of(function, *arguments, **keywords):
    ((tolerance, _),) = asked(function, *arguments, **keywords)
    return tolerance


class Layer(nn.Module):
    def forward(self):
        return F.scaled_dot_product_attention(*torch.randn(3, 1, 2, 128, 8))


@pytest.fixture
def apply():
    handles = []

    def apply(model, **options):
        handles.append(anyattn.hosts.diffusers.apply(model, **options))
        return handles[-1]

    torch.compiler.reset()
    yield apply
    for handle in handles:
        handle.undo()


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, 0.1),
        ({"precision": "fp8"}, 0.1),
        ({"tolerance": 0.05}, 0.05),
        ({"tolerance": 0}, None),
        ({"precision": "exact"}, None),
        ({"precision": "exact", "tolerance": 0.05}, 0.05),
    ],
    ids=str,
)
def test_a_scope_has_its_own_tolerance_or_the_setting_unless_it_says_exact(apply, options, want):
    anyattn.settings(tolerance=0.1)
    layer = Layer()
    with anyattn.patch(**options):
        assert tolerance_of(layer) == want
    with anyattn.patch():
        assert tolerance_of(layer) == 0.1
        apply(layer, **options)
        assert (tolerance_of(layer), tolerance_of(Layer())) == (want, 0.1)


def test_a_part_of_a_model_can_be_kept_exact(apply):
    class Model(nn.ModuleList):
        def forward(self):
            return [layer() for layer in self]

    model = Model([Layer(), Layer()])
    apply(model, tolerance=0.05)
    apply(model[0], precision="exact")
    assert asked(model) == [(None, None), (0.05, None)]


def test_a_tolerance_outranks_tau(apply, monkeypatch):
    monkeypatch.setattr(_adaptive, "LEAST_TOKENS", 128)
    monkeypatch.setattr(_adaptive, "adaptive_attention", lambda *_, **__: "adaptive")
    layer = Layer()
    with anyattn.patch(tau=1.3, tolerance=0.05):
        assert tolerance_of(layer) == 0.05
        for off in ({"tolerance": 0}, {"precision": "exact"}):
            with anyattn.patch(**off):
                assert layer() == "adaptive"
            handle = apply(layer, **off)
            assert layer() == "adaptive"
            handle.undo()
        apply(layer, tau=2.0)
        assert tolerance_of(layer) == 0.05


@pytest.mark.parametrize(
    ("tolerance", "error"), [(-0.1, ValueError), (math.nan, ValueError), (1, ValueError), ("0.1", TypeError)]
)
def test_a_bad_tolerance_changes_nothing(apply, tolerance, error):
    before = F.scaled_dot_product_attention
    with pytest.raises(error, match=r"^tolerance is"):
        anyattn.patch(precision="fp8", tolerance=tolerance)
    with pytest.raises(error, match=r"^tolerance is"):
        apply(Layer(), tolerance=tolerance)
    assert (F.scaled_dot_product_attention, anyattn.settings().__enter__().precision) == (before, "exact")


@pytest.mark.parametrize(
    ("name", "keywords", "want"),
    [
        ("sageattention:sageattn", {}, (0.1, None)),
        ("sageattention:sageattn", {"tolerance": 0}, (None, None)),
        ("sageattention:sageattn_qk_int8_pv_fp16_cuda", {"tolerance": 0.05, "dense_tokens": (0, 2)}, (0.05, (0, 2))),
        ("sageattn3:sageattn3_blackwell", {"dense_tokens": [(0, 1), (3, 4)]}, (0.1, (0, 1, 3, 4))),
        ("flash_attn:flash_attn_func", {}, (0.1, None)),
        ("flash_attn:flash_attn_func", {"deterministic": True}, (0.1, None)),
        ("xformers.ops:memory_efficient_attention", {}, (None, None)),
    ],
    ids=str,
)
def test_the_stand_ins_follow_the_setting_except_xformers(name, keywords, want):
    with standing_in.all_of_them(), anyattn.settings(tolerance=0.1):
        assert asked(pkgutil.resolve_name(name), *torch.randn(3, 1, 4, 4, 8), **keywords) == [want]


@pytest.mark.parametrize("mask", [None, torch.ones(6, 6, dtype=torch.bool)], ids=["packed", "masked"])
def test_sages_packed_call_takes_it(mask):
    offsets = standing_in.offsets(0, 2, 6)
    with standing_in.all_of_them():
        call = pkgutil.resolve_name("sageattention:sageattn_varlen")
        assert (
            tolerance_of(call, *torch.randn(3, 6, 2, 8), offsets, offsets, 4, 4, attn_mask=mask, tolerance=0.1) == 0.1
        )


@pytest.fixture
def small():
    pytest.importorskip("diffusers")
    return pkgutil.resolve_name("support.small_diffusers")


@pytest.mark.parametrize(("name", "dense"), [("flux", (0, 8)), ("wan", None), ("unet", None), ("vae", None)])
def test_the_prompt_is_dense_only_in_joint_attention(small, apply, name, dense):
    model, run = getattr(small, name)()
    apply(model, precision="fp8")
    assert asked(run, model) == [(None, None)]
    with anyattn.settings(tolerance=0.05):
        assert asked(run, model) == [(0.05, dense)]


def joint_layer(module, processor):
    """A layer of diffusers with that processor, and what it needs beside its image and prompt."""
    diffusers = pytest.importorskip("diffusers")
    kind = pkgutil.resolve_name(f"diffusers.models.{module}:{processor}")
    sizes = {"heads": 2, "dim_head": 8, "added_kv_proj_dim": 16}
    if processor.startswith("Flux"):
        return diffusers.models.transformers.transformer_flux.FluxAttention(16, **sizes), {}
    if processor.startswith("Mochi"):
        mask = (torch.arange(5) < 3)[None]
        layer = diffusers.models.attention_processor.MochiAttention(16, processor=kind(), **sizes)
        return layer, {"attention_mask": mask}
    layer = diffusers.models.attention_processor.Attention(16, context_pre_only=False, processor=kind(), **sizes)
    return layer, {}


@pytest.mark.parametrize(
    ("module", "processor"),
    [
        ("attention_processor", "CogVideoXAttnProcessor2_0"),
        ("attention_processor", "JointAttnProcessor2_0"),
        ("attention_processor", "MochiAttnProcessor2_0"),
        ("transformers.transformer_flux", "FluxAttnProcessor"),
        ("transformers.transformer_hunyuan_video", "HunyuanVideoAttnProcessor2_0"),
        ("transformers.transformer_qwenimage", "QwenDoubleStreamAttnProcessor2_0"),
    ],
)
def test_the_dense_tokens_are_those_that_the_prompt_changes(apply, module, processor):
    (layer, keywords), image = joint_layer(module, processor), torch.randn(1, 12, 16)
    apply(layer, tolerance=0.05)
    with mock.patch.object(_adaptive, "attention", wraps=anyattn.attention) as attention, torch.no_grad():
        layer(image, torch.randn(1, 5, 16), **keywords)
        layer(hidden_states=image, encoder_hidden_states=torch.randn(1, 5, 16), **keywords)
    one, other = attention.call_args_list
    changed = (one.args[2] != other.args[2])[0, 0].any(1).nonzero().flatten().tolist()
    assert one.kwargs["dense_tokens"] == other.kwargs["dense_tokens"] == [(changed[0], changed[-1] + 1)]


class Joined(nn.Module):
    def forward(self, hidden_states):
        return F.scaled_dot_product_attention(*[hidden_states[:, None]] * 3)


class Joining(nn.Module):
    """As in the single-stream blocks of Flux 2, the layer that attends is not told of the prompt."""

    def __init__(self):
        super().__init__()
        self.block = Joined()

    def forward(self, hidden_states, encoder_hidden_states):
        return self.block(torch.cat([encoder_hidden_states, hidden_states], 1))


def test_a_prompt_of_unknown_side_is_dense_at_both_ends_and_is_then_forgotten(apply):
    model = Joining()
    apply(model, tolerance=0.05)
    assert asked(model, torch.randn(1, 12, 8), torch.randn(1, 5, 8)) == [(0.05, (0, 5, 12, 17))]
    assert asked(model.block, torch.randn(1, 17, 8)) == [(0.05, None)]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["whole", "block"])
def test_new_prompt_lengths_do_not_keep_recompiling(apply, part):
    model, graphs, dense = Joining(), [], []
    apply(model, tolerance=0.05)

    def backend(graph, _):
        graphs.append(graph)
        (node,) = [node for node in graph.graph.nodes if "attention_v1" in str(node.target)]
        node.target = lambda *given, op=node.target: dense.append((given[-3], *given[-2])) or op(*given)
        return torch.fx.Interpreter(graph).run

    (model if part == "whole" else model.block).compile(backend=backend, fullgraph=True)
    with torch.no_grad():
        for length in range(2, 7):
            model(torch.randn(1, 12, 8), torch.randn(1, length, 8))
    assert dense == [(0.05, 0, length, 12, 12 + length) for length in range(2, 7)]
    assert len(graphs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_a_joint_model_compiles_whole_also_with_checkpointing(small, apply, training):
    model, run = small.flux()
    model.enable_gradient_checkpointing()
    with torch.set_grad_enabled(training):
        expected = run(model)
        apply(model, tolerance=0.05)
        torch.testing.assert_close(run(torch.compile(model, backend="eager", fullgraph=True)), expected)
