"""Ring attention (arXiv 2310.01889): queries stay, and each shard of keys and values visits every rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyattn._core.args.scalars import Keywords, check_options
from anyattn._spec import settings
from anyattn.distributed._agreement import Agreement
from anyattn.distributed._exchange import Holding, Move, by_tokens, exchange
from anyattn.distributed._operands import check_operands
from anyattn.distributed._ranks import Ranks
from anyattn.distributed._ring_passes import Ring, go_round
from anyattn.distributed._schedule import Schedule

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: ProcessGroup | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
) -> Tensor:
    """Attention over a sequence of which each rank has the next tokens, any number of them. All ranks must call it.

    No rank ever holds more than a few shards. Gradients are those of the sum of the ranks' losses.

    Args:
        query: (batch, heads, this rank's queries, size), with any strides.
        key: (batch, key heads, this rank's keys, size).
        value: (batch, key heads, this rank's keys, value size).
        group: The ranks, in the order of their tokens. None is the default group.
        is_causal: Hide the keys after the diagonal of the whole sequence. The work is spread evenly all the same.
        scale: The factor of the scores; None is `size ** -0.5`.
        enable_gqa: Let groups of query heads share a key head and a value head.
        precision: As in `attention`.

    Returns:
        (batch, heads, this rank's queries, value size), in the query's memory order.
    """
    run = torch.compiler.disable(_ring) if torch.compiler.is_dynamo_compiling() else _ring
    keywords = Keywords(None, 0.0, is_causal, scale, enable_gqa, precision, None, None, None, False, None)
    output: Tensor = run(query, key, value, group, keywords)
    return output


def _ring(query: Tensor, key: Tensor, value: Tensor, group: Any, keywords: Keywords) -> Tensor:
    ranks, current = Ranks(group, query), settings.read()
    agreement = Agreement(ranks)
    with agreement.deferring_errors():
        operands = check_operands(query, key, value, keywords.enable_gqa)
        options = check_options(keywords, query.shape[2], key.shape[2], has_slopes=False, settings=current)
        ranks.check_carries(query.device)
        agreement.facts = {"the method": "ring", "is_causal": keywords.is_causal, "scale": options.scale}
        agreement.facts |= operands.facts(options.precision)
        agreement.numbers = query.shape[2], key.shape[2]
    queries, keys = agreement.settle()

    schedule = Schedule.of(queries, keys, keywords.is_causal)
    ring = Ring(ranks, schedule, options.scale, options.precision, current.route)
    if not schedule.is_causal:
        return go_round(ring, *operands)
    query_move, key_move = (
        Move(by_tokens(heads, lengths), [Holding(range(heads), runs) for runs in held])
        for heads, lengths, held in ((query.shape[1], queries, schedule.queries), (key.shape[1], keys, schedule.keys))
    )
    output = go_round(ring, *exchange(ranks, [query_move, key_move, key_move], operands))
    return exchange(ranks, [query_move.back(query)], [output])[0]
