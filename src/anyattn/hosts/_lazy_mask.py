"""A mask that is built only if something reads it.

A model of transformers may slice, extend or edit its mask before attention gets it. So the mask has to be a real tensor
to the model, while attention needs only its `Pattern`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn._compat import is_inside_autograd_function, make_wrapper_subclass
from anyattn.hosts._mask_patterns import Pattern


@dataclasses.dataclass
class _Contents:
    """Shared by a mask and its detached aliases."""

    pattern: Pattern | None
    """None once the elements may differ from it, or attention must read them for another reason."""
    build: Callable[[], Tensor]
    has_views: bool = False

    @functools.cached_property
    def dense(self) -> Tensor:
        return self.build()


def lazy_mask(pattern: Pattern, build: Callable[[], Tensor], like: Tensor, is_shared: bool) -> Tensor:
    """`like` has the shape, dtype and device. `is_shared` says that all batch entries have the same mask."""
    if make_wrapper_subclass is None:
        return build()
    _, _, queries, keys = shape = like.shape
    strides = (0 if is_shared else queries * keys, queries * keys, keys, 1)
    # The elements must have the strides that the wrapper claims, or a view of it could fail.
    contents = _Contents(pattern, lambda: build()[: 1 if is_shared else None].contiguous().expand(shape))
    return LazyMask(contents, like, strides)


class LazyMask(Tensor):
    _contents: _Contents

    def __new__(cls, contents: _Contents, like: Tensor, strides: tuple[int, ...]) -> LazyMask:
        mask: LazyMask = make_wrapper_subclass(cls, like.shape, strides=strides, dtype=like.dtype, device=like.device)
        mask._contents = contents
        return mask

    @property
    def dense(self) -> Tensor:
        return self._contents.dense

    def pattern(self, has_dropout: bool) -> Pattern | None:
        """None if attention must read the elements."""
        contents = self._contents
        # A write through a view shows only in the version counter, which inference mode does not keep.
        if contents.has_views and (self.is_inference() or self._version):
            contents.pattern = None
        # A reentrant checkpoint offloads its inputs after its first pass, and the second must drop alike.
        if has_dropout and is_inside_autograd_function() and _has_saved_tensors_hooks():
            contents.pattern = None
        return contents.pattern

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:  # Checkpoints do this to their inputs.
            return LazyMask(args[0]._contents, args[0], args[0].stride())

        def unwrap(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [unwrap(item) for item in value]
            if not isinstance(value, LazyMask):
                return value
            value._contents.has_views |= func.is_view
            # An offloaded checkpoint repeats its layer with a plain copy, so the first pass must read the elements too.
            offloads = func.name() == "aten::_to_copy" and kwargs.get("device") == torch.device("cpu")
            if func._schema.is_mutable or (offloads and not value.is_cpu):
                value._contents.pattern = None
            return value.dense

        operands, named = unwrap(args), {name: unwrap(value) for name, value in kwargs.items()}
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], LazyMask):  # Such as `squeeze_`.
            args[0]._hold(func(operands[0].detach(), *operands[1:], **named))
            return args[0]
        return func(*operands, **named)

    def _hold(self, elements: Tensor) -> None:
        """Takes their shape too. Aliases keep their own."""
        self._contents = _Contents(None, lambda: elements)
        Tensor.data.__set__(self, LazyMask(self._contents, elements, elements.stride()))  # type: ignore[attr-defined]

    # To `torch.compile` of a single layer, it is a wrapper around its elements.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, size: Any, strides: Any) -> LazyMask:
        return LazyMask(_Contents(None, lambda: inner["dense"]), inner["dense"], strides)

    # These bypass the dispatcher or the version counter.
    def _released(self) -> Tensor:
        self._contents.pattern = None
        return self.dense

    @property
    def data(self) -> Tensor:
        return self._released()

    @data.setter
    def data(self, elements: Tensor) -> None:
        self._released()
        self._hold(elements)

    def data_ptr(self) -> int:
        return self._released().data_ptr()

    def share_memory_(self) -> Any:
        self._released().share_memory_()
        return self

    def __dlpack__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._released().__dlpack__(*arguments, **keywords)

    def numpy(self, *, force: bool = False) -> Any:
        return self._released().numpy(force=force)

    def tolist(self) -> Any:
        return self.dense.tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense.__reduce_ex__(protocol)


def _has_saved_tensors_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("there are hooks"):
            return False
    except RuntimeError:
        return True
