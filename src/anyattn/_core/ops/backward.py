"""The backward kernels as an `Op`, for callers that hold a forward pass's results but no autograd graph of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from anyattn._core import describe, runner_cache
from anyattn._core.args.scalars import Options
from anyattn._core.choice import Decision
from anyattn._core.dispatch import Op, resolve
from anyattn._core.ops.attention import Attention
from anyattn._jit.launch import Device
from anyattn._routes import cuda
from anyattn._routes.cuda.plan import LoadedPlan, Plan
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Tensors
from anyattn._spec.settings import Settings

Results = tuple[Tensor, Tensor]
Upstream = tuple[Tensor, "Tensor | None"]
BackwardRunner = Callable[[Tensors, "Tensor | None", "Results | None", Upstream, bool], "Tensors | None"]


def by_kernels(
    tensors: Tensors,
    options: Options,
    route: str | None,
    results: Results | None,
    upstream: Upstream,
    seed: Tensor | None = None,
    with_mask: bool = False,
    with_sinks: bool = False,
) -> Tensors | None:
    """The gradients, or None where torch is to serve. `route` is the setting that the forward pass had.

    `results` are the output and the LSE; without them the forward kernel runs again. If they are those of more keys
    than `tensors` has, the gradients are these keys' share.
    """
    settings = Settings(route=route)
    key: Hashable = runner_cache.key_of(tensors, ("backward", with_mask, *options), settings)
    runner: BackwardRunner | None = runner_cache.find(key)
    if runner is None:
        call = describe.describe(tensors, options, needs_grad=True, learning=(with_mask, False))
        if seed is not None:  # torch's fused kernels take no seed.
            call = replace(call, torch_kernel=None)
        # The forward pass has given any warning that is due.
        runner = resolve(AttentionBackward(Attention(options.precision)), call, settings, quiet=True)
        runner_cache.keep(key, runner, call.device)
    return runner(tensors, seed, results, upstream, with_sinks)


@dataclass(frozen=True)
class AttentionBackward(Op[Call, BackwardRunner]):
    """It has the route, the kernels and the self-check of the same call in eager mode."""

    eager: Attention

    def choose(self, call: Call, card: Card | None, settings: Settings) -> Decision:
        return self.eager.choose(call, card, settings)

    def plans(self, call: Call, card: Card, decision: Decision) -> tuple[Plan, ...]:
        return self.eager.plans(call, card, decision)

    def self_check(self, call: Call, device: Device, decision: Decision) -> str | None:
        return self.eager.self_check(call, device, decision)

    def runner(
        self, call: Call, decision: Decision, loaded: Sequence[LoadedPlan], settings: Settings
    ) -> BackwardRunner:
        forward, backward = loaded[0], cuda.backward_runner(call, loaded[1])

        def run(
            tensors: Tensors, seed: Tensor | None, results: Results | None, upstream: Upstream, with_sinks: bool
        ) -> Tensors:
            output, lse = results or forward(tensors if seed is None else (*tensors, seed))
            return backward(tensors, seed, output, lse, *upstream, with_sinks)

        return run

    def fallback(self, call: Call, decision: Decision) -> BackwardRunner:
        """The callers have their own torch forms, which need different things."""
        return lambda *_: None
