"""Inputs with the structure of real activations that 8-bit arithmetic finds hard. Each changes Gaussians in place."""

import torch


def offset_queries(query, key, value):
    query[..., :4] += 40
    key[..., :4] *= 0.1


def large_key_channels(query, key, value):
    query[..., :4] /= 30
    key[..., :4] *= 30


def massive_key(query, key, value):
    """At a place that the sample of 128 keys in 1,024 skips."""
    query[..., 5] = 0.01
    key[..., 333, 5] = 1880


def massive_key_in_the_sample(query, key, value):
    query[..., 5] = 0.01
    key[..., 4, 5] = 1880


def biases_under_rope(query, key, value):
    """As Qwen has them, in the eight slowest channels. Queries and keys both span 32,768 positions."""
    for tokens, bias in ((query, 7), (key, 106)):
        count, pairs = tokens.shape[-2], tokens.shape[-1] // 2
        biased = tokens.float()
        biased[..., -8:] += bias
        angles = torch.outer(torch.arange(count) * (32768 / count), 1e6 ** (-torch.arange(pairs) / pairs))
        turns = torch.polar(torch.ones_like(angles), angles).to(tokens.device)
        tokens.copy_(torch.view_as_real(torch.view_as_complex(biased.unflatten(-1, (-1, 2))) * turns).flatten(-2))


def shared_query_offset(query, key, value):
    """In every channel, so that no channel stands out, with a first key that lies along it."""
    offset = value.flatten(0, -2)[0].clone()
    query += 2 * offset
    key[..., 0, :] = 0.3 * offset


def raise_scores(query, key, keys, gap):
    """Makes these keys score `gap` above the mean of the rest, in every row."""
    query[..., 0], key[..., 0], key[..., keys, :] = 4, 0, 0
    key[..., keys, 0] = gap * query.shape[-1] ** 0.5 / 4


def sink_without_a_value(query, key, value):
    raise_scores(query, key, slice(1), 8)
    value[..., 0, :] *= 0.01


OF_QK = (
    offset_queries,
    large_key_channels,
    massive_key,
    massive_key_in_the_sample,
    biases_under_rope,
    shared_query_offset,
)
