"""Attention within a tolerance as an `Op`. Where a tolerance can gain nothing, it is attention as ever, but exact."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from anyattn._core import checkpoints, head_shard, methods, probes, self_check
from anyattn._core.args.scalars import Options
from anyattn._core.choice import Decision, why_no_kernels
from anyattn._core.dispatch import warn_once
from anyattn._core.observe import ReportingRunner, watched
from anyattn._core.ops.attention import Attention, error_limit
from anyattn._jit.launch import Device
from anyattn._routes import cuda, fallback
from anyattn._routes.cuda.plan import LoadedPlan, Plan
from anyattn._routes.cuda.tolerance import Method, Tolerance, figures_of, tolerance_plan, variant_of
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Result, Runner, Tensors
from anyattn._spec.settings import Settings

_TRAINING_WARNING = "a tolerance has no gradients, so calls that need them run exact and dense"
_PROBE_QUERIES, _PROBE_SKIP_ERROR = 299, 0.02


def op_for(options: Options) -> Attention:
    if options.tolerance is None:
        return Attention(options.precision)
    return WithinTolerance(options.precision, options.tolerance, options.dense_tokens or ())


@dataclass(frozen=True)
class WithinTolerance(Attention):
    tolerance: float
    dense_tokens: tuple[int, ...]

    def choose(self, call: Call, card: Card | None, settings: Settings) -> Decision:
        dense, forced = super().choose(call, card, settings), settings.route
        if card is None or why_no_kernels(card) or forced == "torch" or call.has_no_scores:
            return methods.with_remark(dense, "no tiles are skipped, since torch runs exact and dense")
        call = head_shard.whole(call)
        why_dense = methods.why_no_skipping(call, card, dense, forced)
        if call.needs_grad and forced is None and not dense.warnings and call.keys >= methods.LEAST_TOKENS:
            dense = replace(dense, warnings=(_TRAINING_WARNING,))
        if why_dense and dense.precision == "exact":
            return methods.with_remark(dense, f"no tiles are skipped, since {why_dense}")
        if why_dense and (why := cuda.refusal(call, card, dense.route, "exact")):
            remark = f"its rounding cannot be checked, and no tiles are skipped, since {why}"
            return methods.with_remark(Attention("exact").choose(call, card, settings), remark)
        if why_dense and not methods.sampling_pays(call, card, dense.precision, forced):
            remark = f"the call is too small to check its rounding, and no tiles are skipped, since {why_dense}"
            return methods.with_remark(Attention("exact").choose(call, card, settings), remark)

        route = card.arch.routes[0] if dense.route == "torch" else dense.route
        found = methods.methods_for(call, card, route, dense, skips_tiles=not why_dense)
        names = " or ".join(dict.fromkeys(method.precision for method in found))
        skipping = f"no tiles are skipped, since {why_dense}" if why_dense else "tiles may be skipped"
        reason = f"each head runs in {names} within a tolerance of {self.tolerance:g}; {skipping}"
        tolerance = Tolerance(self.tolerance, found, self.dense_tokens)
        warnings = () if dense.route == "torch" else dense.warnings
        return Decision(route, dense.precision, reason, warnings=warnings, tolerance=tolerance)

    def plans(self, call: Call, card: Card, decision: Decision) -> tuple[Plan, ...]:
        if decision.tolerance is None:
            return super().plans(call, card, decision)
        return (tolerance_plan(call, card, decision.route, decision.tolerance),)

    def runner(self, call: Call, decision: Decision, loaded: Sequence[LoadedPlan], settings: Settings) -> Runner:
        if (tolerance := decision.tolerance) is None:
            return super().runner(call, decision, loaded, settings)
        warn = functools.partial(warn_once, settings=settings)

        def run(tensors: Tensors) -> tuple[Result, ReportingRunner.Figures]:
            checkpoints.note("a tolerance", warn)
            output, lse, verdicts = loaded[0](tensors)
            return (output, lse), lambda: figures_of(verdicts, call, tolerance)

        return watched(ReportingRunner(run), call, decision.choice)

    def self_check(self, call: Call, device: Device, decision: Decision) -> str | None:
        if decision.tolerance is None:
            return super().self_check(call, device, decision)
        return next(filter(None, _faults(call, device, decision.route, decision.tolerance.methods)), None)


def _faults(call: Call, device: Device, route: str, found: tuple[Method, ...]) -> Iterator[str | None]:
    """Runs each method under a tolerance that sends every head to it. A head elsewhere is a fault too."""
    exact = found[-1]

    @functools.cache
    def probe(sparse: bool) -> tuple[Call, Tensors, Tensor]:
        variant = variant_of(call, device.card, route, exact)
        small, tensors = (
            probes.clustered_probe(call) if sparse else probes.attention_probe(call, variant, _PROBE_QUERIES)
        )
        wide, wide_tensors = probes.in_float64(small, tensors)
        return small, tensors, fallback.plan(wide)(wide_tensors)[0]

    for method in found:
        limit = error_limit(method.precision, call.dtype)
        if method.sparse:
            limit = 2 * limit + _PROBE_SKIP_ERROR
            tolerance = Tolerance(limit, (method, exact), dense_tokens=(0, 7))
        elif method is exact:
            tolerance = Tolerance(1e-9, found[-2:])
        else:
            tolerance = Tolerance(2 * limit, (method, exact))
        small, tensors, truth = probe(tolerance.skips_tiles)
        output, _, verdicts = tolerance_plan(small, device.card, route, tolerance).load(device, small.device)(tensors)

        name = f"{route} in {'sparse' if method.sparse else 'dense'} {method.precision} within a tolerance"
        yield self_check.compare(name, ["output"], [output], [truth], limit)
        figures = figures_of(verdicts, small, tolerance)
        heads = (small.sequences or small.batch) * small.heads
        if figures[f"heads {method.precision}"] != heads or (method.sparse and figures["tiles_kept"] == 1):
            yield f"the sampled rows of {name} are misjudged"
