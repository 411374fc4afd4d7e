"""The checks of one rank's query, key and value, and what the ranks must have in common."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._core.args.scalars import check_flag, tolerance_in_effect
from anyattn._core.args.tensors import cast_dtype, check_tensors
from anyattn._spec import settings
from anyattn._spec.call import Tensors


class Operands(NamedTuple):
    """Checked, and cast as autocast asks, so that no more bytes travel than the kernels read."""

    query: Tensor
    key: Tensor
    value: Tensor

    def signature(self) -> dict[str, Any]:
        """The shapes without the sequence lengths, the dtype and the device type, by their names in error messages."""
        return {
            "the batch": self.query.shape[0],
            "the heads": self.query.shape[1],
            "the key heads": self.key.shape[1],
            "the head size": self.query.shape[3],
            "the value size": self.value.shape[3],
            "the dtype": str(self.query.dtype),
            "the kind of device": self.query.device.type,
        }

    def must_match(self, precision: Any, tolerance: Any) -> dict[str, Any]:
        """The arguments are the call's own, unchecked: they may be meant for Ulysses' `attend`."""
        current = settings.read()
        return self.signature() | {
            "which of query, key and value need gradients": [needs_grad(operand) for operand in self],
            "precision": current.precision if precision is None else precision,
            "tolerance": tolerance_in_effect(None, precision, current) if tolerance is None else tolerance,
            "the route in the settings": current.route or "auto",
        }


def check_operands(query: Tensor, key: Tensor, value: Tensor, enable_gqa: Any) -> Operands:
    autocast = check_tensors(Tensors(query, key, value), False, check_flag("enable_gqa", enable_gqa)).autocast
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (batch, heads, tokens, size)")
        if tensor.shape[0] != query.shape[0]:
            raise ValueError(f"{name} has a batch of {tensor.shape[0]}; it must have the query's, {query.shape[0]}")
    if not 0 < key.shape[1] <= query.shape[1]:
        raise ValueError(f"key has {key.shape[1]} heads; it must have from 1 to the query's, {query.shape[1]}")
    if value.shape[1] != key.shape[1]:
        raise ValueError(f"value has {value.shape[1]} heads; it must have as many as key, {key.shape[1]}")
    dtype = cast_dtype(query, autocast)
    return Operands(query.to(dtype), key.to(dtype), value.to(dtype))


def needs_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
