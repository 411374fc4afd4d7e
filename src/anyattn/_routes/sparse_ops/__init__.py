"""The small operations around sparse attention. Each is one file, with its torch form, its plan and its probe."""

from anyattn._routes.sparse_ops.base import SparseOp, refusal
from anyattn._routes.sparse_ops.join import JOIN
from anyattn._routes.sparse_ops.select_above import SELECT_ABOVE
from anyattn._routes.sparse_ops.select_top import SELECT_TOP
from anyattn._routes.sparse_ops.tile import TILE
from anyattn._routes.sparse_ops.untile import UNTILE

__all__ = ["JOIN", "SELECT_ABOVE", "SELECT_TOP", "TILE", "UNTILE", "SparseOp", "refusal"]
