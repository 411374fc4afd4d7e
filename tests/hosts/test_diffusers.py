"""Real models of diffusers under `apply` and `patch`, and through its own backends on the stand-ins."""

import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import anyattn
from emulator import emulate
from support import watch

diffusers = pytest.importorskip("diffusers")

from support.small_diffusers import CALLS, flux, unet, wan  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
TORCHS_OWN = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    assert F.scaled_dot_product_attention is TORCHS_OWN


@pytest.fixture
def apply():
    handles = []

    def apply(model, **options):
        handles.append(anyattn.hosts.diffusers.apply(model, **options))
        return handles[-1]

    yield apply
    for handle in handles:
        handle.undo()


def precisions(run, *arguments):
    """Those that the calls asked for."""
    with watch.routes() as seen:
        run(*arguments)
    return [request.precision for request in seen.ran]


@pytest.mark.parametrize("way", ["apply", "patch"])
@pytest.mark.parametrize("make", CALLS)
def test_models_match_and_are_restored(make, way, apply):
    model, run = make()
    expected, attributes = run(model), [set(vars(module)) for module in model.modules()]
    handle = apply(model, precision="int8") if way == "apply" else anyattn.patch(precision="int8")
    with watch.routes() as seen:
        found = run(model)
        handle.undo()
        run(model)
    assert_close(found, expected)
    assert [request.precision for request in seen.ran] == ["int8"] * CALLS[make]
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_the_kernels_run_and_the_audit_names_the_model(apply):
    model, run = flux()
    expected = run(model)
    apply(model, precision="fp8")
    with emulate("9.0"), anyattn.settings(route="wgmma"), anyattn.audit() as audit:
        found = run(model)
    assert 0 < (found - expected).norm() / expected.norm() < 0.02
    assert [(entry.route, entry.precision, entry.count) for entry in audit.calls] == [("wgmma", "fp8", 2)]
    assert "transformer_flux.py" in audit.calls[0].caller


def test_only_that_model_changes_and_it_outranks_a_patch(apply):
    (model, run), (other, _) = flux(), flux()
    apply(model, precision="fp8")
    assert precisions(run, other) == []
    with anyattn.patch(precision="int8"):
        assert (precisions(run, model), precisions(run, other)) == (["fp8"] * 2, ["int8"] * 2)
    assert precisions(run, model) == ["fp8"] * 2


def test_the_latest_apply_wins_and_none_follows_the_setting(apply):
    model, run = flux()
    whole = apply(model, precision="fp8")
    apply(model.transformer_blocks)
    anyattn.settings(precision="fp16")
    assert precisions(run, model) == ["fp16", "fp8"]
    whole.undo()
    assert precisions(run, model) == ["fp16"]
    apply(model, precision="int8")
    assert precisions(run, model) == ["int8"] * 2


def test_neither_another_thread_nor_an_interrupt_spreads_it(apply):
    (model, run), (other, _) = flux(), flux()
    apply(model, precision="fp8")

    def interrupt(*_):
        thread = threading.Thread(target=run, args=(other,))
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    model.x_embedder.register_forward_hook(interrupt)
    with watch.routes() as seen:
        with pytest.raises(KeyboardInterrupt):
            run(model)
        run(other)
    assert seen.ran == []


def test_it_outranks_a_backend_and_gives_it_back(apply):
    model, run = flux()
    model.set_attention_backend("_native_math")
    with diffusers.attention_backend("flex"):
        handle = apply(model, precision="fp8")
        assert precisions(run, model) == ["fp8"] * 2
    handle.undo()
    assert {processor._attention_backend for processor in model.attn_processors.values()} == {"_native_math"}


def test_hooks_of_diffusers_survive_it(apply):
    model, run = flux()
    ran = []

    class Hook(diffusers.hooks.ModelHook):
        def post_forward(self, module, output):
            ran.append(module)
            return output

    def hook(module):
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(module).register_hook(Hook(), "noting")

    hook(model.transformer_blocks[0])
    handle = apply(model)
    hook(model)
    assert len(precisions(run, model)) == 2
    handle.undo()
    assert precisions(run, model) == []
    assert ran == [model.transformer_blocks[0], model] * 2


@pytest.mark.slow
@torch.enable_grad()
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_with_checkpointing(apply, compiled):
    model, run = flux()
    model.enable_gradient_checkpointing()
    weight = model.transformer_blocks[0].attn.to_k.weight
    expected = torch.autograd.grad(run(model).square().sum(), weight)
    apply(model)
    with anyattn.audit() as audit:
        output = run(torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)
        assert_close(torch.autograd.grad(output.square().sum(), weight), expected)
    assert sum(entry.count for entry in audit.calls) == 4


