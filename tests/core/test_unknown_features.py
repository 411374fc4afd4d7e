"""Each route and table names the features that it takes, so one that it has never heard of cannot be dropped."""

import dataclasses
import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch

from anyattn import Blocks
from anyattn._core import api, choice, pipeline
from anyattn._core.args import sdpa_forms
from anyattn._core.args.scalars import Keywords, Options
from anyattn._core.library import attention as attention_library
from anyattn._core.library import qat as qat_library
from anyattn._core.tuned import lookup, table
from anyattn._mods import Softcap
from anyattn._routes import cuda, fallback
from anyattn._routes.fallback import composite, sdpa
from anyattn._routes.fallback import qat as qat_by_torch
from anyattn._spec.call import BlockShape, Call, Layout, Tensors
from anyattn._spec.precisions import PRECISIONS
from anyattn._spec.settings import Settings
from support import descriptions

KERNELS = [("9.0", "wgmma"), ("9.0", "mma"), ("8.6", "mma"), ("12.0", "mma")]
X = torch.ones(1, 2, 8, 16)
SMALL = descriptions.call_on(X, X, X, device="cpu")


class MadeUpCall(Call):
    @property
    def features(self):
        return super().features | {"made_up"}


def made_up(call):
    return MadeUpCall(**{field.name: getattr(call, field.name) for field in dataclasses.fields(call)})


@pytest.mark.parametrize(("capability", "route"), KERNELS)
@pytest.mark.parametrize(
    ("precision", "fields"),
    [
        *((precision, {}) for precision in PRECISIONS if precision != "fp4"),
        ("exact", {"needs_grad": True}),
        ("exact", {"recipe": "nvfp4-v1"}),
    ],
    ids=str,
)
def test_the_kernels_refuse_it(capability, route, precision, fields):
    call, card = descriptions.call(**fields), descriptions.card(capability)
    assert cuda.refusal(call, card, route, precision) is None
    assert cuda.refusal(made_up(call), card, route, precision) == "the kernels have no made_up"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_choice_never_gives_it_a_kernel(precision):
    call, card = descriptions.call(return_lse=True), descriptions.card("12.0")
    assert choice.choose(call, card, precision, None).route == "mma"
    assert choice.choose(made_up(call), card, precision, None).route == "torch"
    with pytest.raises(ValueError, match="no made_up"):
        choice.choose(made_up(call), card, precision, "mma")


def test_torchs_fused_kernels_refuse_it():
    call = descriptions.call()
    assert (sdpa.can_adapt(call), sdpa.is_fused(call)) == (True, True)
    assert (sdpa.can_adapt(made_up(call)), sdpa.is_fused(made_up(call))) == (False, False)


@pytest.mark.parametrize(
    "use",
    [
        fallback.plan,
        lambda call: fallback.attend_seeded(call, Tensors(X, X, X), None),
        lambda call: fallback.gradients(call, Tensors(X, X, X), None, [True] * 3 + [False] * 12, X, None),
        lambda call: composite.attend(call, Tensors(X, X, X), None),
        lambda call: qat_by_torch.passes(dataclasses.replace(call, recipe="nvfp4-v1")),
    ],
    ids=["eager", "with a seed", "backward", "higher derivatives", "qat"],
)
def test_the_torch_route_raises(use):
    use(SMALL)
    with pytest.raises(NotImplementedError, match="made_up"):
        use(made_up(SMALL))


def test_the_torch_route_for_pages_raises():
    paged = dataclasses.replace(SMALL, sequences=8, page_table=ASKING["page_table"])
    fallback.plan(paged)
    with pytest.raises(NotImplementedError, match="made_up"):
        fallback.plan(made_up(paged))


def test_a_tuning_table_says_nothing_of_it():
    tuning = table.from_json((Path(__file__).parent / "tuning_v1.json").read_bytes(), descriptions.card("8.9"))
    call = descriptions.call(16384)
    assert lookup.case_for(call, tuning) is not None
    assert lookup.case_for(made_up(call), tuning) is None


