"""Ring attention (arXiv 2310.01889): queries stay, and each shard of keys and values visits every rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyattn._core.args.scalars import Keywords, check_options
from anyattn._spec import settings
from anyattn.distributed._agreement import Agreement
from anyattn.distributed._exchange import Reshard, Shard, by_tokens, exchange
from anyattn.distributed._operands import check_operands
from anyattn.distributed._ranks import Ranks
from anyattn.distributed._ring_passes import Ring, run_ring_passes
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
    """Attention over a sequence that is split among the ranks in contiguous shards of any lengths.

    All ranks must call it. None holds more than a few shards at once. Gradients are those of the sum of the ranks'
    losses.

    Args:
        query: (batch, heads, this rank's queries, size), with any strides.
        key: (batch, key heads, this rank's keys, size).
        value: (batch, key heads, this rank's keys, value size).
        group: The ranks, in the order of their tokens. None is the default group.
        is_causal: Hide the keys after the diagonal of the whole sequence. The work stays balanced among the ranks.
        scale: The factor of the scores; None is `size ** -0.5`.
        enable_gqa: Let groups of query heads share a key head and a value head.
        precision: As in `attention`. The `tolerance` setting chooses each step's arithmetic, and skips no tiles.

    Returns:
        (batch, heads, this rank's queries, value size), in the query's memory order.

    Raises:
        ValueError: There is no process group, the ranks disagree on an argument, or one is refused.
        TypeError: An argument has the wrong type. One rank's refusal is raised on every rank, so none hangs.
        RuntimeError: Another rank failed in some other way.

    Example:
        This group has one rank. Under `torchrun`, call `init_process_group("nccl")` and put the tensors on the GPU.

        >>> import torch, anyattn
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> sequence = torch.randn(1, 4, 256, 64)
        >>> shard = sequence.tensor_split(dist.get_world_size(), dim=2)[dist.get_rank()]
        >>> anyattn.distributed.ring_attention(shard, shard, shard, is_causal=True).shape
        torch.Size([1, 4, 256, 64])
        >>> dist.destroy_process_group()
    """
    run = torch.compiler.disable(_ring) if torch.compiler.is_dynamo_compiling() else _ring
    keywords = Keywords(is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, precision=precision)
    output: Tensor = run(query, key, value, group, keywords)
    return output


def _ring(query: Tensor, key: Tensor, value: Tensor, group: Any, keywords: Keywords) -> Tensor:
    ranks, current = Ranks(group, query), settings.read()
    agreement = Agreement(ranks)
    with agreement.deferring_errors():
        operands = check_operands(query, key, value, keywords.enable_gqa)
        options = check_options(keywords, query.shape[2], key.shape[2], has_slopes=False, settings=current)
        ranks.check_can_send(query.device)
        agreement.must_match = {"the method": "ring", "is_causal": keywords.is_causal, "scale": options.scale}
        agreement.must_match |= operands.must_match(options.precision, options.tolerance or 0.0)
        agreement.per_rank = query.shape[2], key.shape[2]
    queries, keys = agreement.synchronize()

    schedule = Schedule.of(queries, keys, keywords.is_causal)
    ring = Ring(ranks, schedule, options.scale, options.precision, options.tolerance or 0.0, current.route)
    if not schedule.is_causal:
        return run_ring_passes(ring, *operands)
    # Causal calls are resharded into the schedule's zigzag order, and the output back into the caller's.
    query_reshard, key_reshard = (
        Reshard(by_tokens(heads, lengths), [Shard(range(heads), ranges) for ranges in held])
        for heads, lengths, held in ((query.shape[1], queries, schedule.queries), (key.shape[1], keys, schedule.keys))
    )
    output = run_ring_passes(ring, *exchange(ranks, [query_reshard, key_reshard, key_reshard], operands))
    return exchange(ranks, [query_reshard.inverse(query)], [output])[0]
