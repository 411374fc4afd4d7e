"""The cold call, from top to bottom: check, normalize, describe, resolve, run, and keep the runner."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from anyattn._compat import is_traced, is_transformed, needs_grad
from anyattn._core import describe, replay, runner_cache
from anyattn._core.args import normalize, sdpa_forms
from anyattn._core.args.paged import check_inference
from anyattn._core.args.scalars import Keywords, Options, check_flag, check_options
from anyattn._core.args.tensors import BroadcastShape, check_blocks, check_four_dimensions, check_tensors
from anyattn._core.library import attention as attention_library
from anyattn._core.library import qat as qat_library
from anyattn._core.ops import qat
from anyattn._core.ops.tolerance import op_for
from anyattn._routes import fallback
from anyattn._spec.call import Call, Runner, Tensors
from anyattn._spec.choice import Choice
from anyattn._spec.memory import materialized
from anyattn._spec.precisions import PRECISIONS
from anyattn._spec.settings import Settings

Restart = Callable[[Tensors, Keywords, Settings], Any]
"""Makes a call from the top, warm path included."""


def run(given: Tensors, keywords: Keywords, settings: Settings, cache_key: Hashable, restart: Restart) -> Any:
    """The runner is kept in `runner_cache` under `cache_key`, unless that is None."""
    # The rarer forms of torch's arguments become ordinary ones. `qat_attention` takes none of them.
    if keywords.recipe is None:
        if sdpa_forms.has_boxed_scalar(keywords):
            return restart(given, sdpa_forms.with_plain_scalars(keywords), settings)
        if sdpa_forms.is_nested(given, keywords):
            return sdpa_forms.attend_nested(given, keywords, settings)
        if sdpa_forms.is_causal_bias(given.mask):
            return restart(*sdpa_forms.without_causal_bias(given, keywords), settings)

    broadcast, options = _check(given, keywords, settings)
    if normalize.would_copy_mask(given.mask, broadcast):
        return _run_in_parts(given, keywords, broadcast, settings, restart)
    if is_traced(*given):  # The custom op takes the steps below when the traced program runs.
        library = attention_library if options.recipe is None else qat_library
        result = library.attend(normalize.normalize(given, broadcast), options, settings)
        return normalize.restore(result, given.query, broadcast)

    tensors = normalize.normalize(given if is_transformed() else Tensors(*map(materialized, given)), broadcast)
    call = describe.describe(tensors, options, needs_grad(*tensors) or is_transformed())
    runner = _resolve(call, given, keywords, options, settings)
    result = runner(tensors)
    restored = normalize.restore(result, given.query, broadcast)
    if cache_key is not None:
        warm_call = replay.shortest_way(runner, broadcast, given, tensors, result, restored)
        runner_cache.keep(cache_key, warm_call, call.device)
    return restored


def choice_for(given: Tensors, keywords: Keywords, settings: Settings) -> Choice:
    """The same steps as far as the choice of route, for `explain`."""
    keywords = sdpa_forms.with_plain_scalars(keywords)
    if sdpa_forms.is_nested(given, keywords):
        sdpa_forms.check_nested(given, keywords, settings)
        return sdpa_forms.NESTED_CHOICE
    if sdpa_forms.is_causal_bias(given.mask):
        given, keywords = sdpa_forms.without_causal_bias(given, keywords)
    broadcast, options = _check(given, keywords, settings)
    if normalize.would_copy_mask(given.mask, broadcast):
        return choice_for(normalize.first_dimension_at(given, 0, broadcast), keywords, settings)
    tensors = normalize.normalize(given, broadcast)
    call = describe.describe(tensors, options, needs_grad(*tensors) or is_transformed())
    return op_for(options).choice_for(call, settings)


def _check(given: Tensors, keywords: Keywords, settings: Settings) -> tuple[BroadcastShape, Options]:
    broadcast = check_tensors(given, keywords.longest is not None, check_flag("enable_gqa", keywords.enable_gqa))
    if keywords.recipe is not None:
        check_four_dimensions(given, PRECISIONS["fp4"].max_head_dim)
    options = check_options(keywords, broadcast.queries, broadcast.keys, given.alibi_slopes is not None, settings)
    if options.block_size is not None:
        check_blocks(given, broadcast, options.block_size, keywords.tiling[1])
    if broadcast.paged:
        check_inference(given, options.dropout_p)
    return broadcast, options


def _resolve(call: Call, given: Tensors, keywords: Keywords, options: Options, settings: Settings) -> Runner:
    if call.recipe is not None:
        return qat.runner_for(call, settings)
    runner = op_for(options).runner_for(call, settings)
    # torch might have run this call in its math backend, which has second derivatives, so a program may rely on them.
    # With dropout they cannot be had, since a fused kernel does not tell what it dropped.
    if (
        call.needs_grad
        and not call.dropout_p
        and fallback.only_anyattn_fuses(call, given, keywords.enable_gqa)
        and op_for(options).choice_for(call, settings).route == "torch"
    ):
        return fallback.twice_differentiable(runner, call)
    return runner


def _run_in_parts(
    given: Tensors, keywords: Keywords, broadcast: BroadcastShape, settings: Settings, restart: Restart
) -> Any:
    """One call for each index of the first dimension, where merging the batch dimensions would copy the mask."""
    parts = [
        restart(normalize.first_dimension_at(given, index, broadcast), keywords, settings)
        for index in range(broadcast.batch_shape[0])
    ]
    if not keywords.return_lse:
        return normalize.in_order_of(given.query, torch.stack(parts))
    output = normalize.in_order_of(given.query, torch.stack([part[0] for part in parts]))
    return output, torch.stack([part[1] for part in parts])
