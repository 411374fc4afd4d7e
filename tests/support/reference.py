"""Attention written out in float64, to judge anyattn by. It shares no code with anyattn."""

import itertools
import math

import torch

SCORES_AT_ONCE = 2**24


def in_float64(query, key, value, *, scale, softcap, bias, visible, sinks):
    return _by_definition(query.double(), key.double(), value.double(), scale, softcap, bias, visible, sinks)


def as_torch_does(query, key, value, *, scale, softcap, bias, visible, sinks):
    """torch's result in the inputs' dtype: its fused call, or where that lacks a feature the same steps by hand."""
    # torch's GPU kernels give NaN for a scale of 0 or less, and take a bias only in the inputs' dtype.
    if softcap is not None or bias is not None or sinks is not None or scale <= 0 or key.shape[2] == 0:
        wide = query.float(), key.float(), value.float()
        output, lse = _by_definition(*wide, scale, softcap, bias, visible, sinks, weights_in=query.dtype)
        return output.to(query.dtype), lse
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible.contiguous(), scale=scale)
    return output.where(visible.any(-1, keepdim=True), 0), output.new_full(output.shape[:-1], math.nan)


def _by_definition(query, key, value, scale, softcap, bias, visible, sinks, weights_in=torch.float64):
    scores = scale * (query @ key.mT)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    scores = scores.masked_fill(~visible, -math.inf)

    # A sink is one more key, whose value is 0.
    sink = scores.new_full((*scores.shape[:-1], 1), -math.inf)
    if sinks is not None:
        sink[:] = sinks[:, None, None]
    scores = torch.cat([scores, sink], -1)

    top = scores.amax(-1, keepdim=True)
    empty = top == -math.inf
    weights = torch.exp(scores - top.masked_fill(empty, 0))
    total = weights.sum(-1, keepdim=True)
    output = weights[..., :-1].to(weights_in).to(value.dtype) @ value / total.masked_fill(empty, 1)
    return output, (top + total.log()).squeeze(-1)


def valid_tokens(tokens, size, sizes, device):
    """Bool (tokens,): those within their tile's size."""
    places = torch.arange(tokens, device=device)
    return places % size < (size if sizes is None else sizes.long()[places // size])


def _listed(blocks, rows, keys):
    """Bool (..., rows, keys): whether the key's tile is on the row's list. The metadata must be in range."""
    lists, counts = blocks.indices.long()[..., rows // blocks.size, :], blocks.counts.long()[..., rows // blocks.size]
    beyond = -(-keys // blocks.size)
    lists = lists.where(torch.arange(lists.shape[-1], device=rows.device) < counts[..., None], beyond)
    kept = lists.new_zeros((*counts.shape, beyond + 1), dtype=torch.bool).scatter_(-1, lists, True)
    return kept[..., torch.arange(keys, device=rows.device) // blocks.size]


def attention(
    query,
    key,
    value,
    attn_mask=None,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
    window=None,
    align=None,
    key_lengths=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    blocks=None,
    rows=None,
    factors=None,
    arithmetic=in_float64,
):
    """The output and the LSE for (batch, heads, tokens, size) inputs; with `rows`, for those queries only.

    `factors` multiply the weights, as dropout does. Only the arithmetics of `gradients.py` take them.
    """
    batch, heads, queries, size = query.shape
    keys, device = key.shape[2], query.device
    if enable_gqa:
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    if rows is None:
        rows = torch.arange(queries, device=device)
    if key_lengths is None:
        key_lengths = torch.full((batch,), keys, device=device)

    lengths = key_lengths.long().view(batch, 1, 1, 1)
    columns = torch.arange(keys, device=device)
    present = columns < lengths
    asking = torch.ones(queries, dtype=torch.bool, device=device)
    if blocks is not None:
        present = present & valid_tokens(keys, blocks.size, blocks.key_sizes, device)
        asking = valid_tokens(queries, blocks.size, blocks.query_sizes, device)
        query = query.where(asking[:, None], 0)
    key, value = key.where(present.mT, 0), value.where(present.mT, 0)  # padding may hold NaN
    diagonal = lengths - queries if align == "bottom_right" else 0
    left, right = window or (None, None)

    outputs, lses = [], []
    for some_rows in rows.split(max(1, SCORES_AT_ONCE // max(1, batch * heads * keys))):
        distance = columns - some_rows[:, None] - diagonal
        visible, bias = present.expand(batch, 1, len(some_rows), keys), None
        if blocks is not None:
            visible = visible & _listed(blocks, some_rows, keys) & asking[some_rows, None]
        if is_causal:
            visible = visible & (distance <= 0)
        if left is not None:
            visible = visible & (distance >= -left)
        if right is not None:
            visible = visible & (distance <= right)
        if alibi_slopes is not None:
            bias = -alibi_slopes.double()[..., None, None] * distance.abs()
        if attn_mask is not None:
            mask = attn_mask.expand(batch, heads, queries, keys)[:, :, some_rows]
            if mask.dtype == torch.bool:
                visible = visible & mask
            else:
                bias = mask.double() if bias is None else bias + mask.double()
        output, lse = arithmetic(
            query[:, :, some_rows],
            key,
            value,
            scale=size**-0.5 if scale is None else scale,
            softcap=softcap,
            bias=bias,
            visible=visible,
            sinks=sinks,
            **({} if factors is None else {"factors": factors[:, :, some_rows]}),
        )
        outputs.append(output)
        lses.append(lse)
    return torch.cat(outputs, 2), torch.cat(lses, 2)


def varlen_attention(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    _max_q,
    _max_k,
    *,
    key_lengths=None,
    alibi_slopes=None,
    factors=None,
    attention=attention,
    **keywords,
):
    """The same for packed (tokens, heads, size) inputs, a sequence at a time. Rows of no sequence see no key."""
    tokens, heads, _ = query.shape
    output = query.new_zeros((tokens, heads, value.shape[2]), dtype=torch.float64)
    lse = output.new_full((heads, tokens), -math.inf)
    if keywords.get("sinks") is not None:
        lse[:] = keywords["sinks"][:, None]
    spans = zip(itertools.pairwise(cu_seqlens_q.tolist()), itertools.pairwise(cu_seqlens_k.tolist()), strict=True)
    for index, (query_span, key_span) in enumerate(spans):
        rows, columns = slice(*query_span), slice(*key_span)
        if rows.start == rows.stop:
            continue
        if factors is not None:
            keywords["factors"] = factors[:, :, rows, columns]
        its_output, its_lse = attention(
            *(x.transpose(0, 1)[None] for x in (query[rows], key[columns], value[columns])),
            key_lengths=None if key_lengths is None else key_lengths[index : index + 1],
            alibi_slopes=alibi_slopes[index] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes,
            **keywords,
        )
        output[rows], lse[:, rows] = its_output[0].transpose(0, 1), its_lse[0]
    return output, lse
