"""Where a prompt's tokens lie in joint attention, for `dense_tokens`.

Marking too many tokens costs only speed, so a prompt whose side is unknown is marked at both ends.
"""

from __future__ import annotations

from torch import Tensor

FIRST, LAST, EITHER = "first", "last", "either"

Ranges = list[tuple[int, int]]
Streams = tuple[Tensor, Tensor, str]
"""A module's image and prompt, each (batch, tokens, channels), and the prompt's side once they are joined. They are
tensors and not lengths, since `torch.compile` would recompile for each new value of a global integer."""


def self_attention_tokens(query: object, key: object) -> int | None:
    """None for cross-attention, and for a malformed call, which is left for `attention` to refuse."""
    if not isinstance(query, Tensor) or not isinstance(key, Tensor) or query.is_nested or key.is_nested:
        return None
    if query.dim() != 4 or key.dim() != 4 or query.shape[2] != key.shape[2]:
        return None
    return query.shape[2]


def ranges(length: int, side: str, tokens: int) -> Ranges | None:
    if not 0 < length < tokens:
        return None
    first, last = (0, length), (tokens - length, tokens)
    return [first] if side == FIRST else [last] if side == LAST else [first, last]


def in_streams(streams: Streams, query: object, key: object) -> Ranges | None:
    """The prompt is whatever the call has beyond the image. That may be less than all of it: Mochi drops padding."""
    image, prompt, side = streams
    tokens = self_attention_tokens(query, key)
    if tokens is None or tokens > image.shape[1] + prompt.shape[1]:
        return None
    return ranges(tokens - image.shape[1], side, tokens)
