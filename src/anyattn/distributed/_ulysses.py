"""Ulysses attention (arXiv 2309.14509): each rank trades its tokens of all heads for all tokens of its heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyattn._core.api import attention
from anyattn._core.args.scalars import check_flag
from anyattn._core.head_shard import HeadShard, working_on
from anyattn.distributed import _keywords
from anyattn.distributed._agreement import Agreement
from anyattn.distributed._exchange import Holding, Move, by_tokens, even_runs, exchange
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
    """Attention over a sequence of which each rank has the next tokens, any number of them. All ranks must call it.

    Routes are chosen as for the whole problem in one process. Gradients are those of the sum of the ranks' losses;
    for a tensor that every rank has whole, each gets the part that comes from its heads.

    Args:
        query: (batch, heads, this rank's queries, size), with any strides.
        key: (batch, key heads, this rank's keys, size).
        value: (batch, key heads, this rank's keys, value size).
        group: The ranks, in the order of their tokens. None is the default group.
        replicated: (query, key, value) of tokens that every rank has, such as a prompt's. They follow the others.
        attend: Called as `attend(query, key, value, **keywords)` on all tokens of some heads. None is `attention`.
        **keywords: For `attend`. They describe the whole problem and are the same on every rank, except for `gate`,
            which has this rank's tokens.

    Returns:
        What `attend` returns, for this rank's queries; with `replicated`, that and the same for those queries.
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
        ranks.check_carries(query.device)
        agreement.facts = {"the method": "ulysses", "attend": attend is not None, "replicated": text, **keywords}
        agreement.facts |= operands.facts(keywords.get("precision"))
        agreement.facts["gate"] = [gate[:, :, :0] for gate in gates] or None
        agreement.numbers = query.shape[2], key.shape[2]
    queries, keys = agreement.settle()

    heads, key_heads = query.shape[1], key.shape[1]
    # A lossy kernel centres a key head on what its whole group sees, and `attend` may look across a group too.
    if key_heads < ranks.count and attend is None and not _keywords.hides_keys_by_head(keywords):
        copies = _copies_of_key_heads(heads, key_heads, ranks.count)
        operands, text = _with_copies(operands, copies), text and _with_copies(text, copies)
    key_runs, members = even_runs(operands.key.shape[1], ranks.count), heads // operands.key.shape[1]
    query_runs = [range(run.start * members, run.stop * members) for run in key_runs]
    own_heads, own_key_heads = query_runs[ranks.rank], key_runs[ranks.rank]

    query_move, key_move = _to_heads(query_runs, queries), _to_heads(key_runs, keys)
    local = list(exchange(ranks, [query_move, key_move, key_move, *[query_move] * len(gates)], [*operands, *gates]))
    with agreement.deferring_errors():
        if text is not None:
            for slot, run in enumerate((own_heads, own_key_heads, own_key_heads)):
                local[slot] = torch.cat((local[slot], text[slot][:, run.start : run.stop]), dim=2)
        with working_on(
            HeadShard(len(own_heads), len(own_key_heads), heads, key_heads, query.stride(1) < query.stride(2))
        ):
            results = _attend_locally(attend, local, _keywords.for_heads(keywords, own_heads))
        agreement.numbers = results[0].requires_grad, results[-1].requires_grad
    differentiable = agreement.settle()
    del local
    # A rank without heads has never seen the parameters of `attend`, and must still take part in the backward pass.
    for slot, result in enumerate(results):
        if any(differentiable[slot]) and not result.requires_grad:
            results[slot] = result.detach().requires_grad_()
    return _to_tokens(ranks, results, query_move, query, text)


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
    for name, wanted in operands.form().items():
        if text.form()[name] != wanted:
            raise ValueError(f"replicated has {text.form()[name]} for {name}; it must have the others', {wanted}")
    return operands, text, gates


def _copies_of_key_heads(heads: int, key_heads: int, ranks: int) -> int:
    """The fewest that leave the busiest rank with the least work."""
    members = heads // key_heads
    divisors = [copies for copies in range(1, members + 1) if members % copies == 0]
    return min(divisors, key=lambda copies: len(even_runs(key_heads * copies, ranks)[0]) * members // copies)


def _with_copies(operands: Operands, copies: int) -> Operands:
    if copies == 1:
        return operands
    return Operands(operands.query, *(operand.repeat_interleave(copies, dim=1) for operand in operands[1:]))


def _to_heads(runs: Sequence[range], lengths: Sequence[int]) -> Move:
    return Move(by_tokens(runs[-1].stop, lengths), [Holding(run, (range(sum(lengths)),)) for run in runs])


def _attend_locally(attend: Any, local: list[Tensor], keywords: dict[str, Any]) -> list[Tensor]:
    """The output, and if it was asked for the LSE with a last dimension of 1."""
    query, key, value, *gates = local
    if gates:
        keywords["gate"] = gates[0]
    shape = (*query.shape[:3], value.shape[3])
    forms = [(shape, query.dtype)] + [(shape[:3], torch.float32)] * keywords.get("return_lse", False)
    if query.shape[1] == 0:
        # These ties bring the backward pass to the exchange, and give zeros where the other ranks get gradients.
        inputs = [given for given in (*local, *keywords.values()) if isinstance(given, Tensor) and needs_grad(given)]
        tie = sum((given[None][:0].sum().to(query.device) for given in inputs), query.new_zeros(()))
        results = [tie.to(dtype).expand(form) for form, dtype in forms]
    else:
        if attend is None:
            attend, keywords = attention, keywords | {"enable_gqa": True}
        returned = attend(query, key, value, **keywords)
        results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        found = [(tuple(item.shape), item.dtype) if isinstance(item, Tensor) else type(item) for item in results]
        if found != forms:
            raise ValueError(f"attend returned {found}; it must return {forms}")
    return [results[0], *(lse[..., None] for lse in results[1:])]


def _to_tokens(ranks: Ranks, results: list[Tensor], move: Move, query: Tensor, text: Operands | None) -> Any:
    moves = [move.back(query)]
    parts: list[Sequence[Tensor]] = [[result] for result in results]
    if text is not None:
        tokens, heads = (range(text.query.shape[2]),), range(query.shape[1])
        everywhere = Move([Holding(heads, tokens)] * ranks.count, [Holding(held.heads, tokens) for held in move.after])
        moves.append(everywhere.back(text.query))
        parts = [result.split([move.after[0].tokens, text.query.shape[2]], dim=2) for result in results]
    moved = exchange(ranks, moves * len(results), [tensor for part in parts for tensor in part])
    outputs, lses = moved[: len(moves)], [lse[..., 0].contiguous() for lse in moved[len(moves) :]]
    returned = tuple(zip(outputs, lses, strict=True)) if lses else outputs
    return returned[0] if text is None else returned
