"""Turns a packed call's window into the one kind that torch's varlen kernel has in both passes: causal, top left.

Under that kind the row at place p sees the keys from p - width to p. So a query whose last key is n places to its right
must stand n places later, and each sequence gets a `lead` of n dummy rows. They repeat its first query and have a dO of
0, so they add nothing to any gradient.
"""

from __future__ import annotations

import torch
from torch import Tensor

from anyattn._routes.fallback.key_range import Spans
from anyattn._spec.call import Call


def is_shifted(call: Call) -> bool:
    if call.sequences is None or call.window_right is None:
        return False
    # The backward kernel measures a window from the top left, whatever the alignment.
    return call.window_right > 0 or (call.window_left is not None and call.bottom_right and call.needs_grad)


def most_lead_rows(call: Call) -> int:
    """A bound on the sum of the leads that holds for any offsets."""
    if not is_shifted(call):
        return 0
    left, right, sequences = call.window_left, call.window_right or 0, call.sequences or 0
    # A lead is shorter than the keys, unless the left side hides one. That takes left + 2 rows, or from the bottom
    # right as many keys, so few sequences have such a lead.
    if left is None:
        return call.keys if call.bottom_right else min(sequences * right, call.keys)
    if call.bottom_right:
        return min(sequences * (left + right), max(call.keys, call.keys * (left + right) // (left + 2)))
    return min(sequences * right, call.keys + call.queries * right // (left + 2))


def shifted(call: Call, queries: Spans, keys: Spans) -> tuple[Spans, Spans, Tensor]:
    """The rows that see a key, the keys that a row sees, and the leads. A length may come out as 0 or less."""
    left, right = call.window_left, call.window_right or 0
    rows, columns = queries.lengths, keys.lengths
    diagonal = columns - rows if call.bottom_right else torch.zeros_like(rows)
    empty_rows = (-right - diagonal).clamp(min=0)
    rows, diagonal = rows - empty_rows, diagonal + empty_rows
    if left is not None:
        unseen_keys = (diagonal - left).clamp(min=0)
        columns, diagonal = columns - unseen_keys, diagonal - unseen_keys
        rows = torch.minimum(rows, columns - diagonal + left)
        keys = keys._replace(starts=keys.starts + unseen_keys)
    # If every row sees the first key, a lead need only reach the last one.
    leads = torch.minimum(diagonal + right, columns - 1)
    if left is not None:
        leads = torch.where(rows + diagonal > left + 1, diagonal + right, leads)
    queries = queries._replace(starts=queries.starts + empty_rows, lengths=rows)
    return queries, keys._replace(lengths=torch.minimum(columns, leads + rows)), leads
