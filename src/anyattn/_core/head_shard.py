"""A thread that works on some of a problem's heads, and must choose the routes that the whole problem would get."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from anyattn._spec.call import Call, Layout, strides_in_order_of


class HeadShard(NamedTuple):
    heads: int
    key_heads: int
    all_heads: int
    all_key_heads: int
    tokens_first: bool
    """Whether the whole query has its tokens outside its heads in memory. A shard of one head cannot show that."""


class _Thread(threading.local):
    shard: HeadShard | None = None


thread = _Thread()
"""Runners are keyed on its shard."""


@contextmanager
def working_on(shard: HeadShard) -> Iterator[None]:
    before, thread.shard = thread.shard, shard
    try:
        yield
    finally:
        thread.shard = before


def whole(call: Call) -> Call:
    """The call as it would be with all the heads. It serves for a choice only: no tensor has these strides."""
    shard = thread.shard
    if shard is None:
        return call
    if (call.heads, call.key_heads, call.value.shape[1]) == (shard.heads, shard.key_heads, shard.key_heads):
        axis, counts = 1, (shard.all_heads, shard.all_key_heads, shard.all_key_heads)
    else:
        # The caller has folded its heads into the batch.
        axis, counts = 0, (call.batch * shard.all_heads // shard.heads,) * 3

    def grown(layout: Layout, count: int) -> Layout:
        return layout._replace(shape=(*layout.shape[:axis], count, *layout.shape[axis + 1 :]))

    query, key, value = map(grown, (call.query, call.key, call.value), counts)
    if axis == 1:
        order = (4, 2, 3, 1) if shard.tokens_first else (4, 3, 2, 1)
        query = query._replace(strides=strides_in_order_of(order, query.shape))
    return dataclasses.replace(call, query=query, key=key, value=value)
