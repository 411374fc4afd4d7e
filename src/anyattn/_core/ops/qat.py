"""`qat_attention` as an `Op`. It takes the kernels wherever they can run, since torch has none for a recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyattn._core import choice, probes, self_check
from anyattn._core.choice import Decision
from anyattn._core.dispatch import Op, resolve
from anyattn._core.observe import watched
from anyattn._core.ops.attention import on_torch, warnings_on_torch
from anyattn._jit.launch import Device
from anyattn._routes import cuda
from anyattn._routes.cuda.plan import LoadedPlan, Plan
from anyattn._routes.fallback import qat as by_torch
from anyattn._routes.fallback.higher_order import first_order_only
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, QatPasses, Runner, Tensors
from anyattn._spec.choice import Choice
from anyattn._spec.settings import Settings

# Both routes round the operands alike. They differ by the kernels' bf16, and where a last bit flips the rounding of P.
_LIMIT = 0.02
_RESULTS = ("output", "unrounded output", "log-sum-exp", "query's gradient", "key's gradient", "value's gradient")


def passes_for(call: Call, settings: Settings) -> QatPasses:
    return resolve(Qat(), call, settings)


def runner_for(call: Call, settings: Settings) -> Runner:
    """Both passes, joined in autograd."""
    passes = passes_for(call, settings)
    if call.needs_grad:
        return lambda tensors: (_Differentiable.apply(passes, *tensors), None)  # type: ignore[no-untyped-call]
    return lambda tensors: (passes.forward(tensors)[0], None)


class Qat(Op[Call, QatPasses]):
    def choose(self, call: Call, card: Card | None, settings: Settings) -> Decision:
        if call.has_no_scores:
            return choice.to_torch("the call is empty", "fp4")
        refusal = cuda.refusal(call, card, settings.route or card.arch.routes[0], "exact") if card else None
        decision = choice.kernels_unless(refusal, card, settings.route, "fp4", "torch has no kernel for a recipe")
        return replace(decision, warnings=warnings_on_torch(call, card, decision, settings))

    def plans(self, call: Call, card: Card, decision: Decision) -> tuple[Plan, ...]:
        return cuda.qat_plans(call, card, decision.route)

    def runner(self, call: Call, decision: Decision, loaded: Sequence[LoadedPlan], settings: Settings) -> QatPasses:
        return _watched(cuda.qat_passes(call, *loaded), call, decision.choice)

    def fallback(self, call: Call, decision: Decision) -> QatPasses:
        return _watched(by_torch.passes(call), call, on_torch(call, replace(decision, precision="fp4")))

    def self_check(self, call: Call, device: Device, decision: Decision) -> str | None:
        small, tensors = probes.qat_probe(call)
        loaded = [plan.load(device, small.device) for plan in self.plans(small, device.card, decision)]
        found = _results(cuda.qat_passes(small, *loaded), tensors)
        wide, wide_tensors = probes.in_float64(small, tensors)
        truths = _results(by_torch.passes(wide), wide_tensors)
        return self_check.compare(f"{decision.route} for {call.recipe}", _RESULTS, found, truths, _LIMIT)

    def deferred(self, current: Callable[[], QatPasses]) -> QatPasses:
        return QatPasses(lambda tensors: current().forward(tensors), lambda *saved: current().backward(*saved))


def _watched(passes: QatPasses, call: Call, made: Choice) -> QatPasses:
    # An audit reads the first of the results, and hands them all on.
    forward: Any = passes.forward
    forward = watched(forward, call, made)
    return QatPasses(forward, passes.backward)


def _results(passes: QatPasses, tensors: Tensors) -> list[Tensor]:
    output, out_unrounded, lse = passes.forward(tensors)
    gradients = passes.backward(tensors, out_unrounded, lse, probes.upstream_for(output))
    # An error in the LSE is a relative one in `row_sum`, which is 0 and not -inf for an empty row.
    return [output, out_unrounded, lse.exp(), *gradients]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: QatPasses, *tensors: Any) -> Tensor:
        output, out_unrounded, lse = passes.forward(Tensors(*tensors))
        ctx.run_backward = passes.backward
        ctx.save_for_backward(out_unrounded, lse, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        out_unrounded, lse, *saved = ctx.saved_tensors

        def compute(upstream: Tensor, *tensors: Any) -> Tensors:
            return Tensors(*ctx.run_backward(Tensors(*tensors), out_unrounded, lse, upstream))

        return None, *first_order_only("qat_attention", compute, grad_output, *saved)