def with_made_up_field(kind, **given):
    """Where there is no `Call`, a feature is a field of `Keywords` or `Options` that is set."""
    wider = type(kind.__name__, (kind,), {"_fields": (*kind._fields, "made_up"), "made_up": 1})
    return wider(**given)


@pytest.mark.parametrize(
    ("library", "given"),
    [(attention_library, {}), (attention_library, {"dropout_p": 0.5}), (qat_library, {"recipe": "nvfp4-v1"})],
    ids=["attention", "dropout", "qat"],
)
def test_the_custom_ops_refuse_it(library, given):
    library.attend(Tensors(X, X, X), Options(**given), Settings())
    with pytest.raises(NotImplementedError, match="made_up"):
        library.attend(Tensors(X, X, X), with_made_up_field(Options, **given), Settings())


def test_nested_tensors_refuse_it():
    nested = torch.nested.nested_tensor([torch.ones(5, 2, 16), torch.ones(3, 2, 16)], layout=torch.jagged)
    given = Tensors(*[nested.transpose(1, 2)] * 3)
    sdpa_forms.check_nested(given, Keywords(), Settings())
    with pytest.raises((ValueError, NotImplementedError), match="made_up"):
        sdpa_forms.check_nested(given, with_made_up_field(Keywords), Settings())


ASKING = {
    "mask": Layout.of(X),
    "window_left": 3,
    "window_right": 0,
    "dropout_p": 0.1,
    "mods": (Softcap(9.0),),
    "has_key_lengths": True,
    "has_sinks": True,
    "sequences": 2,
    "return_lse": True,
    "needs_grad": True,
    "forward_mode": True,
    "deterministic": True,
    "blocks": BlockShape(64, 1, 1, 1, False, False),
    "gathered": True,
    "page_table": Layout.of(X[0, 0].int()),
    "recipe": "nvfp4-v1",
}
IN_EVERY_CALL = {"device", "query", "key", "value", "scale", "torch_kernel"}
QUALIFYING_ANOTHER = {"bottom_right", "longest", "needs_torchs_grad", "mask_needs_grad", "may_precede_backward"}


def test_each_field_of_a_call_shows_among_its_features():
    assert {field.name for field in dataclasses.fields(Call)} == {*ASKING, *IN_EVERY_CALL, *QUALIFYING_ANOTHER}
    assert SMALL.features == set()
    shown = [dataclasses.replace(SMALL, **{name: value}).features for name, value in ASKING.items()]
    assert {len(features) for features in shown} == {1}
    assert len(set(shown)) == len(ASKING)


def optional_arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [(function, each.name) for each in parameters if each.default is not each.empty]


@pytest.mark.parametrize(
    ("function", "name"),
    [pair for function in (api.attention, api.varlen_attention, api.explain) for pair in optional_arguments(function)],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_each_public_argument_alone_reaches_the_pipeline(function, name, monkeypatch):
    """The warm path's tuples and its shortcut are written by hand, and could leave one out."""
    entered = mock.Mock()
    monkeypatch.setattr(pipeline, "run", entered)
    monkeypatch.setattr(pipeline, "choice_for", entered)
    blocks = Blocks.from_mask(torch.ones(1, 1, 1, 1, dtype=torch.bool))
    converted = {"blocks": (blocks, blocks.indices), "dense_tokens": ([(1, 2), (4, 7)], (1, 2, 4, 7))}
    given, sought = converted.get(name, (object(),) * 2)
    function(X, X, X, *(X, X, 8, 8) * (function is api.varlen_attention), **{name: given})
    tensors, keywords, *_ = entered.call_args.args
    field = {"attn_mask": "mask", "blocks": "block_indices"}.get(name, name)
    found = (tensors._asdict() | keywords._asdict())[field]
    assert found == sought if name == "dense_tokens" else found is sought
