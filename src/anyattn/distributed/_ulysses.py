"""Ulysses attention (arXiv 2309.14509): each rank trades its tokens of all heads for all tokens of its heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyattn._core.api import attention
from anyattn._core.args.scalars import check_flag, flat_ranges, tolerance_in_effect
from anyattn._core.head_shard import HeadShard, working_on
from anyattn._spec import settings
from anyattn.distributed import _keywords
from anyattn.distributed._agreement import Agreement
from anyattn.distributed._exchange import Reshard, Shard, by_tokens, even_ranges, exchange
from anyattn.distributed._operands import Operands, check_operands, needs_grad
from anyattn.distributed._ranks import Ranks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: ProcessGroup | None = None,
    replicated: Sequence[Tensor] | None = None,
    attend: Callable[..., Any] | None = None,
    **keywords: Any,
) -> Any:
    """Attention over a sequence that is split among the ranks in contiguous shards of any lengths.

    All ranks must call it. Routes are chosen as for the whole problem in one process. Gradients are those of the sum
    of the ranks' losses; for a tensor that every rank has whole, each gets the part that comes from its heads.

    Args:
        query: (batch, heads, this rank's queries, size), with any strides.
        key: (batch, key heads, this rank's keys, size).
        value: (batch, key heads, this rank's keys, value size).
        group: The ranks, in the order of their tokens. None is the default group.
        replicated: (query, key, value) of tokens that every rank has, such as a prompt's. They follow the others.
            Unless `attend` is given, a tolerance never skips them.
        attend: Called as `attend(query, key, value, **keywords)` on all tokens of some heads. None is `attention`.
        **keywords: For `attend`. They describe the whole problem and are the same on every rank, except for `gate`,
            which has this rank's tokens. So `dense_tokens` are positions in the whole sequence.

    Returns:
        What `attend` returns, for this rank's queries. With `replicated`, a pair: that, and the same for the replicated
        queries.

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
        >>> anyattn.distributed.ulysses_attention(shard, shard, shard, is_causal=True).shape
        torch.Size([1, 4, 256, 64])
        >>> dist.destroy_process_group()
    """
    run = torch.compiler.disable(_ulysses) if torch.compiler.is_dynamo_compiling() else _ulysses
    return run(query, key, value, group, replicated, attend, keywords)


def _ulysses(
    query: Tensor, key: Tensor, value: Tensor, group: Any, replicated: Any, attend: Any, keywords: dict[str, Any]
) -> Any:
    ranks = Ranks(group, query)
    agreement = Agreement(ranks)
    with agreement.deferring_errors():
        operands, text, gates = _check(query, key, value, replicated, attend, keywords)
        ranks.check_can_send(query.device)
        agreement.must_match = {"the method": "ulysses", "attend": attend is not None, "replicated": text, **keywords}
        agreement.must_match |= operands.must_match(keywords.get("precision"), keywords.get("tolerance"))
        agreement.must_match["gate"] = [gate[:, :, :0] for gate in gates] or None
        agreement.per_rank = query.shape[2], key.shape[2]
    queries, keys = agreement.synchronize()

    heads, key_heads = query.shape[1], key.shape[1]
    # With fewer key heads than ranks, repeat them so that a GQA group can be split. That would change the result if
    # masks differ by head, as a lossy kernel takes K's mean over the keys that the whole group sees. A custom
    # `attend` may depend on the whole group too.
    if key_heads < ranks.count and attend is None and not _keywords.hides_keys_by_head(keywords):
        copies = _copies_of_key_heads(heads, key_heads, ranks.count)
        operands, text = _with_copies(operands, copies), text and _with_copies(text, copies)
    key_ranges, group_size = even_ranges(operands.key.shape[1], ranks.count), heads // operands.key.shape[1]
    query_ranges = [range(span.start * group_size, span.stop * group_size) for span in key_ranges]
    own_heads, own_key_heads = query_ranges[ranks.rank], key_ranges[ranks.rank]

    query_reshard, key_reshard = _to_heads(query_ranges, queries), _to_heads(key_ranges, keys)
    local = list(
        exchange(ranks, [query_reshard, key_reshard, key_reshard, *[query_reshard] * len(gates)], [*operands, *gates])
    )
    with agreement.deferring_errors():
        if text is not None:
            for slot, span in enumerate((own_heads, own_key_heads, own_key_heads)):
                local[slot] = torch.cat((local[slot], text[slot][:, span.start : span.stop]), dim=2)
            if attend is None:
                keywords = _with_dense_text(keywords, text, sum(queries), sum(keys))
        with working_on(
            HeadShard(len(own_heads), len(own_key_heads), heads, key_heads, query.stride(1) < query.stride(2))
        ):
            results = _attend_locally(attend, local, _keywords.for_heads(keywords, own_heads))
        agreement.per_rank = results[0].requires_grad, results[-1].requires_grad
    differentiable = agreement.synchronize()
    del local
    # A rank with no heads never ran `attend`, so its results do not depend on that function's parameters. They must
    # still require gradients if any rank's do, or this rank would miss the backward pass's all-to-all.
    for slot, result in enumerate(results):
        if any(differentiable[slot]) and not result.requires_grad:
            results[slot] = result.detach().requires_grad_()
    return _to_tokens(ranks, results, query_reshard, query, text)


def _check(
    query: Tensor, key: Tensor, value: Tensor, replicated: Any, attend: Any, keywords: dict[str, Any]
) -> tuple[Operands, Operands | None, list[Tensor]]:
    if attend is not None and not callable(attend):
        raise TypeError(f"attend is {attend!r}; it must be a function of query, key and value, or None")
    enable_gqa = keywords.get("enable_gqa", attend is not None)
    operands = check_operands(query, key, value, enable_gqa)
    check_flag("return_lse", keywords.get("return_lse", False))
    _keywords.check_heads({name: given for name, given in keywords.items() if name != "gate"}, query.shape[1])
    gates = [] if keywords.get("gate") is None else [_keywords.checked_gate(keywords["gate"], operands)]
    if replicated is None:
        return operands, None, gates
    if gates:
        raise ValueError("gate has no entries for the replicated tokens; pass either gate or replicated")
    if not isinstance(replicated, (tuple, list)) or len(replicated) != 3:
        raise TypeError(f"replicated is a {type(replicated).__name__}; it must be three tensors (query, key, value)")
    try:
        text = check_operands(replicated[0], replicated[1], replicated[2], enable_gqa)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in replicated, {error}") from None
    if text.query.device != query.device:
        raise ValueError(f"replicated is on {text.query.device}; it must be on the query's device, {query.device}")
    for name, wanted in operands.signature().items():
        if text.signature()[name] != wanted:
            raise ValueError(f"replicated has {text.signature()[name]} for {name}; it must have the others', {wanted}")
    return operands, text, gates


def _with_dense_text(keywords: dict[str, Any], text: Operands, queries: int, keys: int) -> dict[str, Any]:
    """Under a tolerance, adds the replicated tokens to `dense_tokens`. They follow so many queries and keys."""
    if not tolerance_in_effect(keywords.get("tolerance"), keywords.get("precision"), settings.read()):
        return keywords
    given = flat_ranges(keywords.get("dense_tokens")) or ()
    added = sorted({(queries, queries + text.query.shape[2]), (keys, keys + text.key.shape[2])})
    return keywords | {"dense_tokens": [*zip(given[::2], given[1::2], strict=True), *added]}


def _copies_of_key_heads(heads: int, key_heads: int, ranks: int) -> int:
    """How often to repeat each key head: the fewest copies that minimize the busiest rank's query heads."""
    group_size = heads // key_heads
    divisors = [copies for copies in range(1, group_size + 1) if group_size % copies == 0]
    return min(divisors, key=lambda copies: len(even_ranges(key_heads * copies, ranks)[0]) * group_size // copies)


def _with_copies(operands: Operands, copies: int) -> Operands:
    if copies == 1:
        return operands
    return Operands(operands.query, *(operand.repeat_interleave(copies, dim=1) for operand in operands[1:]))


def _to_heads(ranges: Sequence[range], lengths: Sequence[int]) -> Reshard:
    return Reshard(by_tokens(ranges[-1].stop, lengths), [Shard(span, (range(sum(lengths)),)) for span in ranges])


def _attend_locally(attend: Any, local: list[Tensor], keywords: dict[str, Any]) -> list[Tensor]:
    """The output, and if it was asked for the LSE with a last dimension of 1."""
    query, key, value, *gates = local
    if gates:
        keywords["gate"] = gates[0]
    shape = (*query.shape[:3], value.shape[3])
    forms = [(shape, query.dtype)] + [(shape[:3], torch.float32)] * keywords.get("return_lse", False)
    if query.shape[1] == 0:
        # This rank has no heads. Its empty results still depend on the inputs, so that its backward pass reaches the
        # all-to-all and gives zeros where the other ranks get gradients.
        inputs = [given for given in (*local, *keywords.values()) if isinstance(given, Tensor) and needs_grad(given)]
        graph_link = sum((given[None][:0].sum().to(query.device) for given in inputs), query.new_zeros(()))
        results = [graph_link.to(dtype).expand(form) for form, dtype in forms]
    else:
        if attend is None:
            attend, keywords = attention, keywords | {"enable_gqa": True}
        returned = attend(query, key, value, **keywords)
        results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        found = [(tuple(item.shape), item.dtype) if isinstance(item, Tensor) else type(item) for item in results]
        if found != forms:
            raise ValueError(f"attend returned {found}; it must return {forms}")
    return [results[0], *(lse[..., None] for lse in results[1:])]


def _to_tokens(ranks: Ranks, results: list[Tensor], reshard: Reshard, query: Tensor, text: Operands | None) -> Any:
    reshards = [reshard.inverse(query)]
    parts: list[Sequence[Tensor]] = [[result] for result in results]
    if text is not None:
        tokens, heads = (range(text.query.shape[2]),), range(query.shape[1])
        everywhere = Reshard(
            [Shard(heads, tokens)] * ranks.count, [Shard(held.heads, tokens) for held in reshard.after]
        )
        reshards.append(everywhere.inverse(text.query))
        parts = [result.split([reshard.after[0].tokens, text.query.shape[2]], dim=2) for result in results]
    moved = exchange(ranks, reshards * len(results), [tensor for part in parts for tensor in part])
    outputs, lses = moved[: len(reshards)], [lse[..., 0].contiguous() for lse in moved[len(reshards) :]]
    returned = tuple(zip(outputs, lses, strict=True)) if lses else outputs
    return returned[0] if text is None else returned
