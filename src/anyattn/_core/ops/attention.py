"""Attention as an `Op`, with its gradients if it needs them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from anyattn._compat import with_autograd
from anyattn._core import checkpoints, choice, head_shard, probes, self_check
from anyattn._core.choice import Decision
from anyattn._core.dispatch import Op, card_for, resolve, warn_once
from anyattn._core.observe import watched
from anyattn._core.tuned import store
from anyattn._jit.launch import Device
from anyattn._routes import cuda, fallback
from anyattn._routes.cuda.plan import LoadedPlan, Plan
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.choice import Choice
from anyattn._spec.precisions import PRECISIONS, in_effect
from anyattn._spec.settings import Settings

_MOST_SCORES_IN_SILENCE = 2**24
_EXACT_LIMITS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 5e-6}
_MARGIN = 1.5  # The error limits are for larger samples than the self-check's, and a fault is seldom subtle.
_RESULTS = ("output", "log-sum-exp", "query's gradient", "key's gradient", "value's gradient", "mask's gradient")


@dataclass(frozen=True)
class Attention(Op[Call, Runner]):
    precision: str
    """The coarsest that the caller allows."""

    def runner_for(self, call: Call, settings: Settings) -> Runner:
        return resolve(self, call, settings)

    def choice_for(self, call: Call, settings: Settings) -> Choice:
        decision = self.choose(call, card_for(call), settings)
        return on_torch(call, decision) if decision.route == "torch" else decision.choice

    def choose(self, call: Call, card: Card | None, settings: Settings) -> Decision:
        if call.has_no_scores:
            return choice.to_torch("the call is empty")
        table, fault = store.Found() if card is None or settings.route == "torch" else store.load(card)
        decision = choice.choose(head_shard.whole(call), card, self.precision, settings.route, table)
        warnings = [fault] if fault else []
        if call.needs_grad and settings.route is None and in_effect(self.precision, call.dtype.itemsize) != "exact":
            warnings.append(lossy_training_warning(self.precision))
        return replace(decision, warnings=(*warnings, *warnings_on_torch(call, card, decision, settings)))

    def plans(self, call: Call, card: Card, decision: Decision) -> tuple[Plan, ...]:
        return cuda.plans_for(call, card, _variant(call, card, decision))

    def runner(self, call: Call, decision: Decision, loaded: Sequence[LoadedPlan], settings: Settings) -> Runner:
        runner = cuda.runner_for(call, *loaded)
        if decision.precision != "exact":
            runner = _noted_in_checkpoints(runner, decision.precision, settings)
        return watched(runner, call, decision.choice)

    def fallback(self, call: Call, decision: Decision) -> Runner:
        return watched(fallback.plan(call), call, on_torch(call, decision))

    def self_check(self, call: Call, device: Device, decision: Decision) -> str | None:
        variant = _variant(call, device.card, decision)
        small, tensors = probes.attention_probe(call, variant)
        loaded = [plan.load(device, small.device) for plan in cuda.plans_for(small, device.card, variant)]
        seed = torch.tensor([1, 2], device=small.device) if call.dropout_p else None
        found = _results(cuda.TrainingRunner(small, *loaded), small, tensors, seed)
        wide, wide_tensors = probes.in_float64(small, tensors)
        truths = _results(
            functools.partial(fallback.attend_seeded, wide), wide, wide_tensors, None if seed is None else seed.cpu()
        )
        limit = error_limit(decision.precision, call.dtype)
        return self_check.compare(f"{decision.route} in {decision.precision}", _RESULTS, found, truths, limit)


@dataclass(frozen=True)
class SeededAttention(Attention):
    """For a call with dropout and no `torch_kernel`. Its runner takes the keyword `seed`."""

    def fallback(self, call: Call, decision: Decision) -> Runner:
        return watched(functools.partial(fallback.attend_seeded, call), call, on_torch(call, decision))


def error_limit(precision: str, dtype: torch.dtype) -> float:
    """For a self-check."""
    return _MARGIN * (PRECISIONS[precision].error_limit or _EXACT_LIMITS[dtype])


def _variant(call: Call, card: Card, decision: Decision) -> cuda.Variant:
    variant = cuda.variant_for(call, card, decision.route, decision.precision)
    return variant if decision.tiles is None else replace(variant, tiles=decision.tiles)


def on_torch(call: Call, decision: Decision) -> Choice:
    """A choice of the `torch` route, with the way in which that will run the call."""
    if call.has_no_scores:
        return decision.choice
    kernel = fallback.fused_kernel(call)
    way = f"torch's fused kernel ({kernel})" if kernel else "chunks"
    return Choice("torch", decision.precision, f"{decision.reason}; it runs in {way}")


def lossy_training_warning(precision: str) -> str:
    return f'precision="{precision}" has no gradients, so calls that need them run exact'


def warnings_on_torch(call: Call, card: Card | None, decision: Decision, settings: Settings) -> tuple[str, ...]:
    """The decision's own, or else one for a large call on a GPU that the `torch` route serves slowly."""
    if decision.warnings or decision.route != "torch" or card is None or settings.route is not None:
        return decision.warnings
    if call.batch * call.heads * call.queries * call.keys <= _MOST_SCORES_IN_SILENCE:
        return ()
    if not fallback.fused_kernel(call):
        return (f"a large call runs in chunks, many times slower than in a kernel: {decision.reason}",)
    if call.deterministic and call.needs_grad:
        remedy = "torch.use_deterministic_algorithms(True) lets torch's fastest kernel serve it"
        return (f"deterministic=True is several times slower in this call: {decision.reason}. {remedy}",)
    return ()


def _noted_in_checkpoints(runner: Runner, precision: str, settings: Settings) -> Runner:
    """A reentrant checkpoint would run this call lossy at first, and exact when it recomputes it for gradients."""
    loss, warn = f'precision="{precision}"', functools.partial(warn_once, settings=settings)

    def run(tensors: Tensors) -> Result:
        checkpoints.note(loss, warn)
        return runner(tensors)

    return run


def _results(
    runner: Callable[..., Result], call: Call, tensors: Tensors, seed: torch.Tensor | None
) -> list[torch.Tensor]:
    with_gradients, learning = call.needs_grad, 4 if call.mask_needs_grad else 3
    # The check may run inside a custom op, where autograd is off, or under checkpointing, which counts what is saved.
    own_saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with with_autograd(), own_saving if with_gradients else contextlib.nullcontext():
        leaves = [x.detach().requires_grad_(with_gradients) for x in tensors[:learning] if x is not None]
        output, lse = runner(Tensors._make((*leaves, *tensors[learning:])), seed)
        assert lse is not None
        gradients = torch.autograd.grad(output, leaves, probes.upstream_for(output)) if with_gradients else ()
    return [output.detach(), lse.detach(), *gradients]