@pytest.mark.slow
@pytest.mark.parametrize("part", ["whole", "blocks"])
def test_a_compiled_model_follows_apply_and_undo(apply, part):
    model, run = wan()
    expected, options = run(model), {"backend": "aot_eager", "fullgraph": True}
    if part == "whole":
        model = torch.compile(model, **options)
    else:
        model.compile_repeated_blocks(**options)
    assert precisions(run, model) == []
    handle = apply(model, precision="fp8")
    # One more graph serves both blocks, and every step.
    with torch._dynamo.config.patch(recompile_limit=2):
        assert_close(run(model), expected)
        assert precisions(run, model) == ["fp8"] * 4
        handle.undo()
        assert precisions(run, model) == []


def test_what_it_cannot_serve_is_reported(apply):
    model, _ = unet()
    with pytest.raises(TypeError, match=r"pipe\.transformer"):
        apply(object())
    with pytest.raises(ValueError, match="precision is 'fp7'"):
        apply(model, precision="fp7")
    model.set_attention_slice(1)
    with pytest.warns(RuntimeWarning, match="SlicedAttnProcessor will not use anyattn"):
        apply(model)
    with anyattn.settings(strict=True), pytest.raises(RuntimeError, match="strict is set"):
        apply(model)


def part(module, name):
    """Skips where this release of diffusers lacks it."""
    found = getattr(pytest.importorskip(f"diffusers.models.{module}"), name, None)
    return found or pytest.skip(f"this diffusers has no {name}")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_processor_that_needs_flex_keeps_it_and_the_rest_is_served(apply):
    layer = part("autoencoders.ltx2_diffusion_decoder", "LTX2VideoVaeNeighborhoodAttention")(64, (3, 3, 3))
    (model, run), video = flux(), torch.randn(1, 3, 4, 4, 64)
    expected = layer(video)
    with pytest.warns(RuntimeWarning, match="'s LTX2VideoVaeNeighborhoodAttnProcessor will not use anyattn"):
        apply(torch.nn.ModuleList([layer, model]), precision="fp8")
    assert torch.equal(layer(video), expected)
    assert precisions(run, model) == ["fp8"] * 2


@pytest.mark.parametrize(
    ("module", "name", "backend"),
    [
        ("transformer_anyflow_far", "AnyFlowCausalAttnProcessor", "flex"),
        ("transformer_kandinsky", "Kandinsky5AttnProcessor", "flex"),
        ("transformer_kandinsky6_sr", "Kandinsky6SRAttnProcessor", None),
        ("ace_step_transformer", "AceStepAttnProcessor2_0", "flash"),
    ],
)
def test_other_processors_that_need_their_backend_are_named(module, name, backend, apply):
    layer = torch.nn.Module()
    layer.processor = part(f"transformers.{module}", name)()
    layer.processor._attention_backend = backend
    with pytest.warns(RuntimeWarning, match=f"{name} will not use anyattn"):
        apply(layer)
    assert backend is None or layer.processor._attention_backend == backend


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_kandinsky_5_is_served_when_dense_and_can_still_be_sparse(apply):
    layer, tokens = part("transformers.transformer_kandinsky", "Kandinsky5Attention")(32, 16), torch.randn(1, 128, 32)

    def sparse():
        with diffusers.attention_backend("flex"):
            return layer(tokens, sparse_params={"sta_mask": torch.eye(2, dtype=torch.bool), "P": 0.5})

    expected = sparse()
    apply(layer, precision="fp8")
    assert torch.equal(sparse(), expected)
    assert precisions(layer, tokens) == ["fp8"]


ON_STAND_INS = """
import sys, anyattn
anyattn.stand_in("sageattention", "flash_attn", "xformers")
sys.path.append({tests!r})
import torch
from support import watch
from diffusers.models.attention_processor import XFormersAttnProcessor
from support.small_diffusers import flux, unet, vae, wan

def report(make, backend, switch):
    model, run = make()
    expected = run(model)
    switch(model)
    with watch.routes() as seen:
        torch.testing.assert_close(run(model), expected)
    print(make.__name__, backend, len(seen.ran), *{{request.precision for request in seen.ran}})

torch.set_grad_enabled(False)
anyattn.settings(precision="int8")
for make in (wan, flux):
    for backend in ("sage", "flash", "xformers"):
        report(make, backend, lambda model: model.set_attention_backend(backend))
for make in (unet, vae):
    # What `enable_xformers_memory_efficient_attention` does, but for its demand for a GPU.
    report(make, "xformers", lambda model: model.set_attn_processor(XFormersAttnProcessor()))
"""


@pytest.mark.slow
def test_its_own_backends_run_on_the_stand_ins():
    """In a new process, because diffusers looks for those packages once, when it is imported."""
    done = watch.fresh_python(ON_STAND_INS.format(tests=str(Path(__file__).parents[1])))
    assert done.stdout.splitlines() == [
        "wan sage 4 fp8",
        "wan flash 4 int8",
        "wan xformers 4 exact",
        "flux sage 2 fp8",
        "flux flash 2 int8",
        "flux xformers 2 exact",
        "unet xformers 8 exact",
        "vae xformers 2 exact",
    ], done.stderr
